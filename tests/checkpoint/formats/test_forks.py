"""Known layouts under other names and arrangements, and files that only look like shards."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal
from torch import nn

from pyshard import (
    PartialFC,
    PyshardError,
    PyshardWarning,
    convert,
    load_training_state,
    open_checkpoint,
)
from pyshard.checkpoint.detection import is_absent
from pyshard.storage.paths import locate
from tests.checkpoint.cases import snapshot, tensors
from tests.checkpoint.forks import GROUPS, centres, load_ranks, network, stepped, write_fork
from tests.notices import OTHER_TENSORS, allow

WHOLE = centres(100)
EXPECTED = {"weight": WHOLE.numpy(), "momentum": 2 * WHOLE.numpy()}


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("hidden", [12, 25])  # With 25, a layer has the shape of a shard.
def test_the_trainers_own_groups_take_a_resharded_optimizer(tmp_path, groups, hidden):
    convert(
        write_fork(tmp_path / "old", groups=groups, hidden=hidden), tmp_path / "new", world_size=2
    )
    for saved, rows in zip(load_ranks(tmp_path / "new"), WHOLE.split(50), strict=True):
        backbone, weight = network(hidden), nn.Parameter(torch.zeros(50, 8))
        optimizer = stepped(GROUPS[groups](list(backbone.parameters()), [weight]))
        optimizer.state.clear()
        optimizer.load_state_dict(saved["state_optimizer"])
        assert torch.equal(optimizer.state[weight]["momentum_buffer"], 2 * rows)
        for parameter in backbone.parameters():
            assert torch.equal(optimizer.state[parameter]["momentum_buffer"], 2 * parameter)


def test_on_one_rank_the_stock_place_tells_the_centres_from_a_layer_of_their_shape(tmp_path):
    assert_equal(tensors(write_fork(tmp_path, ranks=1, hidden=100)), EXPECTED)


@pytest.mark.parametrize("groups", [name for name in GROUPS if name != "head last"])
def test_state_that_nothing_tells_from_a_layers_has_to_be_declared(tmp_path, groups):
    old = write_fork(tmp_path / "old", ranks=1, groups=groups, hidden=100)
    with pytest.raises(PyshardError, match=r"momentum_buffer \[100, 8\].*--per-class"):
        convert(old, tmp_path / "new", world_size=2)


@pytest.mark.parametrize(
    "name", ["checkpoint_npu_{}.pt", "ckpt{:02}.pth.tar", "rank{}_epoch7.ckpt"]
)
def test_renamed_files_are_recognised_and_keep_their_names(tmp_path, name):
    old = write_fork(tmp_path / "old", name=name)
    assert_equal(tensors(old), EXPECTED)
    assert_equal(tensors(old, format="arcface-torch"), EXPECTED)
    assert_equal(tensors(old / name.format(2)), EXPECTED)
    convert(old, tmp_path / "ours", format="pyshard")
    convert(tmp_path / "ours", tmp_path / "new", format="arcface-torch", world_size=3)
    assert snapshot(tmp_path / "new").keys() == {name.format(rank) for rank in range(3)}
    assert_equal(tensors(tmp_path / "new"), EXPECTED)
    (old / name.format(0)).write_bytes(b"PK\3\4 cut short")
    with pytest.raises(PyshardError, match=f"{name.format(0)} is"):
        open_checkpoint(old)


@allow(OTHER_TENSORS)
def test_a_key_reads_a_fork_as_plain_shards_with_their_momentum(tmp_path):
    write_fork(tmp_path, name="ckpt_{}.pt")
    assert_equal(
        tensors(tmp_path / "ckpt_*.pt", key="state_dict_softmax_fc.weight", class_axis=0), EXPECTED
    )


def test_overwriting_deletes_only_what_is_surely_a_forks_checkpoint(tmp_path):
    old = write_fork(tmp_path / "old", name="checkpoint_npu_{}.pt")
    new = write_fork(tmp_path / "new", name="checkpoint_npu_{}.pt")
    for name in ("model.pt", "features_0.pt", "checkpoint_npu_4.pt"):
        torch.save(torch.ones(3), new / name)
    before = snapshot(new)
    with pytest.raises(FileExistsError):
        convert(old, new, world_size=2, overwrite=True)
    assert snapshot(new) == before
    (new / "checkpoint_npu_4.pt").unlink()
    convert(old, new, world_size=2, overwrite=True)
    assert snapshot(new).keys() == before.keys() - {f"checkpoint_npu_{r}.pt" for r in (2, 3, 4)}
    with pytest.raises(FileExistsError):
        convert(old, write_fork(tmp_path / "kept", ranks=1, name="best_{}.pt"), overwrite=True)


@pytest.mark.parametrize("prefix", ["model.", "module.head.", "fc_"])
def test_momentum_beside_the_weight_is_read_under_any_prefix(tmp_path, prefix):
    for rank, rows in enumerate(WHOLE.split(50)):
        torch.save(
            {f"{prefix}weight": rows, f"{prefix}momentum": 2 * rows}, tmp_path / f"{rank}.pt"
        )
    assert_equal(tensors(tmp_path / "*.pt", class_axis=0), EXPECTED)
    assert_equal(tensors(tmp_path, key=f"{prefix}weight", class_axis=0, num_classes=100), EXPECTED)


def test_an_error_that_asks_for_a_key_lists_the_likeliest_first(tmp_path):
    state = {f"layers.{n}.weight": torch.zeros(200, 8) for n in range(20)}
    torch.save({"a.bias": torch.zeros(999), **state, "head.kernel": WHOLE}, tmp_path / "last.ckpt")
    with pytest.raises(PyshardError, match=r"holds head\.kernel, layers\.0\.weight"):
        open_checkpoint(tmp_path / "last.ckpt")


def whole_model(epoch):
    return {"backbone": network(seed=epoch).state_dict(), "fc": {"weight": WHOLE + epoch}}


@pytest.mark.parametrize("name", ["model_{}.pt", "model_epoch_{}.pt", "fc_rank{}.pt"])
def test_only_the_user_can_say_whether_numbered_files_are_ranks_or_saves(tmp_path, name):
    for number in range(3):
        torch.save(whole_model(number), tmp_path / name.format(number))
    options, last = {"key": "fc.weight", "class_axis": 0}, tmp_path / name.format(2)
    for source in (tmp_path, last):
        with pytest.raises(PyshardError, match=r"may each hold a whole one.*--num-classes"):
            open_checkpoint(source, **options)
    with pytest.raises(PyshardError, match="holds 300 classes on 3 ranks"):
        open_checkpoint(tmp_path, num_classes=100, **options)
    for source, count in (([last], None), (last, 100)):
        assert_equal(tensors(source, num_classes=count, **options)["weight"], (WHOLE + 2).numpy())
    for source, count in ((tmp_path / name.format("*"), None), (last, 300), (tmp_path, 300)):
        assert open_checkpoint(source, num_classes=count, **options).num_classes == 300


def test_the_saves_of_a_fork_on_one_gpu_are_not_joined(tmp_path):
    for epoch in range(3):

        def change(saved, *_, epoch=epoch):
            saved["epoch"] = epoch
            saved["state_dict_softmax_fc"]["weight"] = WHOLE + epoch

        write_fork(tmp_path, ranks=1, name=f"checkpoint_{epoch}.pt", change=change)
    assert_equal(tensors(tmp_path / "checkpoint_1.pt")["weight"], (WHOLE + 1).numpy())
    with pytest.raises(PyshardError, match="several checkpoints"):
        open_checkpoint(tmp_path)


@allow(OTHER_TENSORS)
@pytest.mark.parametrize("name", ["model_{rank}.pt", "rank{rank}_epoch{epoch}.pt"])
def test_shards_beside_one_backbone_are_joined(tmp_path, name):
    for epoch in (1, 2):
        for rank, rows in enumerate(WHOLE.split(25)):
            saved = whole_model(epoch) | {"fc": {"weight": rows * epoch}, "epoch": epoch}
            saved["backbone"]["2.running_mean"] += rank
            torch.save(saved, tmp_path / name.format(rank=rank, epoch=epoch))
    found = tensors(tmp_path / name.format(rank="*", epoch=2), key="fc.weight", class_axis=0)
    assert_equal(found["weight"], 2 * WHOLE.numpy())


@pytest.mark.parametrize("option", [{"key": "weight"}, {"class_axis": 1}, {"prefix": "latest"}])
def test_an_option_that_does_not_apply_is_named(tmp_path, option):
    with pytest.warns(PyshardWarning, match=f"{next(iter(option))} .* is ignored"):
        assert_equal(tensors(write_fork(tmp_path), **option), EXPECTED)


@pytest.mark.parametrize("name", ["emb_0.npy", "0.pt", "last.ckpt", "weights.safetensors"])
def test_a_folder_with_any_file_of_tensors_is_not_absent(tmp_path, name):
    (tmp_path / "train_0.log").write_text("loss 3.2")
    assert is_absent(locate(tmp_path, "path"))
    (tmp_path / name).touch()
    assert not is_absent(locate(tmp_path, "path"))
    with pytest.raises(PyshardError):
        load_training_state(tmp_path, {"head": PartialFC(8, 100)}, missing_ok=True)


def test_a_fork_with_the_epoch_in_its_names_opens_by_any_of_its_files(tmp_path):
    for epoch in (1, 2):
        name = f"rank{{}}_epoch{epoch}.pt"
        write_fork(tmp_path, name=name, change=lambda saved, *_, n=epoch: saved.update(epoch=n))
    assert_equal(tensors(tmp_path / "rank1_epoch2.pt"), EXPECTED)
    with pytest.raises(PyshardError, match="several checkpoints"):
        open_checkpoint(tmp_path)


def test_a_fork_and_plain_shards_in_one_folder_are_told_apart(tmp_path):
    write_fork(tmp_path, name="ckpt_{}.pt")
    for rank, rows in enumerate(centres(9).split(5)):
        np.save(tmp_path / f"fc_{rank}.npy", rows.numpy())
    assert open_checkpoint(tmp_path).num_classes == 100
    assert open_checkpoint(tmp_path, prefix="fc_*.npy").num_classes == 9
    assert open_checkpoint(tmp_path, prefix="ckpt_").num_classes == 100


def test_a_damaged_fork_or_dcp_folder_is_not_absent(tmp_path):
    fork = write_fork(tmp_path / "fork", name="checkpoint_npu_{}.pt")
    convert(write_fork(tmp_path / "stock"), tmp_path / "dcp", format="dcp")
    for file in fork.iterdir():
        file.write_bytes(file.read_bytes()[:100])
    for file in (tmp_path / "dcp").glob("*.distcp"):
        file.unlink()
    assert not is_absent(locate(fork, "path"))
    assert not is_absent(locate(tmp_path / "dcp", "path"))
    with pytest.raises(PyshardError, match=r"distcp is missing"):
        open_checkpoint(tmp_path / "dcp")


@allow(OTHER_TENSORS)
def test_a_wrapped_head_is_not_called_damaged(tmp_path):
    for rank, rows in enumerate(WHOLE.split(50)):
        saved = {"state_dict_softmax_fc": {"module.weight": rows.clone()}}
        torch.save(saved, tmp_path / f"checkpoint_gpu_{rank}.pt")
    key = "state_dict_softmax_fc.module.weight"
    with pytest.raises(PyshardError, match=f"pt has no 'weight' .* To read '{key}'"):
        open_checkpoint(tmp_path)
    found = tensors(tmp_path, format="plain", key=key, class_axis=0, num_classes=100)
    assert_equal(found["weight"], WHOLE.numpy())
