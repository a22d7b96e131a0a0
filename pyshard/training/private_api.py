"""The private parts of torch, Lightning and Accelerate that training relies on. Each has a test."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.data.dataloader import _BaseDataLoaderIter

from pyshard.private_api import COMPILED_CHILD, callers

# torch: tensors, and subclasses of them


def norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    """Return each tensor's norm, in one call, which is quickest for many small tensors."""
    return list(torch._foreach_norm(tensors, order))


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


_CLIPPING_MODULES = ("torch.nn.utils.clip_grad", "accelerate.accelerator")


def calling_clippers() -> set[str]:
    """Return the names of torch's and Accelerate's clipping functions that are running."""
    return {frame.f_code.co_name for module, frame in callers() if module in _CLIPPING_MODULES}


def keep_gpu_busy(cycles: int) -> None:
    """Queue a kernel that spins for this many ticks of the GPU's clock."""
    torch.cuda._sleep(cycles)


def sparse_values(tensor: Tensor) -> Tensor:
    """Return a sparse tensor's values without a copy, even if it is not coalesced."""
    return tensor._values()


def tensor_without_storage(kind: Any, shape: Sequence[int], like: Tensor) -> Any:
    """Make an instance of a Tensor subclass that implements `__torch_dispatch__`."""
    return kind._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def no_torch_function() -> Any:
    """Return the `__torch_function__` that keeps torch from casting results to a subclass."""
    return torch._C._disabled_torch_function_impl


def subclasses_as_plain() -> Any:
    """Return a context manager in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def keep_out_of_pickles(tensor: Tensor, names: Sequence[str]) -> None:
    """Leave these attributes out when the tensor is pickled."""
    attributes = vars(tensor)
    attributes["__getstate__"] = partial(_without, attributes, (*names, "__getstate__"))


def _without(attributes: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


def map_instances(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """Copy an operator's arguments, with each instance of `kind` changed."""
    return tree_map_only(kind, change, tree)


class Argument(NamedTuple):
    name: str
    # Whether the operator writes to it, or returns a view of it.
    is_aliased: bool


def arguments_of(operator: Any) -> list[Argument]:
    return [Argument(each.name, bool(each.alias_info)) for each in operator._schema.arguments]


def overload_of(operator: Any) -> str:
    """Return an operator's overload, such as "Tensor" for `aten.add.Tensor`."""
    return str(operator._overloadname)


class AtenOperators(NamedTuple):
    """What `__torch_dispatch__` sees of optimizers, clipping, GradScaler and `Tensor.to`."""

    zero_all: Any
    multiply_all: Any
    divide_all: Any
    norm_of_each: Any
    check_and_unscale: Any
    to_copy: Any


def operators() -> AtenOperators:
    aten = torch.ops.aten
    return AtenOperators(
        zero_all=aten._foreach_zero_,
        multiply_all=aten._foreach_mul_,
        divide_all=aten._foreach_div_,
        norm_of_each=aten._foreach_norm,
        check_and_unscale=aten._amp_foreach_non_finite_check_and_unscale_,
        to_copy=aten._to_copy,
    )


# torch: modules and optimizers


def compiled_module(module: nn.Module) -> nn.Module | None:
    """Return the module that torch.compile has wrapped, if `module` is its wrapper."""
    return dict(module.named_children()).get(COMPILED_CHILD)


def keeps_statistics(layer: nn.Module) -> bool:
    """Whether it is a batch or instance norm, of any kind."""
    return isinstance(layer, _NormBase)


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has any forward or backward hooks of its own."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def add_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Register a hook on `state_dict`. torch's public method for this came with 2.5."""
    module._register_state_dict_hook(hook)


def state_metadata(state: Any) -> dict[str, dict[str, Any]]:
    """Return what each module has recorded in a state dict, such as its version."""
    return dict(getattr(state, "_metadata", {}))


def set_state_metadata(state: Any, metadata: Any) -> None:
    state._metadata = metadata


def step_without_hooks(kind: Any, optimizer: Any) -> None:
    """Call the `step` of an optimizer class, without the wrapper that runs torch's hooks."""
    inspect.unwrap(kind.step)(optimizer)


class _ForGradScalerAlone:
    """True for GradScaler alone. Lightning reads the same flag, and would refuse to clip."""

    def __get__(self, optimizer: Any, kind: Any = None) -> bool:
        if sys._getframe(1).f_globals.get("__name__") != "torch.amp.grad_scaler":
            return False
        # Accelerate holds its scheduler back unless its wrapper of `step` is called.
        is_watched = getattr(optimizer.step, "__module__", "") == "accelerate.optimizer"
        return not is_watched and bool(optimizer._is_on_gpu())


class TakesFoundInf:
    """A mixin by which an optimizer on a GPU takes GradScaler's `found_inf`, as fused ones do.

    GradScaler then calls `step` without waiting to see whether it should. The `grad_scale` that it
    hands over is applied at once, so that hooks and subclasses see unscaled gradients.
    """

    _step_supports_amp_scaling = _ForGradScalerAlone()

    def _take_grad_scale(self, scale: Tensor | None) -> None:
        if scale is not None:
            self._unscale(scale)

    # With no getter, so that torch's own step finds none.
    grad_scale = property(fset=_take_grad_scale, fdel=lambda self: None)

    def _is_on_gpu(self) -> bool:
        raise NotImplementedError

    def _unscale(self, scale: Tensor) -> None:
        raise NotImplementedError


# torch: activation checkpointing


def running_backward() -> int | None:
    """Return the number of the backward pass that this thread is working on, if any."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


class CheckpointCalls(NamedTuple):
    """Calls of `checkpoint`, each as an object that lives as long as its part of the graph."""

    # Those that are running their function for the first time, inside `repeated` if there is one.
    running: list[Any]
    # The innermost one that is running its function again.
    repeated: Any


def checkpoint_calls() -> CheckpointCalls:
    """Return the calls of `torch.utils.checkpoint.checkpoint` that the caller is inside."""
    running = []
    for module, frame in callers():
        if module == "torch.utils.checkpoint":
            function, variables = frame.f_code.co_name, frame.f_locals
            # With `use_reentrant`.
            if function == "forward" and "ctx" in variables:
                running.append(variables["ctx"])
            elif function == "backward":
                return CheckpointCalls(running, variables.get("ctx"))
            # Without it.
            elif "gen" in variables and "new_frame" in variables["gen"].gi_frame.f_locals:
                running.append(variables["gen"].gi_frame.f_locals["new_frame"])
            elif function == "unpack_hook":
                return CheckpointCalls(running, variables.get("frame"))
    return CheckpointCalls(running, None)


# torch: DCP, FSDP, DistributedDataParallel and DataLoader

# If a tensor has this attribute, DCP calls it to plan a save.
DCP_SAVE_HOOK = "__create_write_items__"
_DCP_MODULES = {f"torch.distributed.checkpoint.{name}" for name in ("planner_helpers", "staging")}


def is_called_by_dcp() -> bool:
    """Whether DCP is planning a save or a load, or copying the state for `async_save`."""
    return any(module in _DCP_MODULES for module, _ in callers())


def is_sharded_by_torch(tensor: Any) -> bool:
    """Whether it is a DTensor, or a view of the flat parameter of FSDP's first version."""
    base = getattr(tensor, "_base", None)
    return hasattr(tensor, "_local_tensor") or hasattr(base, "_is_flat_param")


def gloo_beside(group: Any) -> Any:
    """Connect a group's members over gloo, with its timeout. Only they need to call this.

    `new_group` would hang if they belonged to different numbers of other groups.
    """
    backend = group._get_backend(group._device_types[0])
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    timeout = getattr(options, "_timeout", dist.constants.default_pg_timeout)
    store = torch._C._distributed_c10d.PrefixStore(
        "pyshard", dist.distributed_c10d._get_process_group_store(group)
    )
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def hide_from_ddp(root: nn.Module, names: Iterable[str]) -> None:
    """Have DDP ignore these tensors. It heeds only the root module's list, of full names."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    vars(root)[attribute] = [*getattr(root, attribute, ()), *names]


def parameters_of_running_ddp() -> list[Tensor]:
    """Return the parameters that DDP averages, if its forward pass is under way."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    return [] if wrapper is None else list(wrapper._module_parameters)


def parameters_of_new_ddp() -> list[Tensor]:
    """Return the parameters that DDP is about to broadcast, if its constructor is running."""
    for module, frame in callers():
        if module == "torch.nn.parallel.distributed" and frame.f_code.co_name == "__init__":
            return list(getattr(frame.f_locals["self"], "_module_parameters", ()))
    return []


class LoaderProgress:
    """A DataLoader iterator's progress. It holds no iterator, which would keep workers alive."""

    def __init__(self, iterator: Any) -> None:
        self._attributes = vars(iterator)
        self.is_in_order = bool(self._attributes.get("_in_order", True))

    @property
    def delivered(self) -> int:
        """The number of batches handed on, which the workers may be well ahead of."""
        return int(self._attributes["_num_yielded"])


def calling_loader() -> LoaderProgress | None:
    """Return the progress of the DataLoader that is asking a sampler for a batch, if one is."""
    frames = (frame for _, frame in callers() if frame.f_code.co_name == "_next_index")
    iterator = next((frame.f_locals.get("self") for frame in frames), None)
    return LoaderProgress(iterator) if isinstance(iterator, _BaseDataLoaderIter) else None


# Lightning, Fabric and Accelerate

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
# The module and the name of each wrapper's class, and where it keeps what it wraps.
WRAPPERS = [
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
    ("lightning.fabric.wrappers", "_FabricModule", "module"),
    ("lightning.fabric.wrappers", "_FabricOptimizer", "optimizer"),
    ("lightning_fabric.wrappers", "_FabricModule", "module"),
    ("lightning_fabric.wrappers", "_FabricOptimizer", "optimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer", "optimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer", "optimizer"),
]


def is_lightning_imported() -> bool:
    return any(package in sys.modules for package in _LIGHTNING)


def _trainer_frames() -> Iterator[FrameType]:
    modules = [f"{package}.trainer.trainer" for package in _LIGHTNING]
    return (frame for module, frame in callers() if module in modules)


def calling_trainer() -> Any:
    """Return Lightning's Trainer, if the caller is inside one of its methods."""
    return next((frame.f_locals["self"] for frame in _trainer_frames()), None)


def is_trainer_saving() -> bool:
    return any(frame.f_code.co_name == "save_checkpoint" for frame in _trainer_frames())


def requested_checkpoint() -> Any:
    """Return the `ckpt_path` of the running `Trainer.fit`, as the user gave it."""
    fits = (frame for frame in _trainer_frames() if frame.f_code.co_name == "fit")
    return next((frame.f_locals["ckpt_path"] for frame in fits), None)


_RANK_0_SAVERS = {
    ("accelerate.accelerator", "save_state"): "accelerator.save_state",
    ("accelerate.accelerator", "save_model"): "accelerator.save_model",
    ("accelerate.accelerator", "save"): "accelerator.save",
    ("lightning.fabric.fabric", "save"): "fabric.save",
    ("lightning_fabric.fabric", "save"): "fabric.save",
}


def calling_saver() -> str | None:
    """Return the name of the running function, if it is one that saves only rank 0's state."""
    names = ((module, frame.f_code.co_name) for module, frame in callers())
    return next((_RANK_0_SAVERS[each] for each in names if each in _RANK_0_SAVERS), None)


def is_called_by_accelerates_loader() -> bool:
    return any(module == "accelerate.data_loader" for module, _ in callers())


def without_wrappers(value: Any) -> Any:
    """Return the wrapped object, so that a checkpoint does not depend on the wrappers."""
    if isinstance(value, DataParallel | DistributedDataParallel):
        return without_wrappers(value.module)
    if isinstance(value, nn.Module) and (inner := compiled_module(value)) is not None:
        return without_wrappers(inner)
    for module, name, attribute in WRAPPERS:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return without_wrappers(getattr(value, attribute))
    return value
