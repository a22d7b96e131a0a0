import random

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

import pyshard
from pyshard import PyshardError, PyshardWarning
from pyshard.checkpoint.opening import open_reader
from pyshard.paddle import AdamW, Margin, Momentum, PartialFC
from pyshard.paddle import load_training_state as load
from pyshard.paddle import save_training_state as save
from tests.checkpoint.cases import NAMES, flip
from tests.notices import ANY, allow
from tests.paddle import runs
from tests.paddle.data import CLASSES, WIDTH
from tests.paddle.ranks import run_ranks
from tests.paddle.support import assert_close, batch, loss_scaler


def go_on(folder):
    fleet.init(is_collective=True)
    for kind in runs.OPTIONS:
        state = runs.whole(kind, seed=1)
        if kind == "AdamW":
            state["optimizer"] = fleet.distributed_optimizer(state["optimizer"])
        step = load(folder / kind, state)["step"]
        runs.train(state, range(step, step + 2))
        save(folder / kind, state | {"step": step + 2})


def test_a_run_goes_from_one_rank_to_two_and_back_also_under_fleet(tmp_path):
    for kind in runs.OPTIONS:
        state = runs.whole(kind)
        runs.train(state, range(3))
        save(tmp_path / kind, state | {"step": 3})
    run_ranks(2, go_on, tmp_path)
    for kind in runs.OPTIONS:
        state, unbroken = runs.whole(kind, seed=2), runs.whole(kind)
        assert pyshard.open_checkpoint(tmp_path / kind).partition.world_size == 2
        assert load(tmp_path / kind, state) == {"step": 5}
        assert_close(runs.train(state, range(5, 7)), runs.train(unbroken, range(7))[5:])
        for name, expected in runs.weights(unbroken).items():
            assert_close(runs.weights(state)[name], expected)


@pytest.mark.parametrize("package", [pyshard.paddle, paddle.optimizer], ids=["ours", "paddles"])
@pytest.mark.parametrize("kind", runs.OPTIONS)
def test_a_run_resumes_also_into_objects_that_have_trained(tmp_path, kind, package):
    saved, fresh, used = (runs.whole(kind, seed, package) for seed in range(3))
    runs.train(saved, range(3))
    runs.train(used, range(1))
    save(tmp_path, saved)
    expected = runs.train(saved, range(3, 6))
    for state in (fresh, used):
        assert load(tmp_path, state) == {}
        assert_close(runs.train(state, range(3, 6)), expected, 1e-6)


def test_loading_the_start_of_a_run_forgets_later_steps(tmp_path):
    state = runs.whole("AdamW")
    save(tmp_path, state)
    expected = runs.train(state, range(3))
    load(tmp_path, state)
    assert_close(runs.train(state, range(3)), expected, 1e-7)


def test_statistics_values_streams_a_scaler_and_a_set_rate_come_back(tmp_path):
    def build(scale):
        state = runs.head_alone("Momentum")
        return state | {"norm": nn.BatchNorm1D(WIDTH), "scaler": loss_scaler(scale)}

    def draws():
        return random.random(), np.random.random(), paddle.rand([1]).item()

    saved, state = build([64.0]), build([2.0])
    runs.train(saved, range(1))
    saved["norm"](batch()[0])
    saved["optimizer"].set_lr(0.5)
    values = {"counts": np.arange(3, dtype=np.uint16), "best": paddle.full([], 1.5, "bfloat16")}
    save(tmp_path, saved | values)
    expected = draws()
    loaded = load(tmp_path, state)
    assert draws() == expected
    assert (loaded["counts"].dtype, loaded["counts"].tolist()) == (np.uint16, [0, 1, 2])
    assert (loaded["best"].dtype, loaded["best"].item()) == (paddle.bfloat16, 1.5)
    assert_close(state["norm"]._mean, saved["norm"]._mean, 0)
    assert state["scaler"].state_dict()["scale"] == 64
    assert state["optimizer"].get_lr() == 0.5


class Counting(Margin):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", paddle.zeros([]))

    def forward(self, cosines, norms):
        self.calls += 1
        return cosines


def test_a_margins_buffers_and_another_dtype_of_centres(tmp_path):
    saved = PartialFC(WIDTH, CLASSES, margin=Counting(), dtype="bfloat16", seed=3)
    saved(*batch())
    save(tmp_path, {"head": saved})
    load(tmp_path, {"head": (head := PartialFC(WIDTH, CLASSES, margin=Counting()))})
    assert (head.margin.calls.item(), head.draw) == (1, 1)
    assert_close(head.weight, saved.weight, 0)


def test_master_weights_come_back(tmp_path):
    def build():
        net, head = nn.Linear(2, 2), PartialFC(WIDTH, CLASSES)
        net.to(dtype="bfloat16")
        optimizer = Momentum(parameters=[net.weight, head.weight], multi_precision=True)
        masters = pyshard.paddle.private_api.paddle_accumulators(optimizer, net.weight, create=True)
        return {"net": net, "head": head, "optimizer": optimizer}, masters["master_weight"]

    (saved, expected), (state, master) = build(), build()
    expected.fill_(1.001)
    save(tmp_path, saved)
    load(tmp_path, state)
    assert_close(master, expected, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: Momentum(0.001, 0.5, w, weight_decay=0.05), "momentum was 0.9 and is now 0.5"),
        (lambda w: AdamW(parameters=w), "of another kind"),
        (
            lambda w: Momentum(paddle.optimizer.lr.StepDecay(1.0, 1), 0.9, w),
            "had no such scheduler",
        ),
    ],
)
def test_another_optimizer_is_warned_of(tmp_path, change, message):
    state = runs.head_alone("Momentum")
    runs.train(state, range(1))
    save(tmp_path, state)
    with pytest.warns(PyshardWarning) as record:
        load(tmp_path, state | {"optimizer": change(state["head"].parameters())}, strict=False)
    assert any(message in str(each.message) for each in record)


def test_what_does_not_fit_or_is_damaged_is_refused(tmp_path):
    state = runs.whole("Momentum")
    assert load(tmp_path / "none", state, missing_ok=True) is None
    with pytest.raises(PyshardError, match="trains a head that is not in state"):
        save(tmp_path, state | {"model": runs.Model()})
    with pytest.raises(PyshardError, match="not a wrapper or a state dict"):
        save(tmp_path, state | {"optimizer": state["optimizer"].state_dict()})
    save(tmp_path, {"model": state["model"]})
    with pytest.raises(PyshardError, match="has 101 classes"):
        load(tmp_path, {"model": runs.Model(num_classes=100)})
    state["model"].net = nn.Linear(WIDTH, 3)
    with pytest.raises(PyshardError, match=r"net\.weight has shape"):
        load(tmp_path, {"model": state["model"]})
    flip(next(tmp_path.glob("head0*")), state["model"].head.weight.numpy())
    with pytest.raises(PyshardError, match="checksum"):
        load(tmp_path, {"model": runs.Model()})


@allow(ANY)
@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("paddle", "plsc"))])
def test_the_heads_of_paddles_trainers_are_read(cases, name):
    expected = cases[name].expected
    head = PartialFC(*expected["weight"].shape[::-1])
    optimizer = (AdamW if "exp_avg" in expected else Momentum)(parameters=head.parameters())
    load(cases[name].path, {"head": head, "optimizer": optimizer}, momentum_scale=1, strict=False)
    assert_close(head.weight, expected.get("master_weight", expected["weight"]), 0)
    for stored, own in (("momentum", "momentum_buffer"), ("exp_avg_sq", "exp_avg_sq")):
        if stored in expected:
            assert_close(optimizer.state_dict()[f"pyshard_head0.{own}"], expected[stored], 0)


def layer_for(arrays, is_by_path):
    """With an entry for each array: under its key, or under another path with that as its name."""
    root = nn.Layer()
    for number, (key, array) in enumerate(arrays.items()):
        *path, leaf = key.split(".") if is_by_path else [f"p{number}"]
        owner = root
        for step in path:
            owner = getattr(owner, step, None) or owner.add_sublayer(step, nn.Layer())
        with paddle.utils.unique_name.guard():
            name = paddle.ParamAttr(None if is_by_path else key)
            owner.add_parameter(leaf, owner.create_parameter(list(array.shape), name))
    return root


@pytest.mark.parametrize("name", ["plsc_paddle2_momentum", "paddle3_dynamic"])
def test_their_backbones_are_loaded_if_they_fit_and_refused_if_not(cases, name):
    source = cases[name].open()
    stored, head = source.model_state, PartialFC(source.embedding_size, source.num_classes)
    layer = layer_for(stored, is_by_path=name.startswith("plsc"))
    load(source, {"head": head, "model": layer})
    for parameter, expected in zip(layer.parameters(), stored.values(), strict=True):
        assert_close(parameter, expected, 0)
    with pytest.raises(pyshard.PyshardError, match="no state that fits 'model'"):
        load(source, {"head": head, "model": nn.Linear(2, 2)})


@allow(ANY)
def test_a_saved_run_is_a_checkpoint_like_any_other(tmp_path):
    state = runs.whole("Momentum")
    runs.train(state, range(2))
    save(tmp_path / "run", state)
    optimizer = open_reader(tmp_path / "run").contents.role("optimizer")
    names = ["model.net.weight", "model.net.bias", "model.head.weight"]
    assert [group["param_names"] for group in optimizer["param_groups"]] == [names]
    for format in ("pyshard", "plsc", "arcface-torch"):
        pyshard.convert(tmp_path / "run", tmp_path / format, format=format, world_size=4)
        centres = pyshard.open_checkpoint(tmp_path / format).read("weight")
        assert_close(centres, runs.weights(state)["centres"], 0)
    load(tmp_path / "pyshard", resharded := runs.whole("Momentum", seed=1))
    assert runs.train(resharded, range(2, 4)) == runs.train(state, range(2, 4))
