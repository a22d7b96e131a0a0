import json
import logging
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_equal

from benchmarks.runs import write_arcface_torch
from pyshard import Partition, PyshardError, PyshardWarning, convert, merge, open_checkpoint, verify
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.containers import dcp_folder
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.opening import open_reader
from pyshard.storage.paths import locate
from tests.checkpoint.cases import (
    DATA,
    NAMES,
    all_but_the_classes,
    comparable,
    is_named,
    said,
    snapshot,
    tensors,
)
from tests.notices import (
    DIVIDED_GRADIENT,
    FUSED_STATE,
    GUESSED_SETTINGS,
    HEAD_ALONE,
    KEPT_WIDE,
    NO_PLACE,
    RANKS_DIFFER,
    SAMPLED_STATE,
    SCHEDULE,
    STATE_OF_RANK_0,
    TEMPLATE,
    allow,
)

TARGETS = ["pyshard", "arcface-torch", "arcface-paddle", "plsc", "dcp"]
EARLIER = ["arcface-torch-2021", "arcface-torch-2022", "plsc-0.1", "plsc-2.3", "tface", "cvlface"]
CEIL = {"arcface-paddle", "dcp", "plsc-0.1", "plsc-2.3", "cvlface"}
RELOADED = [name for name in NAMES if name not in ("mxnet_partial_fc", "unicom")]


def whole_tree(path):
    """All that a file holds, whether or not its format looks at it."""
    if path.suffix in (".json", ".yaml"):
        return path.read_bytes()
    if path.suffix == ".distcp":
        return None  # It is read through .metadata.
    if path.name == ".metadata":
        items = dcp_folder.load(Folder(locate(path.parent, "path")).file)
        return comparable({item.path: item.whole() for item in items.values()})
    return comparable(containers.load(SourceFile(locate(path, "path"))))


def rule(format):
    return Partition.ceil if format in CEIL else Partition.balanced


@allow(DIVIDED_GRADIENT, FUSED_STATE, RANKS_DIFFER, SAMPLED_STATE, SCHEDULE, STATE_OF_RANK_0)
@pytest.mark.parametrize("name", RELOADED)
@pytest.mark.parametrize("world_size", [1, 5])
def test_resharding_keeps_everything(cases, tmp_path, name, world_size):
    case = cases[name]
    before, source = snapshot(case.path), case.open()
    convert(case.path, tmp_path / "new", world_size=world_size)
    new = case.open(tmp_path / "new")
    assert (new.format, new.heads, new.tensors) == (source.format, source.heads, source.tensors)
    assert new.partition == rule(case.format)(source.num_classes, world_size)
    assert_equal(tensors(new), case.expected)
    assert_equal(dict(new.model_state), dict(source.model_state))
    assert all_but_the_classes(new) == all_but_the_classes(source)
    convert(new, tmp_path / "back", world_size=source.partition.world_size)
    assert verify(case.open(tmp_path / "back"), source).ok
    assert all_but_the_classes(case.open(tmp_path / "back")) == all_but_the_classes(source)
    assert snapshot(tmp_path / "back").keys() == before.keys()
    for shared in open_reader(source).contents.sidecars:  # Paddle's optimizers are among these.
        assert whole_tree(tmp_path / "back" / shared) == whole_tree(case.path / shared), shared
    assert snapshot(case.path) == before


@allow(DIVIDED_GRADIENT, FUSED_STATE, RANKS_DIFFER, SAMPLED_STATE, SCHEDULE, STATE_OF_RANK_0)
@pytest.mark.parametrize("name", RELOADED)
def test_a_stay_in_our_format_loses_nothing(cases, tmp_path, name):
    case = cases[name]
    convert(case.path, tmp_path / "direct", world_size=1)
    convert(case.path, tmp_path / "ours", format="pyshard", world_size=3)
    convert(tmp_path / "ours", tmp_path / "back", format=case.format, world_size=1)
    direct, back = case.open(tmp_path / "direct"), case.open(tmp_path / "back")
    assert snapshot(direct.path).keys() == snapshot(back.path).keys()
    assert direct.tensors == back.tensors
    assert_equal(tensors(back), case.expected)
    assert_equal(dict(back.model_state), dict(direct.model_state))
    assert all_but_the_classes(back) == all_but_the_classes(case.open())
    # Whatever our readers might overlook is in the files too.
    for file in direct.path.iterdir():
        assert whole_tree(back.path / file.name) == whole_tree(file), file.name


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_is_carried_or_named(cases, tmp_path, name, recwarn):
    case, source = cases[name], cases[name].open()
    for target in TARGETS + EARLIER:
        recwarn.clear()
        convert(source, tmp_path / target, format=target, world_size=2, strict=False)
        new = open_checkpoint(tmp_path / target, **case.options if target == "tface" else {})
        assert (new.format, new.partition) == (target, rule(target)(source.num_classes, 2))
        found = tensors(new)
        assert_equal(found["weight"], case.expected["weight"])
        for tensor, expected in case.expected.items():
            if not np.array_equal(found.get(tensor), expected):
                assert is_named(tensor, recwarn), (target, tensor)
                assert target != "pyshard"
                assert tensor not in found or not found[tensor].any()


@allow(HEAD_ALONE, NO_PLACE, SCHEDULE)
def test_shards_of_many_chunks_cross_layouts_exactly(tmp_path):
    source = write_arcface_torch(tmp_path / "run", 70_001, 131, 3)
    files = [torch.load(source / f"checkpoint_gpu_{rank}.pt") for rank in range(3)]
    weight = torch.cat([file["state_dict_softmax_fc"]["weight"] for file in files]).numpy()
    previous = source
    for step, format in enumerate(
        ["arcface-paddle", "plsc-2.3", "pyshard", "dcp", "plsc", "tface"]
    ):
        convert(previous, previous := tmp_path / format, format=format, world_size=1 + step % 4)
        assert verify(source, previous).ok
        assert_equal(open_checkpoint(previous).read("weight", 999, 60_000), weight[999:60_000])


@allow(GUESSED_SETTINGS, HEAD_ALONE)
@pytest.mark.parametrize("name", ["mxnet_partial_fc", "paddle2_dynamic_fp16", "paddle2_static"])
def test_momentum_of_another_convention_needs_a_scale(cases, tmp_path, name):
    case = cases[name]
    convert(case.open(), tmp_path / "ours", format="pyshard")
    for label, source in (("direct", case.open()), ("stored", tmp_path / "ours")):
        with pytest.raises(PyshardError, match=r"--momentum-scale.*--no-strict"):
            convert(source, tmp_path / label, format="arcface-torch")
        assert not (tmp_path / label).exists()
        with pytest.warns(PyshardWarning) as record:
            convert(source, tmp_path / label, format="arcface-torch", strict=False)
        assert "--momentum-scale" in said(record)
        assert "momentum" not in tensors(tmp_path / label)
        convert(source, tmp_path / label, format="arcface-torch", momentum_scale=-8, overwrite=True)
        assert_equal(tensors(tmp_path / label)["momentum"], case.expected["momentum"] * -8)


def test_plsc_23_with_a_loss_scaler_has_scaled_momentum(copy_of, tmp_path):
    folder = copy_of("plsc23_paddle2_momentum")
    scaled = {"state": {}, "param_groups": [], "scaler_state": {"scale": 128.0}}
    (folder / "latest.pdopt").write_bytes(pickle.dumps(scaled))
    with pytest.warns(PyshardWarning) as record:
        convert(folder, tmp_path / "new", format="dcp", strict=False)
    assert "the loss scale" in said(record)
    assert "momentum" not in tensors(tmp_path / "new")


@allow(HEAD_ALONE, KEPT_WIDE, RANKS_DIFFER)
def test_dtype_rounds_as_torch_and_prefers_master_weights(cases, tmp_path):
    case = cases["torch_v2_adamw"]
    convert(case.path, tmp_path / "half", format="pyshard", dtype=torch.float16)
    half = open_checkpoint(tmp_path / "half")
    assert_equal(half.read("weight"), torch.tensor(case.expected["weight"]).half().numpy())
    assert [info.dtype for info in half.tensors.values()] == ["f2", "f2", "f4"]
    case = cases["plsc_paddle3_bf16"]
    convert(case.path, tmp_path / "full", format="arcface-torch", dtype="float32")
    assert_equal(tensors(tmp_path / "full")["weight"], case.expected["master_weight"])


@pytest.mark.parametrize(
    "template", ["paddle3_dynamic", "plsc_paddle2_momentum", "dcp_bf16_empty_shard"]
)
def test_a_template_supplies_all_but_the_head(cases, tmp_path, template):
    source, template = cases["torch_v2_sgd"], cases[template].open()
    with pytest.warns(PyshardWarning) as record:
        convert(source.path, tmp_path, template=template, world_size=3, dtype="float32")
    assert "are the template's" in said(record)
    new = open_checkpoint(tmp_path)
    assert new.format == template.format
    assert_equal(tensors(new), source.expected)
    assert_equal(dict(new.model_state), dict(template.model_state))


def test_a_template_with_another_optimizer_starts_it_from_zero(cases, tmp_path):
    with pytest.warns(PyshardWarning) as record:
        convert(cases["paddle3_dynamic"].path, tmp_path, template=cases["torch_v2_adamw"].path)
    assert "no place for momentum" in said(record)
    (*_, entry) = torch.load(tmp_path / "checkpoint_gpu_2.pt")["state_optimizer"]["state"].values()
    assert (entry["step"], entry["exp_avg"].any(), entry["exp_avg_sq"].shape) == (0, False, (33, 8))


def test_without_a_template_the_warning_says_what_is_lacking(cases, tmp_path):
    with pytest.warns(PyshardWarning) as record:
        convert(cases["torch_v2_sgd"].path, tmp_path, format="arcface-paddle")
    assert "lacks a backbone" in said(record)


@allow(HEAD_ALONE, RANKS_DIFFER)
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unicom", {}, "only read"),
        ("unicom", {"format": "oneflow"}, "no format 'oneflow'"),
        ("paddle3_dynamic", {"world_size": 30}, "leaves rank 26 with none"),
        ("torch_v2_sgd", {"world_size": 104}, "leaves rank 103 with none"),
        ("torch_v2_sgd", {"world_size": 0}, "at least 1"),
        ("torch_v2_sgd", {"dtype": "int8"}, "dtype must be one of"),
        ("torch_v2_sgd", {"momentum_scale": float("nan")}, "finite"),
        ("torch_v2_sgd", {"format": "arcface-paddle", "dtype": "bfloat16"}, "cannot load"),
        ("torch_v2_sgd", {"template": "paddle2_dynamic_fp16"}, "size is 16, but the source's is 8"),
        ("torch_v2_sgd", {"template": "paddle3_dynamic", "format": "plsc"}, "not plsc"),
        ("tface_two_heads", {"format": "plsc"}, "--head"),
    ],
)
def test_an_impossible_conversion_writes_nothing(cases, tmp_path, name, options, message):
    if "template" in options:
        options = options | {"template": cases[options["template"]].path}
    with pytest.raises(PyshardError, match=message):
        convert(cases[name].path, tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pt"])
@pytest.mark.parametrize("name", ["plsc1_softmax_bias", "torch_v2_adamw"])
def test_merged_files_open_in_their_own_library(cases, tmp_path, name, suffix):
    merge(cases[name].path, out := tmp_path / f"head{suffix}")
    load = {".npz": np.load, ".safetensors": safetensors.numpy.load_file, ".pt": torch.load}[suffix]
    assert_equal({k: np.asarray(v) for k, v in load(out).items()}, cases[name].expected)
    assert verify(out, cases[name].path).ok
    with pytest.raises(FileExistsError):
        merge(cases[name].path, out)


def test_merging_bfloat16_into_npz_widens_it(cases, tmp_path):
    merge(cases["dcp_bf16_empty_shard"].path, tmp_path / "head.npz")
    assert_equal(dict(np.load(tmp_path / "head.npz")), cases["dcp_bf16_empty_shard"].expected)


@allow(SCHEDULE)
def test_any_safetensors_reader_opens_our_shards(cases, tmp_path):
    case = cases["plsc1_softmax_bias"]
    convert(case.path, tmp_path, format="pyshard", world_size=3)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    shards = [
        safetensors.numpy.load_file(tmp_path / s["file"])
        for s in manifest["heads"]["head"]["shards"]
    ]
    assert_equal({k: np.concatenate([s[k] for s in shards]) for k in shards[0]}, case.expected)
    assert "$tree" in safetensors.numpy.load_file(tmp_path / manifest["state"]["file"])


@allow(DIVIDED_GRADIENT, SCHEDULE)
@pytest.mark.parametrize(
    "name", ["torch_v2_adamw", "tface_two_heads", "plsc_paddle3_bf16", "paddle2_static_master"]
)
def test_version_1_still_opens_whole(cases, tmp_path, name):
    case, frozen = cases[name], DATA / "pyshard-v1" / name
    assert verify(frozen, case.path).ok
    assert_equal(tensors(case.open(frozen)), case.expected)
    assert_equal(dict(case.open(frozen).model_state), dict(case.open().model_state))
    convert(frozen, tmp_path, format=case.format, world_size=case.info["world_size"])
    assert snapshot(tmp_path).keys() == snapshot(case.path).keys()
    for checkpoint in (frozen, tmp_path):
        assert all_but_the_classes(case.open(checkpoint)) == all_but_the_classes(case.open())


def test_a_newer_version_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "pyshard", "version": 2}')
    with pytest.raises(PyshardError, match=r"version 2 of the pyshard format.*Upgrade"):
        open_checkpoint(tmp_path)


@allow(RANKS_DIFFER, SCHEDULE)
def test_progress_reaches_its_total(cases, tmp_path):
    calls = []
    convert(cases["torch_v2_sgd"].path, tmp_path, world_size=2, progress=lambda *x: calls.append(x))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > 2 * 103 * 8 * 4


@allow(TEMPLATE)
def test_events_hold_no_paths_and_a_failing_sink_fails_nothing(cases, tmp_path, caplog):
    class Broken(logging.Handler):
        def emit(self, record):
            seen.append(record.event)
            raise RuntimeError

    seen, logger, handler = [], logging.getLogger("pyshard.events"), Broken()
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(handler)
    try:
        convert(cases["torch_v2_sgd"].path, tmp_path, template=cases["paddle3_dynamic"].path)
        with pytest.raises(FileExistsError):
            convert(cases["torch_v2_sgd"].path, tmp_path)
    finally:
        logger.removeHandler(handler)
    assert [event["event"] for event in seen[:4]] == ["start", "source", "route", "end"]
    assert (seen[1]["framework"], seen[1]["shapes"]["head"]["weight"]) == ("torch", (103, 8))
    assert (seen[3]["outcome"], seen[-1]["outcome"]) == ("success", "failure")
    assert "/" not in json.dumps(seen)


@allow(HEAD_ALONE)
def test_our_plsc_files_show_their_layout_even_with_square_shards(tmp_path):
    previous = source = write_arcface_torch(tmp_path / "run", 16, 8, 2)
    for number, format in enumerate(["plsc", "plsc-2.3", "plsc"]):
        convert(previous, previous := tmp_path / str(number), format=format)
        assert open_checkpoint(previous).format == format
        assert verify(source, previous).ok


def test_a_cast_that_would_overflow_is_refused(tmp_path):
    np.savez(tmp_path / "large.npz", weight=np.float32([[np.inf, 65519], [1, -7e4]]))
    with pytest.raises(PyshardError, match="-70000 would become infinite in float16"):
        convert(tmp_path / "large.npz", tmp_path / "new", format="pyshard", dtype="float16")
