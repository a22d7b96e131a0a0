"""A head in one of our optimizers: its state there, and its update."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.optimizer import Momentum, Optimizer
from paddle.regularizer import L2Decay

from pyshard.errors import ArgumentError
from pyshard.head import updates
from pyshard.head.updates import Unsampled
from pyshard.paddle import private_api, tensors
from pyshard.paddle.backend import PaddleBackend
from pyshard.paddle.centres import Centres
from pyshard.paddle.rows import PaddleGradientRows
from pyshard.paddle.settings import Group, regularizer_of, settings_of
from pyshard.resharding.frameworks import PADDLE


@dataclass
class ScaledRows:
    """This rank's part of a head's gradient in one step: `rows` times `factor`."""

    rows: PaddleGradientRows
    factor: Tensor


class HeadOptimizerState:
    def __init__(self, weight: Centres, group: Group, unsampled: Unsampled) -> None:
        updates.require_known(unsampled)
        self.weight, self.group, self.unsampled = weight, group, unsampled
        # By torch's names.
        self.state: dict[str, Tensor] = {}
        self.step = 0

    def require_supported(self, optimizer: Optimizer) -> None:
        regularizer = regularizer_of(optimizer, self.weight)
        is_momentum = isinstance(optimizer, Momentum)
        if regularizer is not None and not (is_momentum and isinstance(regularizer, L2Decay)):
            raise ArgumentError(
                f"{type(optimizer).__name__} cannot apply {type(regularizer).__name__} to the "
                "head. Put the head into a group of its own, with a number as weight_decay."
            )

    def gradient(self) -> ScaledRows | None:
        weight = self.weight
        if weight.stop_gradient:
            return None
        weight.pending.require_present(weight)
        rows = weight.pending.for_update(weight, only_sampled=self.unsampled == "frozen")
        return None if rows is None else ScaledRows(rows, weight.pending.factor(weight))

    def complete_state(self, names: list[str]) -> list[Tensor]:
        """Start from zero whatever is not there yet. The rest follows the centres, if they move."""
        weight = self.weight
        with PADDLE.operating_on(weight):
            for name in names:
                if name not in self.state:
                    self.state[name] = tensors.empty(weight.shape, weight.dtype).zero_()
                self.state[name] = tensors.to_device_of(self.state[name], weight).astype(
                    weight.dtype
                )
        return [self.state[name] for name in names]

    def update(self, optimizer: Optimizer, gradient: ScaledRows) -> None:
        weight, factor = self.weight, gradient.factor
        settings: dict[str, Any] = settings_of(optimizer, self.group, weight)
        # Paddle's own kernel for the host ignores this setting.
        if "betas" not in settings and not weight.place.is_cpu_place():
            factor = factor * private_api.paddle_setting(optimizer, self.group, "rescale_grad")
        with PADDLE.operating_on(weight):
            backend = PaddleBackend(weight)
            updates.update(
                backend,
                settings,
                weight.pyshard,
                weight=weight.detach(),
                state=self.complete_state(updates.state_names(settings)),
                step=backend.from_host(np.array([self.step], np.float32)),
                gradient=gradient.rows.stored,
                index=gradient.rows.classes,
                factor=factor,
                unsampled=self.unsampled,
            )
        if updates.counts_steps(settings, weight):
            self.step += 1
        PADDLE.mark_written(weight)
