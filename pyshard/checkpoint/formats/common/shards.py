"""Joins the arrays in each rank's files into a head, and refuses shards from different runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

from pyshard.checkpoint.contents import StoredHead, is_extra
from pyshard.checkpoint.formats.common.folder import require_same
from pyshard.checkpoint.io.arrays import Joined, LazyArray, reshaped, reversed_axes
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import checked, module_metadata, updated
from pyshard.checkpoint.optimizer_state import OWN_CLASSES
from pyshard.errors import ambiguous, listed
from pyshard.partition import Partition
from pyshard.resharding.dtypes import CONVERTIBLE

PartitionRule = Callable[[int, int], Partition]


class StoredShard(NamedTuple):
    """One rank's part of a per-class tensor, and the file that errors should name."""

    file: SourceFile
    array: Any


def without_class_range(layer: Any) -> dict[Any, Any]:
    """Copy a head's state dict without its record of which classes it holds."""
    copy = updated(checked(layer, dict), {})
    copy.pop(OWN_CLASSES, None)
    module_metadata(copy).get("", {}).pop(OWN_CLASSES, None)
    return copy


def require_matrices(
    shards: Sequence[StoredShard], name: str = "weight", dimensions: int = 2
) -> None:
    for file, array in shards:
        if not isinstance(array, LazyArray) or len(array.shape) != dimensions:
            raise file.error(f"does not hold the head's {name} as a {dimensions}-D tensor.")
        if array.dtype.name not in CONVERTIBLE:
            raise file.error(
                f"holds the head's {name} as {array.dtype}, which is not a float type."
            )


def collect(ranks: Sequence[Mapping[str, StoredShard]]) -> dict[str, list[StoredShard]]:
    """Regroup each rank's tensors as each tensor's shards."""
    require_same(((rank["weight"].file, listed(sorted(rank))) for rank in ranks), "the tensors")
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def join(
    shards: Mapping[str, Sequence[StoredShard]], class_axis: int = 0, sub_centres: int = 1
) -> StoredHead:
    """Join each tensor's shards. In the files, each class has `sub_centres` adjacent rows."""
    weights = _by_class(_classes_first(shards["weight"], "weight", class_axis), sub_centres)
    require_same(((file, array.shape[1]) for file, array in weights), "embedding size")
    partition = Partition(array.rows for _, array in weights)
    if partition.num_classes == 0 or weights[0].array.shape[1] == 0:
        raise weights[0].file.error("holds a head with nothing in it.")

    tensors: dict[str, LazyArray] = {"weight": Joined([array for _, array in weights])}
    for name in shards:
        if name == "weight":
            continue
        parts = _classes_first(shards[name], name, class_axis)
        if not is_extra(name):
            parts = _by_class(parts, sub_centres)
        for (file, array), (_, weight) in zip(parts, weights, strict=True):
            row = parts[0].array.shape[1:] if is_extra(name) else weight.shape[1 : len(array.shape)]
            if array.shape != (weight.rows, *row):
                raise file.error(
                    f"has {name} of shape {array.shape} for centres of shape {weight.shape}, "
                    "classes first. They are from different runs."
                )
        tensors[name] = Joined([array for _, array in parts])
    return StoredHead(partition=partition, tensors=tensors, sub_centres=sub_centres)


def _by_class(shards: Sequence[StoredShard], sub_centres: int) -> Sequence[StoredShard]:
    """Put each class's sub-centres side by side in one row."""
    if sub_centres == 1:
        return shards
    grouped = []
    for file, array in shards:
        if len(array.shape) == 1:
            raise file.error("has a bias, which a head with sub_centres cannot have.")
        classes, rest = divmod(array.rows, sub_centres)
        if rest:
            raise file.error(
                f"has {array.rows} centres, which is not a multiple of sub_centres={sub_centres}. "
                "If the count is right and the shards cut through classes, first reshard to one "
                "rank without it."
            )
        grouped.append(StoredShard(file, reshaped(array, (classes, sub_centres * array.shape[1]))))
    return grouped


def _classes_first(
    shards: Sequence[StoredShard], name: str, class_axis: int
) -> Sequence[StoredShard]:
    if is_extra(name):
        for file, array in shards:
            if not isinstance(array, LazyArray) or not array.shape or 0 in array.shape[1:]:
                raise file.error(f"does not hold the head's {name} with a row for each class.")
    else:
        require_matrices(shards, name, dimensions=1 if name.startswith("bias") else 2)
    require_same(((file, array.dtype) for file, array in shards), f"{name} of dtype")
    if class_axis == 0:
        return shards
    return [StoredShard(file, reversed_axes(array)) for file, array in shards]


def require_partition_rule(
    head: StoredHead, shards: Sequence[StoredShard], rule: PartitionRule, num_classes: int | None
) -> None:
    """Refuse shard sizes that the trainer would never produce: one is from another run."""
    sizes = head.partition.sizes
    if head.partition == rule(head.num_classes, len(sizes)) or num_classes == head.num_classes:
        return
    suspects = range(len(sizes))
    # By the ceil rule the last rank may rightly be much smaller.
    if rule == Partition.ceil and len(set(sizes[:-1])) > 1:
        suspects = suspects[:-1]
    usual = median_low(sizes)
    odd = max(suspects, key=lambda rank: (abs(sizes[rank] - usual), rank))
    raise shards[odd].file.error(
        f"has {sizes[odd]} classes, which does not fit the trainer's split: the ranks hold "
        f"{listed(sizes, 16)}. It is probably from another run. If these sizes are right, pass "
        "their sum as num_classes (--num-classes). If each class has several rows, pass their "
        "number as sub_centres (--sub-centres)."
    )


def without_padding(
    head: StoredHead, shards: Sequence[StoredShard], num_classes: int | None
) -> StoredHead:
    """Hide the unused last rows of a format in which every rank stores ceil(C / W)."""
    sizes = head.partition.sizes
    first, last = shards[0].file, shards[-1].file
    require_same(zip((shard.file for shard in shards), sizes, strict=True), "a row count of")
    if num_classes is None:
        raise ambiguous(
            f"{first.location.parent} pads its shards to {head.num_classes} rows, and does not say "
            "how many of them are classes.",
            "num_classes",
            "to say",
        )
    partition = Partition.ceil(num_classes, len(sizes))
    if partition.sizes[0] != sizes[0]:
        raise first.error(
            f"has {sizes[0]} rows, but {num_classes} classes over the {len(sizes)} ranks found "
            f"make {partition.sizes[0]}. Is the rank after {last.name} missing, or num_classes "
            "wrong?"
        )
    tensors: dict[str, LazyArray] = {}
    for name, padded in head.tensors.items():
        tensors[name] = Joined([padded], num_classes)
    return replace(head, partition=partition, tensors=tensors)


def uneven_axis(shards: Sequence[StoredShard]) -> int | None:
    """Return the only axis along which the shards differ, which must be the class axis."""
    require_matrices(shards)
    heights = {array.shape[0] for _, array in shards}
    widths = {array.shape[1] for _, array in shards}
    if len(heights) > 1 and len(widths) > 1:
        steadier = 0 if len(heights) <= len(widths) else 1
        require_same(((file, array.shape[steadier]) for file, array in shards), "a width of")
    if len(heights) > 1:
        return 0
    return 1 if len(widths) > 1 else None
