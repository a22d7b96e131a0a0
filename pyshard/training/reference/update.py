"""References for the optimizer's step, with the kernel's noise for stochastic rounding."""

from types import SimpleNamespace

import torch
from torch import Tensor

from pyshard._C import Rule
from pyshard.head import keys, ops
from pyshard.training.reference.backward import factored_rows
from pyshard.training.reference.forward import slots_of
from pyshard.training.reference.sampling import hash32, hash64, pieces, signed

# What `PrepareUpdate` has worked out, by the names in `ops.COEFFICIENTS`.
Coefficients = SimpleNamespace


def flag_non_finite(op: ops.FlagNonFinite) -> None:
    skips = ~op.values.isfinite().all()
    if op.found_inf is None:
        op.flags[1] += skips
    else:
        skips |= (op.found_inf != 0).any()
    op.flags[0] = skips


def prepare_update(op: ops.PrepareUpdate) -> None:
    if op.step is not None and not (op.skip is not None and op.skip):
        op.step += 1
    step = 0 if op.step is None else int(op.step)
    if op.key is not None:
        op.key.fill_(signed(keys.numbered(op.key_prefix, step)))

    lr = op.lr if op.lr_on_device is None else float(op.lr_on_device)
    factor = 1 if op.factor is None else float(op.factor)
    c = {"gradient_factor": -factor if op.maximize else factor}
    if op.rule in (Rule.PLAIN_SGD, Rule.MOMENTUM_SGD):
        c |= {"lr": lr, "decay": op.weight_decay, "gradient_share": int(op.nesterov)}
        c |= {"keep_first": op.momentum, "take_first": 1 - op.dampening}
        c |= {"momentum_share": op.momentum if op.nesterov else 1}
    else:
        first, second = op.betas
        c |= {"decay": 1 - lr * op.weight_decay, "eps": op.eps}
        c |= {"keep_first": first, "take_first": 1 - first}
        c |= {"keep_second": second, "take_second": 1 - second}
        if step:  # Or else the very first is skipped.
            c |= {"lr": lr / (1 - first**step), "root_correction": (1 - second**step) ** -0.5}
    values = [c.get(name, 0) for name in ops.COEFFICIENTS]
    op.coefficients.copy_(op.coefficients.new_tensor(values))


def update(op: ops.Update) -> None:
    if op.skip is not None and op.skip:
        return
    (rows, width), device = op.weight.shape, op.weight.device
    if op.every_row or op.index is None:
        for piece in pieces(rows, width):
            numbers = torch.arange(piece.start, piece.stop, device=device)
            _update_rows(op, numbers, _gradient_of(op, numbers))
    else:
        for piece in pieces(int((op.index < rows).sum()), width):
            slots = torch.arange(piece.start, piece.stop, device=device)
            _update_rows(op, op.index[piece], _gradient_at(op, slots))


def _gradient_at(op: ops.Update, slots: Tensor) -> Tensor:
    if op.factored is not None:
        rows = factored_rows(op.factored, slots_of(slots, op.factored.sub_centres))
        return rows.view(len(slots), op.weight.shape[1])
    assert isinstance(op.gradient, Tensor)
    return op.gradient.index_select(0, slots)


def _gradient_of(op: ops.Update, rows: Tensor) -> Tensor:
    """Return the gradient of `rows`, which is zero for those that were not sampled."""
    if op.index is None:
        return _gradient_at(op, rows)
    if len(op.index) == 0:
        zeros: Tensor = op.coefficients.new_zeros(len(rows), op.weight.shape[1])
        return zeros
    slots = torch.searchsorted(op.index, rows).clamp_max(len(op.index) - 1)
    is_sampled = op.index.index_select(0, slots) == rows
    return torch.where(is_sampled[:, None], _gradient_at(op, slots), 0)


def _update_rows(op: ops.Update, rows: Tensor, gradient: Tensor) -> None:
    names = [
        name
        for name in ("weight", "first_moment", "second_moment", "max_second_moment")
        if getattr(op, name) is not None
    ]
    old = {name: getattr(op, name).index_select(0, rows).to(gradient.dtype) for name in names}
    c = Coefficients(**dict(zip(ops.COEFFICIENTS, op.coefficients, strict=True)))
    rule = _sgd if op.rule in (Rule.PLAIN_SGD, Rule.MOMENTUM_SGD) else _adamw
    new = rule(op.rule, c, old, gradient * c.gradient_factor)
    if op.weight.dtype == torch.bfloat16:
        noise = _noise(op, rows)
        new = {name: _round_stochastically(values, noise[name]) for name, values in new.items()}
    for name, values in new.items():
        getattr(op, name).index_copy_(0, rows, values)


def _sgd(
    rule: Rule, c: Coefficients, old: dict[str, Tensor], gradient: Tensor
) -> dict[str, Tensor]:
    gradient = gradient + c.decay * old["weight"]
    if rule is Rule.PLAIN_SGD:
        return {"weight": old["weight"] - c.lr * gradient}
    first = c.keep_first * old["first_moment"] + c.take_first * gradient
    direction = c.gradient_share * gradient + c.momentum_share * first
    return {"weight": old["weight"] - c.lr * direction, "first_moment": first}


def _adamw(
    rule: Rule, c: Coefficients, old: dict[str, Tensor], gradient: Tensor
) -> dict[str, Tensor]:
    new = {
        "first_moment": c.keep_first * old["first_moment"] + c.take_first * gradient,
        "second_moment": c.keep_second * old["second_moment"] + c.take_second * gradient * gradient,
    }
    variance = new["second_moment"]
    if rule is Rule.AMSGRAD:
        variance = new["max_second_moment"] = torch.maximum(old["max_second_moment"], variance)
    direction = new["first_moment"] / (variance.sqrt() * c.root_correction + c.eps)
    return new | {"weight": old["weight"] * c.decay - c.lr * direction}


def _noise(op: ops.Update, rows: Tensor) -> dict[str, Tensor]:
    """Return numbers for each array whose low 16 bits are random."""
    columns = torch.arange(op.weight.shape[1], device=rows.device)
    assert op.key is not None
    key = int(op.key) % 2**64
    noise = hash32(hash64(key, rows + op.first_class)[:, None] + columns)
    more_noise = hash32(noise)
    return {
        "weight": noise,
        "first_moment": noise >> 16,
        "second_moment": more_noise,
        "max_second_moment": more_noise,
    }


def _round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    bits = (values.view(torch.int32) + (noise & 0xFFFF).int()) & ~0xFFFF
    return torch.where(values.isnan(), values, bits.view(torch.float32)).bfloat16()
