"""What is in the dict that is passed to save or load."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyshard.checkpoint.operations.snapshot import RNG
from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.head.layer import own_shard
from pyshard.training.collectives import Ranks
from pyshard.training.head import PartialFC
from pyshard.training.shard import shard_of
from pyshard.training.wrappers import without_wrappers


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


def state_without_heads(module: nn.Module) -> dict[str, Any]:
    modules = module.named_modules(remove_duplicate=False)
    prefixes = tuple(f"{name}." for name, child in modules if isinstance(child, PartialFC))
    state = module.state_dict()
    for key in [key for key in state if key.startswith(prefixes)]:
        del state[key]
    return state


class Inventory:
    def __init__(self, state: Mapping[str, Any], group: Any) -> None:
        if not isinstance(state, Mapping) or any(not isinstance(k, str) or k == RNG for k in state):
            raise ArgumentTypeError(
                f"state must be a dict, with strings other than {RNG!r} as keys."
            )
        # Also those inside modules, by their dotted path.
        self.heads: dict[str, PartialFC] = {}
        # All else that has a state dict.
        self.objects: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        for key, wrapped in state.items():
            value = without_wrappers(wrapped)
            if isinstance(value, PartialFC):
                self.heads[key] = value
            elif hasattr(value, "state_dict"):
                self.objects[key] = value
            else:
                self.values[key] = value
        self.modules: dict[str, nn.Module] = self._objects_of(nn.Module)
        self.optimizers: dict[str, Optimizer] = self._objects_of(Optimizer)
        for key, module in self.modules.items():
            for name, child in module.named_modules():
                if isinstance(child, PartialFC) and child not in self.heads.values():
                    self.heads[f"{key}.{name}"] = child

        if self.heads and group is None:
            ranks = own_shard(next(iter(self.heads.values()))).ranks
        else:
            ranks = Ranks.of(group)
        self.device = device_of(*self.heads.values(), *self.modules.values())
        self.ranks: Ranks = ranks.on(self.device)

    def _objects_of(self, kind: type) -> dict[str, Any]:
        return {key: value for key, value in self.objects.items() if isinstance(value, kind)}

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
        """Of the heads that it trains, by name."""
        places = {parameter: index for index, parameter in enumerate(parameters_of(optimizer))}
        return {name: places[h.weight] for name, h in self.heads.items() if h.weight in places}

    def optimizer_of(self, head: PartialFC) -> str | None:
        """The key of the first that trains it."""
        for key, optimizer in self.optimizers.items():
            if any(parameter is head.weight for parameter in parameters_of(optimizer)):
                return key
        return None

    @property
    def roles(self) -> dict[str, str]:
        """The keys of what other trainers' checkpoints have a place for. "" where there is none."""
        usual_models = [key for key in self.modules if key in ("model", "backbone")]
        backbone_optimizers = []
        for key, optimizer in self.optimizers.items():
            if not all(map(shard_of, parameters_of(optimizer))):
                backbone_optimizers.append(key)
        # The likeliest first.
        candidates: dict[str, list[str]] = {
            "model": [*usual_models, *self.modules],
            "optimizer": [*backbone_optimizers, *self.optimizers],
            "scheduler": list(self._objects_of(LRScheduler)),
            "global_step": [key for key in ("global_step", "step") if key in self.values],
        }
        return {role: keys[0] if keys else "" for role, keys in candidates.items()}
