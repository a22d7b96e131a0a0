"""Fills torch's objects as a `LoadPlan` decides."""

from typing import Any

import torch

from pyshard.checkpoint.backbones.matching import Match
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.checkpoint.operations.translate import UntranslatableError
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.resume.matching import Shapes
from pyshard.resume.plan import HeadPair, LoadOptions, LoadPlan
from pyshard.training.optimizers import group_of
from pyshard.training.resume import modules, optimizers, translation
from pyshard.training.resume.state import TorchState
from pyshard.training.rng import restore_streams


class TorchLoadPlan(LoadPlan[TorchState]):
    _portable = optimizers.PORTABLE

    def __init__(
        self, source: CheckpointReader, training: TorchState, options: LoadOptions
    ) -> None:
        losses: list[str] = []
        if training.roles["model"] and translation.is_needed(source.contents, options.key):
            try:
                source, losses = translation.for_torch(source, training)
            except UntranslatableError as error:
                self._obstacle = str(error)
        super().__init__(source, training, options, losses)

    def _has_own_form(self) -> bool:
        return self._contents.framework in ("torch", "")

    def _shapes(self, key: str) -> Shapes:
        return modules.shapes(self._training.state_of(key))

    def _load_module(self, key: str, found: Match) -> None:
        live = self._training.modules[key]
        name = f"{key} in {self._source.location}"
        state = modules.read_state(live.state_dict(), found, name, in_place=False)
        live.load_state_dict(state, strict=False)  # Its keys were checked, heads apart.

    def _load_state_dict(self, live: Any, state: Any) -> None:
        live.load_state_dict(state)

    def _load_head_entries(self, head: Any, state: dict[str, Any]) -> None:
        head.load_state_dict(state, strict=False)

    def _is_same_kind(self, optimizer: Any, stored: OptimizerState) -> bool:
        return optimizers.is_same_kind(optimizer, stored)

    def _settings_for(self, optimizer: Any, weight: Any) -> dict[str, Any]:
        return group_of(optimizer, weight) or {}

    def _load_optimizer(self, key: str, stored: OptimizerState) -> None:
        optimizers.load_shared(self._training.optimizers[key], stored, self._pairs[key])

    def _load_rows(self, optimizer: Any, pair: HeadPair, rows: range, reader: Reader) -> None:
        optimizers.load_rows(optimizer, pair.live.weight, pair.stored, rows, reader)

    def _seed_framework(self, seed: int) -> None:
        torch.manual_seed(seed)

    def _restore_streams(self, state: dict[str, Any]) -> None:
        restore_streams(state, self._training.device)
