"""Restores Paddle's objects. `head.state.restoration` decides what goes where."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor, nn

from pyshard.checkpoint.backbones.matching import Match, match
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.opening import Source
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.head.state import module_parts
from pyshard.head.state.loading import load
from pyshard.head.state.module_parts import Shapes
from pyshard.head.state.restoration import HeadPair, Options, Restoration
from pyshard.paddle import private_api
from pyshard.paddle.state import optimizer_state, streams
from pyshard.paddle.state.inventory import PaddleInventory
from pyshard.paddle.state.trees import like


def _load_into(layer: nn.Layer, values: Mapping[str, Any]) -> None:
    """Some of its entries. Paddle would warn of the others, and refuse another dtype."""
    # In the state dict, `amp.decorate` may have cast them.
    own = dict(layer.named_parameters(remove_duplicate=False)) | dict(layer.named_buffers())
    state = {name: own.get(name, value) for name, value in layer.state_dict().items()}
    for name, value in values.items():
        state[name] = like(value, state[name]) if isinstance(state[name], Tensor) else value
    layer.set_state_dict(state)


class _PaddleRestoration(Restoration[PaddleInventory]):
    _portable = optimizer_state.PORTABLE

    def _has_own_form(self) -> bool:
        return self._resume is not None and self._contents.framework == "paddle"

    def _shapes(self, key: str) -> Shapes:
        state = self._inventory.state_of(key)
        return {k: tuple(v.shape) if isinstance(v, Tensor) else None for k, v in state.items()}

    def _match_module(self, name: str, backbone_key: str | None) -> Match | None:
        found = super()._match_module(name, backbone_key)
        is_backbone = name == self._inventory.roles["model"]
        if found is not None or not is_backbone or self._contents.framework != "paddle":
            return found
        # Another Paddle trainer's backbone is taken if it fits exactly.
        found = module_parts.only_fit(self._shapes(name), self._source, name)
        return found or self._match_variables(name)

    def _match_variables(self, key: str) -> Match | None:
        """arcface_paddle stores each tensor under its own `name`, not under its path."""
        stored, shapes = self._contents.role("model"), self._shapes(key)
        paths = {getattr(v, "name", k): k for k, v in self._inventory.state_of(key).items()}
        if not isinstance(stored, dict) or not paths or stored.keys() != paths.keys():
            return None
        found = match(shapes, {path: stored[name] for name, path in paths.items()})
        return None if found.missing or found.misshapen else found

    def _needs_only_heads(self, key: str) -> bool:
        optimizer = self._inventory.optimizers.get(key)
        has_schedule = optimizer is not None and private_api.paddle_scheduler(optimizer) is not None
        return not has_schedule and super()._needs_only_heads(key)

    def _load_module(self, key: str, found: Match) -> None:
        values = self._trees.materialise(found.values, f"{key} in {self._source.location}")
        _load_into(self._inventory.modules[key], values)

    def _load_state_dict(self, live: Any, state: Any) -> None:
        # GradScaler has only the second.
        (live.set_state_dict if hasattr(live, "set_state_dict") else live.load_state_dict)(state)

    def _load_head_entries(self, head: Any, state: dict[str, Any]) -> None:
        _load_into(head, state)

    def _is_same_kind(self, optimizer: Any, stored: OptimizerState) -> bool:
        return optimizer_state.is_same_kind(optimizer, stored)

    def _plan_optimizer(self, key: str, stored: OptimizerState) -> None:
        super()._plan_optimizer(key, stored)
        live = self._inventory.optimizers[key]
        if key in self._pairs and optimizer_state.lacks_scheduler(live, stored):
            self._losses.append(f"The stored {key!r} had no such scheduler, so that starts afresh.")

    def _settings_for(self, optimizer: Any, weight: Any) -> dict[str, Any]:
        return optimizer_state.settings_for(optimizer, weight)

    def _load_optimizer(self, key: str, stored: OptimizerState) -> None:
        optimizer_state.load_shared(self._inventory.optimizers[key], key, stored, self._pairs[key])

    def _load_rows(self, optimizer: Any, pair: HeadPair, rows: range, reader: Reader) -> None:
        optimizer_state.load_rows(optimizer, pair.live.weight, pair.stored, rows, reader)

    def _seed_framework(self, seed: int) -> None:
        paddle.seed(seed >> 1)  # It cannot unpickle a generator whose seed has 64 bits.

    def _restore_streams(self, state: dict[str, Any]) -> None:
        streams.restore(state)


def load_training_state(
    path: Source,
    state: Mapping[str, Any],
    *,
    missing_ok: bool = False,
    momentum_scale: float | None = None,
    group: Any = None,
    key: str | None = None,
    strict: bool = True,
) -> dict[str, Any] | None:
    """Restore the objects in `state` in place, and return the stored plain values.

    A collective call, with the arguments of `pyshard.load_training_state`. The heads and their
    optimizer state come from any trainer's checkpoint.
    """
    inventory, options = PaddleInventory(state, group), Options(momentum_scale, key, strict)
    return load(path, inventory, _PaddleRestoration, options, missing_ok=missing_ok)
