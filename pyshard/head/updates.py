"""From an optimizer's settings to the rule and the coefficients of one step."""

import math
from typing import NamedTuple

from pyshard._C import Rule
from pyshard.head.passes import Coefficients


class Formula(NamedTuple):
    rule: Rule
    coefficients: Coefficients


def sgd(
    *,
    lr: float,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
) -> Formula:
    coefficients = Coefficients(
        lr=lr,
        gradient_factor=-1 if maximize else 1,
        decay=weight_decay,
        keep_first=momentum,
        take_first=1 if is_first_step else 1 - dampening,
        gradient_share=1 if nesterov else 0,
        momentum_share=momentum if nesterov else 1,
    )
    return Formula(Rule.MOMENTUM_SGD if momentum else Rule.PLAIN_SGD, coefficients)


def adamw(
    *,
    lr: float,
    weight_decay: float,
    betas: tuple[float, float],
    eps: float,
    amsgrad: bool,
    maximize: bool,
    step: int,
) -> Formula:
    first, second = betas
    coefficients = Coefficients(
        lr=lr / (1 - first**step),
        gradient_factor=-1 if maximize else 1,
        decay=1 - lr * weight_decay,
        keep_first=first,
        take_first=1 - first,
        keep_second=second,
        take_second=1 - second,
        root_correction=1 / math.sqrt(1 - second**step),
        eps=eps,
    )
    return Formula(Rule.AMSGRAD if amsgrad else Rule.ADAMW, coefficients)
