"""What PLSC, CVLface and TFace saved with their own configurations, and forks of those files."""

import pickle
import shutil
import subprocess

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

from pyshard import PyshardError, PyshardWarning, convert, open_checkpoint, remap
from pyshard.checkpoint.formats import cvlface, plsc, tface
from pyshard.checkpoint.formats.plsc import fused
from pyshard.checkpoint.io.containers.paddle_file import NAME_TABLE
from pyshard.errors import AmbiguousError
from tests.checkpoint.cases import DATA, tensors
from tests.notices import RANKS_DIFFER, SCHEDULE, STATE_OF_RANK_0, allow

pytestmark = allow(RANKS_DIFFER, SCHEDULE, STATE_OF_RANK_0)

CLASSES = 103
REVERSED = np.arange(CLASSES)[::-1]
SHARDS = np.split(np.arange(CLASSES), [35, 69])
PLSC = ["plsc_3", "plsc_1", "plsc_sampled_3", "plsc_adamw_3", "plsc_adamw_1", "plsc_two_buffers_1"]
OTHERS = [
    "plsc23_3",
    "plsc23_1",
    "tface_3",
    "tface_curricular_3",
    "cvlface_3",
    "cvlface_1",
    "cvlface_fc",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    subprocess.run(["tar", "-xf", DATA / "stock-runs.tar.xz", "-C", root], check=True)
    return root


@pytest.fixture
def run(runs, tmp_path):
    """A copy of a checkpoint, and its per-class tensors as they were in memory."""

    def copy(name):
        arrays = np.load(runs / name / "expected.npz")
        expected = {key: array for key, array in arrays.items() if array.ndim == 2}
        return shutil.copytree(runs / name / "checkpoint", tmp_path / name), expected

    return copy


class _WithoutPlsc(pickle.Unpickler):
    def find_class(self, module, name):
        return type(name, (), {}) if module.startswith("plsc") else super().find_class(module, name)


def unpickled(path):
    with path.open("rb") as file:
        return _WithoutPlsc(file).load()


def fused_state(folder):
    optimizer = unpickled(folder / "latest.pdopt")
    (group,) = optimizer["param_groups"]
    state = {}
    for name in group["params"]:
        entry = optimizer["state"][name]
        state[name] = {key: v[1] if isinstance(v, tuple) else v for key, v in entry.items()}
    return state


def edit_plsc(folder, change):
    for rank, path in enumerate(sorted(folder.glob("*_rank*.pdparams"))):
        path.write_bytes(pickle.dumps(change(unpickled(path), rank), 4))


def edit_torch(folder, pattern, change):
    for rank, path in enumerate(sorted(folder.glob(pattern))):
        torch.save(change(torch.load(path), rank), path)


def torch_ranks(folder, pattern):
    return [torch.load(path, map_location="cpu") for path in sorted(folder.glob(pattern))]


@pytest.mark.parametrize("name", [*PLSC, *OTHERS, "cvlface_frozen_3"])
def test_a_stock_run_reads_as_it_was_in_memory(run, name):
    folder, expected = run(name)
    assert_equal(tensors(folder), expected)


@pytest.mark.parametrize("name", PLSC)
@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("through", ["plsc", "pyshard"])
def test_plsc_state_follows_its_classes_and_no_copy_stays(run, tmp_path, name, world_size, through):
    folder, expected = run(name)
    remap(folder, tmp_path / "remapped", REVERSED, format=through)
    convert(tmp_path / "remapped", new := tmp_path / "new", format="plsc", world_size=world_size)
    assert_equal(tensors(new), {key: array[::-1] for key, array in expected.items()})
    assert not any(key.startswith("head.") for key in open_checkpoint(new).model_state)
    written = b"".join(path.read_bytes() for path in new.iterdir())
    assert b"sub_weight" not in written
    for array in expected.values():
        assert array[SHARDS[0]].tobytes() not in written


@pytest.mark.parametrize("name", ["plsc", "plsc_adamw", "plsc_two_buffers"])
def test_plsc_gets_the_fused_buffers_that_it_has_on_that_many_gpus(
    run, tmp_path, monkeypatch, name
):
    if name == "plsc_two_buffers":
        monkeypatch.setattr(fused, "FULL_BYTES", 540)  # As when these runs were made.
    (one, _), (three, expected) = run(f"{name}_1"), run(f"{name}_3")
    before = {1: fused_state(one), 3: fused_state(three)}
    convert(one, tmp_path / "split", world_size=3)
    convert(tmp_path / "split", tmp_path / "back", world_size=1)
    convert(three, tmp_path / "joined", world_size=1)
    assert_equal(fused_state(tmp_path / "back"), before[1])
    for folder, like in (("split", before[3]), ("joined", before[1])):
        state = fused_state(tmp_path / folder)
        assert [(key, len(entry["exp_avg"])) for key, entry in state.items()] == [
            (key, len(entry["exp_avg"])) for key, entry in like.items()
        ]
    joined = np.concatenate([each["exp_avg"] for each in fused_state(tmp_path / "joined").values()])
    own = expected.get("momentum", expected.get("exp_avg"))
    assert_equal(joined, np.r_[before[3]["fused_param_0"]["exp_avg"], own.ravel(), np.zeros(8)])
    table = unpickled(tmp_path / "joined" / "latest.pdparams")[NAME_TABLE]
    assert table["head.weight"] == unpickled(one / "latest.pdparams")[NAME_TABLE]["head.weight"]


def test_plsc_23_keeps_the_scheduler_file_that_it_resumes_from(run, tmp_path):
    folder, expected = run("plsc23_1")
    convert(folder, tmp_path / "new", world_size=2)
    assert (tmp_path / "new" / "latest.pdlr").read_bytes() == (folder / "latest.pdlr").read_bytes()
    assert_equal(tensors(tmp_path / "new"), expected)


def test_plsc_23_is_told_that_its_momentum_cannot_be_fused(run, tmp_path):
    folder, expected = run("plsc23_3")
    with pytest.raises(PyshardError, match=r"starts again from zero.*strict=False"):
        convert(folder, tmp_path / "new", world_size=1)
    with pytest.warns(PyshardWarning, match="the head's momentum starts again from zero"):
        convert(folder, tmp_path / "new", world_size=1, strict=False)
    assert_equal(tensors(tmp_path / "new"), expected | {"momentum": np.zeros((CLASSES, 8))})


@pytest.mark.parametrize("first", ["mask", "head.weight"])
def test_fused_state_that_cannot_be_located_is_named_and_dropped(run, tmp_path, first):
    folder, expected = run("plsc_1")
    params = unpickled(folder / "latest.pdparams")
    (folder / "latest.pdparams").write_bytes(pickle.dumps({first: np.ones(5, "f")} | params, 4))
    with pytest.raises(PyshardError, match=r"somewhere in fused_param_0.*strict=False"):
        remap(folder, tmp_path / "new", REVERSED, world_size=2)
    with pytest.warns(PyshardWarning, match="somewhere in fused_param_0"):
        remap(folder, tmp_path / "new", REVERSED, world_size=2, strict=False)
    assert unpickled(tmp_path / "new" / "latest.pdopt")["state"] == {}
    (group,) = unpickled(tmp_path / "new" / "latest_rank1.pdopt")["param_groups"]
    assert group["params"] == ["partialfc@dist@rank@00001.w"]
    assert_equal(tensors(tmp_path / "new"), {"weight": expected["weight"][::-1]})


def test_a_plsc_forks_entries_move_with_their_classes(run, tmp_path):
    folder, _ = run("plsc_3")

    def change(saved, rank):
        saved[NAME_TABLE]["head.scale"] = f"scale@dist@rank@{rank:05}.w"
        return saved | {"head.scale": SHARDS[rank].astype("f"), "head.t": np.float32([rank])}

    edit_plsc(folder, change)
    remap(open_checkpoint(folder, per_class="scale"), tmp_path / "new", REVERSED, world_size=2)
    ranks = [unpickled(tmp_path / "new" / f"latest_rank{rank}.pdparams") for rank in range(2)]
    assert_equal(np.concatenate([rank["head.scale"] for rank in ranks]), REVERSED)
    assert [rank["head.t"] for rank in ranks] == [0, 1]
    assert ranks[1][NAME_TABLE]["head.scale"] == "scale@dist@rank@00001.w"


def test_an_error_that_asks_for_plscs_key_lists_the_likeliest_first(run):
    folder, expected = run("plsc_1")
    params = unpickled(folder / "latest.pdparams")
    layers = {f"block{n}.weight": np.zeros((64, 64), "f") for n in range(20)}
    renamed = layers | {"classifier.weight": params["head.weight"]}
    (folder / "latest.pdparams").write_bytes(pickle.dumps(renamed, 4))
    (folder / "latest.pdopt").unlink()
    with pytest.raises(AmbiguousError, match=r"matrices are: classifier\.weight, block"):
        open_checkpoint(folder)
    found = tensors(folder, key="classifier.weight", class_axis=0)
    assert_equal(found, {"weight": expected["weight"]})


def test_a_tface_forks_tensors_move_with_their_classes(run, tmp_path):
    folder, _ = run("tface_curricular_3")

    def change(saved, rank):
        (layer,) = saved.values()
        layer["seen"] = torch.tensor(SHARDS[rank])
        layer["average"] = 2 * layer["kernel"]
        layer["rows"] = 3 * layer["kernel"].T
        return saved | {"epoch": 7, "margin": {"batch_mean": torch.tensor([20.0 + rank])}}

    edit_torch(folder, "HEAD*", change)
    remap(
        open_checkpoint(folder, per_class=["seen", "average", "rows"]),
        tmp_path / "new",
        REVERSED,
        world_size=2,
    )
    ranks = torch_ranks(tmp_path / "new", "HEAD*")
    layers = [next(iter(rank.values())) for rank in ranks]
    assert_equal(torch.cat([layer["seen"] for layer in layers]).numpy(), REVERSED)
    for number, (rank, layer) in enumerate(zip(ranks, layers, strict=True)):
        assert layer.keys() == {"kernel", "t", "seen", "average", "rows"}
        assert torch.equal(layer["average"], 2 * layer["kernel"])
        assert torch.equal(layer["rows"], 3 * layer["kernel"].T)
        assert (rank["epoch"], rank["margin"]["batch_mean"]) == (7, 20 + number)


def test_momentum_beside_a_bare_tface_head_is_no_second_head(run, tmp_path):
    folder, expected = run("tface_3")
    edit_torch(folder, "HEAD*", lambda saved, _: saved | {"weight_mom": 2 * sum(saved.values())})
    remap(open_checkpoint(folder, per_class="*_mom"), tmp_path / "new", REVERSED, world_size=2)
    momentum = torch.hstack([rank["weight_mom"] for rank in torch_ranks(tmp_path / "new", "HEAD*")])
    assert_equal(momentum.numpy().T, 2 * expected["weight"][::-1])


def test_a_tensor_for_all_classes_stays_whole_and_is_remapped(run, tmp_path):
    folder, _ = run("tface_3")
    edit_torch(folder, "HEAD*", lambda saved, _: saved | {"prior": torch.arange(103.0)})
    source = open_checkpoint(folder, per_class="prior")
    with pytest.warns(PyshardWarning, match="own prior for all the classes"):
        remap(source, tmp_path / "new", REVERSED, world_size=2, strict=False)
    for rank in torch_ranks(tmp_path / "new", "HEAD*"):
        assert_equal(rank["prior"].numpy(), REVERSED)


def test_a_long_tensor_that_cannot_move_is_refused(run, tmp_path):
    folder, _ = run("tface_3")
    edit_torch(folder, "HEAD*", lambda saved, r: saved | {"bank": torch.ones(2, len(SHARDS[r]), 8)})
    with pytest.raises(PyshardError, match=r"bank \[2, 35, 8\]"):
        convert(folder, tmp_path / "new", world_size=2)
    with pytest.raises(PyshardError, match="bank is declared per class, but"):
        open_checkpoint(folder, per_class="bank")


@allow(RANKS_DIFFER)
def test_a_vector_that_fits_by_chance_is_kept_once_it_is_declared(tmp_path):
    (old := tmp_path / "old").mkdir()
    for rank in range(2):
        layer = {"kernel": torch.randn(8, 8), "mean": torch.arange(8.0)}
        torch.save({"faces": layer}, old / f"HEAD_Epoch_1_Split_{rank}_checkpoint.pth")
    with pytest.raises(PyshardError, match=r"mean \[8\]"):
        convert(old, tmp_path / "new", world_size=4)
    convert(open_checkpoint(old, shared="mean"), tmp_path / "new", world_size=4)
    for rank in torch_ranks(tmp_path / "new", "HEAD*"):
        assert torch.equal(rank["faces"]["mean"], torch.arange(8.0))


def test_tface_centres_under_another_name_are_asked_for(run, tmp_path):
    folder, expected = run("tface_3")

    def change(saved, _):
        (kernel,) = saved.values()
        return {"faces": {"projection": torch.eye(8), "weight": kernel.T}}

    edit_torch(folder, "HEAD*", change)
    with pytest.raises(AmbiguousError, match="matrices are: weight, projection"):
        open_checkpoint(folder)
    convert(open_checkpoint(folder, key="weight"), tmp_path / "new", world_size=2)
    weights = [rank["faces"]["weight"] for rank in torch_ranks(tmp_path / "new", "HEAD*")]
    assert_equal(torch.cat(weights).numpy(), expected["weight"])


def test_one_optimizer_for_all_of_tface_loses_only_rank_0s_rows(run, tmp_path):
    folder, _ = run("tface_3")
    state = {0: {"momentum_buffer": torch.ones(8, 12)}, 1: {"momentum_buffer": torch.ones(8, 35)}}
    optimizer = {"state": state, "param_groups": [{"params": [0, 1]}]}
    edit_torch(folder, "META*", lambda *_: {"EPOCH": 1, "OPTIMIZER": optimizer})
    with pytest.warns(PyshardWarning, match="rank 0's optimizer state for the heads, in OPTIMIZER"):
        convert(folder, tmp_path / "new", world_size=2)
    (meta,) = torch_ranks(tmp_path / "new", "META*")
    assert (meta["EPOCH"], list(meta["OPTIMIZER"]["state"])) == (1, [0])


@pytest.mark.parametrize("module", ["margin.", "partial_fc.margin_softmax."])
def test_a_cvlface_fork_keeps_its_buffers_and_their_keys(run, tmp_path, module):
    folder, _ = run("cvlface_3")

    def change(saved, rank):
        saved[f"{module}batch_mean"] = saved.pop("partial_fc.batch_mean")
        return saved | {"partial_fc.seen": torch.arange(35 * rank, 35 * rank + 35)}

    edit_torch(folder, "classifier*.pt", change)
    source = open_checkpoint(folder, per_class="seen")
    remap(source, tmp_path / "new", REVERSED, world_size=2)
    old, new = (torch_ranks(each, "classifier*.pt") for each in (folder, tmp_path / "new"))
    assert new[1].keys() == old[1].keys()
    assert new[1][f"{module}batch_mean"] == old[1][f"{module}batch_mean"]
    assert_equal(torch.cat([rank["partial_fc.seen"] for rank in new]).numpy(), [*REVERSED, 0])

    template, _ = run("cvlface_frozen_3")
    with pytest.warns(PyshardWarning):
        convert(source, tmp_path / "stock", template=template)
    stock = torch.load(tmp_path / "stock" / "classifier_rank0.pt")
    assert stock["partial_fc.batch_mean"] == old[0][f"{module}batch_mean"]


@pytest.mark.parametrize("name", ["cvlface_1", "cvlface_fc"])
def test_an_unsharded_cvlface_head_keeps_its_optimizer_state(run, tmp_path, name):
    folder, expected = run(name)
    remap(folder, tmp_path / "new", REVERSED)
    old, new = (torch.load(each / "classifier_rank0.pt") for each in (folder, tmp_path / "new"))
    assert new.keys() == old.keys()
    entry = torch.load(tmp_path / "new" / "optimizer.pt")["state"][4]
    assert entry["step"] == 3
    assert_equal(entry["exp_avg_sq"].numpy(), expected["exp_avg_sq"][::-1])


def test_shards_of_cvlfaces_fc_are_for_its_partial_fc(run, tmp_path):
    (folder, _), (sharded, _) = run("cvlface_fc"), run("cvlface_3")
    with pytest.warns(PyshardWarning, match="no place for the head's exp_avg|configs/partial_fc"):
        convert(folder, tmp_path / "new", world_size=3)
    new, like = (torch.load(each / "classifier_rank2.pt") for each in (tmp_path / "new", sharded))
    assert {k: v.shape for k, v in new.items()} == {k: v.shape for k, v in like.items()}
    assert 4 not in torch.load(tmp_path / "new" / "optimizer.pt")["state"]


@pytest.mark.parametrize("groups", [[[4]], [[0, 1, 2], [4], [3]]], ids=["frozen", "aligner"])
def test_cvlfaces_head_is_found_in_any_group(run, tmp_path, groups):
    folder, _ = run("cvlface_3")
    parameters = {parameter for group in groups for parameter in group}

    def change(saved, _):
        state = {parameter: saved["state"][parameter] for parameter in parameters}
        return {"state": state, "param_groups": [{"params": group} for group in groups]}

    edit_torch(folder, "optimizer.pt", change)
    with pytest.warns(PyshardWarning, match=STATE_OF_RANK_0):
        convert(folder, tmp_path / "new", world_size=2)
    assert torch.load(tmp_path / "new" / "optimizer.pt")["state"].keys() == parameters - {4}


def test_a_frozen_cvlface_head_costs_the_backbone_no_state(run, tmp_path):
    folder, _ = run("cvlface_frozen_3")
    convert(folder, tmp_path / "new", world_size=2)
    assert torch.load(tmp_path / "new" / "optimizer.pt")["state"].keys() == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("name", "module", "new_keys"),
    [
        ("plsc_3", plsc, {"places", "variables"}),
        ("tface_3", tface, {"places", "meta"}),
        ("tface_curricular_3", tface, {"places", "meta"}),
        ("cvlface_3", cvlface, {"places", "key"}),
    ],
)
def test_records_of_the_first_release_give_the_same_files(
    run, tmp_path, monkeypatch, name, module, new_keys
):
    folder, _ = run(name)
    record = next(
        x for name, x in vars(module).items() if name.endswith("Record") and name[0] == "_"
    )
    to_tree = record.to_tree

    def released(self):
        tree = {key: value for key, value in to_tree(self).items() if key not in new_keys}
        if module is plsc:
            tree["params"] = tree["params"] | {"head.sub_weight": tree["params"]["fc.weight"]}
        return tree

    convert(folder, tmp_path / "now", format="pyshard")
    with monkeypatch.context() as patch:
        patch.setattr(record, "to_tree", released)
        convert(folder, tmp_path / "then", format="pyshard")
    files = []
    for each in ("now", "then"):
        new = tmp_path / f"from-{each}"
        convert(tmp_path / each, new, format=name.partition("_")[0], world_size=1)
        files.append({path.name: path.read_bytes() for path in new.iterdir()})
    assert files[0] == files[1]
