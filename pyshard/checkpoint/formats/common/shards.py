"""From the arrays in each rank's files to a head, refusing shards that do not belong together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

from pyshard.checkpoint.contents import Head
from pyshard.checkpoint.formats.common.folder import require_same
from pyshard.checkpoint.streaming.lazy import Joined, LazyArray
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.checkpoint.streaming.stored import transposed
from pyshard.errors import ambiguous, listed
from pyshard.partition import Partition
from pyshard.resharding.dtypes import CONVERTIBLE

Rule = Callable[[int, int], Partition]


class Shard(NamedTuple):
    file: SourceFile
    array: Any


def require_matrices(shards: Sequence[Shard], name: str = "weight", dimensions: int = 2) -> None:
    for file, array in shards:
        if not isinstance(array, LazyArray) or len(array.shape) != dimensions:
            raise file.error(f"does not hold the head's {name} as a {dimensions}-D tensor.")
        if array.dtype.name not in CONVERTIBLE:
            raise file.error(
                f"holds the head's {name} as {array.dtype}, which is not a float type."
            )


def collect(ranks: Sequence[Mapping[str, Shard]]) -> dict[str, list[Shard]]:
    """From each rank's tensors to each tensor's shards."""
    require_same(((rank["weight"].file, listed(sorted(rank))) for rank in ranks), "the tensors")
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def join(shards: Mapping[str, Sequence[Shard]], class_axis: int = 0, **fields: Any) -> Head:
    tensors: dict[str, LazyArray] = {}
    sizes: list[tuple[int, ...]] = []
    for name in sorted(shards, key=lambda name: name != "weight"):
        is_bias = name.startswith("bias")
        require_matrices(shards[name], name, 1 if is_bias else 2)
        files = [shard.file for shard in shards[name]]
        parts = [transposed(array) if class_axis else array for _, array in shards[name]]
        require_same(zip(files, (part.dtype for part in parts), strict=True), f"{name} of dtype")
        if name == "weight":
            sizes = [part.shape for part in parts]
            require_same(zip(files, (size[1] for size in sizes), strict=True), "embedding size")
            if sizes[0][1] == 0 or not any(size[0] for size in sizes):
                raise files[0].error("holds a head with nothing in it.")
        for file, part, size in zip(files, parts, sizes, strict=True):
            if part.shape != size[: len(part.shape)]:
                raise file.error(
                    f"has {name} of shape {part.shape} for centres of shape {size}, classes "
                    "first. They are from different runs."
                )
        tensors[name] = Joined(parts)
    return Head(Partition(size[0] for size in sizes), tensors, **fields)


def require_rule(head: Head, shards: Sequence[Shard], rule: Rule, num_classes: int | None) -> None:
    """Sizes that the trainer would never have produced reveal a shard from another run."""
    sizes = head.partition.sizes
    if head.partition == rule(head.num_classes, len(sizes)) or num_classes == head.num_classes:
        return
    # By the ceil rule the last rank may rightly be much smaller.
    suspects = range(len(sizes) - (rule == Partition.ceil and len(set(sizes[:-1])) > 1))
    odd = max(suspects, key=lambda rank: (abs(sizes[rank] - median_low(sizes)), rank))
    raise shards[odd].file.error(
        f"has {sizes[odd]} classes, which does not fit the trainer's split: the ranks hold "
        f"{listed(sizes, 16)}. It is probably from another run. If these sizes are right, pass "
        "their sum as num_classes (--num-classes)."
    )


def without_padding(head: Head, shards: Sequence[Shard], num_classes: int | None) -> Head:
    """For formats in which every rank stores ceil(C / W) rows, the last ones unused."""
    sizes, first = head.partition.sizes, shards[0].file
    require_same(zip((shard.file for shard in shards), sizes, strict=True), "a row count of")
    if num_classes is None:
        raise ambiguous(
            f"{first.path.parent} pads its shards to {head.num_classes} rows, and does not say "
            "how many of them are classes.",
            "num_classes",
            "to say",
        )
    partition = Partition.ceil(num_classes, len(sizes))
    if partition.sizes[0] != sizes[0]:
        raise first.error(
            f"has {sizes[0]} rows, but {num_classes} classes over the {len(sizes)} ranks found "
            f"make {partition.sizes[0]}. Is the rank after {shards[-1].file.name} missing, or "
            "num_classes wrong?"
        )
    tensors: dict[str, LazyArray] = {k: Joined([v], num_classes) for k, v in head.tensors.items()}
    return replace(head, partition=partition, tensors=tensors)


def uneven_axis(shards: Sequence[Shard]) -> int | None:
    """The only axis along which the shards differ, which must be the classes'."""
    require_matrices(shards)
    uneven = [axis for axis in (0, 1) if len({shard.array.shape[axis] for shard in shards}) > 1]
    if len(uneven) == 2:
        axis = min(uneven, key=lambda axis: len({shard.array.shape[axis] for shard in shards}))
        require_same(((file, array.shape[axis]) for file, array in shards), "a width of")
    return uneven[0] if uneven else None
