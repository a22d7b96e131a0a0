"""Restores torch's objects. `head.state.restoration` decides what goes where."""

from collections.abc import Mapping
from typing import Any

import torch

from pyshard.checkpoint.backbones.matching import Match
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.opening import CheckpointReader, Source
from pyshard.checkpoint.operations.translate import UntranslatableError
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.head.state.loading import load
from pyshard.head.state.module_parts import Shapes
from pyshard.head.state.restoration import HeadPair, Options, Restoration
from pyshard.training.optimizers import group_of
from pyshard.training.rng import restore_streams
from pyshard.training.state import modules, optimizer_state, translating
from pyshard.training.state.inventory import TorchInventory


class _TorchRestoration(Restoration[TorchInventory]):
    _portable = optimizer_state.PORTABLE

    def __init__(
        self, source: CheckpointReader, inventory: TorchInventory, options: Options
    ) -> None:
        losses: list[str] = []
        if inventory.roles["model"] and translating.is_needed(source.contents, options.key):
            try:
                source, losses = translating.for_torch(source, inventory)
            except UntranslatableError as error:
                self._obstacle = str(error)
        super().__init__(source, inventory, options, losses)

    def _has_own_form(self) -> bool:
        return self._contents.framework in ("torch", "")

    def _shapes(self, key: str) -> Shapes:
        return modules.shapes(self._inventory.state_of(key))

    def _load_module(self, key: str, found: Match) -> None:
        live = self._inventory.modules[key]
        name = f"{key} in {self._source.location}"
        state = modules.read_state(live.state_dict(), found, name, in_place=False)
        live.load_state_dict(state, strict=False)  # Its keys were checked, heads apart.

    def _load_state_dict(self, live: Any, state: Any) -> None:
        live.load_state_dict(state)

    def _load_head_entries(self, head: Any, state: dict[str, Any]) -> None:
        head.load_state_dict(state, strict=False)

    def _is_same_kind(self, optimizer: Any, stored: OptimizerState) -> bool:
        return optimizer_state.is_same_kind(optimizer, stored)

    def _settings_for(self, optimizer: Any, weight: Any) -> dict[str, Any]:
        return group_of(optimizer, weight) or {}

    def _load_optimizer(self, key: str, stored: OptimizerState) -> None:
        optimizer_state.load_shared(self._inventory.optimizers[key], stored, self._pairs[key])

    def _load_rows(self, optimizer: Any, pair: HeadPair, rows: range, reader: Reader) -> None:
        optimizer_state.load_rows(optimizer, pair.live.weight, pair.stored, rows, reader)

    def _seed_framework(self, seed: int) -> None:
        torch.manual_seed(seed)

    def _restore_streams(self, state: dict[str, Any]) -> None:
        restore_streams(state, self._inventory.device)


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

    A collective call. From another trainer's checkpoint, the backbone goes to the module called
    "backbone" or "model", or to the only one, and the values are `epoch` and `global_step`.

    Args:
        path: In any format that pyshard reads, or opened with `open_checkpoint`.
        missing_ok: Return None if `path` holds no checkpoint, and no other file of tensors.
        momentum_scale: As in `convert`.
        key: The part of the checkpoint for the backbone, as in `models.load_checkpoint`.
        strict: False lets what the checkpoint has no state for start afresh, with a warning.
    """
    inventory, options = TorchInventory(state, group), Options(momentum_scale, key, strict)
    return load(path, inventory, _TorchRestoration, options, missing_ok=missing_ok)
