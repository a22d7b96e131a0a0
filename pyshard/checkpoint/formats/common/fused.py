"""On a GPU, PLSC lays all parameters that are not sharded end to end, in a few flat buffers.

Their optimizer state has the same form. A head that is not sharded is the model's last parameter,
so its state is the end of the last buffer.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from pyshard.checkpoint.containers.paddle_file import dynamic, unwrap
from pyshard.checkpoint.optimizer_state import Entry, OptimizerState
from pyshard.checkpoint.streaming.lazy import InMemory, Joined, LazyArray, zeros
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.stored import StoredArray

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
    """0 if it has no state."""
    vectors = _vectors(optimizer.entries.get(buffer, {}))
    return min((vector.rows for vector in vectors.values()), default=0)


def padded_length(parameter: LazyArray) -> int:
    return -(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT // parameter.dtype.itemsize


def _in_last_buffer(optimizer: OptimizerState, model: Sequence[LazyArray]) -> list[LazyArray]:
    """Empty unless the buffers are seen to hold exactly these parameters, in this order."""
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


def _part(vector: LazyArray, start: int, shape: tuple[int, ...]) -> LazyArray:
    if isinstance(vector, StoredArray):
        offset = vector.offset + start * vector.dtype.itemsize
        return StoredArray(vector.payload, vector.dtype, shape, offset=offset)
    return InMemory(vector.load()[start : start + math.prod(shape)].reshape(shape))


def take_head(
    optimizer: OptimizerState, backbone: Sequence[LazyArray], weight: LazyArray
) -> tuple[OptimizerState, Entry] | None:
    """The state as a run with a sharded head saves it, and the head's own entry."""
    members = _in_last_buffer(optimizer, [*backbone, weight])
    if not members:
        return None
    last = buffers(optimizer)[-1]
    start = length(optimizer, last) - padded_length(weight)
    rest, own = dict(optimizer.entries[last]), dict(optimizer.entries[last])
    for name, vector in _vectors(rest).items():
        own[name] = _part(vector, start, weight.shape)
        rest[name] = dynamic(f"{last}_{name}", _part(vector, 0, (start,)))
    if len(members) == 1:
        return optimizer.without([last]), own
    return optimizer.with_entry(last, rest), own


class _Flat(LazyArray):
    """A matrix's rows, end to end."""

    def __init__(self, matrix: LazyArray) -> None:
        self.matrix = matrix
        self.shape, self.dtype = (math.prod(matrix.shape),), matrix.dtype

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        width = self.matrix.shape[1]
        rows = range(start // width, -(-(start + len(out)) // width))
        values = self.matrix.chunk(rows, reader, "flattened").reshape(-1)
        out[...] = values[start % width :][: len(out)]


def put_head(
    optimizer: OptimizerState,
    backbone: Sequence[LazyArray],
    weight: LazyArray,
    state: Mapping[str, LazyArray],
) -> OptimizerState | None:
    """The reverse of `take_head`, with `state` under PLSC's names. What it lacks is zero."""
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
        parts: list[LazyArray] = [_Flat(own)] if own else []
        rest = padded_length(weight) - sum(part.rows for part in parts)
        before = vector if name == last else zeros((0,), vector.dtype)
        entry[key] = dynamic(
            f"{name}_{key}", Joined([before, *parts, zeros((rest,), vector.dtype)])
        )
    return optimizer.with_entry(name, entry)
