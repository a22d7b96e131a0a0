"""Paddle's objects in the dict that is passed to save or load."""

from collections.abc import Iterable, Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from pyshard.errors import ArgumentError
from pyshard.head.state.inventory import Inventory
from pyshard.paddle import private_api
from pyshard.paddle.communicator import PaddleCommunicator
from pyshard.paddle.head import PartialFC
from pyshard.paddle.ownership import CLASS_RANGE_KEY, is_class_range_key
from pyshard.paddle.state import optimizer_state, streams
from pyshard.paddle.state.trees import TREES


class PaddleInventory(Inventory):
    framework = "paddle"
    trees = TREES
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

    def _ranks_of(self, group: Any) -> PaddleCommunicator:
        return PaddleCommunicator.from_group(group)

    def parameters_of(self, optimizer: Optimizer) -> list[Tensor]:
        return [member.parameter for member in optimizer_state.members(optimizer)]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer_state.in_torch_form(optimizer, self.parameter_names(optimizer))

    def optimizer_entry(self, optimizer: Optimizer, parameter: Tensor) -> Mapping[str, Any]:
        return optimizer_state.entry_of(optimizer, optimizer_state.member_of(optimizer, parameter))

    def head_entries(self, head: PartialFC) -> dict[str, Any]:
        return {name: value for name, value in head.state_dict().items() if name != CLASS_RANGE_KEY}

    def random_streams(self) -> dict[str, Any]:
        return streams.capture()
