"""Translates a backbone and its optimizer state between a family's layout and arcface_torch's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyshard.checkpoint.backbones.families import Family
from pyshard.checkpoint.backbones.networks import LAST_SCALE, IResNet, Network, TensorSpec
from pyshard.checkpoint.backbones.recognition import Recognition
from pyshard.checkpoint.io import arrays
from pyshard.checkpoint.io.arrays import Converted, InMemory, LazyArray, zeros
from pyshard.checkpoint.io.containers.paddle_file import NAME_TABLE
from pyshard.checkpoint.optimizer_state import is_matrix
from pyshard.checkpoint.run import Run, Tensors
from pyshard.errors import WeightsError, listed

_FLOAT32 = np.dtype(np.float32)
_EPSILON = 1e-5
_COUNTER = "num_batches_tracked"
# What Paddle calls the weight of a Linear layer that was given no name.
_PADDLE_LINEAR = re.compile(r"linear_\d+\.w_0")


def _is_matrix(tensor: TensorSpec) -> bool:
    return tensor.layer.kind == "linear" and tensor.leaf == "weight"


def _as_torch(array: LazyArray, tensor: TensorSpec, family: Family) -> LazyArray:
    if _is_matrix(tensor) and family.linear == "columns":
        return arrays.transposed(array)
    if tensor.layer.kind == "slope" and family.slopes == "shared":
        return arrays.Repeated(array, tensor.shape)
    return arrays.reshaped(array, tensor.shape)


def _as_stored(array: LazyArray, tensor: TensorSpec, family: Family) -> LazyArray:
    if _is_matrix(tensor) and family.linear == "columns":
        return arrays.transposed(array)
    return arrays.reshaped(array, family.shape(tensor))


def _neutral(tensor: TensorSpec) -> LazyArray:
    """Return the values with which a layer passes its input on unchanged."""
    if tensor.layer.kind == "conv":
        return InMemory(np.eye(tensor.shape[0], dtype=_FLOAT32).reshape(tensor.shape))
    value = {"weight": 1, "running_var": 1 - _EPSILON}.get(tensor.leaf, 0)
    return InMemory(np.full(tensor.shape, value, _FLOAT32))


def _changed(moments: Tensors, change: Callable[..., LazyArray], *args: Any) -> Tensors:
    return {name: change(array, *args) for name, array in moments.items()}


def to_torch(run: Run, found: Recognition) -> Run:
    """Give a run every entry of arcface_torch's state dict, in arcface_torch's order."""
    weights, moments = {}, {}
    for tensor in found.network.tensors:
        stored = found.keys.get(tensor.key)
        if stored is None:
            weights[tensor.key] = _neutral(tensor)
        else:
            weights[tensor.key] = _as_torch(run.weights[stored], tensor, found.family)
        if stored in run.moments and tensor.is_parameter:
            moments[tensor.key] = _changed(run.moments[stored], _as_torch, tensor, found.family)
        if tensor.leaf == "running_var":
            counter = run.weights.get((stored or "").replace(tensor.leaf, _COUNTER))
            if counter is None or counter.shape != ():
                counter = zeros((), np.int64)
            weights[f"{tensor.layer.name}.{_COUNTER}"] = counter
    return replace(run, weights=weights, moments=moments, variables={})


def from_torch(run: Run, network: Network, family: Family) -> Run:
    """Give a run a family's layout, and optimizer state for every parameter, as Paddle needs."""
    names = family.names.of(network)
    weights, moments = {}, {}
    for tensor in network.tensors:
        name = names[tensor.key]
        weights[name] = _as_stored(run.weights[tensor.key], tensor, family)
        if tensor.is_parameter:
            stored = _changed(run.moments.get(tensor.key, {}), _as_stored, tensor, family)
            nothing = zeros(family.shape(tensor), _FLOAT32)
            moments[name] = {each: stored.get(each, nothing) for each in run.moment_names}

    variables = family.variables.of(network) if family.variables else {}
    table = {names[key]: variable for key, variable in variables.items()}
    if family.copies:
        copies = {new: names[key] for key, new in family.copies[0].of(network).items()}
        weights = _with_copies(weights, copies)
        table = {name: table[copies.get(name, name)] for name in weights}
    return replace(run, weights=weights, moments=moments, variables=table)


def _with_copies(weights: Tensors, originals: Mapping[str, str]) -> Tensors:
    """Add the second names of the blocks' tensors, straight after the last block."""
    copies = {name: weights[old] for name, old in originals.items() if name != old}
    last = originals[next(reversed(copies))]
    ordered = {}
    for name, array in weights.items():
        ordered[name] = array
        if name == last:
            ordered |= copies
    return ordered


def without_frozen_moments(run: Run, network: Network) -> Run:
    """Drop the optimizer state of iresnet's last scale, which arcface_torch does not train."""
    if not isinstance(network, IResNet):
        return run
    return replace(run, moments={k: v for k, v in run.moments.items() if k != LAST_SCALE})


def in_float32(run: Run) -> Run:
    """Widen a run to float32, which every trainer loads, whatever precision it trains in."""

    def widened(array: LazyArray) -> LazyArray:
        return array if array.dtype in (_FLOAT32, np.int64) else Converted(array, _FLOAT32)

    moments = {name: _changed(each, widened) for name, each in run.moments.items()}
    return replace(run, weights=_changed(run.weights, widened), moments=moments)


def paddle_linears(tree: Any) -> dict[str, LazyArray]:
    """Return, in torch's layout, the weights that a Paddle file's names show to be Linear."""
    table = tree.get(NAME_TABLE) if isinstance(tree, dict) else None
    linears = {}
    for key, variable in table.items() if isinstance(table, dict) else ():
        if is_matrix(tree.get(key)) and _PADDLE_LINEAR.fullmatch(str(variable)):
            linears[key] = arrays.transposed(tree[key])
    return linears


def require_no_square(weights: Mapping[str, Any], name: str) -> None:
    """Refuse square matrices between Paddle and torch: a wrong transpose would not show."""
    if square := [k for k, v in weights.items() if is_matrix(v) and v.shape[0] == v.shape[1]]:
        raise WeightsError(
            f"Paddle's Linear weights are the transposes of torch's, and {name} does not show "
            f"which way these lie: {listed(square)}. Read it with its own framework, transpose "
            "those of Linear layers, and load the result."
        )
