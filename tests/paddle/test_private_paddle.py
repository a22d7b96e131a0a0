"""What the head in Paddle relies on, though Paddle does not promise it."""

import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.distributed.fleet.utils import recompute

from pyshard.paddle import private_api
from tests.paddle.ranks import run_ranks
from tests.paddle.support import loss_scaler


def test_a_layers_parameters_are_of_the_type_that_we_subclass():
    assert type(nn.Linear(1, 1).weight) is private_api.paddle_parameter_type()


def test_a_layer_can_be_kept_from_being_cast():
    kept, cast = nn.Linear(1, 1), nn.Linear(1, 1)
    private_api.keep_from_paddle_amp(kept)
    amp_initialize([kept, cast], "bfloat16", None)
    assert (kept.weight.dtype, cast.weight.dtype) == (paddle.float32, paddle.bfloat16)


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="to_static cannot be told to leave it out")
def test_a_graph_break_runs_on_real_tensors():
    seen = []

    class Watcher(nn.Layer):
        def forward(self, x):
            seen.append(x.data_ptr())
            return x

    model = nn.Sequential(private_api.paddle_graph_break(Watcher)())
    inputs = paddle.ones([1])
    paddle.jit.to_static(model, full_graph=False)(inputs)
    assert seen == [inputs.data_ptr()]


@pytest.mark.filterwarnings("ignore:The program will return to single-card")
@pytest.mark.parametrize("kind", ["pre", "post"])
def test_both_kinds_of_hook_are_seen(kind):
    layer = nn.Identity()
    assert not private_api.has_paddle_hooks(layer)
    getattr(layer, f"register_forward_{kind}_hook")(print)
    assert private_api.has_paddle_hooks(layer)


def test_data_parallel_is_unwrapped():
    layer = nn.Linear(1, 1)
    assert private_api.without_paddle_wrappers(paddle.DataParallel(layer)) is layer


def test_a_generator_goes_back_to_a_state_of_plain_values():
    paddle.seed(1)
    states, expected = private_api.paddle_generator_states(), paddle.rand([3]).tolist()
    private_api.set_paddle_generator_states(states)
    assert paddle.rand([3]).tolist() == expected


def test_paddle_grad_and_recompute_are_found_among_the_callers():
    x, found = paddle.to_tensor([1.0], stop_gradient=False), []

    def double(x):
        found.append(private_api.is_in_paddle_recompute())
        return 2 * x

    recompute(double, x, preserve_rng_state=False)
    y = double(x)
    y.register_hook(lambda _: found.append(private_api.inputs_of_paddle_grad()))
    paddle.grad(3 * y, x, retain_graph=True)
    (3 * y).backward()
    assert found == [True, False, [x], None]


def test_the_clip_that_asks_a_parameter_is_found():
    clip, found = nn.ClipGradByNorm(1), []

    class Asked:
        @property
        def need_clip(self):
            found.append(private_api.calling_paddle_clip())
            return False

    clip([(Asked(), paddle.ones([1]))])
    assert found == [clip]
    assert private_api.calling_paddle_clip() is None


def test_each_groups_settings_are_found_also_after_a_step():
    layer, scheduler = nn.Linear(1, 1), paddle.optimizer.lr.StepDecay(0.1, 1)
    given = [{"params": [layer.weight]}, {"params": [layer.bias], "momentum": 0.5}]
    optimizer = paddle.optimizer.Momentum(scheduler, 0.9, given)
    layer(paddle.ones([1])).backward()
    optimizer.step()
    groups = private_api.paddle_groups(optimizer)
    assert [private_api.paddle_setting(optimizer, g, "momentum") for g in groups] == [0.9, 0.5]
    assert private_api.paddle_scheduler(optimizer) is scheduler
    assert private_api.paddle_l2_coefficient(paddle.regularizer.L2Decay(0.25)) == 0.25


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_step_calls_the_clip_that_stands_in(is_grouped):
    layer, calls = nn.Linear(1, 1), []
    parameters = [{"params": layer.parameters()}] if is_grouped else layer.parameters()
    optimizer = paddle.optimizer.Momentum(parameters=parameters)
    layer(paddle.ones([1])).backward()
    with private_api.other_paddle_clips(optimizer, [lambda pairs: calls.append(len(pairs)) or []]):
        optimizer.step()
    optimizer.step()
    assert calls == [2]


def test_a_scaler_hears_of_an_overflow_from_the_step():
    found = []

    class Overflowing(paddle.optimizer.SGD):
        def step(self):
            found.append(private_api.paddle_overflow(self))
            private_api.report_paddle_overflow(self)

    optimizer, scaler = Overflowing(parameters=nn.Linear(1, 1).parameters()), loss_scaler(8.0)
    optimizer.step()
    scaler.step(optimizer)
    scaler.update()
    assert (found, scaler.state_dict()["scale"]) == ([None, False], 4)


def test_the_dtype_of_auto_cast_is_found(monkeypatch):
    assert private_api.paddle_autocast_dtype() is None
    # This is what `auto_cast` sets, but not on the host.
    tracer = paddle.base.framework._dygraph_tracer()
    monkeypatch.setattr(tracer, "_amp_level", paddle.base.core.AmpLevel.O1)
    monkeypatch.setattr(tracer, "_amp_dtype", "bfloat16")
    assert private_api.paddle_autocast_dtype() == "bfloat16"
    with paddle.amp.auto_cast(enable=False):
        assert private_api.paddle_autocast_dtype() is None


def test_state_that_an_optimizer_only_holds_so_far_is_found():
    def build():
        with paddle.utils.unique_name.guard():
            weight = paddle.nn.Linear(1, 1).weight
        return weight, paddle.optimizer.Momentum(parameters=[weight], name="named")

    (weight, stepped), (other, loaded) = build(), build()
    with paddle.utils.unique_name.guard():
        (3 * weight).sum().backward()
        stepped.step()
    assert private_api.paddle_accumulators(loaded, other) == {}
    with paddle.utils.unique_name.guard():
        loaded.set_state_dict(stepped.state_dict())
        assert private_api.paddle_accumulators(loaded, other)["velocity"].item() == 3


def pass_a_note():
    if paddle.distributed.get_rank() == 0:
        paddle.base.core.create_or_get_global_tcp_store().set("note", b"\0\xff")
    return private_api.connect_to_paddle_store().get("note")


def test_a_second_connection_reaches_the_jobs_store():
    assert run_ranks(2, pass_a_note) == [b"\0\xff"] * 2
