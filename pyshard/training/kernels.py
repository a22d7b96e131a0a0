"""The native kernels that training uses, for torch tensors."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyshard import _C
from pyshard.resharding.frameworks import TORCH

_HUGE_PAGES_FROM = 4 << 20


class Coefficients(NamedTuple):
    """As in csrc/core/update.h."""

    lr: float
    sign: float
    decay: float
    keep_first: float = 0
    keep_second: float = 0
    take_first: float = 0
    take_second: float = 0
    gradient_share: float = 0
    momentum_share: float = 0
    root_correction: float = 0
    eps: float = 0


def key(*parts: object) -> int:
    """64 bits that seed one stream of random numbers."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _view(tensor: Tensor) -> _C.View:
    return TORCH.view(tensor, 0, "the head's tensor")


def empty(shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
    """On the host, with huge pages: faulting in small ones costs more than a pass over them."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGES_FROM:
        _view(tensor).advise_huge_pages()
    return tensor


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)


def draw(out: Tensor, first: int, key: int, parameter: float) -> Tensor:
    view = _view(out)
    _C.draw(view, first, key, parameter, TORCH.stream(view.device), torch.get_num_threads())
    TORCH.mark_written(out)
    return out


def update(
    arrays: Sequence[Tensor],
    gradient: Tensor,
    index: Tensor | None,
    every_row: bool,
    coefficients: Coefficients,
    key: int,
    first_class: int,
) -> None:
    views = [_view(array) for array in arrays]
    rows = _view(gradient.to(arithmetic_dtype(arrays[0].dtype)).contiguous())
    where = TORCH.stream(rows.device), torch.get_num_threads()
    selected = None if index is None else _view(index)
    _C.update(views, rows, selected, every_row, coefficients, key, first_class, *where)
    for array in arrays:
        TORCH.mark_written(array)
