"""The centres' Parameter: it hands out its gradient, and refuses what would use that wrongly."""

from typing import Any

from paddle import Tensor, nn

from pyshard.errors import ArgumentError
from pyshard.head.shard import Shard
from pyshard.paddle import private_api
from pyshard.paddle.communicator import PaddleCommunicator
from pyshard.paddle.gradient import PendingGradient

Parameter: Any = private_api.paddle_parameter_type()


class Centres(private_api.PaddleGradientReads, Parameter):
    pyshard: Shard[PaddleCommunicator]
    pending: PendingGradient

    @property
    def grad(self) -> Tensor | None:
        """Dense, from the first time that it is asked for until it is cleared."""
        self.pending.expand(self)
        return Tensor.grad.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.clear_gradient(False)
        if value is not None:
            Tensor.grad.__set__(self, value)

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        self.pending.clear()
        # Our optimizers would take zeros for a dense gradient, in every later step.
        super().clear_gradient(set_to_zero and not self.pending.optimizers)

    @property
    def need_clip(self) -> bool:
        if not self.pyshard.comm.is_alone:
            clip = private_api.calling_paddle_clip()
            if isinstance(clip, nn.ClipGradByGlobalNorm | nn.ClipGradByNorm):
                raise _partial_norm(f"In Paddle's own optimizers, {type(clip).__name__}")
        return bool(self.__dict__["need_clip"])

    @need_clip.setter
    def need_clip(self, value: bool) -> None:
        self.__dict__["need_clip"] = value

    def _before_clip_grad_norm_reads(self) -> None:
        if not self.pyshard.comm.is_alone:
            raise _partial_norm("clip_grad_norm_")
        self.pending.expand(self)

    def _before_optimizer_reads(self) -> None:
        self.pending.require_present(self)
        if self.pending.rows is not None:
            raise ArgumentError(
                "The head was given to one of pyshard.paddle's optimizers, and so has no gradient "
                "that Paddle's own could use. Give it to only one of them."
            )


def _partial_norm(who: str) -> ArgumentError:
    return ArgumentError(
        f"{who} would see only this rank's classes of the head, so each rank would clip by another "
        "factor. Use pyshard.paddle.Momentum or AdamW, with "
        "grad_clip=paddle.nn.ClipGradByGlobalNorm(...)."
    )


def mark(parameter: Tensor, shard: Shard[PaddleCommunicator]) -> None:
    """Make a Parameter into `Centres`."""
    shard.mark(parameter)
    # DataParallel goes by the first, and PLSC by the second.
    parameter.no_sync = True
    parameter.is_distributed = not shard.comm.is_alone
    if not isinstance(parameter, Centres):
        parameter.pending = PendingGradient(parameter)
        parameter.__class__ = Centres
