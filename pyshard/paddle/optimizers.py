"""Paddle's Momentum and AdamW, with a fused update for a head that needs no dense gradient."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.optimizer import Optimizer
from paddle.regularizer import L2Decay

from pyshard.errors import ArgumentError, WeightsError
from pyshard.head import updates
from pyshard.head.updates import Unsampled
from pyshard.paddle import ownership, private_api
from pyshard.paddle.backend import PaddleBackend, empty, from_numpy, to_device_of
from pyshard.paddle.centres import Centres, PaddleGradientRows
from pyshard.resharding.dtypes import dtype_name
from pyshard.resharding.frameworks import PADDLE

Group = dict[str, Any]
Pairs = list[tuple[Tensor, Tensor]]

_PREFIX = "pyshard_head"


def _regularizer_of(optimizer: Optimizer, parameter: Tensor) -> Any:
    """Return a parameter's regularizer. Momentum's plain L2 decay and AdamW's are not one."""
    return getattr(parameter, "regularizer", None) or optimizer.regularization


def settings_of(optimizer: Optimizer, group: Group, parameter: Tensor) -> dict[str, Any]:
    """Return a parameter's settings by torch's names: just `lr` if not Momentum, Adam or AdamW."""

    def setting(name: str) -> Any:
        return private_api.paddle_setting(optimizer, group, name)

    multiplier = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
    lr = float(optimizer.get_lr()) * float(multiplier)
    regularizer = _regularizer_of(optimizer, parameter)
    decay = 0.0
    if isinstance(regularizer, L2Decay):
        decay = private_api.paddle_l2_coefficient(regularizer)
    if isinstance(optimizer, paddle.optimizer.Momentum):
        return {
            "lr": lr,
            "momentum": float(setting("momentum")),
            "dampening": 0,
            "weight_decay": float(setting("regularization_coeff")) if not regularizer else decay,
            "nesterov": bool(setting("use_nesterov")),
            "maximize": False,
        }
    if isinstance(optimizer, paddle.optimizer.AdamW):
        decays, ratio = setting("apply_decay_param_fun"), setting("lr_ratio")
        decay = float(setting("weight_decay")) if not decays or decays(parameter.name) else 0.0
        lr *= ratio(parameter) if ratio else 1
    if isinstance(optimizer, paddle.optimizer.Adam | paddle.optimizer.AdamW):
        return {
            "lr": lr,
            "betas": (float(setting("beta1")), float(setting("beta2"))),
            "eps": float(setting("epsilon")),
            "weight_decay": decay,
            "amsgrad": bool(setting("amsgrad")),
            "maximize": False,
        }
    return {"lr": lr}


@dataclass
class ScaledRows:
    """This rank's part of a head's gradient in one step: `rows` times `factor`."""

    rows: PaddleGradientRows
    factor: Tensor


class HeadOptimizerState:
    """One head's state in one of our optimizers, and its update."""

    def __init__(self, weight: Centres, group: Group, unsampled: Unsampled) -> None:
        updates.require_known(unsampled)
        self.weight, self.group, self.unsampled = weight, group, unsampled
        # The per-class state, by torch's names.
        self.state: dict[str, Tensor] = {}
        self.step = 0

    def require_supported(self, optimizer: Optimizer) -> None:
        regularizer = _regularizer_of(optimizer, self.weight)
        is_momentum = isinstance(optimizer, paddle.optimizer.Momentum)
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
        """Return the state on the centres' device, with zeros for what is not there yet."""
        weight = self.weight
        with PADDLE.operating_on(weight):
            for name in names:
                if name not in self.state:
                    self.state[name] = empty(weight.shape, weight.dtype).zero_()
                self.state[name] = to_device_of(self.state[name], weight).astype(weight.dtype)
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


class _HeadToClip(NamedTuple):
    weight: Centres
    gradient: ScaledRows
    # The gradient's norm over all ranks.
    norm: float


def _require_known_clip(clip: Any) -> None:
    if not isinstance(
        clip, nn.ClipGradByGlobalNorm | nn.ClipGradByNorm | nn.ClipGradByValue | None
    ):
        raise ArgumentError(
            f"{type(clip).__name__} cannot be applied to a head's shards. Use "
            "paddle.nn.ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue."
        )


def _clip_with_heads(clip: Any, heads: Sequence[_HeadToClip], pairs: Pairs) -> Pairs:
    """Return `clip(pairs)` as if the heads were among the pairs, and clip the heads too."""
    heads = [head for head in heads if head.weight.need_clip]
    if isinstance(clip, nn.ClipGradByValue):
        for weight, gradient, _ in heads:
            if not gradient.rows.is_empty:
                ((_, values),) = clip([(weight, gradient.rows.times(gradient.factor).values)])
                gradient.rows = PaddleGradientRows(values, gradient.rows.classes)
                gradient.factor = paddle.ones_like(gradient.factor)
        return list(clip(pairs))
    # A gradient of one element has the norm of the whole head's, and shrinks as that should.
    norms = [(h.weight.pending.proxy, paddle.full_like(h.gradient.factor, h.norm)) for h in heads]
    clipped = list(clip([*pairs, *norms]))
    for head, (_, norm) in zip(heads, clipped[len(pairs) :], strict=True):
        if head.norm:
            head.gradient.factor = head.gradient.factor * (norm / head.norm)
    return clipped[: len(pairs)]


def _with_proxies(parameters: Any, found: list[Centres]) -> Any:
    """Replace the centres in a list of parameters or groups by proxies, and add them to `found`."""
    if isinstance(parameters, Tensor | Mapping) or not isinstance(parameters, Iterable):
        return parameters  # Paddle says what is wrong with it.
    result = []
    for each in parameters:
        if isinstance(each, Mapping) and "params" in each:
            members = [each["params"]] if isinstance(each["params"], Tensor) else each["params"]
            if not isinstance(members, set):
                each = {**each, "params": _with_proxies(members, found)}
        elif isinstance(each, Centres):
            if any(each is other for other in found):
                raise ArgumentError("The head is among the optimizer's parameters twice.")
            found.append(each)
            proxy = each.pending.proxy
            proxy.regularizer, proxy.optimize_attr = each.regularizer, each.optimize_attr
            each = proxy
        result.append(each)
    return result


def _copy_of(value: Any) -> Tensor:
    return value.detach().clone() if isinstance(value, Tensor) else paddle.to_tensor(value)


def _zero_unless_not_finite(parameters: Iterable[Tensor]) -> Tensor:
    sums = [paddle.zeros([], "float32")]
    for parameter in parameters:
        gradient = None if parameter.stop_gradient else parameter.grad
        if gradient is not None and gradient.is_dense():
            if dtype_name(gradient.dtype) in ("float16", "bfloat16"):
                gradient = gradient.astype("float32")
            sums.append((gradient.sum() * 0).astype("float32"))
    return paddle.stack(sums).sum()


class ShardedOptimizer(Optimizer):
    """Updates the heads. The next base class is Paddle's, and steps all other parameters."""

    def __init__(self, *args: Any, unsampled: Unsampled = "decay", **kwargs: Any) -> None:
        updates.require_known(unsampled)
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        weights: list[Centres] = []
        call.arguments["parameters"] = _with_proxies(call.arguments.get("parameters"), weights)
        super().__init__(*call.args, **call.kwargs)
        self._heads = [self._adopt(weight, unsampled) for weight in weights]
        for head in self._heads:
            head.weight.pending.optimizers.add(self)

    def _adopt(self, weight: Centres, unsampled: Unsampled) -> HeadOptimizerState:
        proxy = weight.pending.proxy
        groups = private_api.paddle_groups(self)
        (group,) = [group for group in groups if any(p is proxy for p in group["params"])]
        weight.regularizer = proxy.regularizer  # Paddle sets a group's on its parameters.
        head = HeadOptimizerState(weight, group, group.get("unsampled", unsampled))
        head.require_supported(self)
        _require_known_clip(group["grad_clip"])
        rescale = private_api.paddle_setting(self, group, "rescale_grad")
        if rescale not in (None, 1) and weight.place.is_cpu_place():
            raise ArgumentError("On the host Paddle ignores rescale_grad. Scale the loss instead.")
        return head

    def step(self) -> None:
        """Take a step. A collective call: if any rank's gradient is not finite, all skip it."""
        groups = private_api.paddle_groups(self)
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            for head in self._heads:
                head.require_supported(self)
                head.weight.pyshard.usage.record_step()
            gradients = [head.gradient() for head in self._heads]
            if (norms := self._finite_norms(groups, gradients)) is None:
                if private_api.paddle_overflow(self) is None:
                    updates.warn_of_skipped_step()
                else:
                    private_api.report_paddle_overflow(self)
                return
            clips = [self._clip_of(group, gradients, norms) for group in groups]
            self._clip_and_step_others(groups, clips)
            for head, gradient in zip(self._heads, gradients, strict=True):
                if gradient is not None:
                    head.update(self, gradient)

    def _clip_and_step_others(self, groups: list[Group], clips: list[Any]) -> None:
        others = (each for group in groups for each in group["params"] if not each.stop_gradient)
        if any(each.grad is not None for each in others):
            with private_api.other_paddle_clips(self, clips):
                super().step()
        else:  # Paddle 3.0's AdamW fails with nothing to step.
            for clip in filter(None, clips):
                clip([])

    def _finite_norms(
        self, groups: list[Group], gradients: list[ScaledRows | None]
    ) -> list[float] | None:
        """Return each head's gradient norm over all ranks, or None if a gradient is not finite."""
        flag = _zero_unless_not_finite(each for group in groups for each in group["params"])
        if private_api.paddle_overflow(self):
            flag = flag + math.nan
        totals = [flag.astype("float64")]
        for head, gradient in zip(self._heads, gradients, strict=True):
            with PADDLE.operating_on(head.weight):
                own = to_device_of(flag, head.weight).astype("float64").reshape([1])
                if gradient is not None:
                    square = gradient.rows.squared_norm().astype("float64")
                    own = own + square * gradient.factor.astype("float64") ** 2
                totals.append(head.weight.pyshard.comm.all_gather(own).sum())
        squares = [total.item() for total in totals]
        return list(map(math.sqrt, squares[1:])) if all(map(math.isfinite, squares)) else None

    def _clip_of(self, group: Group, gradients: list[ScaledRows | None], norms: list[float]) -> Any:
        members = {id(parameter) for parameter in group["params"]}
        heads = []
        for head, gradient, norm in zip(self._heads, gradients, norms, strict=True):
            if gradient is not None and id(head.weight.pending.proxy) in members:
                heads.append(_HeadToClip(head.weight, gradient, norm))
        clip = group["grad_clip"]
        if clip is None or not heads:
            return clip
        _require_known_clip(clip)
        return partial(_clip_with_heads, clip, heads)

    def minimize(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[list[Any], list[Any]]:
        """Call `step`. As in Paddle's dynamic mode, the backward pass must have run."""
        if parameters or no_grad_set:
            raise ArgumentError(
                "minimize steps all of this optimizer's parameters. To leave some out, set their "
                "stop_gradient."
            )
        self.step()
        return [], []

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clear the gradients. A head's is dropped even with `set_to_zero`, so it does not move."""
        super().clear_grad(set_to_zero)
        for head in self._heads:
            head.weight.clear_gradient(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        """Return Paddle's state dict, with this rank's part of each head's state."""
        state = dict(super().state_dict())
        for number, head in enumerate(self._heads):
            own = {
                ownership.CLASS_RANGE_KEY: ownership.class_range_tensor(head.weight.pyshard),
                "step": from_numpy(np.array([head.step], np.int64)),
            }
            state |= {f"{_PREFIX}{number}.{k}": v for k, v in (own | head.state).items()}
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a `state_dict` that this rank saved on the same world size."""
        prefixes = [f"{_PREFIX}{number}." for number in range(len(self._heads))]
        for head, prefix in zip(self._heads, prefixes, strict=True):
            if prefix + ownership.CLASS_RANGE_KEY not in state_dict:
                raise WeightsError(
                    "The state dict has no state for the head, so it is another optimizer's. "
                    "pyshard.paddle.load_training_state reads other trainers' checkpoints."
                )
            shard = head.weight.pyshard
            ownership.require_own_class_range(
                state_dict[prefix + ownership.CLASS_RANGE_KEY], shard, prefix[:-1]
            )
        super().set_state_dict({k: v for k, v in state_dict.items() if not k.startswith(_PREFIX)})
        for head, prefix in zip(self._heads, prefixes, strict=True):
            names = updates.state_names(settings_of(self, head.group, head.weight))
            names = [name for name in names if prefix + name in state_dict]
            loaded = {name: _copy_of(state_dict[prefix + name]) for name in names}
            head.state, head.step = loaded, int(state_dict[f"{prefix}step"].item())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Do what `set_state_dict` does."""
        self.set_state_dict(state_dict)


class Momentum(ShardedOptimizer, paddle.optimizer.Momentum):
    """`paddle.optimizer.Momentum`, with a fused update for heads. It takes Paddle's arguments.

    Args:
        unsampled: With "decay", classes that were not sampled move as if their gradient were zero.
            With "frozen", they and their velocity are left alone, which is faster.
    """


class AdamW(ShardedOptimizer, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW`, with a fused update for heads. It takes Paddle's arguments.

    Args:
        unsampled: "decay" or "frozen", as in `Momentum`.
    """


def head_states(optimizer: Optimizer) -> list[HeadOptimizerState]:
    """Return the state of each head that one of our optimizers trains. Paddle's own have none."""
    return optimizer._heads if isinstance(optimizer, ShardedOptimizer) else []  # noqa: SLF001
