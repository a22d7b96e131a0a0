"""Is a checkpoint whole, and do two hold the same values?"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.containers import torch_file, zip_file
from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.opened import Checkpoint, Source, opened, opened_expecting
from pyshard.checkpoint.operations.adapt import describe
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.sink import Meter, Progress
from pyshard.checkpoint.streaming.source import Payload
from pyshard.errors import AmbiguousError, CheckpointError, ambiguous, listed


@dataclass
class Report:
    """What `verify` found. It is true if there are no problems."""

    problems: list[str] = field(default_factory=list)
    # What could not be checked or compared.
    notes: list[str] = field(default_factory=list)
    # The lowest class in which the two checkpoints differ.
    first_difference: int | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([*(self.problems or ["OK"]), *(f"Note: {note}" for note in self.notes)])


def _stored_payloads(contents: Contents) -> Iterator[Payload]:
    """Also those of archive members that no tree holds, such as other ranks' backbones."""
    seen = set()
    for payload in contents.payloads():
        seen.add((payload.file.path, payload.offset, payload.size))
        yield payload
    for file in contents.files:
        if (
            file.path.suffix in torch_file.SUFFIXES
            and file.read(0, min(4, file.size)) == zip_file.MAGIC
        ):
            with file.parsing("a zip file"):
                members = zip_file.members(Payload(file, 0, file.size)).values()
            yield from (p for p in members if (file.path, p.offset, p.size) not in seen)


def _first_class(flags: NDArray[np.bool_], rows: range) -> int | None:
    return rows[int(flags.reshape(len(rows), -1).any(axis=1).argmax())] if flags.any() else None


class _Verification:
    def __init__(self, reader: Reader, meter: Meter) -> None:
        self.report, self._reader, self._meter = Report(), reader, meter

    def scan(
        self, label: str, arrays: list[LazyArray], owners: list[Checkpoint], heads: list[Head]
    ) -> None:
        """One pass over a tensor, or over its two versions."""
        wide = np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32
        found: list[int | None] = [None] * (len(arrays) + 1)

        def look(rows: range) -> tuple[int, list[int | None]]:
            chunks = [x.chunk(rows, self._reader, f"side{i}", wide) for i, x in enumerate(arrays)]
            firsts = [_first_class(~np.isfinite(chunk), rows) for chunk in chunks]
            a, b = chunks[0], chunks[-1]
            differs = None if a is b or np.array_equal(a, b) else (a != b) & ((a == a) | (b == b))
            return len(rows), [*firsts, None if differs is None else _first_class(differs, rows)]

        def collect(result: tuple[int, list[int | None]]) -> None:
            self._meter.advance(result[0] * sum(array.row_bytes for array in arrays))
            found[:] = (
                new if old is None else old for old, new in zip(found, result[1], strict=True)
            )

        self._reader.each(
            look, max((array.chunks() for array in arrays), key=lambda c: len(c[0])), collect
        )
        report, difference = self.report, found.pop()
        for first, owner, head in zip(found, owners, heads, strict=True):
            if first is not None:
                report.problems.append(
                    f"{owner.path} has a non-finite {label}, first in class {first}, on rank "
                    f"{head.partition.owner(first)}."
                )
        if difference is not None:
            report.problems.append(f"The {label} differs, first in class {difference}.")
            if report.first_difference is None or difference < report.first_difference:
                report.first_difference = difference

    def compare(self, name: str, owners: list[Checkpoint], heads: list[Head]) -> None:
        shapes = [(head.num_classes, head.embedding_size) for head in heads]
        if len(set(shapes)) > 1:
            self.report.problems.append(
                f"The centres{name} differ in shape: {shapes[0]} and {shapes[1]}."
            )
            for owner, head in zip(owners, heads, strict=True):
                self.compare(name, [owner], [head])
            return
        if len({head.convention for head in heads if head.optimizer_state}) > 1:
            first, second = (describe(head.convention) for head in heads)
            self.report.notes.append(f"One stores its momentum {first}, the other {second}.")
        for tensor in dict.fromkeys(tensor for head in heads for tensor in head.tensors):
            sides = [i for i, head in enumerate(heads) if tensor in head.tensors]
            if len(sides) < len(heads):
                self.report.notes.append(f"Only {owners[sides[0]].path} has {tensor}{name}.")
            arrays = [heads[i].tensors[tensor] for i in sides]
            self.scan(tensor + name, arrays, [owners[i] for i in sides], [heads[i] for i in sides])

    def check_files(self, checkpoint: Checkpoint, is_counted: bool) -> None:
        contents, covered = checkpoint._contents, set()
        for payload in _stored_payloads(contents):
            self._reader.require(payload)
            covered |= {payload.file.path} if payload.crcs else set()
        self._reader.finish()
        notes = self.report.notes
        notes.extend(contents.lost)
        heads = {
            p.file.path
            for h in contents.heads.values()
            for x in h.tensors.values()
            for p in x.payloads()
        }
        if unchecked := sorted(path.name for path in heads - covered):
            notes.append(
                f"These files in {contents.path} have no checksums, so their bytes are unchecked: "
                f"{listed(unchecked, 3)}."
            )
        if not is_counted and (doubt := last_rank_doubt(contents)):
            notes.append(doubt)


def last_rank_doubt(contents: Contents) -> str | None:
    return contents.next_file and (
        f"The {contents.format} format cannot show whether its last rank is missing (that would be "
        f"{contents.next_file}). Pass num_classes (--num-classes) to check."
    )


def _pairs(sides: list[Checkpoint]) -> dict[str, list[Head]]:
    first, last = sides[0]._heads, sides[-1]._heads
    if len(first) == len(last) == 1:
        return {"": [side._head for side in sides]}
    fewer = min(first, last, key=len)
    if len(sides) > 1 and not (
        first.keys() == last.keys() or (len(fewer) == 1 and first.keys() & last.keys())
    ):
        raise ambiguous(f"One has the heads {listed(first)}, and the other {listed(last)}.", "head")
    return {f" of {name}": [side._heads[name] for side in sides] for name in fewer}


def verify(src: Source, other: Source | None = None, *, progress: Progress | None = None) -> Report:
    """Check for missing ranks, failed checksums and non-finite values in the heads.

    With `other`, of any format and world size, also compare every per-class tensor that both hold.
    Damage is reported. A missing path, or a checkpoint that needs an option, raises.
    """
    meter = Meter(progress)
    verification = _Verification(reader := Reader(), meter)
    try:
        with reader:
            sides = [opened(src)]
            sides += (
                [] if other is None else [opened_expecting(other, lambda: sides[0].num_classes)]
            )
            pairs = _pairs(sides)
            meter.total = sum(
                x.nbytes for heads in pairs.values() for h in heads for x in h.tensors.values()
            )
            for name, heads in pairs.items():
                verification.compare(name, sides, heads)
            for side in sides:
                verification.check_files(side, side._is_counted or len(sides) > 1)
    except AmbiguousError:
        raise
    except CheckpointError as error:
        verification.report.problems.insert(0, str(error))
    return verification.report
