"""Carries NNCF 2's quantizers, as OTX 1.x saved them, into NNCF 3, which has no converter.

The arithmetic is the same, and the names are not. NNCF 2 calls an operation
`Net/ModuleList[layers]/Block[0]/__add___0`. What NNCF 3 calls it depends on the order of the calls,
so a forward pass is recorded.
"""

import inspect
import re
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from pyshard.checkpoint.backbones.matching import is_nncf_key, plain_names
from pyshard.checkpoint.io.arrays import InMemory, LazyArray
from pyshard.errors import WeightsError, listed
from pyshard.models.loading import float_part
from pyshard.models.quantization.private_api import record_nncf_calls
from pyshard.private_api import NNCF_HOOKS

# NNCF 3's names of the calls that a module makes to one function, by NNCF 2's names of both.
Calls = dict[tuple[str, str], list[str]]

_CLASSES = {"symmetric": "SymmetricQuantizer", "asymmetric": "AsymmetricQuantizer"}
_TENSORS = ("_num_bits", "enabled", "scale", "signed_tensor", "input_low", "input_range")
# What torch shows a function mode for each of Python's operators.
_OPERATORS = {
    "add": "__add__",
    "add_": "__iadd__",
    "sub": "__sub__",
    "sub_": "__isub__",
    "mul": "__mul__",
    "mul_": "__imul__",
    "div": "__truediv__",
    "div_": "__itruediv__",
    "matmul": "__matmul__",
}


def _record_calls(model: nn.Module, inputs: tuple[Any, ...]) -> Calls:
    with torch.no_grad():
        recorded = record_nncf_calls(model, inputs)
    calls: Calls = {}
    for call in recorded:
        function = call.function.__name__
        if call.function is getattr(torch.Tensor, function, None):
            function = _OPERATORS.get(function, function)
        calls.setdefault((_path(call.modules), function), []).append(call.name)
    return calls


def _path(stack: list[nn.Module]) -> str:
    """Return a module's path as NNCF 2 spells it, with the containers that are never called."""
    parts = []
    for parent, child in pairwise(stack):
        parts += [name for name, module in parent.named_modules() if module is child]
    return ".".join(filter(None, parts))


def _parse(node: str) -> tuple[str, str, int]:
    """Split NNCF 2's name into the module's path, the function and the call's number."""
    scope, _, call = node.rpartition("/")
    function, _, number = call.rpartition("_")
    return ".".join(re.findall(r"\[([^\]]*)\]", scope)), function, int(number)


def _operation(node: str, calls: Calls, arguments: list[str]) -> str | None:
    path, function, number = _parse(node)
    if function == "nncf_model_input":
        names = arguments
    else:
        # `x.add(y)` looks like `x + y` here, and `relu(x, inplace=True)` unlike `relu_(x)`.
        spellings = function, _OPERATORS.get(function), function.removesuffix("_")
        names = next((calls[path, s] for s in spellings if s and (path, s) in calls), [])
    return names[number] if number < len(names) else None


def _locate(
    target: dict[str, Any], owners: list[str], calls: Calls, arguments: list[str]
) -> tuple[str | None, str | None]:
    """Return a quantizer's name in the file, and the name of its hook in NNCF 3."""
    node, kind = target["target_node_name"], target["target_type"]["name"]
    if kind == "OPERATION_WITH_WEIGHTS":
        path = _parse(node)[0]
        owner = next((o for o in owners if o.startswith(f"{path}.pre_ops.")), None)
        return owner, f"post_hooks.{path.replace('.', ':')}:weight__0.0"
    is_input = kind == "OPERATOR_PRE_HOOK"
    port = target["input_port_id"]
    label = f"{node}|INPUT{port}" if is_input else f"{node}|OUTPUT"
    # A quantizer with a unified scale is named after all of its places.
    places = {o: o.partition("external_quantizers.")[2].split(";") for o in owners}
    owner = next((o for o in owners if label in places[o]), None)
    if (operation := _operation(node, calls, arguments)) is None:
        return owner, None
    return owner, f"pre_hooks.{operation}__{port}.0" if is_input else f"post_hooks.{operation}__0.0"


def _range_with_exact_zero(start: LazyArray, width: LazyArray, spec: Any) -> dict[str, LazyArray]:
    """Compute the range that NNCF 2 really used, which NNCF 3 then leaves as it is.

    Both widen a range until zero falls on a level, but they can choose different levels.
    """
    levels = 2 ** (spec["num_bits"] - bool(spec["half_range"])) - bool(spec["narrow_range"])
    last, stored = levels - 1, start.load().astype(np.float64)
    low, high = np.minimum(stored, 0), np.maximum(stored + np.abs(width.load()) + 1e-16, 0)
    zero = np.round(-low * levels / (high - low))
    inner = zero.clip(1, last - 1)
    # With zero at either end, the range was not widened.
    step = np.where(
        zero == inner, np.maximum(-low / inner, high / (last - inner)), (high - low) / last
    )
    zero = np.where(zero == inner, zero, np.round(-low / step))
    return {
        "input_low": InMemory((-zero * step).astype(start.dtype)),
        "input_range": InMemory((last * step).astype(width.dtype)),
    }


def upgrade(
    model: nn.Module, inputs: tuple[Any, ...], compression: Any, state: dict[str, Any], name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return NNCF 3's config and state dict. A malformed state raises LookupError or TypeError."""
    if others := [kind for kind in compression["builder_state"] if kind != "quantization"]:
        raise WeightsError(
            f"{name} was compressed with {listed(others)}, and only quantization can be restored."
        )
    points = compression["builder_state"]["quantization"]["quantizer_setup"]["quantization_points"]
    is_before_2_5 = any("nncf_module." in key for key in state)
    state = {plain: state[key] for key, plain in plain_names(state).items()}
    owners = [k.removesuffix("._num_bits") for k in state if k.endswith("._num_bits")]
    owners = [owner for owner in owners if is_nncf_key(owner)]
    calls = _record_calls(model, inputs)
    arguments = list(inspect.signature(model.forward).bind(*inputs).arguments)

    entries: dict[str, dict[str, Any]] = {}
    upgraded = float_part(state)
    lost = []
    for point in points.values():
        owner, hook = _locate(point["target_point"], owners, calls, arguments)
        if owner is None or hook is None:
            lost.append(point["target_point"]["target_node_name"])
            continue
        spec = {k: v for k, v in point["qspec"].items() if k != "compression_lr_multiplier"}
        if is_before_2_5 and spec["mode"] == "symmetric":
            spec["narrow_range"] = False  # Those releases stored it, but did not act on it.
        entry = {
            "module_cls_name": _CLASSES[spec["mode"]],
            "module_config": spec,
            "module_path": "nncf.torch.quantization.layers",
            "hook_names_in_model": [],
        }
        hooks = entries.setdefault(owner, entry)["hook_names_in_model"]
        if hook not in hooks:
            hooks.append(hook)
        tensors = {x: state[f"{owner}.{x}"] for x in _TENSORS if f"{owner}.{x}" in state}
        if spec["mode"] == "asymmetric":
            tensors |= _range_with_exact_zero(tensors["input_low"], tensors["input_range"], spec)
        upgraded |= {f"{NNCF_HOOKS}.{hook}.{leaf}": value for leaf, value in tensors.items()}
    if lost:
        raise WeightsError(
            f"{len(lost)} of the {len(points)} quantizers in {name} would not fire, since the "
            f"model does not run {listed(lost)}. Use its code as it was when it was quantized."
        )
    return {"compression_state": list(entries.values())}, upgraded
