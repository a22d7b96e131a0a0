"""On a GPU, PLSC lays all parameters that are not sharded end to end, in a few flat buffers.

Their optimizer state has the same form. A head that is not sharded is the model's last parameter,
so its state is the end of the last buffer.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pyshard.checkpoint.io.arrays import Joined, LazyArray, flattened, reshaped, zeros
from pyshard.checkpoint.io.containers.paddle_file import dynamic, unwrap
from pyshard.checkpoint.optimizer_state import Entry, OptimizerState

_NAME = re.compile(r"fused_param_(\d{1,9})")
_ALIGNMENT = 256
# A buffer takes no more parameters once it has this many bytes.
FULL_BYTES = 256 << 20


def buffers(optimizer: OptimizerState) -> list[str]:
    return [name for name in optimizer.parameters if type(name) is str and _NAME.fullmatch(name)]


def _vectors(entry: Entry) -> dict[str, LazyArray]:
    arrays = {name: unwrap(value) for name, value in entry.items()}
    return {name: array for name, array in arrays.items() if array and len(array.shape) == 1}


def length(optimizer: OptimizerState, buffer: str) -> int:
    """Return the length of a buffer's state, or 0 if it has none."""
    vectors = _vectors(optimizer.entries.get(buffer, {}))
    return min((vector.rows for vector in vectors.values()), default=0)


def padded_length(parameter: LazyArray) -> int:
    return -(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT // parameter.dtype.itemsize


def _in_last_buffer(optimizer: OptimizerState, model: Sequence[LazyArray]) -> list[LazyArray]:
    """Return the last buffer's parameters, or none unless the buffers hold exactly this model."""
    names = buffers(optimizer)
    if names != optimizer.parameters or len(optimizer.groups) != 1:
        return []
    if len({parameter.dtype for parameter in model}) != 1:
        return []
    waiting = list(reversed(model))
    members: list[LazyArray] = []
    for name in names:
        members, room = [], length(optimizer, name)
        while room > 0 and waiting:
            members.append(waiting.pop())
            room -= padded_length(members[-1])
        if room != 0:
            return []
    return [] if waiting else members


def _members(model: Sequence[LazyArray]) -> list[list[int]]:
    """Return the indices of each buffer's parameters. A buffer has one dtype."""
    members: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    sizes: Counter[str] = Counter()
    for index, parameter in enumerate(model):
        dtype = parameter.dtype.name
        if dtype not in filling:
            filling[dtype] = []
            members.append(filling[dtype])
        filling[dtype].append(index)
        sizes[dtype] += parameter.nbytes
        if sizes[dtype] >= FULL_BYTES:
            del filling[dtype], sizes[dtype]
    return members


def split(optimizer: OptimizerState, model: Sequence[LazyArray]) -> list[Entry] | None:
    """Return each parameter's own entry, or None unless these parameters fill the buffers."""
    names, members = buffers(optimizer), _members(model)
    if names != optimizer.parameters or len(optimizer.groups) != 1 or len(names) != len(members):
        return None
    entries: list[Entry] = [{} for _ in model]
    for name, indices in zip(names, members, strict=True):
        whole, start = optimizer.entries.get(name, {}), 0
        if length(optimizer, name) != sum(padded_length(model[index]) for index in indices):
            return None
        for index in indices:
            entries[index] = dict(whole)
            for key, vector in _vectors(whole).items():
                entries[index][key] = reshaped(vector, model[index].shape, start)
            start += padded_length(model[index])
    return entries


def join(model: Sequence[LazyArray], values: Sequence[LazyArray | None]) -> dict[str, LazyArray]:
    """Build each buffer's vector from one kind of state. None stands for zeros."""
    vectors: dict[str, LazyArray] = {}
    for number, indices in enumerate(_members(model)):
        parts = []
        for index in indices:
            parts += _padded(values[index], model[index], model[index].dtype)
        vectors[f"fused_param_{number}"] = Joined(parts)
    return vectors


def _padded(values: LazyArray | None, parameter: LazyArray, dtype: Any) -> list[LazyArray]:
    parts = [flattened(values)] if values else []
    return [*parts, zeros((padded_length(parameter) - sum(part.rows for part in parts),), dtype)]


def take_head(
    optimizer: OptimizerState, backbone: Sequence[LazyArray], weight: LazyArray
) -> tuple[OptimizerState, Entry] | None:
    """Split the head's entry off, and leave the state as a run with a sharded head saves it."""
    members = _in_last_buffer(optimizer, [*backbone, weight])
    if not members:
        return None
    last = buffers(optimizer)[-1]
    start = length(optimizer, last) - padded_length(weight)
    rest, own = dict(optimizer.entries[last]), dict(optimizer.entries[last])
    for name, vector in _vectors(rest).items():
        own[name] = reshaped(vector, weight.shape, start)
        rest[name] = dynamic(f"{last}_{name}", reshaped(vector, (start,)))
    if len(members) == 1:
        return optimizer.without([last]), own
    return optimizer.with_entry(last, rest), own


def put_head(
    optimizer: OptimizerState,
    backbone: Sequence[LazyArray],
    weight: LazyArray,
    state: Mapping[str, LazyArray],
) -> OptimizerState | None:
    """Fuse the head's `state`, under PLSC's names, into the buffers. What it lacks is zero."""
    members = _in_last_buffer(optimizer, backbone)
    if not members or members[0].dtype != weight.dtype:
        return None
    name = last = buffers(optimizer)[-1]
    if sum(member.nbytes for member in members) >= FULL_BYTES:
        name = f"fused_param_{int(last.rpartition('_')[2]) + 1}"
        optimizer = optimizer.with_parameter_in_first_group(name)
    entry = dict(optimizer.entries[last])
    for key, vector in _vectors(entry).items():
        own = state.get(key) or (weight if key == "master_param" else None)
        before = vector if name == last else zeros((0,), vector.dtype)
        entry[key] = dynamic(f"{name}_{key}", Joined([before, *_padded(own, weight, vector.dtype)]))
    return optimizer.with_entry(name, entry)
