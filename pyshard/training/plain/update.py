"""The twins of the optimizer's step, with the kernel's noise for stochastic rounding."""

from types import SimpleNamespace

import torch
from torch import Tensor

from pyshard._C import Rule
from pyshard.head import keys, passes
from pyshard.training.plain.gradients import factored_rows
from pyshard.training.plain.hashes import hash32, hash64, pieces, signed

# What `PrepareUpdate` has worked out, by the names in `passes.COEFFICIENTS`.
Coefficients = SimpleNamespace


def flag_non_finite(work: passes.FlagNonFinite) -> None:
    skips = ~work.values.isfinite().all()
    if work.found_inf is None:
        work.flags[1] += skips
    else:
        skips |= (work.found_inf != 0).any()
    work.flags[0] = skips


def prepare_update(work: passes.PrepareUpdate) -> None:
    if work.step is not None and not (work.skip is not None and work.skip):
        work.step += 1
    step = 0 if work.step is None else int(work.step)
    if work.key is not None:
        work.key.fill_(signed(keys.numbered(work.key_prefix, step)))

    lr = work.lr if work.lr_on_device is None else float(work.lr_on_device)
    factor = 1 if work.factor is None else float(work.factor)
    c = {"gradient_factor": -factor if work.maximize else factor}
    if work.rule in (Rule.PLAIN_SGD, Rule.MOMENTUM_SGD):
        c |= {"lr": lr, "decay": work.weight_decay, "gradient_share": int(work.nesterov)}
        c |= {"keep_first": work.momentum, "take_first": 1 - work.dampening}
        c |= {"momentum_share": work.momentum if work.nesterov else 1}
    else:
        first, second = work.betas
        c |= {"decay": 1 - lr * work.weight_decay, "eps": work.eps}
        c |= {"keep_first": first, "take_first": 1 - first}
        c |= {"keep_second": second, "take_second": 1 - second}
        if step:  # Or else the very first is skipped.
            c |= {"lr": lr / (1 - first**step), "root_correction": (1 - second**step) ** -0.5}
    values = [c.get(name, 0) for name in passes.COEFFICIENTS]
    work.coefficients.copy_(work.coefficients.new_tensor(values))


def update(work: passes.Update) -> None:
    if work.skip is not None and work.skip:
        return
    (rows, width), device = work.weight.shape, work.weight.device
    if work.every_row or work.index is None:
        for piece in pieces(rows, width):
            numbers = torch.arange(piece.start, piece.stop, device=device)
            _update_rows(work, numbers, _gradient_of(work, numbers))
    else:
        for piece in pieces(int((work.index < rows).sum()), width):
            slots = torch.arange(piece.start, piece.stop, device=device)
            _update_rows(work, work.index[piece], _gradient_at(work, slots))


def _gradient_at(work: passes.Update, slots: Tensor) -> Tensor:
    if work.factored is not None:
        return factored_rows(work.factored, slots)
    assert isinstance(work.gradient, Tensor)
    return work.gradient.index_select(0, slots)


def _gradient_of(work: passes.Update, rows: Tensor) -> Tensor:
    """Zero for the rows that have none."""
    if work.index is None:
        return _gradient_at(work, rows)
    if len(work.index) == 0:
        zeros: Tensor = work.coefficients.new_zeros(len(rows), work.weight.shape[1])
        return zeros
    slots = torch.searchsorted(work.index, rows).clamp_max(len(work.index) - 1)
    is_sampled = work.index.index_select(0, slots) == rows
    return torch.where(is_sampled[:, None], _gradient_at(work, slots), 0)


def _update_rows(work: passes.Update, rows: Tensor, gradient: Tensor) -> None:
    names = [
        name for name in ("weight", "first", "second", "peak") if getattr(work, name) is not None
    ]
    old = {name: getattr(work, name).index_select(0, rows).to(gradient.dtype) for name in names}
    c = Coefficients(**dict(zip(passes.COEFFICIENTS, work.coefficients, strict=True)))
    rule = _sgd if work.rule in (Rule.PLAIN_SGD, Rule.MOMENTUM_SGD) else _adamw
    new = rule(work.rule, c, old, gradient * c.gradient_factor)
    if work.weight.dtype == torch.bfloat16:
        noise = _noise(work, rows)
        new = {name: _round_stochastically(values, noise[name]) for name, values in new.items()}
    for name, values in new.items():
        getattr(work, name).index_copy_(0, rows, values)


def _sgd(
    rule: Rule, c: Coefficients, old: dict[str, Tensor], gradient: Tensor
) -> dict[str, Tensor]:
    gradient = gradient + c.decay * old["weight"]
    if rule is Rule.PLAIN_SGD:
        return {"weight": old["weight"] - c.lr * gradient}
    first = c.keep_first * old["first"] + c.take_first * gradient
    direction = c.gradient_share * gradient + c.momentum_share * first
    return {"weight": old["weight"] - c.lr * direction, "first": first}


def _adamw(
    rule: Rule, c: Coefficients, old: dict[str, Tensor], gradient: Tensor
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
    assert work.key is not None
    key = int(work.key) % 2**64
    noise = hash32(hash64(key, rows + work.first_class)[:, None] + columns)
    more_noise = hash32(noise)
    return {"weight": noise, "first": noise >> 16, "second": more_noise, "peak": more_noise}


def _round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    bits = (values.view(torch.int32) + (noise & 0xFFFF).int()) & ~0xFFFF
    return torch.where(values.isnan(), values, bits.view(torch.float32)).bfloat16()
