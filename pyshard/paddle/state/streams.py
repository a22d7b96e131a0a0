"""The random streams of Python, NumPy and Paddle, as one."""

from typing import Any

import numpy as np
import paddle

from pyshard.head import streams
from pyshard.paddle import private_api
from pyshard.paddle.backend import from_numpy


def capture() -> dict[str, Any]:
    """Paddle's is the generator of its current device."""
    _, seed, offset, engine = private_api.paddle_generator_states()[_ordinal()]
    # Paddle gives the seed unsigned, but takes it back only signed.
    words = np.array([seed, offset, *engine], np.uint64).view(np.int64)
    return streams.capture(from_numpy) | {"paddle": from_numpy(words)}


def restore(state: dict[str, Any]) -> None:
    streams.restore(state)
    seed, offset, *engine = state["paddle"].tolist()
    states, ordinal = private_api.paddle_generator_states(), _ordinal()
    states[ordinal] = (states[ordinal][0], seed, offset, engine)
    private_api.set_paddle_generator_states(states)


def _ordinal() -> int:
    return int(paddle.get_device().partition(":")[2] or 0)
