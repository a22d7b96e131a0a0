"""Fills Paddle's objects as a `LoadPlan` decides."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor, nn

from pyshard.checkpoint.backbones.matching import Match, match
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.paddle import private_api
from pyshard.paddle.resume import optimizers
from pyshard.paddle.resume.codec import like
from pyshard.paddle.resume.state import PaddleState, restore_streams
from pyshard.resume import matching
from pyshard.resume.matching import Shapes
from pyshard.resume.plan import HeadPair, LoadPlan


def _load_into(layer: nn.Layer, values: Mapping[str, Any]) -> None:
    """Load some of a layer's entries. Paddle would warn of the others, and refuse a dtype."""
    # In the state dict, `amp.decorate` may have cast them.
    own = dict(layer.named_parameters(remove_duplicate=False)) | dict(layer.named_buffers())
    state = {name: own.get(name, value) for name, value in layer.state_dict().items()}
    for name, value in values.items():
        state[name] = like(value, state[name]) if isinstance(state[name], Tensor) else value
    layer.set_state_dict(state)


class PaddleLoadPlan(LoadPlan[PaddleState]):
    _portable = optimizers.PORTABLE

    def _has_own_form(self) -> bool:
        return self._resume is not None and self._contents.framework == "paddle"

    def _shapes(self, key: str) -> Shapes:
        state = self._training.state_of(key)
        return {k: tuple(v.shape) if isinstance(v, Tensor) else None for k, v in state.items()}

    def _match_module(self, name: str, backbone_key: str | None) -> Match | None:
        found = super()._match_module(name, backbone_key)
        is_backbone = name == self._training.roles["model"]
        if found is not None or not is_backbone or self._contents.framework != "paddle":
            return found
        # Another Paddle trainer's backbone is taken if it fits exactly.
        found = matching.match_only_fitting_module(self._shapes(name), self._source, name)
        return found or self._match_variables(name)

    def _match_variables(self, key: str) -> Match | None:
        """Match by each tensor's own `name`, under which arcface_paddle stores it."""
        stored, shapes = self._contents.role("model"), self._shapes(key)
        paths = {getattr(v, "name", k): k for k, v in self._training.state_of(key).items()}
        if not isinstance(stored, dict) or not paths or stored.keys() != paths.keys():
            return None
        found = match(shapes, {path: stored[name] for name, path in paths.items()})
        return None if found.missing or found.misshapen else found

    def _needs_only_heads(self, key: str) -> bool:
        optimizer = self._training.optimizers.get(key)
        has_schedule = optimizer is not None and private_api.paddle_scheduler(optimizer) is not None
        return not has_schedule and super()._needs_only_heads(key)

    def _load_module(self, key: str, found: Match) -> None:
        values = self._codec.materialise(found.values, f"{key} in {self._source.location}")
        _load_into(self._training.modules[key], values)

    def _load_state_dict(self, live: Any, state: Any) -> None:
        # GradScaler has only the second.
        (live.set_state_dict if hasattr(live, "set_state_dict") else live.load_state_dict)(state)

    def _load_head_entries(self, head: Any, state: dict[str, Any]) -> None:
        _load_into(head, state)

    def _is_same_kind(self, optimizer: Any, stored: OptimizerState) -> bool:
        return optimizers.is_same_kind(optimizer, stored)

    def _plan_optimizer(self, key: str, stored: OptimizerState) -> None:
        super()._plan_optimizer(key, stored)
        live = self._training.optimizers[key]
        if key in self._pairs and optimizers.lacks_scheduler(live, stored):
            self._losses.append(f"The stored {key!r} had no such scheduler, so that starts afresh.")

    def _settings_for(self, optimizer: Any, weight: Any) -> dict[str, Any]:
        return optimizers.settings_for(optimizer, weight)

    def _load_optimizer(self, key: str, stored: OptimizerState) -> None:
        optimizers.load_shared(self._training.optimizers[key], key, stored, self._pairs[key])

    def _load_rows(self, optimizer: Any, pair: HeadPair, rows: range, reader: Reader) -> None:
        optimizers.load_rows(optimizer, pair.live.weight, pair.stored, rows, reader)

    def _seed_framework(self, seed: int) -> None:
        paddle.seed(seed >> 1)  # It cannot unpickle a generator whose seed has 64 bits.

    def _restore_streams(self, state: dict[str, Any]) -> None:
        restore_streams(state)
