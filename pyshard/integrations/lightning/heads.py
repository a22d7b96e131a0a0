"""The heads in a LightningModule, which may have been built before there were ranks."""

from torch import nn

from pyshard.head.base import own_shard
from pyshard.head.state.heads import require_declared
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.head import PartialFC, split


def heads_in(module: nn.Module) -> dict[str, PartialFC]:
    return {name: child for name, child in module.named_modules() if isinstance(child, PartialFC)}


def split_heads(module: nn.Module) -> None:
    """Over all ranks, if they were built for one process."""
    ranks = TorchCommunicator.from_group()
    for head in heads_in(module).values():
        own = own_shard(head).comm
        if own.group is not None or not own.is_alone:
            continue
        if not ranks.is_alone:
            require_declared(head, head.state_dict())
        split(head, ranks)
