"""What is in the dict that is passed to save or load."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.training.collectives import Ranks
from pyshard.training.head import PartialFC
from pyshard.training.shard import shard_of

RNG = "_rng"


def without_wrappers(value: Any) -> Any:
    """So that the keys of a state dict do not depend on DDP or torch.compile."""
    if isinstance(value, DataParallel | DistributedDataParallel):
        return without_wrappers(value.module)
    if isinstance(value, nn.Module) and "_orig_mod" in value._modules:
        return without_wrappers(value._modules["_orig_mod"])
    return value


def device_of(*values: Any) -> torch.device:
    """The first accelerator that holds part of a module among `values`, or else the CPU."""
    modules = [value for value in values if isinstance(value, nn.Module)]
    for module in modules:
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            if not tensor.is_cpu and not tensor.is_meta:
                return tensor.device
    return torch.device("cpu")


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """In the order of the indices in its state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def head_prefixes(module: nn.Module) -> tuple[str, ...]:
    """Of the entries in its state dict that belong to heads."""
    modules = module.named_modules(remove_duplicate=False)
    return tuple(f"{name}." for name, child in modules if isinstance(child, PartialFC))


class Inventory:
    def __init__(self, state: Mapping[str, Any], group: Any) -> None:
        if not isinstance(state, Mapping) or not all(
            isinstance(k, str) and k != RNG for k in state
        ):
            raise ArgumentTypeError(
                f"state must be a dict, with strings other than {RNG!r} as keys."
            )
        values = {key: without_wrappers(value) for key, value in state.items()}
        self.heads = {key: value for key, value in values.items() if isinstance(value, PartialFC)}
        self.objects = {
            k: v for k, v in values.items() if hasattr(v, "state_dict") and k not in self.heads
        }
        self.values = {k: v for k, v in values.items() if not hasattr(v, "state_dict")}
        for key, module in self.objects.items():
            for name, child in module.named_modules() if isinstance(module, nn.Module) else ():
                if isinstance(child, PartialFC) and child not in self.heads.values():
                    self.heads[f"{key}.{name}"] = child
        self.optimizers = {k: v for k, v in self.objects.items() if isinstance(v, Optimizer)}
        first = next(iter(self.heads.values()), None)
        ranks = first._shard.ranks if first is not None and group is None else Ranks.of(group)
        self.device = device_of(*self.heads.values(), *self.objects.values())
        self.ranks = ranks.on(self.device)

    def check(self) -> None:
        if not self.heads:
            raise ArgumentError("state holds no PartialFC head, directly or inside a module.")
        for name, head in self.heads.items():
            if (head.rank, head.partition.world_size) != (self.ranks.rank, self.ranks.size):
                raise ArgumentError(f"The head {name!r} is split over another process group.")
        weights = {head.weight for head in self.heads.values()}
        for key, optimizer in self.optimizers.items():
            if any(shard_of(p) and p not in weights for p in parameters_of(optimizer)):
                raise ArgumentError(
                    f"The optimizer {key!r} trains a head that is not in state. Add it."
                )

    def head_indices(self, optimizer: Optimizer) -> dict[str, int]:
        places = {parameter: index for index, parameter in enumerate(parameters_of(optimizer))}
        return {name: places[h.weight] for name, h in self.heads.items() if h.weight in places}

    def optimizer_of(self, head: PartialFC) -> str | None:
        return next(
            (k for k, o in self.optimizers.items() if head.weight in set(parameters_of(o))), None
        )

    @property
    def roles(self) -> dict[str, str]:
        """The keys of what other trainers' checkpoints have a place for. "" where there is none."""
        kinds = {"model": nn.Module, "optimizer": Optimizer, "scheduler": LRScheduler}
        found = {
            role: [k for k, v in self.objects.items() if isinstance(v, kind)]
            for role, kind in kinds.items()
        }
        found["model"].sort(key=lambda key: key not in ("model", "backbone"))
        found["optimizer"].sort(
            key=lambda key: all(map(shard_of, parameters_of(self.objects[key])))
        )
        found["global_step"] = [key for key in ("global_step", "step") if key in self.values]
        return {role: keys[0] if keys else "" for role, keys in found.items()}
