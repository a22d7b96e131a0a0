"""Converts between Lightning's checkpoint, which is one rank's dict, and a pyshard folder."""

import copy
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.opening import Checkpoint, open_reader
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.errors import ArgumentError, CheckpointError
from pyshard.resume.matching import match_parameters
from pyshard.resume.snapshot import ResumeRecord
from pyshard.storage.store import Location
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards.ownership import ShardTensor
from pyshard.training.head import PartialFC
from pyshard.training.optimizers import group_of
from pyshard.training.resume import load_training_state, optimizers, save_training_state
from pyshard.training.resume.state import materialise, parameters_of

_MODEL = "model"
# The loops, callbacks, hyperparameters and so on, as `torch.save` writes them.
_REST = "lightning"

Heads = Mapping[str, PartialFC]


def _optimizer_key(index: int) -> str:
    return f"optimizer{index or ''}"


def _named(heads: Heads) -> dict[str, PartialFC]:
    """Name the heads as `save_training_state` would, if it were given the module."""
    return {f"{_MODEL}.{name}": head for name, head in heads.items()}


class _StateDict(nn.Module):
    """Stands for the module, whose state dict Lightning's hooks may have changed."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._state = state

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self._state


def save(
    checkpoint: Mapping[str, Any], path: Location, heads: Heads, optimizers: Sequence[Optimizer]
) -> None:
    """Write Lightning's checkpoint with every rank's heads. This is a collective call."""
    rest = dict(checkpoint)
    model = rest.pop("state_dict")
    prefixes = tuple(f"{name}." for name in heads)
    state: dict[str, Any] = {**_named(heads), _MODEL: _StateDict(_without(model, prefixes))}
    # With `save_weights_only` there are none.
    for index, _ in enumerate(rest.pop("optimizer_states", ())):
        state[_optimizer_key(index)] = optimizers[index]
    state |= {name: rest[name] for name in ("epoch", "global_step") if name in rest}
    TorchCommunicator.from_group().run_locally(lambda: _require_only_live_heads(model, rest, heads))
    file = io.BytesIO()
    TorchCommunicator.from_group().run_locally(lambda: torch.save(rest, file))
    state[_REST] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    save_training_state(path, state)  # type: ignore[arg-type]


def _without(state: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    kept = copy.copy(state)  # With its metadata.
    for key in state:
        if key.startswith(prefixes):
            del kept[key]
    return kept


def _require_only_live_heads(model: Mapping[str, Any], rest: Any, heads: Heads) -> None:
    def is_live(name: str) -> bool:
        live = heads[name].weight
        weight = model.get(f"{name}.weight", live)
        return bool(weight.data_ptr() == live.data_ptr() or weight.to(live).equal(live))

    if heads and (_holds_a_shard(rest) or not all(map(is_live, heads))):
        raise own_copy_of_head("A callback or a hook")


def own_copy_of_head(keeper: str) -> ArgumentError:
    return ArgumentError(
        f"{keeper} keeps its own copy of the head, for which PartialFCStrategy's checkpoints have "
        "no place. Average the backbone alone: make torch.optim.swa_utils.AveragedModel(backbone) "
        "a submodule, and update it in on_train_batch_end."
    )


def _holds_a_shard(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_a_shard, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_a_shard, value))
    return isinstance(value, ShardTensor)


class SavedFolder:
    """A folder that is read in two steps: Lightning loads weights before it makes optimizers."""

    def __init__(self, path: Location, heads: Heads) -> None:
        self._heads = heads
        self._comm = TorchCommunicator.from_group()
        self._source = self._comm.run_locally(lambda: open_reader(path))
        if _REST not in self._source.contents.state:
            raise CheckpointError(
                f"{path} was not saved by Lightning, so it has no Trainer's state. To start from "
                "it, leave out ckpt_path, and call pyshard.load_training_state in setup."
            )

    def load(self, *, weights_only: bool) -> dict[str, Any]:
        """Fill the heads, and return what Lightning would have saved on this rank."""
        checkpoint = self._comm.run_locally(lambda: self._read_shared(weights_only))
        if self._heads:
            load_training_state(Checkpoint(self._source), _named(self._heads))
        for name, head in self._heads.items():
            head.state_dict(destination=checkpoint["state_dict"], prefix=f"{name}.")
        return checkpoint

    def _read_shared(self, weights_only: bool) -> dict[str, Any]:
        state = self._source.contents.state
        file = io.BytesIO(state[_REST].load().tobytes())
        try:
            checkpoint: dict[str, Any] = torch.load(file, "cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self._source.location} holds objects, as among its hyperparameters, that only "
                "running their code could restore. If you trust it, pass trust=True to "
                "PartialFCStrategy."
            ) from error
        checkpoint["state_dict"] = materialise(state[_MODEL])
        optimizers: list[Any] = []
        while (key := _optimizer_key(len(optimizers))) in state:
            optimizers.append(materialise(state[key]))
        if optimizers:
            checkpoint["optimizer_states"] = optimizers
        return checkpoint

    def load_optimizers(self, optimizers: Sequence[Optimizer], states: Sequence[Any]) -> None:
        """Load the optimizers from the `states` of `load`, which hooks may have changed."""

        def load_all() -> None:
            with Reader() as reader:
                for index, (optimizer, state) in enumerate(zip(optimizers, states, strict=False)):
                    self._load_optimizer(optimizer, state, _optimizer_key(index), reader)

        self._comm.run_locally(load_all)

    def _load_optimizer(self, optimizer: Optimizer, state: Any, key: str, reader: Reader) -> None:
        source = self._source
        record = source.contents.record(ResumeRecord)
        assert record is not None
        indices = record.head_indices[key]
        heads = _named(self._heads)
        if len(heads) == len(source.heads) == 1:  # It may have been renamed.
            heads = {source.head_name: next(iter(heads.values()))}
        places = {id(head.weight): indices.get(name) for name, head in heads.items()}
        stored = OptimizerState(state)
        parameters = parameters_of(optimizer)
        pairs, losses = match_parameters(
            parameters, stored, stored.parameters, places, indices.values()
        )
        if losses or not optimizers.is_same_kind(optimizer, stored):
            raise CheckpointError(
                f"The {key} in {source.location} is of another kind than this "
                f"{type(optimizer).__name__}, or has other parameters. To start from the weights "
                "alone, leave out ckpt_path, and call pyshard.load_training_state in setup."
            )
        optimizers.load_shared(optimizer, stored, pairs)
        for name, head in heads.items():
            if group_of(optimizer, head.weight) is not None:
                rows = head.partition.range(head.rank)
                optimizers.load_rows(optimizer, head.weight, source.heads[name], rows, reader)


# A file of Lightning's own has the whole of each head, if it was saved by one process.


def take_own_centres(state_dict: dict[str, Any], heads: Heads) -> None:
    for name, head in heads.items():
        if (key := f"{name}.weight") in state_dict:
            state_dict[key] = _own_rows(state_dict[key], head)


def take_own_state(optimizer: Optimizer, saved: dict[str, Any], heads: Heads) -> None:
    owners = {head.weight: head for head in heads.values()}
    for index, parameter in enumerate(parameters_of(optimizer)):
        if parameter in owners and (entry := saved["state"].get(index)):
            entry |= {name: _own_rows(value, owners[parameter]) for name, value in entry.items()}


def _own_rows(value: Any, head: PartialFC) -> Any:
    if not isinstance(value, Tensor) or value.shape != (head.num_classes, head.weight.shape[1]):
        return value
    rows = head.partition.range(head.rank)
    return value[rows.start : rows.stop].clone()
