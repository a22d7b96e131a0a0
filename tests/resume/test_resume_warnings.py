"""What differs from the saved run is said, and nothing starts afresh unless that is allowed."""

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
    PyshardError,
    PyshardWarning,
    load_training_state,
    optim,
    save_training_state,
)
from tests.checkpoint.cases import said
from tests.notices import allow
from tests.ranks import run_ranks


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
        load_training_state(tmp_path, {"head": PartialFC(4, 9, **options)}, strict=False)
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


@allow("nothing that fits the head's margin")
def test_statistics_that_could_be_either_of_two_are_not_guessed(copy_of):
    folder = copy_of("torch_v2_sgd")
    statistics = {"a.batch_mean": torch.ones(1), "b.batch_mean": torch.zeros(1)}
    edit_each_rank(folder, lambda saved: saved["state_dict_softmax_fc"].update(statistics))
    head = PartialFC(8, 103, margin=AdaFace())
    with pytest.warns(PyshardWarning, match=r"left out: a\.batch_mean, b\.batch_mean"):
        load_training_state(folder, {"head": head}, strict=False)
    assert head.margin.batch_mean == 20


def trained(kind=optim.SGD, margin=None, width=8):
    torch.manual_seed(0)
    head, backbone = PartialFC(8, 30, margin=margin), nn.Linear(4, 8)
    scale = nn.Parameter(torch.ones(width))
    options = {"momentum": 0.9} if kind is optim.SGD else {}
    optimizer = kind([*backbone.parameters(), scale, head.weight], lr=0.1, **options)
    return {"backbone": backbone, "head": head, "scale": scale, "optimizer": optimizer}


@pytest.fixture
def saved(tmp_path):
    state = trained()
    state["head"](state["backbone"](torch.ones(2, 4)) * state["scale"], torch.arange(2)).backward()
    state["optimizer"].step()
    save_training_state(tmp_path, state)
    return state


def with_head_alone_in(kind, **options):
    state = trained()
    return state | {
        "optimizer": kind([state["head"].weight, nn.Parameter(torch.ones(1))], **options)
    }


AFRESH = {
    "fits 'neck'": lambda: trained() | {"neck": nn.Linear(2, 2)},
    "fits 'sampler'": lambda: trained() | {"sampler": ElasticBatchSampler(9, 3)},
    "fits 'shift'": lambda: trained() | {"shift": nn.Parameter(torch.ones(8))},
    "fits 'scale'": lambda: trained(width=3),
    "another kind, so this AdamW": lambda: trained(optim.AdamW),
    "1 parameters besides heads": lambda: with_head_alone_in(optim.SGD, momentum=0.9),
    "margin.batch_mean": lambda: trained(margin=AdaFace()),
}


@allow("not set up as it was")
@pytest.mark.parametrize("reason", AFRESH)
def test_nothing_starts_afresh_until_that_is_allowed(tmp_path, saved, reason):
    state = AFRESH[reason]()
    with pytest.raises(PyshardError, match=f"{reason}.*strict=False"):
        load_training_state(tmp_path, state)
    assert torch.equal(state["head"].weight, PartialFC(8, 30).weight)
    with pytest.warns(PyshardWarning) as record:
        load_training_state(tmp_path, state, strict=False)
    assert reason in said(record)
    assert torch.equal(state["head"].weight, saved["head"].weight)


def test_a_bare_parameter_is_restored_in_place(tmp_path, saved):
    load_training_state(tmp_path, state := trained())
    assert torch.equal(state["scale"], saved["scale"])
    assert not torch.equal(state["scale"], torch.ones(8))


def test_so_is_one_in_a_list_but_a_module_there_is_refused(tmp_path):
    def state(value):
        return {"head": PartialFC(4, 9), "more": [{"a": nn.Parameter(torch.tensor(value))}]}

    save_training_state(tmp_path, state(2.0))
    load_training_state(tmp_path, live := state(0.0))
    assert live["more"][0]["a"] == 2
    with pytest.raises(PyshardError, match=r"more\.0 in a list"):
        load_training_state(tmp_path, live | {"more": [nn.Linear(1, 1)]})


def two_layers(order, name="optimizer"):
    torch.manual_seed(0)
    head, backbone = PartialFC(8, 30), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    parameters = [each for index in order for each in backbone[index].parameters()]
    optimizer = optim.SGD([*parameters, head.weight], lr=0.1, momentum=0.9)
    return {"backbone": backbone, "head": head, name: optimizer}


def save_after_a_step(path, state):
    state["head"](state["backbone"](torch.randn(2, 8)), torch.arange(2)).backward()
    state["optimizer"].step()
    save_training_state(path, state)


@pytest.mark.parametrize("name", ["optimizer", "renamed"])
def test_momentum_follows_its_parameter_into_an_optimizer_of_another_order(tmp_path, name):
    save_after_a_step(tmp_path, old := two_layers([0, 1]))
    load_training_state(tmp_path, new := two_layers([1, 0], name))
    pairs = zip(old["backbone"].parameters(), new["backbone"].parameters(), strict=True)
    for before, after in pairs:
        expected = old["optimizer"].state[before]["momentum_buffer"]
        assert torch.equal(new[name].state[after]["momentum_buffer"], expected)


def test_a_new_optimizer_does_not_take_anothers_state(tmp_path):
    save_after_a_step(tmp_path, two_layers([0]))
    state = two_layers([0])
    state["second"] = torch.optim.SGD(state["backbone"][1].parameters(), momentum=0.9)
    with pytest.raises(PyshardError, match="fits 'second'"):
        load_training_state(tmp_path, state)


def test_the_backbones_momentum_is_not_dropped_for_an_optimizer_of_the_head_alone(tmp_path):
    save_after_a_step(tmp_path, two_layers([0, 1]))
    with pytest.raises(PyshardError, match="trains only heads"):
        load_training_state(tmp_path, two_layers([]))


def test_a_scheduler_of_another_kind_and_a_scaler_that_was_off_are_refused(tmp_path):
    state, kinds = trained(), torch.optim.lr_scheduler
    state["scheduler"] = kinds.StepLR(state["optimizer"], 5)
    state["scaler"] = torch.amp.GradScaler("cpu", enabled=False)
    save_training_state(tmp_path, state)
    state["scheduler"] = kinds.CosineAnnealingLR(state["optimizer"], 5)
    state["scaler"] = torch.amp.GradScaler("cpu")
    with pytest.raises(PyshardError, match="fits 'scheduler', 'scaler'"):
        load_training_state(tmp_path, state)


def save_an_average_of_the_centres(path):
    head = PartialFC(4, 10)
    save_training_state(path, {"head": head, "shared": torch.ones_like(head.weight)})
    with pytest.raises(PyshardError, match=r"average\.weight in state.*register_class_buffer"):
        save_training_state(path, {"head": head, "average": {"weight": head.weight.detach()}})


def test_a_copy_of_each_ranks_centres_outside_the_head_is_refused(tmp_path):
    run_ranks(2, save_an_average_of_the_centres, tmp_path)


def test_what_has_no_state_needs_none(tmp_path, saved):
    state = trained() | {"act": nn.ReLU(), "scaler": torch.amp.GradScaler("cpu", enabled=False)}
    load_training_state(tmp_path, state)
    assert torch.equal(state["head"].weight, saved["head"].weight)


def test_another_trainers_run_must_fill_the_state_too(cases):
    state = {"head": PartialFC(8, 101), "model": nn.Linear(2, 2)}
    with pytest.raises(PyshardError, match="head alone is loaded, and not 'model'"):
        load_training_state(cases["paddle3_dynamic"].path, state)
    case = cases["unicom"]
    head = PartialFC(case.info["dim"], case.info["num_classes"])
    state = {"head": head, "optimizer": optim.SGD([head.weight], momentum=0.9)}
    with pytest.raises(PyshardError, match="no momentum for the head"):
        load_training_state(case.path, state)


def test_a_resumed_run_does_not_drop_a_class_buffer_until_that_is_allowed(tmp_path):
    state = trained()
    state["head"].register_class_buffer("seen", torch.arange(30))
    save_training_state(tmp_path, state)
    with pytest.raises(PyshardError, match=r"left out: seen.*strict=False"):
        load_training_state(tmp_path, trained())
    with pytest.warns(PyshardWarning, match="left out: seen"):
        load_training_state(tmp_path, trained(), strict=False)
    with pytest.warns(PyshardWarning, match="left out: seen"):
        load_training_state(tmp_path, {"head": PartialFC(8, 30)})
