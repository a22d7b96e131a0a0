"""Makes a forward pass that activation checkpointing recomputes sample the same classes again."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from pyshard.errors import UnavailableError
from pyshard.training import private_api


@dataclass(frozen=True)
class ForwardState:
    """The state that a training forward pass changes, as it was before the pass."""

    draws: Tensor
    margin_buffers: dict[str, Tensor]


@dataclass
class _Passes:
    """One head's forward passes in one call of `checkpoint`."""

    starts: list[ForwardState] = field(default_factory=list)
    # With `retain_graph`, each backward pass goes through them again.
    backward: int | None = None
    repeated: int = 0

    def repeat_next(self, backward: int) -> ForwardState | None:
        if backward != self.backward:
            self.backward, self.repeated = backward, 0
        self.repeated += 1
        return self.starts[self.repeated - 1] if self.repeated <= len(self.starts) else None


# By call of `checkpoint`, and then by the head's id. They go when the autograd graph does.
_passes: WeakKeyDictionary[Any, dict[int, _Passes]] = WeakKeyDictionary()


def _passes_of(head: nn.Module, call: Any) -> _Passes:
    return _passes.setdefault(call, {}).setdefault(id(head), _Passes())


def begin_forward(
    head: nn.Module, margin: nn.Module, draws: Tensor, *, is_sampled: bool
) -> ForwardState | None:
    """Return the state from which to recompute a forward pass, or None if this pass is new."""
    calls = private_api.checkpoint_calls()
    backward = private_api.running_backward()
    repeated = None
    if backward is not None:
        if calls.repeated is not None:
            repeated = _passes_of(head, calls.repeated).repeat_next(backward)
        if repeated is None:
            if is_sampled or list(margin.buffers()):
                raise UnavailableError(
                    "The head was called during a backward pass, and cannot tell which forward "
                    "pass to repeat, with its sample and its margin's statistics. Use "
                    "torch.utils.checkpoint, or checkpoint the backbone alone: with "
                    "logit_budget=0, the head keeps no logits anyway."
                )
            repeated = ForwardState(draws, {})
    if calls.running:
        start = repeated or ForwardState(draws.clone(), copies(dict(margin.named_buffers())))
        for call in calls.running:
            _passes_of(head, call).starts.append(start)
    return repeated


def copies(buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items()}
