"""What differs from the saved run is said, and what can be kept is kept."""

import pytest
import torch
from torch import nn

from pyshard import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    ElasticBatchSampler,
    PartialFC,
    PyshardWarning,
    load_training_state,
    save_training_state,
)
from tests.checkpoint.cases import said


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"sample_rate": 0.2}, "sample_rate was 1.0 and is now 0.2."),
        ({"margin": ArcFace(32)}, "margin.scale was 64.0 and is now 32.0."),
        ({"margin": CosFace()}, "margin.m2 was 0.5 and is now 0.0, margin.m3 was 0.0"),
        ({"margin": AdaFace(32)}, "margin was CombinedMargin and is now AdaFace."),
    ],
)
def test_other_settings_than_the_saved_ones_are_named(tmp_path, options, change):
    save_training_state(tmp_path, {"head": PartialFC(4, 9)})
    with pytest.warns(PyshardWarning) as record:
        load_training_state(tmp_path, {"head": PartialFC(4, 9, **options)})
    assert change in said(record)


def test_the_same_margin_under_another_name_is_no_change(tmp_path):
    save_training_state(tmp_path, {"head": PartialFC(4, 9)})
    head = PartialFC(4, 9, margin=CombinedMargin(64, 1, 0.5, 0), seed=1).eval()
    load_training_state(tmp_path, {"head": head})
    assert torch.equal(head.weight, PartialFC(4, 9).weight)


def edit_each_rank(folder, change):
    for file in folder.glob("checkpoint_gpu_*"):
        saved = torch.load(file)
        change(saved)
        torch.save(saved, file)


def test_another_trainers_plain_values_are_named_when_they_are_not_returned(copy_of):
    folder = copy_of("torch_v2_sgd")
    edit_each_rank(folder, lambda saved: saved.update(best_accuracy=0.9, epoch=1.5))
    with pytest.warns(PyshardWarning, match="also holds 'epoch', 'best_accuracy'"):
        assert load_training_state(folder, {"head": PartialFC(8, 103)}) == {"global_step": 4}


@pytest.mark.parametrize("prefix", ["", "margin_softmax.", "loss.module.adaface."])
def test_a_margins_statistics_are_found_under_any_modules_name(copy_of, prefix):
    folder = copy_of("torch_v2_sgd")
    statistics = {f"{prefix}batch_mean": torch.tensor(7.0), f"{prefix}batch_std": torch.ones(1)}
    edit_each_rank(folder, lambda saved: saved["state_dict_softmax_fc"].update(statistics))
    head = PartialFC(8, 103, margin=AdaFace())
    load_training_state(folder, {"head": head})
    assert (head.margin.batch_mean.tolist(), head.margin.batch_std.tolist()) == ([7], [1])


def test_statistics_that_could_be_either_of_two_are_not_guessed(copy_of):
    folder = copy_of("torch_v2_sgd")
    statistics = {"a.batch_mean": torch.ones(1), "b.batch_mean": torch.zeros(1)}
    edit_each_rank(folder, lambda saved: saved["state_dict_softmax_fc"].update(statistics))
    head = PartialFC(8, 103, margin=AdaFace())
    with pytest.warns(PyshardWarning, match=r"left out: a\.batch_mean, b\.batch_mean"):
        load_training_state(folder, {"head": head})
    assert head.margin.batch_mean == 20


def test_an_object_that_gets_nothing_is_named(cases):
    state = {"head": PartialFC(8, 103), "sampler": ElasticBatchSampler(9, 3)}
    with pytest.warns(PyshardWarning, match=r"holds no state for 'sampler'\. That starts afresh\."):
        load_training_state(cases["torch_v2_sgd"].path, state)
    state = {"head": PartialFC(8, 101), "model": nn.Linear(2, 2)}
    with pytest.warns(PyshardWarning, match="head alone is loaded, and not 'model'"):
        load_training_state(cases["paddle3_dynamic"].path, state)
