"""Sorts the dict that a user passes to save or load into heads, objects and plain values."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from pyshard.checkpoint.contents import RNG
from pyshard.checkpoint.formats.common.tensor_names import walk_unwrapped
from pyshard.checkpoint.io.tree import KeyPath, dotted
from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, ArgumentTypeError, listed
from pyshard.head.base import BaseHead, own_shard
from pyshard.head.ops import Array
from pyshard.head.shard import shard_of
from pyshard.resume import matching
from pyshard.resume.codec import TreeCodec


class TrainingState(ABC):
    """A user's state dict, sorted by kind. A subclass looks into its framework's objects."""

    framework: ClassVar[str]
    codec: ClassVar[TreeCodec]
    _head_type: ClassVar[type[BaseHead]]
    _parameter_type: ClassVar[type]
    _module_type: ClassVar[type]
    _optimizer_type: ClassVar[type]
    _scheduler_type: ClassVar[type]

    # Where the run trains, if the framework's host copy needs to know.
    device: Any = None

    def __init__(self, state: Mapping[str, Any], group: Any) -> None:
        if isinstance(state, str | os.PathLike):
            raise ArgumentTypeError("state must be a dict, not a path. The path comes before it.")
        if not isinstance(state, Mapping) or any(not isinstance(k, str) or k == RNG for k in state):
            raise ArgumentTypeError(
                f"state must be a dict, with strings other than {RNG!r} as keys."
            )
        # Also those inside modules, by their dotted path.
        self.heads: dict[str, Any] = {}
        # All else that has a state dict.
        self.objects: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        for key, wrapped in state.items():
            value = self._without_wrappers(wrapped)
            if isinstance(value, self._head_type):
                self.heads[key] = value
            elif hasattr(value, "state_dict"):
                self.objects[key] = value
            else:
                self.values[key] = value
        # Those among the values, by the keys and positions that lead to them.
        self.parameters: dict[KeyPath, Any] = {
            k: v for k, v in walk_unwrapped(self.values) if isinstance(v, self._parameter_type)
        }
        self.modules = self._objects_of(self._module_type)
        self.optimizers = self._objects_of(self._optimizer_type)
        self.schedulers = self._objects_of(self._scheduler_type)
        for key, module in self.modules.items():
            for name, child in self._heads_in(module):
                if child not in self.heads.values():
                    self.heads[f"{key}.{name}"] = child

        if self.heads and group is None:
            self.comm: Communicator = own_shard(next(iter(self.heads.values()))).comm
        else:
            self.comm = self._communicator(group)

    @abstractmethod
    def _without_wrappers(self, value: Any) -> Any: ...

    @abstractmethod
    def _descendants(self, module: Any) -> Iterable[tuple[str, Any]]:
        """Return a module's submodules, each under every dotted path that it has."""

    @abstractmethod
    def _communicator(self, group: Any) -> Communicator: ...

    @abstractmethod
    def parameters_of(self, optimizer: Any) -> list[Array]:
        """Return an optimizer's parameters, in the order of the indices in its state."""

    @abstractmethod
    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Return an optimizer's state in the form of torch's state dict."""

    @abstractmethod
    def optimizer_entry(self, optimizer: Any, parameter: Array) -> Mapping[str, Any]:
        """Return the entry that `optimizer_state` has for this parameter."""

    @abstractmethod
    def head_entries(self, head: Any) -> dict[str, Any]:
        """Return a head's state dict for any world size, with the count of draws."""

    @abstractmethod
    def random_streams(self) -> dict[str, Any]:
        """Return Python's and NumPy's random streams, and the framework's under its name."""

    def gather_sharded(self) -> dict[str, Any]:
        """Gather to rank 0 the state of the objects that the framework has split. Collective."""
        return {}

    def _is_whole_tensor(self, value: Any) -> bool:
        """Whether it is a tensor that the framework itself has not split over the ranks."""
        return self.codec.is_tensor(value)

    def _objects_of(self, kind: type) -> dict[str, Any]:
        return {key: value for key, value in self.objects.items() if isinstance(value, kind)}

    def _heads_in(self, module: Any) -> list[tuple[str, Any]]:
        return [pair for pair in self._descendants(module) if isinstance(pair[1], self._head_type)]

    def check(self) -> None:
        if not self.heads:
            raise ArgumentError(
                f"state holds no PartialFC head for {self.framework}, directly or inside a module. "
                "Put in the head itself, not its state dict. "
                "pyshard.save_training_state and load_training_state take torch's, and "
                "pyshard.paddle.save_training_state and load_training_state take Paddle's."
            )
        if nested := [
            dotted(k) for k, v in walk_unwrapped(self.values) if hasattr(v, "state_dict")
        ]:
            raise ArgumentError(
                f"state holds {listed(nested)} in a list or a dict. Make each an entry."
            )
        for name, head in self.heads.items():
            if (head.rank, head.partition.world_size) != (self.comm.rank, self.comm.world_size):
                raise ArgumentError(f"The head {name!r} is split over another process group.")
            if self.comm.world_size > 1:
                matching.require_declared(head, self.head_entries(head))
            if len(trainers := self._optimizers_with(head.weight)) > 1:
                raise ArgumentError(
                    f"The optimizers {listed(map(repr, trainers))} all train the head {name!r}, "
                    "and only one's state for its classes can be saved. Leave the others out of "
                    "state."
                )
        weights = {id(head.weight) for head in self.heads.values()}
        for key, optimizer in self.optimizers.items():
            if any(shard_of(p) and id(p) not in weights for p in self.parameters_of(optimizer)):
                raise ArgumentError(
                    f"The optimizer {key!r} trains a head that is not in state. Add it, or if "
                    "another head has replaced it, build a new optimizer."
                )

    def check_for_saving(self) -> None:
        """Check the state. A subclass also raises the faults that its devices have found."""
        self.check()

    def require_no_stray_shards(self) -> None:
        """Refuse a per-rank tensor outside the heads, of which only rank 0's would be kept."""
        if self.comm.world_size == 1:
            return
        first, *others = self.comm.run_on_all_ranks(self._checksums_like_centres)
        for name, checksum in first.items():
            if all(other.get(name, checksum) != checksum for other in others):
                raise ArgumentError(
                    f"{name} in state has the shape of each rank's centres and differs between the "
                    "ranks, but only rank 0's would be saved. Make it with "
                    "head.register_class_buffer."
                )

    def _checksums_like_centres(self) -> dict[str, int]:
        shapes = {tuple(head.weight.shape) for head in self.heads.values()}
        states = {key: self.state_of(key) for key in self.objects if key not in self.optimizers}
        checksums = {}
        for path, node in walk_unwrapped(self.values | states):
            if self._is_whole_tensor(node) and tuple(node.shape) in shapes:
                checksums[dotted(path)] = zlib.crc32(self.codec.lazy(node).load().tobytes())
        return checksums

    def parameter_names(self, optimizer: Any) -> list[str]:
        """Name an optimizer's parameters in order, with "" for one that is not in this state."""
        names = {id(each): dotted(path) for path, each in self.parameters.items()}
        for key, module in (self.heads | self.modules).items():
            names |= {id(each): f"{key}.{name}" for name, each in module.named_parameters()}
        return [names.get(id(each), "") for each in self.parameters_of(optimizer)]

    def state_of(self, key: str) -> Any:
        """Return an object's live state dict. That of a module is without its heads."""
        value = self.objects[key]
        if key in self.optimizers:
            return self.optimizer_state(value)
        state = value.state_dict()
        if key in self.modules:
            prefixes = tuple(f"{name}." for name, _ in self._heads_in(value))
            for name in [name for name in state if name.startswith(prefixes)]:
                del state[name]
        return state

    def places_in(self, optimizer: Any) -> dict[int, int]:
        """Return each parameter's index in the optimizer, by the parameter's `id`."""
        return {id(each): index for index, each in enumerate(self.parameters_of(optimizer))}

    def head_indices(self, optimizer: Any) -> dict[str, int]:
        """Return the index of each head that the optimizer trains, by the head's name."""
        places = self.places_in(optimizer)
        indices = {name: places.get(id(head.weight)) for name, head in self.heads.items()}
        return {name: index for name, index in indices.items() if index is not None}

    def _optimizers_with(self, *parameters: Array) -> list[str]:
        wanted = set(map(id, parameters))
        return [k for k, each in self.optimizers.items() if wanted & self.places_in(each).keys()]

    def optimizer_of(self, head: Any) -> str | None:
        return next(iter(self._optimizers_with(head.weight)), None)

    def trains_only_heads(self, optimizer: Any) -> bool:
        return all(map(shard_of, self.parameters_of(optimizer)))

    @cached_property
    def roles(self) -> dict[str, str]:
        """The keys of the backbone, its optimizer, the scheduler and the step.

        Each is the only one of its name, or else of its kind. It is "" where there are several.
        """
        named = [key for key in self.modules if key in ("model", "backbone")]
        model = _only(named or [key for key in self.modules if self.state_of(key)])
        own = [x for x in self.modules[model].parameters() if not shard_of(x)] if model else []
        others = [k for k, each in self.optimizers.items() if not self.trains_only_heads(each)]
        optimizer = _only(self._optimizers_with(*own) or others or list(self.optimizers))
        live = self.optimizers.get(optimizer)
        schedulers = [k for k, v in self.schedulers.items() if getattr(v, "optimizer", 0) is live]
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": _only(schedulers or list(self.schedulers)),
            "global_step": next((key for key in ("global_step", "step") if key in self.values), ""),
        }


def _only(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else ""
