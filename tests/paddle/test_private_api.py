"""What we rely on in Paddle, where no test of the head or its optimizers would notice a change."""

import paddle

from pyshard import private_api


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
