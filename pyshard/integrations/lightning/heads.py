"""The heads in a LightningModule, which may have been built before there were ranks."""

from torch import nn

from pyshard import private_api
from pyshard.errors import ArgumentError, listed
from pyshard.head.layer import own_shard
from pyshard.training.collectives import Ranks
from pyshard.training.ddp import exclude_from_ddp
from pyshard.training.head import PartialFC, split
from pyshard.training.state.inventory import per_class_entries


def heads_in(module: nn.Module) -> dict[str, PartialFC]:
    return {name: child for name, child in module.named_modules() if isinstance(child, PartialFC)}


def split_heads(module: nn.Module) -> None:
    """Over all ranks, if they were built for one process."""
    ranks = Ranks.of()
    for name, head in heads_in(module).items():
        own = own_shard(head).ranks
        if own.group is not None or not own.is_alone:
            continue
        if not ranks.is_alone and (entries := per_class_entries(head)):
            raise ArgumentError(
                f"The head {name!r} keeps {listed(entries)}, with a row for each class, and only "
                "its own code knows whether that is split like the centres. Build it in setup."
            )
        split(head, ranks)


def keep_out_of_ddp(module: nn.Module) -> set[str]:
    """Returns the names that DDP will leave alone."""
    exclude_from_ddp(module)
    hidden = set()
    for name, head in heads_in(module).items():
        hidden |= {f"{name}.{entry}" for entry in ("weight", *per_class_entries(head))}
    private_api.hide_from_ddp(module, hidden)
    return hidden
