"""Fits one checkpoint's contents to a target format, and names whatever does not carry over."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyshard.checkpoint.contents import FACTORS, Contents, Convention, Head
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.inert.tree import updated
from pyshard.checkpoint.streaming.lazy import Converted, LazyArray, zeros
from pyshard.errors import ArgumentError, ArgumentTypeError, ambiguous, listed, warn
from pyshard.resharding.dtypes import CONVERTIBLE, dtype_name, numpy_dtype

_FLOAT32 = np.dtype(np.float32)
_PARTS = {"model": "backbone", "optimizer": "backbone's optimizer state", "scheduler": "scheduler"}


def float_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is not None and dtype_name(dtype) not in CONVERTIBLE:
        raise ArgumentTypeError(f"dtype must be one of {listed(CONVERTIBLE)}, got {dtype}.")
    return None if dtype is None else numpy_dtype(dtype_name(dtype))


def cast(tensors: dict[str, LazyArray], dtype: np.dtype[Any] | None) -> dict[str, LazyArray]:
    if dtype is None:
        return tensors
    result = {}
    for name, array in tensors.items():
        if name == "weight" and dtype.itemsize > 2:
            array = tensors.get("master_weight", array)
        if name.endswith("exp_avg_sq") and dtype == np.float16 != array.dtype:
            warn(f"{name} stays {array.dtype}: in float16 most of it would become zero.")
        elif name != "master_weight":
            array = Converted(array, dtype)
        result[name] = array
    return result


def describe(convention: Convention) -> str:
    factors = " and ".join(FACTORS[factor] for factor in sorted(convention))
    return f"multiplied by {factors}" if factors else "as torch keeps it"


def rescaled(head: Head, wanted: Convention, scale: float | None, user: str) -> Head:
    """The head with optimizer state that means the same to `user`, or else with none."""
    state = head.optimizer_state
    if scale is not None:
        tensors = dict(head.tensors)
        for name in state:
            factor = scale**2 if name.endswith("exp_avg_sq") else scale
            tensors[name] = Converted(tensors[name], tensors[name].dtype, factor)
        return replace(head, tensors=tensors, convention=wanted)
    if head.convention == wanted or not state:
        return replace(head, convention=wanted)
    warn(
        f"The source stores its {listed(state)} {describe(head.convention)}, and {user} expects "
        f"it {describe(wanted)}. It is dropped, and starts again from zero. To keep it, pass the "
        "factor between the two as momentum_scale (--momentum-scale)."
    )
    tensors = {name: array for name, array in head.tensors.items() if name not in state}
    return replace(head, tensors=tensors, convention=wanted, step=None)


@dataclass(frozen=True)
class Adaptation:
    target: WritableFormat
    world_size: int
    dtype: np.dtype[Any] | None = None
    momentum_scale: float | None = None

    def __post_init__(self) -> None:
        scale = self.momentum_scale
        if scale is not None and not (
            isinstance(scale, int | float | np.number) and math.isfinite(scale)
        ):
            raise ArgumentError(f"momentum_scale must be a finite number, got {scale!r}.")

    def of(self, source: Contents, chosen: dict[str, Head]) -> Contents:
        """A checkpoint keeps all its heads in its own format. Elsewhere `chosen` are kept."""
        heads = source.heads if source.format == self.target.name else chosen
        if len(heads) > 1 and not self.target.several_heads:
            problem = (
                f"{source.path} holds the heads {listed(heads)}; {self.target.name} takes one."
            )
            raise ambiguous(problem, "head")
        if others := [name for name in source.heads if name not in heads]:
            warn(f"The other heads are left out: {listed(others)}.")
            source = replace(source, origin="")
        base = self._carried(source)
        is_own = base.origin == self.target.origin
        heads = {k: self._head(head, base, head if is_own else None) for k, head in heads.items()}
        return self._finished(base, heads)

    def into(self, head: Head, template: Contents, name: str) -> Contents:
        """The template, with `head` in place of its head of that name."""
        model = template.heads[name]
        if template.format != self.target.name:
            raise ArgumentError(
                f"The template is in the {template.format} format, not {self.target.name}."
            )
        if model.embedding_size != head.embedding_size:
            raise ArgumentError(
                f"The template's embedding size is {model.embedding_size}, but the source's is "
                f"{head.embedding_size}."
            )
        warn(
            f"The backbone, its optimizer state and the counters are the template's "
            f"({template.path}), not the source's. The centres fit only the backbone that they "
            "were trained with: port that one's weights over the template's."
        )
        buffers = updated(
            model.buffers, {k: v for k, v in head.buffers.items() if k in model.buffers}
        )
        heads = {k: self._head(h, template, h) for k, h in template.heads.items() if k != name}
        head = replace(head, settings=model.settings, buffers=buffers, parameter=model.parameter)
        heads[name] = self._head(head, template, model)
        if head.buffers:  # The template's own for each rank would replace them.
            template = replace(template, rank_tree=None, rank_differences="")
        return self._finished(template, {k: heads[k] for k in template.heads})

    def _carried(self, source: Contents) -> Contents:
        """The source without what the target cannot take of its state."""
        target, parts = self.target, source.state
        if source.format == target.name:
            return source
        if source.rank_differences:
            warn(f"Ranks differ in {source.rank_differences}. Only rank 0's are carried over.")
        source = replace(source, rank_tree=None, rank_differences="")
        if target.manifest or source.origin == target.origin:
            return source
        bare = replace(source, origin="", native=None, companions={}, companion_payloads=())
        if not target.takes_state_of(source):
            warn(
                "The output holds the head alone. It lacks a backbone, the backbone's optimizer "
                "state, the scheduler and the counters, so its trainer cannot resume from it as it "
                f"is. Pass a checkpoint in the {target.name} format as template (--template) to "
                "supply them."
            )
            return replace(bare, state={}, roles={})
        if target.roles is None:
            return bare
        state = {role: source.role(role) for role in target.roles if source.role(role) is not None}
        if lost := [key for key in parts if key not in (source.roles.get(r, r) for r in state)]:
            warn(
                f"The {target.name} format has no place for these, which are left out: "
                f"{listed(lost)}."
            )
        if lacking := [_PARTS.get(role, role) for role in target.roles if role not in state]:
            warn(f"The output lacks what the source does not hold: {listed(lacking)}.")
        return replace(bare, state=state, roles={})

    def _head(self, head: Head, base: Contents, model: Head | None) -> Head:
        """`model` has the tensors that the trainer of `base` expects, where that is known."""
        target = self.target
        head = replace(head, tensors=cast(head.tensors, self.dtype))
        tensors = self._storable(head, model)
        wanted = target.convention(base, head, tensors["weight"].dtype)
        if target.manifest and self.momentum_scale is not None:
            wanted = frozenset()
        if self.momentum_scale is None and head.convention == wanted and not target.manifest:
            self._warn_of_world_size(head)
        head = rescaled(replace(head, tensors=tensors), wanted, self.momentum_scale, target.name)
        if model:
            head = self._completed(head, model, known=tensors)
        elif head.buffers and target.tensors is not None:
            warn(f"The head's buffers are left out: {listed(head.buffers)}.")
            head = replace(head, buffers={})
        return replace(head, partition=target.partition(head.num_classes, self.world_size))

    def _storable(self, head: Head, model: Head | None) -> dict[str, LazyArray]:
        target = self.target
        names = target.tensors
        if model:  # Its optimizer, if it has one, decides which state is of use.
            names = {*model.tensors, *(() if model.optimizer_state else names or ())}
        tensors = {k: v for k, v in head.tensors.items() if names is None or k in names}
        if lost := [name for name in head.tensors if name not in tensors]:
            hint = " With dtype float32 (--dtype) the centres are taken from master_weight."
            hint *= "master_weight" in lost and tensors["weight"].dtype.itemsize == 2
            if lost != ["master_weight"] or hint:
                user = "The template's trainer" if model else f"The {target.name} format"
                warn(f"{user} has no place for {listed(lost)}, which is left out.{hint}")
        if self.dtype is not None:
            if target.framework == "paddle" and self.dtype.name not in (target.dtypes or ()):
                raise ArgumentError(
                    f"{target.name} cannot load {self.dtype}, only {listed(target.dtypes or ())}."
                )
            return tensors
        for name, array in tensors.items():
            if model and name in model.tensors:
                tensors[name] = Converted(array, model.tensors[name].dtype)
            elif target.dtypes and array.dtype.name not in target.dtypes:
                tensors[name] = Converted(array, _FLOAT32)
            if tensors[name].dtype.itemsize < array.dtype.itemsize:
                warn(
                    f"{name} is rounded from {array.dtype} to {tensors[name].dtype}, which its "
                    "trainer uses."
                )
        return tensors

    def _completed(self, head: Head, model: Head, known: dict[str, LazyArray]) -> Head:
        tensors, weight = dict(head.tensors), head.tensors["weight"]
        missing = [name for name in model.tensors if name not in tensors]
        for name in missing:
            like = model.tensors[name]
            if name == "master_weight":
                tensors[name] = Converted(weight, like.dtype)
            else:
                tensors[name] = zeros((weight.rows, *like.shape[1:]), like.dtype)
        if unexplained := [name for name in missing if name not in ("master_weight", *known)]:
            warn(f"The source has no {listed(unexplained)}, so that starts from zero.")
        return replace(head, tensors=tensors, step=0 if "exp_avg" in missing else head.step)

    def _warn_of_world_size(self, head: Head) -> None:
        old = head.partition.world_size
        if (
            "inverse_world_size" in head.convention
            and head.optimizer_state
            and old != self.world_size
        ):
            warn(
                "This trainer divides the head's gradient by the world size. The momentum keeps "
                "its values, and adjusts within some steps; momentum_scale "
                f"{old / self.world_size:g} (--momentum-scale) would adjust it at once."
            )

    def _finished(self, base: Contents, heads: dict[str, Head]) -> Contents:
        old, new = base.world_size, self.world_size
        if old != new:
            if base.rank_differences:
                warn(
                    f"Ranks differ in {base.rank_differences}. New rank r takes those of old rank "
                    f"r mod {old}."
                )
            if base.role("scheduler") or (base.framework == "paddle" and base.native):
                warn(
                    f"The learning-rate schedule counts steps at the total batch size of {old} "
                    f"ranks. To keep the schedule on {new}, keep that total: multiply the batch "
                    f"size per GPU by {old}/{new}."
                )
        return replace(base, heads=heads)
