"""Every use of a private part of Paddle. Each has a test."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

import paddle

from pyshard.private_api import callers

Kind = TypeVar("Kind", bound=type)

# Tensors and layers


def paddle_parameter_type() -> Any:
    """Return Paddle's Parameter class, which had no public name in 3.0."""
    return paddle.base.framework.EagerParamBase


def paddle_autocast_dtype() -> str | None:
    """Return the dtype of `auto_cast`, or None outside it."""
    tracer = paddle.base.framework._dygraph_tracer()
    return None if tracer._amp_level == paddle.base.core.AmpLevel.O0 else str(tracer._amp_dtype)


def keep_from_paddle_amp(layer: Any) -> None:
    """Keep `amp.decorate` from casting a layer's parameters."""
    layer._cast_to_low_precision = False


def has_paddle_hooks(layer: Any) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def paddle_graph_break(kind: Kind) -> Kind:
    """Make `to_static` run a Layer class eagerly, unless it must make one whole graph."""
    marker = getattr(paddle.jit, "marker", None)
    if marker is not None and hasattr(marker, "force_dynamic"):
        marker.force_dynamic(kind)
        # After the break, it would trace each function that is called.
        untraced = import_module("paddle.jit.sot.utils").no_eval_frame
        kind.forward = wraps(kind.forward)(untraced(kind.forward))  # type: ignore[attr-defined]
    return kind


def without_paddle_wrappers(value: Any) -> Any:
    """Return what DataParallel, or fleet's `distributed_optimizer`, has wrapped."""
    if isinstance(value, paddle.DataParallel):
        return without_paddle_wrappers(value._layers)
    return value._inner_opt if type(value).__name__ == "HybridParallelOptimizer" else value


def connect_to_paddle_store() -> Any:
    """Open a connection of its own to the key-value store that `init_parallel_env` started."""
    address = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    host, port = address.split(",")[0].split(":")
    # With no workers to count, it does not wait for any.
    return paddle.base.core.TCPStore(host, int(port), False, 0)


def paddle_generator_states() -> list[tuple[Any, ...]]:
    """Return each generator's device, seed, offset and host engine, as plain values."""
    return [state.__getstate__() for state in paddle.get_rng_state()]


def set_paddle_generator_states(values: Sequence[tuple[Any, ...]]) -> None:
    kind, states = paddle.base.core.GeneratorState, []
    for each in values:
        states.append(kind.__new__(kind))
        states[-1].__setstate__(each)
    paddle.set_rng_state(states)


def inputs_of_paddle_grad() -> list[Any] | None:
    """Return the tensors whose gradients a running `paddle.grad` wants, if one is running."""
    for module, frame in callers():
        if (module, frame.f_code.co_name) == ("paddle.base.dygraph.base", "grad"):
            inputs = frame.f_locals["inputs"]
            return list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    return None


def is_in_paddle_recompute() -> bool:
    return any(module.startswith("paddle.distributed.fleet.recompute") for module, _ in callers())


def calling_paddle_clip() -> Any:
    """Return the `ClipGradBy...` that the caller is inside, if there is one."""
    frames = (frame for module, frame in callers() if module == "paddle.nn.clip")
    return next((frame.f_locals.get("self") for frame in frames), None)


class PaddleStateEntries:
    """Gives a Layer state entries, listed first, that are neither parameters nor buffers.

    An outer layer calls neither its children's `state_dict` nor their `set_state_dict`. To load, it
    makes a state dict, and calls `set_value` on each entry.
    """

    def _other_entries(self) -> dict[str, Any]:
        raise NotImplementedError

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        destination = OrderedDict() if destination is None else destination
        for name, tensor in self._other_entries().items():
            destination[structured_name_prefix + name] = tensor
        inherited = super()._state_dict_impl  # type: ignore[misc]
        return inherited(destination, include_sublayers, structured_name_prefix, *args, **kwargs)


class PaddleGradientReads:
    """Tells a Parameter when Paddle reads its gradient by another name than `grad`."""

    def _before_optimizer_reads(self) -> None:
        raise NotImplementedError

    def _before_clip_grad_norm_reads(self) -> None:
        raise NotImplementedError

    def _grad_ivar(self) -> Any:
        self._before_optimizer_reads()
        return super()._grad_ivar()  # type: ignore[misc]

    @property
    def grad_(self) -> Any:
        self._before_clip_grad_norm_reads()
        return super().grad_  # type: ignore[misc]


# Optimizers


def paddle_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Return the groups, each with `params` and `grad_clip`. A plain list is one group."""
    groups = optimizer._param_groups
    if groups and isinstance(groups[0], dict):
        return list(groups)
    return [{"params": groups, "grad_clip": optimizer._grad_clip}]


def _has_groups(optimizer: Any) -> bool:
    return isinstance(optimizer._param_groups[0], dict)


def paddle_setting(optimizer: Any, group: dict[str, Any], name: str) -> Any:
    """Return a setting by its argument's name, or Momentum's decay as "regularization_coeff"."""
    # With groups, the attributes hold the settings of whichever was stepped last.
    if _has_groups(optimizer) and name in (settings := optimizer._default_dict | group):
        return settings[name]
    return getattr(optimizer, f"_{name}", None)


def paddle_l2_coefficient(regularizer: Any) -> float:
    return float(regularizer._coeff)


def paddle_scheduler(optimizer: Any) -> Any:
    """Return the optimizer's scheduler, or None if its learning rate is a number."""
    return None if isinstance(optimizer._learning_rate, float) else optimizer._learning_rate


@contextmanager
def other_paddle_clips(optimizer: Any, clips: Sequence[Any]) -> Iterator[None]:
    """Replace each group's `grad_clip` by a callable or None, inside the context."""
    places = [(vars(optimizer), "_grad_clip")]
    if _has_groups(optimizer):
        places = [(group, "grad_clip") for group in optimizer._param_groups]
    before = [holder[name] for holder, name in places]
    for (holder, name), clip in zip(places, clips, strict=True):
        holder[name] = clip
    try:
        yield
    finally:
        for (holder, name), clip in zip(places, before, strict=True):
            holder[name] = clip


def paddle_overflow(optimizer: Any) -> bool | None:
    """Return whether GradScaler found an overflow, or None if no scaler steps this optimizer."""
    found = optimizer._get_auxiliary_var("found_inf")
    return None if found is None else bool(found)


def report_paddle_overflow(optimizer: Any) -> None:
    """Tell GradScaler of an overflow, so that it lowers its scale after the step."""
    optimizer._set_auxiliary_var("found_inf", True)


def paddle_accumulators(optimizer: Any, parameter: Any, *, create: bool = False) -> dict[str, Any]:
    """Return the optimizer's tensors for a parameter, such as "velocity" and "master_weight"."""
    # `set_state_dict` only holds what it is given, until the tensors are made.
    is_held = any(name.startswith(f"{parameter.name}_") for name in optimizer._accumulators_holder)
    if create or is_held:
        block = paddle.base.framework.default_main_program().global_block()
        optimizer._create_accumulators(block, [parameter])
    master = getattr(optimizer, "_master_weights", {}).get(parameter.name)
    found = {} if master is None else {"master_weight": master}
    owner = parameter if master is None else master
    prefix = "" if optimizer._name is None else f"{optimizer._name}_"
    for name, tensors in optimizer._accumulators.items():
        if owner.name in tensors:
            found[name.removeprefix(prefix)] = tensors[owner.name]
    return found
