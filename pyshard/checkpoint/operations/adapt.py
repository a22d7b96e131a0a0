"""Fits one checkpoint's contents to a target format, and names whatever does not carry over."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyshard.checkpoint.backbones import image_input
from pyshard.checkpoint.contents import (
    SUB_CENTRES,
    Contents,
    Convention,
    ReadResult,
    StoredHead,
    describe_convention,
    is_extra,
)
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.io.arrays import Converted, LazyArray, zeros
from pyshard.checkpoint.io.tree import updated
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.checkpoint.operations import translate
from pyshard.checkpoint.operations.per_class import require_declared
from pyshard.checkpoint.operations.translate import ENTRY_LABELS
from pyshard.errors import (
    ArgumentError,
    ArgumentTypeError,
    ambiguous,
    listed,
    require_allowed,
    warn,
)
from pyshard.resharding.dtypes import CONVERTIBLE, dtype_name, numpy_dtype

Tensors = dict[str, LazyArray]

_FLOAT32 = np.dtype(np.float32)
_PARTS = {"model": "backbone", "optimizer": "backbone's optimizer state", "scheduler": "scheduler"}


def float_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    if dtype_name(dtype) not in CONVERTIBLE:
        raise ArgumentTypeError(f"dtype must be one of {listed(CONVERTIBLE)}, got {dtype}.")
    return numpy_dtype(dtype_name(dtype))


def cast(tensors: Tensors, dtype: np.dtype[Any] | None) -> Tensors:
    if dtype is None:
        return tensors
    result = dict(tensors)
    for name, array in tensors.items():
        if name == "master_weight" or is_extra(name):
            continue
        if name.endswith("exp_avg_sq") and dtype == np.float16 and array.dtype != dtype:
            warn(f"{name} stays {array.dtype}: in float16 most of it would become zero.")
            continue
        if name == "weight" and dtype.itemsize > 2:
            array = tensors.get("master_weight", array)
        result[name] = Converted(array, dtype)
    return result


def rescaled(
    head: StoredHead, wanted: Convention, scale: float | None, user: str
) -> tuple[StoredHead, list[str]]:
    """Convert a head's optimizer state to a convention, or drop it and say why."""
    state = head.optimizer_state
    if scale is not None:
        tensors = dict(head.tensors)
        for name in state:
            factor = scale**2 if name.endswith("exp_avg_sq") else scale
            tensors[name] = Converted(tensors[name], tensors[name].dtype, factor)
        return replace(head, tensors=tensors, convention=wanted), []
    if head.convention == wanted or not state:
        return replace(head, convention=wanted), []
    loss = (
        f"The source stores its {listed(state)} {describe_convention(head.convention)}, and {user} "
        f"expects it {describe_convention(wanted)}. Without the factor between the two as "
        "momentum_scale (--momentum-scale), it starts again from zero."
    )
    tensors = {name: array for name, array in head.tensors.items() if name not in state}
    return replace(head, tensors=tensors, convention=wanted, step=None), [loss]


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """The target format, world size and dtype that a checkpoint is fitted to."""

    target: WritableFormat
    world_size: int
    dtype: np.dtype[Any] | None = None
    momentum_scale: float | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        scale = self.momentum_scale
        if scale is None:
            return
        if not isinstance(scale, int | float | np.number) or not math.isfinite(scale):
            raise ArgumentError(f"momentum_scale must be a finite number, got {scale!r}.")

    def of(self, source: ReadResult, chosen: dict[str, StoredHead]) -> Contents:
        """Adapt a source. Its own format keeps all of its heads, and another keeps `chosen`."""
        if source.format == self.target.name:
            base = source.contents
        else:
            base = self._carried(self._narrowed(source, chosen), chosen)
        is_own_trainer = base.origin == self.target.origin
        adapted = {}
        for name, head in base.heads.items():
            adapted[name] = self._head(head, base, expected=head if is_own_trainer else None)
        return self._finished(base, adapted)

    def into(self, template: CheckpointReader, source: CheckpointReader) -> Contents:
        """Return the template's contents, with the source's head in place of its own."""
        if len(template.heads) > 1:
            raise ArgumentError(
                f"The template has the heads {listed(template.heads)}. Open it with head "
                "(--template-head) to choose."
            )
        head, replaced = source.head, template.head
        if template.format not in (self.target.name, self.target.read_as):
            raise ArgumentError(
                f"The template is in the {template.format} format, not {self.target.name}."
            )
        if replaced.embedding_size != head.embedding_size:
            raise ArgumentError(
                f"The template's embedding size is {replaced.embedding_size}, but the source's is "
                f"{head.embedding_size}."
            )
        if replaced.sub_centres != head.sub_centres:
            raise ArgumentError(
                f"The template has sub_centres={replaced.sub_centres}, but the source has "
                f"sub_centres={head.sub_centres}. If either has several rows for each class in a "
                "trainer's files, open it with sub_centres (--sub-centres)."
            )
        warn(
            f"The backbone, its optimizer state and the counters are the template's "
            f"({template.location}), not the source's. The centres fit only the backbone that they "
            "were trained with. Without a template, the source's own is carried if it can be."
        )
        require_declared(source)
        is_resized = head.num_classes != replaced.num_classes
        require_declared(
            template,
            format=template.format,
            world_size=self.world_size,
            has_new_classes=is_resized,
        )
        usable = {name: value for name, value in head.buffers.items() if name in replaced.buffers}
        head = replace(
            head,
            settings=replaced.settings,
            buffers=updated(replaced.buffers, usable),
            parameter=replaced.parameter,
        )
        base = template.contents
        adapted = {}
        for name, own in base.heads.items():
            adapted[name] = self._head(head if name == template.head_name else own, base, own)
        if head.buffers:  # The template's own for each rank would replace them.
            base = base.with_ranks_alike()
        return self._finished(base, adapted)

    def _narrowed(self, source: ReadResult, chosen: dict[str, StoredHead]) -> Contents:
        """Check the choice of heads. Without all of them, the trainer's extras no longer apply."""
        if len(chosen) > 1 and not self.target.several_heads:
            problem = f"{source.location} holds the heads {listed(chosen)}"
            raise ambiguous(f"{problem}; {self.target.name} takes one.", "head")
        contents = source.contents
        if others := [name for name in contents.heads if name not in chosen]:
            warn(f"The other heads are left out: {listed(others)}.")
            if contents.format_extras is not None:
                contents = replace(
                    contents, format_extras=replace(contents.format_extras, origin="")
                )
        return contents

    def _carried(self, source: Contents, chosen: dict[str, StoredHead]) -> Contents:
        """Return as much of another format's contents as the target can take."""
        target = self.target
        if source.rank_differences:
            warn(f"Ranks differ in {source.rank_differences}. Only rank 0's are carried over.")
        is_own = source.origin == target.origin and not translate.needs_translation(source, target)
        if target.is_neutral or is_own:
            return replace(source.with_ranks_alike(), heads=chosen)
        translate.require_backbone_role(source)
        input = image_input.DeclaredInput(source, {})
        # DCP keeps our own record, but no trainer's configuration.
        if input.order or target.roles is not None or source.framework != "torch":
            lost = f"The {target.name} format does not record that, so it will get the usual one."
            require_allowed([f"{note} {lost}" for note in input.notes], self.strict)
        if source.framework == target.framework == "torch":
            translate.warn_of_other_class(source, target)
            return self._in_roles(replace(source, heads=chosen, format_extras=None))
        try:
            contents = translate.translate(source, chosen, target, self.strict)
        except translate.UntranslatableError as reason:
            warn(
                "The output holds the head alone. It lacks a backbone, the backbone's optimizer "
                "state, the scheduler and the counters, so its trainer cannot resume from it as it "
                f"is. {reason} Pass a checkpoint in the {target.name} format as template "
                "(--template) to supply them."
            )
            return replace(source, heads=chosen, state={}, roles={}, format_extras=None)
        return contents if contents.run else self._in_roles(contents)

    def _in_roles(self, source: Contents) -> Contents:
        """Drop those parts of a torch trainer's state that the target has no place for."""
        target = self.target
        if target.roles is None:
            return source

        state = {role: source.role(role) for role in target.roles if source.role(role) is not None}
        kept = {source.key_of(role) for role in state}
        if lost := [key for key in source.state if key not in kept]:
            warn(
                f"The {target.name} format has no place for these, which are left out: "
                f"{listed(ENTRY_LABELS.get(key, key) for key in lost)}."
            )
        if lacking := [_PARTS.get(role, role) for role in target.roles if role not in state]:
            warn(
                f"The output lacks what the source does not hold: {listed(lacking)}. A trainer "
                "that resumes from it has no saved state for that."
            )
        return replace(source, state=state, roles={})

    def _head(self, head: StoredHead, base: Contents, expected: StoredHead | None) -> StoredHead:
        """Adapt one head. `expected` has the tensors that the trainer expects, if that is known."""
        target = self.target
        # Beside a translated backbone, which is float32, Paddle's trainers take no other dtype.
        dtype = _FLOAT32 if self.dtype is None and base.run else self.dtype
        storable = self._storable(cast(head.tensors, dtype), expected)
        tensors = self._loadable(storable, expected)
        wanted = target.convention(base, head, tensors["weight"].dtype)
        if target.is_neutral:
            if self.momentum_scale is not None:
                wanted = frozenset()
        elif self.momentum_scale is None and head.convention == wanted:
            self._warn_of_world_size(head)
        head = replace(head, tensors=tensors)
        head, losses = rescaled(head, wanted, self.momentum_scale, target.name)
        require_allowed(losses, self.strict)
        if expected is not None:
            head = _completed(head, expected, stored=tensors.keys())
        elif head.buffers and target.tensors is not None:
            if names := [ENTRY_LABELS.get(x, x) for x in head.buffers if x != SUB_CENTRES]:
                warn(f"The head's buffers are left out: {listed(names)}.")
            head = replace(head, buffers={})
        # A state dict that counts its sub-centres is for our own head, which wants a row a class.
        is_for_trainer = not target.is_neutral and SUB_CENTRES not in head.buffers
        return replace(
            head,
            partition=target.partition(head.num_classes, self.world_size),
            is_stacked=head.sub_centres > 1 and is_for_trainer,
        )

    def _storable(self, tensors: Tensors, expected: StoredHead | None) -> Tensors:
        """Return the tensors that the target has a place for."""
        places = self.target.tensors
        if expected is not None and expected.optimizer_state:
            places = expected.tensors.keys()  # Its optimizer decides which state is of use.
        elif expected is not None:
            places = {*expected.tensors, *(places or ())}
        if places is None:
            return tensors

        lost = [name for name in tensors if name not in places]
        loses_precision = "master_weight" in lost and tensors["weight"].dtype.itemsize == 2
        if loses_precision or any(name != "master_weight" for name in lost):
            user = "The template's trainer" if expected else f"The {self.target.name} format"
            message = f"{user} has no place for {listed(lost, len(lost))}, so that is left out."
            if loses_precision:
                message += " With dtype float32 (--dtype) the centres are taken from master_weight."
            warn(message)
        return {name: array for name, array in tensors.items() if name in places}

    def _loadable(self, tensors: Tensors, expected: StoredHead | None) -> Tensors:
        """Cast the tensors to dtypes that the target's trainer can load."""
        target = self.target
        if self.dtype is not None:
            dtypes = target.dtypes or ()
            if target.framework == "paddle" and self.dtype.name not in dtypes:
                raise ArgumentError(
                    f"{target.name} cannot load {self.dtype}, only {listed(dtypes)}."
                )
            return tensors
        result = dict(tensors)
        for name, array in tensors.items():
            if is_extra(name):
                continue
            if expected is not None and name in expected.tensors:
                result[name] = Converted(array, expected.tensors[name].dtype)
            elif target.dtypes and array.dtype.name not in target.dtypes:
                result[name] = Converted(array, _FLOAT32)
            if result[name].dtype.itemsize < array.dtype.itemsize:
                warn(
                    f"{name} is rounded from {array.dtype} to {result[name].dtype}, which its "
                    "trainer uses."
                )
        return result

    def _warn_of_world_size(self, head: StoredHead) -> None:
        old = head.partition.world_size
        is_divided = "inverse_world_size" in head.convention
        if is_divided and head.optimizer_state and old != self.world_size:
            warn(
                "This trainer divides the head's gradient by the world size. The momentum keeps "
                "its values, and adjusts within some steps; momentum_scale "
                f"{old / self.world_size:g} (--momentum-scale) would adjust it at once."
            )

    def _finished(self, base: Contents, heads: dict[str, StoredHead]) -> Contents:
        old, new = base.world_size, self.world_size
        if old != new and base.rank_differences:
            warn(
                f"Ranks differ in {base.rank_differences}. New rank r takes those of old rank "
                f"r mod {old}."
            )
        # The schedules of Paddle's trainers are among their format extras.
        has_paddle_schedule = base.framework == "paddle" and (base.format_extras or base.run)
        if old != new and (base.role("scheduler") or has_paddle_schedule):
            warn(
                f"The learning-rate schedule counts steps at the total batch size of {old} ranks. "
                f"To keep the schedule on {new}, keep that total: multiply the batch size per GPU "
                f"by {old}/{new}."
            )
        return replace(base, heads=heads)


def _completed(head: StoredHead, expected: StoredHead, stored: Collection[str]) -> StoredHead:
    """Add the expected tensors that a head lacks. Those in `stored` were already reported."""
    tensors = dict(head.tensors)
    weight = tensors["weight"]
    missing = [name for name in expected.tensors if name not in tensors]
    for name in missing:
        like = expected.tensors[name]
        if name == "master_weight":
            tensors[name] = Converted(weight, like.dtype)
        else:
            tensors[name] = zeros((weight.rows, *like.shape[1:]), like.dtype)
    if unexplained := [name for name in missing if name not in ("master_weight", *stored)]:
        warn(f"The source has no {listed(unexplained)}, so that starts from zero.")
    return replace(head, tensors=tensors, step=0 if "exp_avg" in missing else head.step)
