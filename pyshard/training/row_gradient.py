"""The gradient of a sampled head: a tensor in `.grad` that stores only the sampled rows.

A sparse COO gradient would break clipping, weight decay and AdamW, and a gradient kept outside
`.grad` would escape unscaling. `RowGradient` does those on its rows, and acts as a dense tensor for
all else.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyshard.errors import ArgumentError
from pyshard.head.backward import expand
from pyshard.head.ops import FactoredGradient
from pyshard.training import private_api
from pyshard.training.backend import TorchBackend, empty
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.dtensors import is_dtensor

aten = torch.ops.aten
_PRIVATE = private_api.operators()


class GradientRows:
    """The storage of a `RowGradient`, which its detached aliases share.

    The backward pass also finds each row's norm. With those norms, checking for overflow and
    clipping read no row, and a factor can wait for the update to apply it. A caller of `values`
    might change the rows, so `values` writes them out, applies the factor and drops the norms.
    """

    def __init__(
        self,
        values: Tensor | FactoredGradient,
        index: Tensor | None,
        comm: TorchCommunicator,
        row_norms: Tensor | None = None,
    ) -> None:
        self.comm = comm
        self.replace(values, index)
        self._row_norms = row_norms

    def replace(
        self, values: Tensor | FactoredGradient, index: Tensor | None, *, is_expanded: bool = False
    ) -> None:
        self._values = values
        # The sampled classes, ascending. None is all. On a GPU it may end in padding, which is the
        # number of classes, and whose rows are zero.
        self.index = index
        # Whether `values` has a row for every class all the same, since someone asked for a view.
        self.is_expanded = is_expanded
        self._row_norms = None
        # A number that is finite only if all the row norms are.
        self._finite_check: Tensor | None = None
        self._factor: Tensor | None = None

    @property
    def _like(self) -> Tensor:
        """A tensor with the values' dtype and device."""
        values = self._values
        like: Tensor = values.label_rows if isinstance(values, FactoredGradient) else values
        return like

    @property
    def values(self) -> Tensor:
        values = self._values
        if isinstance(values, FactoredGradient):
            with torch.inference_mode(False):  # They are kept, and changed outside it.
                values = expand(values, TorchBackend(self._like.device))
        assert isinstance(values, Tensor)
        if self._factor is not None:
            values.mul_(self._factor)
        self.replace(values, self.index, is_expanded=self.is_expanded)
        return values

    def clear(self) -> None:
        count = self._values.sub_centres if isinstance(self._values, FactoredGradient) else 1
        nothing = self._like.new_empty(0, count * self._like.shape[1])
        self.replace(nothing, nothing.new_empty(0, dtype=torch.int64))

    def clone(self) -> "GradientRows":
        copy = GradientRows(self.values.clone(), self.index, self.comm)
        copy.is_expanded = self.is_expanded
        return copy

    @property
    def is_dense(self) -> bool:
        return self.index is None or self.is_expanded

    def norm(self, order: float) -> Tensor:
        if self._row_norms is None or order != 2:
            return norm_of_rows(self.values, order)
        norm: Tensor = torch.linalg.vector_norm(self._row_norms)
        return norm if self._factor is None else norm * self._factor.abs()

    def finite_checks(self) -> list[Tensor]:
        """Return read-only numbers that are all finite only if every value is."""
        if self._row_norms is None:
            return [self.values.sum()]
        if self._finite_check is None:
            self._finite_check = self._row_norms.sum()
        return [self._finite_check] if self._factor is None else [self._finite_check, self._factor]

    def set_finite_check(self, number: Tensor) -> None:
        """Reuse a number that is finite only if all rows are. The caller must not change it."""
        self._finite_check = number.to(self._like.device)

    def scale(self, factor: Tensor) -> None:
        """Multiply by one number, which the caller must not change afterwards."""
        factor = factor.reshape(()).to(self._like.device)
        if self._row_norms is None:
            self.values.mul_(factor)
        else:
            factor = factor.to(self._like.dtype)
            self._factor = factor if self._factor is None else self._factor * factor

    def unscaled(self) -> tuple[Tensor | FactoredGradient, Tensor | None]:
        """Return the stored values, read-only, and the factor that they still lack."""
        return self._values, self._factor


def norm_of_rows(values: Tensor, order: float) -> Tensor:
    if values.numel() == 0:
        return values.new_zeros(())
    # By rows first: one float32 sum over all of a shard would lose digits.
    by_row = torch.linalg.vector_norm(values, order, dim=1)
    norm: Tensor = torch.linalg.vector_norm(by_row, order)
    return norm


class RowGradient(Tensor):
    rows: GradientRows
    __torch_function__ = private_api.no_torch_function()

    def __new__(cls, rows: GradientRows, like: Tensor) -> "RowGradient":
        self: RowGradient = private_api.tensor_without_storage(cls, like.shape, like)
        self.rows = rows
        return self

    def __init__(self, rows: GradientRows, like: Tensor) -> None:
        pass

    def dense(self) -> Tensor:
        rows = self.rows
        if rows.index is None or rows.is_expanded:
            return rows.values.to(self.dtype)
        zeros = empty(self.shape, self.dtype, self.device).zero_()
        return _add_rows(zeros, rows.index, rows.values)

    def expanded(self) -> Tensor:
        """Like `dense`, but the gradient keeps the dense memory, and so sees changes to it."""
        rows = self.rows
        rows.replace(self.dense(), rows.index, is_expanded=rows.index is not None)
        return rows.values

    # torch refuses these for any subclass.
    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient({tuple(self.shape)}, index={self.rows.index}, {self.rows.values})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler = _HANDLERS.get(op.overloadpacket)
        result = handler(op, *args, **kwargs or {}) if handler else NotImplemented
        if result is not NotImplemented:
            return result
        # What is written to, or viewed, has to be memory that the gradient keeps.
        arguments = private_api.arguments_of(op)
        kept = {argument.name for argument in arguments if argument.is_aliased}

        def plain(name: str, value: Any) -> Any:
            return private_api.map_instances(
                cls, cls.expanded if name in kept else cls.dense, value
            )

        positional = [plain(each.name, value) for each, value in zip(arguments, args, strict=False)]
        keywords = {name: plain(name, value) for name, value in (kwargs or {}).items()}
        return op(*positional, **keywords)


def stored(gradient: Tensor) -> Tensor:
    """Return the memory that holds all of a gradient's non-zero values."""
    if isinstance(gradient, RowGradient):
        return gradient.rows.values
    return private_api.sparse_values(gradient) if gradient.is_sparse else gradient


def _add_rows(total: Tensor, places: Tensor, rows: Tensor, factor: float = 1) -> Tensor:
    """Add `rows` at `places`. A place past the end is padding, whose zeros go to the last row."""
    return total.index_add_(0, places.clamp_max(len(total) - 1), rows.to(total.dtype), alpha=factor)


def _union(first: Tensor, second: Tensor, num_classes: int) -> Tensor:
    """Merge two indices. On a GPU the result is padded, since its size would need a wait."""
    both = torch.cat([first, second])
    if not both.is_cuda:
        unique: Tensor = both.unique()
        return unique
    both = both.sort().values
    both[1:].masked_fill_(both[1:] == both[:-1], num_classes)
    return both.sort().values[:num_classes]


def _clone(op: Any, gradient: RowGradient, **options: Any) -> Tensor:
    return RowGradient(gradient.rows.clone(), gradient)


def _zero(op: Any, gradients: Any) -> Any:
    for gradient in gradients if isinstance(gradients, list) else [gradients]:
        if isinstance(gradient, RowGradient):
            gradient.rows.clear()
        else:
            gradient.zero_()
    return None if isinstance(gradients, list) else gradients


def _add(op: Any, total: Any, other: Any, alpha: float = 1) -> Any:
    are_both_ours = isinstance(total, RowGradient) and isinstance(other, RowGradient)
    if not are_both_ours or private_api.overload_of(op) != "Tensor":
        return NotImplemented
    result: Any = total if op.overloadpacket is aten.add_ else _clone(op, total)
    ours, theirs = result.rows, other.rows
    if ours.index is not None and len(ours.index) == 0 and not ours.is_expanded:
        ours.replace(theirs.values * alpha, theirs.index, is_expanded=theirs.is_expanded)
        return result
    index = None
    if ours.index is not None and theirs.index is not None:
        index = _union(ours.index, theirs.index, len(result))
    is_dense = ours.is_dense or theirs.is_dense

    def accumulate(values: Tensor, part: GradientRows, factor: float) -> Tensor:
        if part.index is None or part.is_expanded:
            return values.add_(part.values, alpha=factor)
        slots = part.index if index is None or is_dense else torch.searchsorted(index, part.index)
        return _add_rows(values, slots, part.values, factor)

    values = ours.values
    if not ours.is_dense:
        shape = result.shape if index is None or is_dense else (len(index), result.shape[1])
        values = accumulate(empty(shape, values.dtype, result.device).zero_(), ours, 1)
    accumulate(values, theirs, alpha)
    ours.replace(values, index, is_expanded=is_dense and index is not None)
    return result


def _scale(op: Any, gradients: Any, factor: Any, **options: Any) -> Any:
    if not isinstance(factor, int | float) and getattr(factor, "ndim", 1) != 0:
        return NotImplemented
    if is_dtensor(factor):
        raise ArgumentError(
            "torch cannot clip FSDP2's parameters and the head together. Use "
            "pyshard.optim.clip_grad_norm_."
        )
    is_list = isinstance(gradients, list)
    can_wait = isinstance(factor, Tensor) and op.overloadpacket in (
        aten.mul_,
        _PRIVATE.multiply_all,
    )
    rest = []
    for gradient in gradients if is_list else [gradients]:
        if can_wait and isinstance(gradient, RowGradient):
            gradient.rows.scale(factor.clone())
        else:
            rest.append(stored(gradient))
    if rest:
        op(rest if is_list else rest[0], factor, **options)
    return None if is_list else gradients


def _norm_of_each(op: Any, gradients: list[Tensor], order: float = 2, dtype: Any = None) -> Any:
    norm = aten.linalg_vector_norm
    return [_norm(norm, gradient, order, None, False, dtype=dtype) for gradient in gradients]


def _norm(op: Any, gradient: Tensor, order: float = 2, *args: Any, **options: Any) -> Any:
    is_along_an_axis = bool(args) and args[0] is not None
    if isinstance(gradient, RowGradient) and (order <= 0 or is_along_an_axis):
        return op(gradient.dense(), order, *args, **options)
    if isinstance(gradient, RowGradient):  # The norm of one number, in the form that was asked for.
        values = gradient.rows.norm(order).view(1, 1)
        norm = op(values, math.inf, *args, **options | {"dtype": None})
    else:
        values = stored(gradient)
        norm = op(values if values.numel() else values.new_zeros(1, 1), order, *args, **options)
    if isinstance(gradient, RowGradient) and not gradient.rows.comm.is_alone:
        norm = _for_clipping(norm, order, gradient.rows)
    return norm.to(options.get("dtype") or gradient.dtype)


def _for_clipping(norm: Tensor, order: float, rows: GradientRows) -> Tensor:
    """Return the norm over all ranks if torch is clipping, so that all scale by one factor."""
    callers = private_api.calling_clippers()
    if "clip_grad_norm_" in callers:
        whole: Tensor = torch.linalg.vector_norm(rows.comm.all_gather(norm), order)
        return whole.reshape(norm.shape)
    if "_get_total_norm" in callers:  # One rank alone may call it, so it cannot be collective.
        raise ArgumentError(
            "get_total_norm sees only this rank's classes of the head, so clipping by it would "
            "make the ranks' backbones drift apart. Use pyshard.optim.clip_grad_norm_."
        )
    return norm


def _unscale(op: Any, gradients: list[Tensor], found: Tensor, inverse: Tensor) -> None:
    """Do GradScaler's check. One shard's overflow makes every rank skip, and lower its scale."""
    for gradient in gradients:
        if isinstance(gradient, RowGradient):
            op([torch.stack(gradient.rows.finite_checks()).float()], found, inverse)
            gradient.rows.scale(inverse)
    if others := [gradient for gradient in gradients if not isinstance(gradient, RowGradient)]:
        op(others, found, inverse)
    for comm in dict.fromkeys(g.rows.comm for g in gradients if isinstance(g, RowGradient)):
        comm.all_reduce_max(found)


def _alias(op: Any, gradient: RowGradient) -> Tensor:
    return RowGradient(gradient.rows, gradient)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach: _alias,
    aten.alias: _alias,
    aten.clone: _clone,
    aten.zero_: _zero,
    _PRIVATE.zero_all: _zero,
    aten.add: _add,
    aten.add_: _add,
    aten.mul_: _scale,
    aten.div_: _scale,
    _PRIVATE.multiply_all: _scale,
    _PRIVATE.divide_all: _scale,
    aten.linalg_vector_norm: _norm,
    _PRIVATE.norm_of_each: _norm_of_each,
    _PRIVATE.check_and_unscale: _unscale,
}
