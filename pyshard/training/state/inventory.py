"""torch's objects in the dict that is passed to save or load."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyshard.head.base import own_shard
from pyshard.head.state.inventory import Inventory
from pyshard.training import dtensors
from pyshard.training.backend import faults_of
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.head import PartialFC, resumable_state
from pyshard.training.rng import capture_streams
from pyshard.training.state.trees import TREES
from pyshard.training.wrappers import without_wrappers


def device_of(*values: Any) -> torch.device:
    """The first accelerator that holds part of a module among `values`, or else the CPU."""
    modules = [value for value in values if isinstance(value, nn.Module)]
    for module in modules:
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            if not tensor.is_cpu and not tensor.is_meta:
                return tensor.device
    return torch.device("cpu")


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """In the order of the indices in its state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_sharded_by_torch(value: Any) -> bool:
    if isinstance(value, Optimizer):
        return any(map(dtensors.is_dtensor, parameters_of(value)))
    return isinstance(value, nn.Module) and dtensors.is_sharded(value)


class TorchInventory(Inventory):
    framework = "torch"
    trees = TREES
    _head_type = PartialFC
    _parameter_type = nn.Parameter
    _module_type = nn.Module
    _optimizer_type = Optimizer
    _scheduler_type = LRScheduler

    ranks: TorchCommunicator

    def __init__(self, state: Mapping[str, Any], group: Any) -> None:
        super().__init__(state, group)
        self.device = device_of(*self.heads.values(), *self.modules.values())
        self.ranks = self.ranks.on_device(self.device)

    def _without_wrappers(self, value: Any) -> Any:
        return without_wrappers(value)

    def _descendants(self, module: nn.Module) -> Iterable[tuple[str, Any]]:
        return list(module.named_modules(remove_duplicate=False))

    def _ranks_of(self, group: Any) -> TorchCommunicator:
        return TorchCommunicator.from_group(group)

    def check_for_saving(self) -> None:
        super().check_for_saving()
        # Every flag must be cleared before any error is raised, or the ranks would differ.
        with ExitStack() as reports:
            for head in self.heads.values():
                if (faults := faults_of(own_shard(head))) is not None:
                    reports.callback(faults.report, head.num_classes)

    def parameters_of(self, optimizer: Optimizer) -> list[Tensor]:
        return parameters_of(optimizer)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def optimizer_entry(self, optimizer: Optimizer, parameter: Tensor) -> Mapping[str, Any]:
        entry: dict[str, Any] = optimizer.state.get(parameter, {})
        return entry

    def head_entries(self, head: PartialFC) -> dict[str, Any]:
        return resumable_state(head)

    def random_streams(self) -> dict[str, Any]:
        return capture_streams(self.device)

    def gather_sharded(self) -> dict[str, Any]:
        """What FSDP2 has sharded."""
        gathered = {}
        for key, value in self.objects.items():
            if _is_sharded_by_torch(value):
                gathered[key] = dtensors.gathered(
                    self.state_of(key), is_wanted=self.ranks.rank == 0
                )
        return gathered
