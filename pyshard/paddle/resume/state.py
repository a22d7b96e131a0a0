"""How `pyshard.resume` sees Paddle's layers, optimizers and random streams."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from pyshard.errors import ArgumentError
from pyshard.paddle import private_api
from pyshard.paddle.backend import from_numpy
from pyshard.paddle.communicator import PaddleCommunicator
from pyshard.paddle.head import PartialFC
from pyshard.paddle.ownership import CLASS_RANGE_KEY, is_class_range_key
from pyshard.paddle.resume import optimizers
from pyshard.paddle.resume.codec import CODEC
from pyshard.resume import random_streams
from pyshard.resume.state import TrainingState


def _capture_streams() -> dict[str, Any]:
    """Return the random streams of Python, NumPy and Paddle's current device."""
    _, seed, offset, engine = private_api.paddle_generator_states()[_ordinal()]
    # Paddle gives the seed unsigned, but takes it back only signed.
    words = np.array([seed, offset, *engine], np.uint64).view(np.int64)
    return random_streams.capture(from_numpy) | {"paddle": from_numpy(words)}


def restore_streams(state: dict[str, Any]) -> None:
    random_streams.restore(state)
    seed, offset, *engine = state["paddle"].tolist()
    states, ordinal = private_api.paddle_generator_states(), _ordinal()
    states[ordinal] = (states[ordinal][0], seed, offset, engine)
    private_api.set_paddle_generator_states(states)


def _ordinal() -> int:
    return int(paddle.get_device().partition(":")[2] or 0)


class PaddleState(TrainingState):
    framework = "paddle"
    codec = CODEC
    _head_type = PartialFC
    _parameter_type = private_api.paddle_parameter_type()
    _module_type = nn.Layer
    _optimizer_type = Optimizer
    _scheduler_type = LRScheduler

    def _without_wrappers(self, value: Any) -> Any:
        return private_api.without_paddle_wrappers(value)

    def check(self) -> None:
        super().check()
        known = self.modules | self.optimizers
        others = {key: self.state_of(key) for key in self.objects if key not in known}
        for key, value in (others | self.values).items():
            if isinstance(value, Mapping) and any(map(is_class_range_key, value)):
                raise ArgumentError(
                    f"state[{key!r}] holds one rank's part of a head or of its optimizer, which "
                    "cannot be resharded there. Put the head and the optimizer themselves into "
                    "state, not a wrapper or a state dict."
                )

    def _descendants(self, module: nn.Layer) -> Iterable[tuple[str, Any]]:
        return list(module.named_sublayers(remove_duplicate=False))

    def _communicator(self, group: Any) -> PaddleCommunicator:
        return PaddleCommunicator.from_group(group)

    def parameters_of(self, optimizer: Optimizer) -> list[Tensor]:
        return [member.parameter for member in optimizers.members(optimizer)]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizers.in_torch_form(optimizer, self.parameter_names(optimizer))

    def optimizer_entry(self, optimizer: Optimizer, parameter: Tensor) -> Mapping[str, Any]:
        return optimizers.entry_of(optimizer, optimizers.member_of(optimizer, parameter))

    def head_entries(self, head: PartialFC) -> dict[str, Any]:
        return {name: value for name, value in head.state_dict().items() if name != CLASS_RANGE_KEY}

    def random_streams(self) -> dict[str, Any]:
        return _capture_streams()
