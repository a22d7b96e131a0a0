"""The scheduler and the gradient clipping that PLSC pickles into each optimizer group.

A resumed run trains on with those objects, whatever its configuration says.
"""

from typing import Any

from pyshard.checkpoint.io.tree import Global, Instance
from pyshard.checkpoint.run import Polynomial

_PADDLE = "paddle.optimizer.lr"
_POLY = Global("plsc.scheduler.lr_scheduler", "Poly")
_DECAY = Global(_PADDLE, "PolynomialDecay")
_WARMUP = Global(_PADDLE, "LinearWarmup")
_CLIP = Global("plsc.core.grad_clip", "ClipGradByGlobalNorm")


def attributes(node: Any) -> dict[str, Any]:
    """Return a pickled object's attributes, or an empty dict for any other node."""
    return node.state if isinstance(node, Instance) and isinstance(node.state, dict) else {}


def _kind(node: Any) -> Any:
    return node.callable if isinstance(node, Instance) else None


def polynomial(scheduler: Any) -> Polynomial | None:
    """Read a pickled scheduler, or return None if it is not polynomial."""
    state, kind = attributes(scheduler), _kind(scheduler)
    if kind == _POLY and state.get("decay_unit") == "step":
        found = Polynomial.checked(
            state.get("base_lr"), state.get("warmups"), state.get("T_max"), 2
        )
        return _unless_warming_otherwise(found, state, "warmup_start_lr", "warmup_end_lr")
    if kind == _DECAY and state.get("end_lr") == 0 and not state.get("cycle"):
        total = state.get("decay_steps")
        return Polynomial.checked(state.get("base_lr"), 0, total, state.get("power"))
    if kind == _WARMUP and _kind(state.get("learning_rate")) == _DECAY:
        decay, warmup = polynomial(state["learning_rate"]), state.get("warmup_steps")
        if decay is not None and type(warmup) is int:
            found = Polynomial.checked(decay.peak, warmup, warmup + decay.total, decay.power)
            return _unless_warming_otherwise(found, state, "start_lr", "end_lr")
    return None


def _unless_warming_otherwise(
    found: Polynomial | None, state: dict[str, Any], start: str, end: str
) -> Polynomial | None:
    step = state.get("last_epoch")
    if found is None or type(step) is not int:
        return None
    is_even = (state.get(start), state.get(end)) == (0, found.peak)
    return found if is_even or step >= found.warmup else None


def _scheduler(kind: Global, base: float, rate: float, step: int, **own: Any) -> Instance:
    common = {"base_lr": base, "last_lr": rate, "last_epoch": step}
    return Instance(kind, (), "new", own | common | {"verbose": False, "_var_name": None})


def scheduler(schedule: Polynomial, step: int) -> Instance:
    """Build a scheduler from Paddle's own classes, since PLSC's has only the power 2."""
    peak, warmup, total, power = schedule
    decayed = max(0, step - warmup)
    decay = _scheduler(
        _DECAY,
        peak,
        schedule.rate(warmup + decayed),
        decayed,
        decay_steps=total - warmup,
        end_lr=0.0,
        power=power,
        cycle=False,
    )
    if not warmup:
        return decay
    rise = {"learning_rate": decay, "warmup_steps": warmup, "start_lr": 0.0, "end_lr": peak}
    return _scheduler(_WARMUP, 0.0, schedule.rate(step), step, **rise)


def clip_norm(clipping: Any) -> float | None:
    norm = attributes(clipping).get("clip_norm") if _kind(clipping) == _CLIP else None
    return float(norm) if isinstance(norm, int | float) else None


def clipping(norm: float | None) -> Instance | None:
    """Build a clipping of the backbone alone, as PLSC's and arcface_torch's recipes have."""
    if norm is None:
        return None
    state = {"clip_norm": norm, "clip_norm_max": None, "no_clip_list": ["dist"]}
    return Instance(_CLIP, (), "new", state | {"always_clip": False})
