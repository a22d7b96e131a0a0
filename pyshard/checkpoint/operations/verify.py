"""Checks that a checkpoint is whole, and compares the values of two."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.checkpoint.contents import ReadResult, StoredHead, describe_convention, is_extra
from pyshard.checkpoint.formats import pyshard_format
from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.containers import torch_file, zip_file
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.sink import Progress, ProgressMeter
from pyshard.checkpoint.io.source import Payload
from pyshard.checkpoint.opening import CheckpointReader, Source, open_reader, open_with_class_count
from pyshard.checkpoint.sub_centres import sub_centres_hint
from pyshard.errors import AmbiguousError, ChangedError, CheckpointError, ambiguous, listed
from pyshard.resharding.dtypes import CONVERTIBLE
from pyshard.storage.store import Location


@dataclass
class Report:
    """What `verify` found.

    Attributes:
        problems: A sentence for each damaged part or difference.
        notes: A sentence for each part that could not be checked or compared.
        first_difference: The lowest class in which the two checkpoints differ.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_difference: int | None = None

    @property
    def ok(self) -> bool:
        """Whether there are no problems. The report itself is then true as well."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([*(self.problems or ["OK"]), *(f"Note: {note}" for note in self.notes)])


class _Version(NamedTuple):
    """A head in one of the checkpoints."""

    location: Location
    head: StoredHead


class _Findings(NamedTuple):
    """The lowest bad classes in one chunk of one tensor, or None where there is none."""

    classes: int
    # For each side.
    non_finite: list[int | None]
    difference: int | None


def _stored_payloads(result: ReadResult) -> Iterator[Payload]:
    """Yield every byte range, including archive members such as other ranks' backbones."""
    seen = set()
    for payload in result.contents.payloads():
        seen.add((payload.file.location, payload.offset, payload.size))
        yield payload
    for file in result.files:
        if file.location.suffix in torch_file.SUFFIXES and file.start(4) == zip_file.MAGIC:
            with file.parsing("a zip file"):
                members = zip_file.members(file.whole())
            for payload in members.values():
                if (file.location, payload.offset, payload.size) not in seen:
                    yield payload


def _first_class(flags: NDArray[np.bool_], rows: range) -> int | None:
    if not flags.any():
        return None
    return rows[int(flags.reshape(len(rows), -1).any(axis=1).argmax())]


def _first_difference(first: NDArray[Any], second: NDArray[Any], rows: range) -> int | None:
    if np.array_equal(first, second):
        return None
    both_nan = np.isnan(first) & np.isnan(second)
    return _first_class((first != second) & ~both_nan, rows)


def _lowest(classes: list[int | None]) -> int | None:
    return min((found for found in classes if found is not None), default=None)


def _shape_of(head: StoredHead) -> tuple[int, ...]:
    if head.sub_centres == 1:
        return head.num_classes, head.embedding_size
    return head.num_classes, head.sub_centres, head.embedding_size


class _Verification:
    def __init__(self, report: Report, reader: Reader, meter: ProgressMeter) -> None:
        self._report = report
        self._reader = reader
        self._meter = meter

    def compare(self, suffix: str, sides: list[_Version]) -> None:
        """Check one head, or compare its two versions. `suffix` names it in messages."""
        shapes = [_shape_of(side.head) for side in sides]
        if len(set(shapes)) > 1:
            problem = f"The centres{suffix} differ in shape: {shapes[0]} and {shapes[1]}."
            problem += sub_centres_hint(sides[0].head, sides[1].head.num_classes)
            self._report.problems.append(problem)
            for side in sides:
                self.compare(suffix, [side])
            return
        if len({side.head.convention for side in sides if side.head.optimizer_state}) > 1:
            first, second = (describe_convention(side.head.convention) for side in sides)
            self._report.notes.append(f"One stores its momentum {first}, the other {second}.")
        for tensor in dict.fromkeys(tensor for side in sides for tensor in side.head.tensors):
            holders = [side for side in sides if tensor in side.head.tensors]
            if len(holders) < len(sides):
                self._report.notes.append(f"Only {holders[0].location} has {tensor}{suffix}.")
            if len({side.head.tensors[tensor].shape for side in holders}) > 1:
                self._report.problems.append(f"The {tensor}{suffix} differs in shape.")
                continue
            self._report_on(tensor + suffix, holders, self._scan(tensor, holders))

    def _scan(self, tensor: str, sides: list[_Version]) -> list[_Findings]:
        """Read a tensor, or its two versions, once."""
        arrays = [side.head.tensors[tensor] for side in sides]
        wide = np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32
        findings = []

        def look(rows: range) -> _Findings:
            chunks = []
            for index, array in enumerate(arrays):
                dtype = wide if array.dtype.name in CONVERTIBLE else array.dtype
                chunks.append(array.chunk(rows, self._reader, f"side{index}", dtype))
            non_finite: list[int | None] = [None] * len(chunks)
            if not is_extra(tensor):  # A fork's may start from infinity, as a minimum does.
                non_finite = [_first_class(~np.isfinite(chunk), rows) for chunk in chunks]
            difference = _first_difference(chunks[0], chunks[1], rows) if chunks[1:] else None
            return _Findings(len(rows), non_finite, difference)

        def collect(found: _Findings) -> None:
            self._meter.advance(found.classes * sum(array.row_bytes for array in arrays))
            findings.append(found)

        longest_chunks = max((array.chunks() for array in arrays), key=lambda each: len(each[0]))
        self._reader.each(look, longest_chunks, collect)
        return findings

    def _report_on(self, label: str, sides: list[_Version], findings: list[_Findings]) -> None:
        report = self._report
        for index, side in enumerate(sides):
            first = _lowest([found.non_finite[index] for found in findings])
            if first is not None:
                report.problems.append(
                    f"{side.location} has a non-finite {label}, first in class {first}, on rank "
                    f"{side.head.partition.owner(first)}."
                )
        difference = _lowest([found.difference for found in findings])
        if difference is not None:
            report.problems.append(f"The {label} differs, first in class {difference}.")
            report.first_difference = _lowest([report.first_difference, difference])

    def check_files(self, result: ReadResult) -> None:
        with_checksums = set()
        for payload in _stored_payloads(result):
            self._reader.require(payload)
            if payload.crcs:
                with_checksums.add(payload.file.location)
        self._reader.finish()
        if pyshard_format.has_unchecked_manifest(result):
            self._report.notes.append(
                f"The manifest in {result.location} is from before manifests had a checksum. It "
                "agrees with the other files."
            )
        tensors = [head.tensors for head in result.contents.heads.values()]
        with_heads = {payload.file.location for payload in tree.payloads(tensors)}
        if unchecked := sorted(location.name for location in with_heads - with_checksums):
            self._report.notes.append(
                f"These files in {result.location} have no checksums, so their bytes are "
                f"unchecked: {listed(unchecked, 3)}."
            )


def _pair_heads(checkpoints: list[CheckpointReader]) -> dict[str, list[_Version]]:
    """Pair the checkpoints' heads, by the words that name each pair in messages."""
    if all(len(each.heads) == 1 for each in checkpoints):
        return {"": [_Version(each.location, each.head) for each in checkpoints]}
    first, last = checkpoints[0].heads, checkpoints[-1].heads
    fewer = min(first, last, key=len)
    is_one_of_several = len(fewer) == 1 and bool(first.keys() & last.keys())
    if first.keys() != last.keys() and not is_one_of_several:
        raise ambiguous(f"One has the heads {listed(first)}, and the other {listed(last)}.", "head")
    pairs = {}
    for name in fewer:
        pairs[f" of {name}"] = [_Version(each.location, each.heads[name]) for each in checkpoints]
    return pairs


def _confirmed(checkpoint: CheckpointReader, peers: list[CheckpointReader]) -> CheckpointReader:
    """Confirm a checkpoint's class count, if a peer is known to have the same count."""
    counts = {head.num_classes for head in checkpoint.heads.values()}
    for head in (head for peer in peers for head in peer.heads.values()):
        if not head.is_unconfirmed and counts == {head.num_classes}:
            options = replace(checkpoint.options, num_classes=head.num_classes)
            return CheckpointReader(checkpoint.result, options)
    return checkpoint


def _verify(
    src: Source, other: Source | None, report: Report, progress: Progress | None, hold: KeepOpen
) -> None:
    source = open_reader(src)
    hold(source.files)
    checkpoints = [source]
    if other is not None:
        head, per_class = next(iter(source.heads.values())), source.options.per_class
        checkpoints.append(
            open_with_class_count(other, head.num_classes, per_class, head.sub_centres)
        )
        hold(checkpoints[-1].files)
    pairs = _pair_heads(checkpoints)
    total = 0
    for sides in pairs.values():
        total += sum(array.nbytes for side in sides for array in side.head.tensors.values())
    with Reader() as reader:
        verification = _Verification(report, reader, ProgressMeter(progress, total))
        for suffix, sides in pairs.items():
            verification.compare(suffix, sides)
        for checkpoint in checkpoints:
            verification.check_files(checkpoint.result)
            report.notes += _confirmed(checkpoint, checkpoints).notes


def verify(src: Source, other: Source | None = None, *, progress: Progress | None = None) -> Report:
    """Check for missing ranks, failed checksums and non-finite values in the heads.

    With `other`, of any format and world size, also compare every per-class tensor that both hold.
    Damage is reported. A missing path, or a checkpoint that needs an option, raises.
    """
    report = Report()

    def attempt(hold: KeepOpen) -> None:
        nonlocal report
        report = Report()
        _verify(src, other, report, progress, hold)

    try:
        read_consistently([src, other], attempt)
    except (AmbiguousError, ChangedError):
        raise
    except CheckpointError as error:
        report.problems.insert(0, str(error))
    return report
