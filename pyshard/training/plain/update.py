"""The twin of the optimizer's step, with the kernel's noise for stochastic rounding."""

import torch
from torch import Tensor

from pyshard._C import Rule
from pyshard.head import passes
from pyshard.training.plain.hashes import hash32, hash64, pieces


def update(work: passes.Update) -> None:
    rows, width = work.weight.shape
    if work.every_row or work.index is None:
        for piece in pieces(rows, width):
            numbers = torch.arange(piece.start, piece.stop, device=work.weight.device)
            _update_rows(work, numbers, _gradient_of(work, numbers))
    else:
        for piece in pieces(len(work.index), width):
            _update_rows(work, work.index[piece], work.gradient[piece])


def _gradient_of(work: passes.Update, rows: Tensor) -> Tensor:
    """Zero for the rows that have none."""
    gradient: Tensor = work.gradient
    if work.index is None:
        return gradient.index_select(0, rows)
    if len(work.index) == 0:
        return gradient.new_zeros(len(rows), gradient.shape[1])
    slots = torch.searchsorted(work.index, rows).clamp_max(len(work.index) - 1)
    is_sampled = work.index.index_select(0, slots) == rows
    return torch.where(is_sampled[:, None], gradient.index_select(0, slots), 0)


def _update_rows(work: passes.Update, rows: Tensor, gradient: Tensor) -> None:
    names = [
        name for name in ("weight", "first", "second", "peak") if getattr(work, name) is not None
    ]
    old = {name: getattr(work, name).index_select(0, rows).to(gradient.dtype) for name in names}
    gradient = gradient * work.coefficients.gradient_factor
    if work.factor is not None:
        gradient *= work.factor
    rule = _sgd if work.rule in (Rule.PLAIN_SGD, Rule.MOMENTUM_SGD) else _adamw
    new = rule(work.rule, work.coefficients, old, gradient)
    if work.weight.dtype == torch.bfloat16:
        noise = _noise(work, rows)
        new = {name: _round_stochastically(values, noise[name]) for name, values in new.items()}
    for name, values in new.items():
        getattr(work, name).index_copy_(0, rows, values)


def _sgd(
    rule: Rule, c: passes.Coefficients, old: dict[str, Tensor], gradient: Tensor
) -> dict[str, Tensor]:
    gradient = gradient + c.decay * old["weight"]
    if rule is Rule.PLAIN_SGD:
        return {"weight": old["weight"] - c.lr * gradient}
    first = c.keep_first * old["first"] + c.take_first * gradient
    direction = c.gradient_share * gradient + c.momentum_share * first
    return {"weight": old["weight"] - c.lr * direction, "first": first}


def _adamw(
    rule: Rule, c: passes.Coefficients, old: dict[str, Tensor], gradient: Tensor
) -> dict[str, Tensor]:
    new = {
        "first": c.keep_first * old["first"] + c.take_first * gradient,
        "second": c.keep_second * old["second"] + c.take_second * gradient * gradient,
    }
    variance = new["second"]
    if rule is Rule.AMSGRAD:
        variance = new["peak"] = torch.maximum(old["peak"], variance)
    direction = new["first"] / (variance.sqrt() * c.root_correction + c.eps)
    return new | {"weight": old["weight"] * c.decay - c.lr * direction}


def _noise(work: passes.Update, rows: Tensor) -> dict[str, Tensor]:
    """For each array, numbers whose low 16 bits are random."""
    columns = torch.arange(work.weight.shape[1], device=rows.device)
    noise = hash32(hash64(work.key, rows + work.first_class)[:, None] + columns)
    more_noise = hash32(noise)
    return {"weight": noise, "first": noise >> 16, "second": more_noise, "peak": more_noise}


def _round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    bits = (values.view(torch.int32) + (noise & 0xFFFF).int()) & ~0xFFFF
    return torch.where(values.isnan(), values, bits.view(torch.float32)).bfloat16()
