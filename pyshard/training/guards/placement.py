"""Refuses a head whose process group has changed, or that a wrapper would save or shard wrongly."""

from typing import Any

import torch.distributed as dist

from pyshard.errors import ArgumentError
from pyshard.training import private_api
from pyshard.training.communicator import TorchCommunicator


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def initial_communicator(group: Any) -> TorchCommunicator:
    """Return a new head's communicator. Lightning sets up its process group after the module."""
    if group is None and not _has_process_group() and private_api.is_lightning_imported():
        return TorchCommunicator(0, 1)
    return TorchCommunicator.from_group(group)


def refuse_other_saver() -> None:
    """Raise if a library that writes only rank 0's state dict is saving a shard."""
    if saver := private_api.calling_saver():
        raise ArgumentError(
            f"{saver} writes only rank 0's classes of the head and of its optimizer state, so the "
            "other ranks' would be lost. Use pyshard.save_training_state, or a Checkpointer."
        )
    if private_api.is_trainer_saving():
        _require_our_strategy(private_api.calling_trainer().strategy)


def refuse_other_strategy() -> None:
    """Raise if Lightning is about to train a sharded head with a strategy that cannot save it."""
    trainer = private_api.calling_trainer()
    if trainer is not None and trainer.state.fn == "fit" and trainer.checkpoint_callbacks:
        _require_our_strategy(trainer.strategy)


def _require_our_strategy(strategy: Any) -> None:
    if not hasattr(strategy, "_saves_every_shard"):
        raise ArgumentError(
            f"The head is split over the ranks, but with {type(strategy).__name__} Lightning's "
            "checkpoints keep only rank 0's classes. Pass "
            "strategy=pyshard.integrations.lightning.PartialFCStrategy() to the Trainer."
        )


def require_same_processes(comm: TorchCommunicator, name: str) -> None:
    """Raise if an object was built for another default process group than the present one."""
    if comm.group is not None:
        return
    if not _has_process_group():
        if comm.is_alone and private_api.is_lightning_imported():
            TorchCommunicator.from_group()  # It raises what `initial_communicator` has put off.
        return
    now = dist.get_rank(), dist.get_world_size()
    if now == (comm.rank, comm.world_size):
        return
    if comm.world_size == 1:
        raise ArgumentError(
            f"The {name} was built for one process, but this is rank {now[0]} of {now[1]}, so each "
            "rank would work alone. Build it after torch.distributed.init_process_group (in "
            "Lightning, in setup, and use PartialFCStrategy). To keep it to one rank, pass it a "
            "group of that rank alone."
        )
    raise ArgumentError(
        f"The {name} was built for rank {comm.rank} of {comm.world_size}, but this is rank "
        f"{now[0]} of {now[1]}. Build a new one here. pyshard.save_training_state and "
        "load_training_state carry its state to any world size."
    )


def require_unsharded(weight: Any) -> None:
    """Raise if FSDP or DTensor has sharded centres that are already split by class."""
    if private_api.is_sharded_by_torch(weight):
        raise ArgumentError(
            "The head is already split by class, and FSDP or DTensor would mix the ranks' centres "
            "as if they were parts of one tensor. Shard the backbone alone, or leave the head out: "
            "fully_shard(model, ignored_params=set(head.parameters())), or "
            "FullyShardedDataParallel(model, ignored_states=[head])."
        )
