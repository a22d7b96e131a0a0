"""Every use of what Python, torch and the other libraries do not promise to keep.

Each has a test that fails when it changes. Importing this module imports no framework.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn

# The child in which torch.compile keeps a module, and the one in which NNCF keeps its quantizers.
COMPILED_CHILD = "_orig_mod"
NNCF_HOOKS = "__nncf_hooks"
_NNCF_MODES = "nncf.torch.function_hook.hook_executor_mode"


def callers() -> Iterator[tuple[str, FrameType]]:
    """Each with its module's name, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


# torch: tensors, and subclasses of them


def norms(tensors: list["Tensor"], order: float) -> list["Tensor"]:
    """One call is the quickest way through many small tensors."""
    import torch

    return list(torch._foreach_norm(tensors, order))


def scale_all(tensors: list["Tensor"], factor: "Tensor") -> None:
    import torch

    torch._foreach_mul_(tensors, factor)


_CLIPPING_MODULES = ("torch.nn.utils.clip_grad", "accelerate.accelerator")


def calling_clippers() -> set[str]:
    """The functions of torch's and Accelerate's clipping that the caller is inside, by name."""
    return {frame.f_code.co_name for module, frame in callers() if module in _CLIPPING_MODULES}


def keep_gpu_busy(cycles: int) -> None:
    """Queue a kernel that spins for this many ticks of the GPU's clock."""
    import torch

    torch.cuda._sleep(cycles)


def sparse_values(tensor: "Tensor") -> "Tensor":
    """Its own memory, even if it is not coalesced."""
    return tensor._values()


def tensor_without_storage(kind: Any, shape: Sequence[int], like: "Tensor") -> Any:
    """An instance of a subclass of Tensor that implements `__torch_dispatch__`."""
    return kind._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def no_torch_function() -> Any:
    """As `__torch_function__`, it keeps torch from casting results to the subclass."""
    import torch

    return torch._C._disabled_torch_function_impl


def subclasses_as_plain() -> Any:
    """A context manager in which no subclass's `__torch_function__` is called."""
    import torch

    return torch._C.DisableTorchFunctionSubclass()


def keep_out_of_pickles(tensor: "Tensor", names: Sequence[str]) -> None:
    """torch pickles a tensor's attributes, and asks the instance, not its class, which they are."""
    attributes = vars(tensor)
    attributes["__getstate__"] = partial(_without, attributes, (*names, "__getstate__"))


def _without(attributes: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


def map_instances(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of an operator's arguments, with each instance of `kind` changed."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(kind, change, tree)


class Argument(NamedTuple):
    name: str
    # Whether the operator writes to it, or returns a view of it.
    is_aliased: bool


def arguments_of(operator: Any) -> list[Argument]:
    return [Argument(each.name, bool(each.alias_info)) for each in operator._schema.arguments]


def overload_of(operator: Any) -> str:
    """Such as "Tensor", for `aten.add.Tensor`."""
    return str(operator._overloadname)


class Operators(NamedTuple):
    """What `__torch_dispatch__` sees of optimizers, clipping, GradScaler and `Tensor.to`."""

    zero_all: Any
    multiply_all: Any
    divide_all: Any
    norm_of_each: Any
    check_and_unscale: Any
    to_copy: Any


def operators() -> Operators:
    import torch

    aten = torch.ops.aten
    return Operators(
        zero_all=aten._foreach_zero_,
        multiply_all=aten._foreach_mul_,
        divide_all=aten._foreach_div_,
        norm_of_each=aten._foreach_norm,
        check_and_unscale=aten._amp_foreach_non_finite_check_and_unscale_,
        to_copy=aten._to_copy,
    )


# torch: modules and optimizers


def compiled_module(module: "nn.Module") -> "nn.Module | None":
    """What torch.compile has wrapped, if `module` is its wrapper."""
    return dict(module.named_children()).get(COMPILED_CHILD)


def keeps_statistics(layer: "nn.Module") -> bool:
    """Whether it is a batch or instance norm, of any kind."""
    from torch.nn.modules.batchnorm import _NormBase

    return isinstance(layer, _NormBase)


def forward_pre_hooks(module: "nn.Module") -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def has_hooks(module: "nn.Module") -> bool:
    """Whether calling it would call any of its own."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def add_state_dict_hook(module: "nn.Module", hook: Callable[..., None]) -> None:
    """torch's public method for this came with 2.5."""
    module._register_state_dict_hook(hook)


def state_metadata(state: Any) -> dict[str, dict[str, Any]]:
    """What each module has recorded in a state dict, such as its version."""
    return dict(getattr(state, "_metadata", {}))


def set_state_metadata(state: Any, metadata: Any) -> None:
    state._metadata = metadata


def step_without_hooks(kind: Any, optimizer: Any) -> None:
    """The `step` of a torch optimizer class, without the wrapper that torch gives it."""
    inspect.unwrap(kind.step)(optimizer)


class _ForGradScalerAlone:
    """Lightning takes the same answer to mean that it may neither unscale nor clip, and raises."""

    def __get__(self, optimizer: Any, kind: Any = None) -> bool:
        if sys._getframe(1).f_globals.get("__name__") != "torch.amp.grad_scaler":
            return False
        # Accelerate holds its scheduler back unless its wrapper of `step` is called.
        is_watched = getattr(optimizer.step, "__module__", "") == "accelerate.optimizer"
        return not is_watched and bool(optimizer._is_on_gpu())


class TakesFoundInf:
    """For an optimizer that on a GPU takes GradScaler's `found_inf`, as the fused ones do.

    GradScaler then calls `step` without waiting to see whether it should. The `grad_scale` that it
    hands over is applied at once, so that hooks and subclasses see unscaled gradients.
    """

    _step_supports_amp_scaling = _ForGradScalerAlone()

    def _take_grad_scale(self, scale: "Tensor | None") -> None:
        if scale is not None:
            self._unscale(scale)

    # With no getter, so that torch's own step finds none.
    grad_scale = property(fset=_take_grad_scale, fdel=lambda self: None)

    def _is_on_gpu(self) -> bool:
        raise NotImplementedError

    def _unscale(self, scale: "Tensor") -> None:
        raise NotImplementedError


# torch: activation checkpointing


def running_backward() -> int | None:
    """A number for the backward pass that this thread is working on, if there is one."""
    import torch

    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


class CheckpointCalls(NamedTuple):
    """Each call of `checkpoint` is an object that lives as long as its part of the graph."""

    # Those that are running their function for the first time, inside `repeated` if there is one.
    running: list[Any]
    # The innermost one that is running its function again.
    repeated: Any


def checkpoint_calls() -> CheckpointCalls:
    """The calls of `torch.utils.checkpoint.checkpoint` that the caller is inside."""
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


def default_store() -> Any:
    """The key-value store that the default process group was set up through."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


def gloo_beside(group: Any) -> Any:
    """A gloo backend for a group's members, with its timeout. Only they need to call this.

    `new_group` would hang if they belonged to different numbers of other groups.
    """
    import torch
    import torch.distributed as dist

    backend = group._get_backend(group._device_types[0])
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    timeout = getattr(options, "_timeout", dist.constants.default_pg_timeout)
    store = torch._C._distributed_c10d.PrefixStore(
        "pyshard", dist.distributed_c10d._get_process_group_store(group)
    )
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def hide_from_ddp(root: "nn.Module", names: Iterable[str]) -> None:
    """DDP heeds only the root module's list, of full names."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    vars(root)[attribute] = [*getattr(root, attribute, ()), *names]


def parameters_of_running_ddp() -> list["Tensor"]:
    """Those that DDP averages, if its forward pass is under way."""
    from torch.nn.parallel import DistributedDataParallel

    wrapper = DistributedDataParallel._get_active_ddp_module()
    return [] if wrapper is None else list(wrapper._module_parameters)


def parameters_of_new_ddp() -> list["Tensor"]:
    """Those that DDP is about to overwrite with rank 0's, if the caller is in its constructor."""
    for module, frame in callers():
        if module == "torch.nn.parallel.distributed" and frame.f_code.co_name == "__init__":
            return list(getattr(frame.f_locals["self"], "_module_parameters", ()))
    return []


class LoaderProgress:
    """It holds the iterator's attributes, since the iterator would keep its workers alive."""

    def __init__(self, iterator: Any) -> None:
        self._attributes = vars(iterator)
        self.is_in_order = bool(self._attributes.get("_in_order", True))

    @property
    def delivered(self) -> int:
        """The batches that it has handed on, which its workers may be well ahead of."""
        return int(self._attributes["_num_yielded"])


def calling_loader() -> LoaderProgress | None:
    """The DataLoader iterator that is asking a sampler for a batch, if one is."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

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
    """Lightning's Trainer, if the caller is inside one of its methods."""
    return next((frame.f_locals["self"] for frame in _trainer_frames()), None)


def is_trainer_saving() -> bool:
    return any(frame.f_code.co_name == "save_checkpoint" for frame in _trainer_frames())


def requested_checkpoint() -> Any:
    """The `ckpt_path` of the `Trainer.fit` that the caller is inside, as the user gave it."""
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
    """The name of the function that the caller is inside, if it writes only rank 0's state."""
    names = ((module, frame.f_code.co_name) for module, frame in callers())
    return next((_RANK_0_SAVERS[each] for each in names if each in _RANK_0_SAVERS), None)


def is_called_by_accelerates_loader() -> bool:
    return any(module == "accelerate.data_loader" for module, _ in callers())


# Python


def before_thread_pools_close(call: Callable[[], None]) -> None:
    """At exit. `atexit` comes too late for that, since it waits for all threads first."""
    import concurrent.futures.thread  # noqa: F401 (the last to register is called first)
    import threading

    threading._register_atexit(call)  # type: ignore[attr-defined]


# Paddle, for resharding. The head's part is in paddle/private_api.py.


def mark_paddle_tensor_written(tensor: Any) -> None:
    """So that autograd notices a change that was made behind its back."""
    tensor._bump_inplace_version()


def paddle_place_guard(paddle: Any, place: Any) -> Any:
    """A context manager in which Paddle's operators run on that place."""
    return paddle.base.framework._dygraph_place_guard(place)


# NNCF


def _active_nncf_modes() -> list[Any]:
    """The function modes of the quantized forward passes that are under way."""
    if _NNCF_MODES not in sys.modules:
        return []
    stack = sys.modules["torch"].overrides._get_current_function_mode_stack()
    return [mode for mode in stack if isinstance(mode, sys.modules[_NNCF_MODES].FunctionHookMode)]


def is_nncf_tracing() -> bool:
    return any(mode.enabled for mode in _active_nncf_modes())


def is_recomputing_outside_nncf() -> bool:
    return running_backward() is not None and not _active_nncf_modes()


def nncf_tracing(*, enabled: bool) -> AbstractContextManager[None]:
    return _nncf_switched(enabled) if _NNCF_MODES in sys.modules else nullcontext()


@contextmanager
def _nncf_switched(enabled: bool) -> Iterator[None]:
    # NNCF's own context manager leaves the mode off after an exception.
    before = [(mode, mode.enabled) for mode in _active_nncf_modes()]
    for mode, _ in before:
        mode.enabled = enabled
    try:
        yield
    finally:
        for mode, was_enabled in before:
            mode.enabled = was_enabled


class NncfCall(NamedTuple):
    function: Any
    # What NNCF 3 calls it.
    name: str
    # The modules that were running, the outermost first.
    modules: list["nn.Module"]


def record_nncf_calls(model: "nn.Module", inputs: tuple[Any, ...]) -> list[NncfCall]:
    """Run a float model as NNCF would. The caller imports NNCF first."""
    modes = import_module(_NNCF_MODES)
    calls = []

    class Recorder(modes.FunctionHookMode):  # type: ignore[name-defined, misc]
        def execute_post_hooks(self, output: Any, op_meta: Any) -> Any:
            calls.append(NncfCall(op_meta.func, op_meta.op_name, list(self.module_call_stack)))
            return output

    with Recorder(model, modes.HookStorage()):
        model.forward(*inputs)
    return calls
