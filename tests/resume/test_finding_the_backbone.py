"""load_training_state follows the rules of load_checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import pyshard
from pyshard import (
    PartialFC,
    PyshardError,
    PyshardWarning,
    load_training_state,
    open_checkpoint,
    save_training_state,
)
from tests.notices import OTHER_TENSORS, allow


def network(seed, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 8))


def load(source, **options):
    model = network(99)
    load_training_state(source, {"model": model, "head": PartialFC(8, 20)}, **options)
    return model.state_dict()


def test_a_backbone_inside_a_saved_module(tmp_path):
    system = nn.ModuleDict({"encoder": network(1), "head": PartialFC(8, 20)})
    save_training_state(tmp_path, {"model": system})
    assert_close(load(tmp_path), network(1).state_dict())


def test_several_that_fit_are_listed_and_a_key_chooses(tmp_path):
    system = nn.ModuleDict({"raw": network(1), "ema": network(2)})
    save_training_state(tmp_path, {"model": system, "head": PartialFC(8, 20)})
    with pytest.raises(PyshardError, match=r"'model\.raw', 'model\.ema'\. Pass key"):
        load(tmp_path)
    assert_close(load(tmp_path, key="model.ema"), network(2).state_dict())
    with pytest.raises(PyshardError, match="has no part 'best'"):
        load(tmp_path, key="best")


def test_what_was_saved_under_the_same_name_is_not_passed_over(tmp_path):
    state = {"model": network(1, width=7), "ema": network(2), "head": PartialFC(8, 20)}
    save_training_state(tmp_path, state)
    with pytest.raises(PyshardError, match=r"does not fit state\['model'\]"):
        load(tmp_path)
    assert_close(load(tmp_path, key="ema"), network(2).state_dict())


def test_a_second_module_never_gets_the_backbone(tmp_path):
    save_training_state(
        tmp_path, {"model": network(1), "ema": network(2), "head": PartialFC(8, 20)}
    )
    state = {"model": network(3), "teacher": network(4), "head": PartialFC(8, 20)}
    with pytest.raises(PyshardError, match=r"fits 'teacher'.*takes its 'ema'.*strict=False"):
        load_training_state(tmp_path, state)
    assert_close(state["model"].state_dict(), network(3).state_dict())
    with pytest.warns(PyshardWarning, match="no state that fits 'teacher'"):
        load_training_state(tmp_path, state, strict=False)
    assert_close(state["teacher"].state_dict(), network(4).state_dict())


@pytest.mark.parametrize("key", ["state_dict_backbone", "net_state_dict"])
def test_a_forks_backbone_under_another_key_and_prefix(copy_of, key):
    folder = copy_of("torch_v2_sgd")
    for file in folder.glob("checkpoint_gpu_*"):
        saved = torch.load(file)
        del saved["state_dict_backbone"]
        saved[key] = {f"features.module.{k}": v for k, v in network(1).state_dict().items()}
        torch.save(saved, file)
    model = network(2)
    load_training_state(folder, {"model": model, "head": PartialFC(8, 103)})
    assert_close(model.state_dict(), network(1).state_dict())


@allow(OTHER_TENSORS)
def test_a_lightning_file_gives_both_the_head_and_the_backbone(tmp_path):
    state = {f"model.{name}": value for name, value in network(1).state_dict().items()}
    torch.save({"state_dict": state | {"head.kernel": torch.ones(8, 20)}}, tmp_path / "last.ckpt")
    with pytest.raises(PyshardError, match="Give it to open_checkpoint"):
        load(tmp_path / "last.ckpt", key="state_dict.head.kernel")
    checkpoint = open_checkpoint(tmp_path / "last.ckpt", key="state_dict.head.kernel", class_axis=1)
    assert_close(load(checkpoint), network(1).state_dict())


def test_a_chosen_part_is_not_said_to_come_from_another(tmp_path):
    save_training_state(tmp_path, {"net": network(1), "ema": network(2), "head": PartialFC(8, 20)})
    assert_close(load(tmp_path, key="ema"), network(2).state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_layers_of_an_average_in_a_dcp_folder_are_no_heads(tmp_path):
    model = {f"backbone.{name}": value for name, value in network(1).state_dict().items()}
    state = {"model": model | {"head.weight": torch.ones(20, 8)}, "ema": network(2).state_dict()}
    dcp.save(state, checkpoint_id=tmp_path)
    assert open_checkpoint(tmp_path).heads == ("head",)
    assert_close(load(tmp_path, key="ema"), network(2).state_dict())


def test_a_key_may_be_the_one_in_the_trainers_file(tmp_path):
    saved = {
        "state_dict_backbone": network(1).state_dict(),
        "state_dict_ema": network(2).state_dict(),
        "state_dict_softmax_fc": {"weight": torch.ones(20, 8)},
    }
    torch.save(saved, tmp_path / "checkpoint_gpu_0.pt")
    assert_close(load(tmp_path, key="state_dict_backbone"), network(1).state_dict())


def test_of_several_modules_with_other_names_none_is_taken_for_the_backbone(tmp_path):
    state = {"teacher": network(1), "student": network(2), "head": PartialFC(8, 20)}
    save_training_state(tmp_path / "run", state)
    with pytest.raises(PyshardError, match="takes its 'teacher', 'student'"):
        load(tmp_path / "run")
    assert_close(load(tmp_path / "run", key="student"), network(2).state_dict())
    with pytest.raises(PyshardError, match=r"teacher, student\. Pass backbone"):
        pyshard.convert(tmp_path / "run", tmp_path / "new", format="arcface-torch")
    source = pyshard.open_checkpoint(tmp_path / "run", backbone="student")
    with pytest.warns(PyshardWarning):
        pyshard.convert(source, tmp_path / "new", format="arcface-torch")
    assert_close(torch.load(tmp_path / "new" / "model.pt"), network(2).state_dict())
