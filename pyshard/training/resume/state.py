"""How `pyshard.resume` sees torch's tensors, modules and optimizers."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyshard.checkpoint.io import torch_tensors
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.tree import Global, Instance
from pyshard.errors import ArgumentTypeError, CheckpointError
from pyshard.head.base import own_shard
from pyshard.resume.codec import DEVICE, SIZE, TreeCodec
from pyshard.resume.state import TrainingState
from pyshard.training import dtensors
from pyshard.training.backend import faults_of
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.dtensors import is_dtensor
from pyshard.training.head import PartialFC, resumable_state
from pyshard.training.private_api import is_sharded_by_torch, without_wrappers
from pyshard.training.rng import capture_streams


def _torch_dtype(name: str) -> torch.dtype | None:
    # Not getattr, which would import whichever of torch's lazy modules a file names.
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


class _TorchCodec(TreeCodec):
    calls = TreeCodec.calls | {SIZE: torch.Size, DEVICE: torch.device}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def lazy(self, tensor: Tensor) -> LazyArray:
        return torch_tensors.lazy_array(tensor)

    def read_tensor(self, array: LazyArray, reader: Reader) -> Tensor:
        dtype = _torch_dtype(array.dtype.name)
        if dtype is None:
            raise CheckpointError(
                f"A stored tensor is {array.dtype.name}, which torch does not have."
            )
        tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
        self.read_into(array, tensor, reader)
        return tensor

    def read_into(self, array: LazyArray, out: Tensor, reader: Reader) -> None:
        torch_tensors.read_into(array, out, reader)

    def _own_to_inert(self, value: Any, name: str) -> Any:
        if is_dtensor(value):
            raise ArgumentTypeError(
                f"{name} is a DTensor, and only a module's or an optimizer's are gathered. Put "
                "that module into state, or call full_tensor() on every rank."
            )
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            return self.lazy(value)
        if type(value) is torch.Size:
            return Instance(SIZE, (tuple(value),))
        if type(value) is torch.dtype:
            return Global("torch", str(value).removeprefix("torch."))
        if type(value) is torch.device:
            return Instance(DEVICE, (str(value),))
        return None

    def _live_global(self, node: Global) -> Any:
        return (_torch_dtype(node.name) or node) if node.module == "torch" else node


CODEC = _TorchCodec()
materialise = CODEC.materialise
read_tensor = CODEC.read_tensor


def device_of(*values: Any) -> torch.device:
    """Return the first accelerator that holds part of a module among `values`, or the CPU."""
    modules = [value for value in values if isinstance(value, nn.Module)]
    for module in modules:
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            if not tensor.is_cpu and not tensor.is_meta:
                return tensor.device
    return torch.device("cpu")


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """Return an optimizer's parameters, in the order of the indices in its state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _holds_dtensors(value: Any) -> bool:
    if isinstance(value, Optimizer):
        return any(map(dtensors.is_dtensor, parameters_of(value)))
    return isinstance(value, nn.Module) and dtensors.is_sharded(value)


class TorchState(TrainingState):
    framework = "torch"
    codec = CODEC
    _head_type = PartialFC
    _parameter_type = nn.Parameter
    _module_type = nn.Module
    _optimizer_type = Optimizer
    _scheduler_type = LRScheduler

    comm: TorchCommunicator

    def __init__(self, state: Mapping[str, Any], group: Any) -> None:
        super().__init__(state, group)
        self.device = device_of(*self.heads.values(), *self.modules.values())
        self.comm = self.comm.on_device(self.device)

    def _without_wrappers(self, value: Any) -> Any:
        return without_wrappers(value)

    def _descendants(self, module: nn.Module) -> Iterable[tuple[str, Any]]:
        return list(module.named_modules(remove_duplicate=False))

    def _communicator(self, group: Any) -> TorchCommunicator:
        return TorchCommunicator.from_group(group)

    def _is_whole_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not is_sharded_by_torch(value)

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
        """Gather what FSDP2 has sharded."""
        gathered = {}
        for key, value in self.objects.items():
            if _holds_dtensors(value):
                gathered[key] = dtensors.gathered(self.state_of(key), is_wanted=self.comm.rank == 0)
        return gathered
