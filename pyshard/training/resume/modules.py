"""Fills a live module from stored weights, for resuming and for `pyshard.models` alike."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyshard.checkpoint.backbones import matching
from pyshard.checkpoint.backbones.matching import Match, Shape
from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.torch_tensors import read_into
from pyshard.errors import ArgumentError
from pyshard.resharding.dtypes import dtype_name
from pyshard.training import dtensors, private_api
from pyshard.training.resume.state import materialise, read_tensor

# Threads would spend longer waiting for the interpreter than reading a smaller tensor.
_THREADED_FROM_BYTES = 256 << 10
_PLAIN_TYPES = (type(None), bool, int, float, str, bytes, tuple, list, dict)


def shapes(own: Mapping[str, Any]) -> dict[str, Shape]:
    """Return the shapes in a module's state dict, or in the part of it that is to be filled."""
    if any(isinstance(value, Tensor) and value.is_meta for value in own.values()):
        raise ArgumentError("The model is on the meta device. Call to_empty(device=...) first.")
    return {key: _shape(value) for key, value in own.items()}


def match(own: Mapping[str, Any], stored: Mapping[str, Any]) -> Match:
    """Match stored entries to a module's, without reading or changing any."""
    return matching.match(shapes(own), stored)


def _shape(value: Any) -> Shape:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    return tuple(value.shape)


def read_state(own: Mapping[str, Any], found: Match, name: str, *, in_place: bool) -> Any:
    """Read the dict to pass to `load_state_dict`, in which the modules' own hooks still run.

    With `in_place`, tensors are read into the module's own memory where they can be. That spares a
    copy, and allocating as much again, but a failed checksum leaves the module changed.
    """
    direct = [
        key for key, value in found.values.items() if in_place and _is_direct(value, own[key])
    ]
    # torch skips the copy of a tensor onto itself.
    state = OrderedDict((key, own[key]) for key in direct)
    # Tied weights are read once, so that two threads never write to one place.
    by_address = {own[key].data_ptr(): key for key in direct}
    to_read = [*by_address.values(), *(key for key in found.values if key not in state)]
    with Reader() as reader:

        def read(key: str) -> None:
            stored = found.values[key]
            if key in state:
                read_into(stored, state[key], reader)
            elif isinstance(stored, LazyArray):
                state[key] = read_tensor(stored, reader)
            else:
                state[key] = materialise(stored, name)

        reader.spread(read, [key for key in to_read if _is_large(found.values[key])])
        for key in to_read:
            if not _is_large(found.values[key]):
                read(key)
    for key, value in state.items():
        state[key] = dtensors.like(value, own.get(key))
    metadata = private_api.state_metadata(own) | found.metadata
    private_api.set_state_metadata(state, {k: _loadable(entry) for k, entry in metadata.items()})
    return state


def _is_direct(stored: Any, own: Any) -> bool:
    return (
        isinstance(stored, LazyArray)
        and type(own) is Tensor
        and own.is_cpu
        and own.layout is torch.strided
        and (tuple(own.shape), dtype_name(own.dtype)) == (stored.shape, stored.dtype.name)
        # Views of one storage may overlap in part.
        and own.nbytes == own.untyped_storage().nbytes()
    )


def _is_large(stored: Any) -> bool:
    return isinstance(stored, LazyArray) and stored.nbytes >= _THREADED_FROM_BYTES


def _loadable(entry: dict[str, Any]) -> dict[str, Any]:
    """Keep the plain values that a module recorded, such as its version."""
    kept = {}
    for key, value in entry.items():
        if all(isinstance(node, _PLAIN_TYPES) for node in tree.all_nodes(value)):
            kept[key] = value
    # `load_state_dict(assign=True)` leaves this behind, and it would replace our Parameters.
    kept.pop("assign_to_params_buffers", None)
    return kept
