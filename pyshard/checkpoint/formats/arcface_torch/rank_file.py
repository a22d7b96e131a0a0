"""Takes one rank's file of arcface_torch, or of a fork, apart into the head and the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyshard.checkpoint.contents import EXTRA, StoredHead
from pyshard.checkpoint.formats.common import shards, tensor_names, torch_run
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.formats.common.head_entries import HeadFile, per_class_buffers, take_buffers
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import (
    KeyPath,
    checked,
    dotted,
    module_metadata,
    updated,
    value_at,
    with_value,
    without_value,
)
from pyshard.checkpoint.optimizer_state import (
    HeadState,
    OptimizerState,
    is_matrix,
    is_optimizer,
    our_name,
    step_count,
)
from pyshard.errors import probing

MAIN_OPTIMIZER: KeyPath = ("optimizer",)

HEAD = "state_dict_softmax_fc"
_ROLES = {
    "state_dict_backbone": "model",
    "state_optimizer": "optimizer",
    "state_lr_scheduler": "scheduler",
}


class OptimizerSlot(NamedTuple):
    """Which optimizer in a file trains the centres, and as which parameter."""

    optimizer: KeyPath
    parameter: Any


def _optimizers(state: Mapping[Any, Any]) -> dict[KeyPath, OptimizerState]:
    others = {key: value for key, value in state.items() if key != "model"}
    return {
        path: OptimizerState(node)
        for path, node in tensor_names.walk_unwrapped(others)
        if is_optimizer(node)
    }


def _checksums(optimizer: OptimizerState, parameter: Any) -> list[tuple[int, ...]]:
    arrays = filter(is_matrix, optimizer.entries[parameter].values())
    return [payload.crcs for array in arrays for payload in array.payloads()]


def _find_slot(first: HeadFile, last: HeadFile) -> OptimizerSlot | None:
    """Find the centres' slot, or return None if nothing tells it from a backbone layer's."""
    ours, theirs = _optimizers(first.state), _optimizers(last.state)
    fits = []
    for path, optimizer in ours.items():
        in_last = theirs[path].shaped(last.shape) if path in theirs else []
        fits += [
            OptimizerSlot(path, each) for each in optimizer.shaped(first.shape) if each in in_last
        ]
    backbone = torch_run.shapes_of(first.state.get("model"))
    if first.shape == last.shape and first.shape in backbone:
        # The backbone's state is the same on all ranks.
        fits = [
            place
            for place in fits
            if _checksums(ours[place.optimizer], place.parameter)
            != _checksums(theirs[place.optimizer], place.parameter)
        ]
    fits = [place for place in fits if place.optimizer == MAIN_OPTIMIZER] or fits
    if len(fits) == 1:
        return fits[0]
    if MAIN_OPTIMIZER not in ours:
        return None
    parameter = ours[MAIN_OPTIMIZER].find_head(first.shape, backbone)
    return None if parameter is None else OptimizerSlot(MAIN_OPTIMIZER, parameter)


def _declared_tensors(
    state: Mapping[Any, Any], rows: int, options: ReadOptions
) -> dict[str, KeyPath]:
    """Return the paths of a rank's declared per-class tensors, by their StoredHead names."""
    found: dict[str, KeyPath] = {}
    for path, array in tensor_names.arrays_by_path(state).items() if options.per_class else ():
        is_shard = path[0] != "model" and array.shape[:1] == (rows,)
        if is_shard and options.is_per_class(dotted(path)):
            found.setdefault(EXTRA + dotted(path), path)
    return found


def _require_weight(file: SourceFile, layer: dict[Any, Any]) -> None:
    """Tell the user how to read a fork that has wrapped its head or renamed the centres."""
    matrices = {name: array for name, array in layer.items() if is_matrix(array)}
    if "weight" not in layer and matrices and all(type(name) is str for name in matrices):
        key = f"{HEAD}.{tensor_names.likeliest_first(matrices)[0]}"
        raise file.error(
            f"has no 'weight' in its {HEAD}. To read {key!r} as the centres, pass that as key "
            "(--key), and plain as format (--format)."
        )


def load(file: SourceFile) -> HeadFile:
    tree = containers.load(file)
    with file.parsing("an arcface_torch checkpoint"):
        state = {_ROLES.get(key) or key: value for key, value in checked(tree, dict).items()}
        layer = shards.without_class_range(state.pop(HEAD))
        _require_weight(file, layer)
        weight = StoredShard(file, layer.pop("weight"))
        shards.require_matrices([weight])
        checked(state.get("model", {}), dict)
        if state.get("optimizer") and not is_optimizer(state["optimizer"]):
            # Several under the one key cannot play the role of the backbone's.
            state["state_optimizer"] = state.pop("optimizer")
            if not _optimizers({"several": state["state_optimizer"]}):
                raise ValueError("its optimizer's state is malformed")
    return HeadFile(weight, layer, state)


@dataclass(frozen=True, kw_only=True)
class FileLayout:
    """Where every rank has its per-class tensors."""

    place: OptimizerSlot | None
    buffers: Sequence[str]
    extras: dict[str, KeyPath]

    @staticmethod
    def of(first: HeadFile, last: HeadFile, options: ReadOptions) -> "FileLayout":
        layout = FileLayout(
            place=_find_slot(first, last),
            buffers=per_class_buffers(first, options),
            extras={},
        )
        rest = RankFile(first, layout).state
        return replace(layout, extras=_declared_tensors(rest, first.shape[0], options))


class RankFile:
    """One file, taken apart into the head's tensors and the rest."""

    def __init__(self, saved: HeadFile, layout: FileLayout) -> None:
        file = saved.weight.file
        saved = saved._replace(layer=updated(saved.layer, {}))
        self.state: dict[str, Any] = saved.state
        self.buffers = saved.layer
        self.tensors = {"weight": saved.weight}
        self.head_state: HeadState | None = None
        with file.parsing("laid out as the other ranks' files are"):
            if layout.place is not None:
                self._take_optimizer_state(saved, layout.place)
            self.tensors |= take_buffers(saved, layout.buffers)
            for name, path in layout.extras.items():
                self.tensors[name] = StoredShard(file, value_at(self.state, path))
                self.state = without_value(self.state, path)
        self.model = self.state.get("model", {})
        self.checksums = {}
        for name, array in self.model.items():
            if isinstance(array, torch_file.PickledTensor):
                self.checksums[name] = array.payload.crcs

    def _take_optimizer_state(self, saved: HeadFile, place: OptimizerSlot) -> None:
        rows, width = saved.shape

        def is_per_class(value: Any) -> bool:
            # Adafactor keeps a column, which is an extra tensor, and a row, which is not per class.
            is_factor = is_matrix(value) and value.shape in ((rows, 1), (1, width))
            return is_matrix(value) and (value.shape == saved.shape or not is_factor)

        optimizer = OptimizerState(value_at(self.state, place.optimizer))
        optimizer, self.head_state = optimizer.take_head(place.parameter, is_per_class)
        self.state = with_value(self.state, place.optimizer, optimizer.tree)
        for name, array in self.head_state.per_class.items():
            if type(name) is not str:
                raise saved.weight.file.error("is damaged: the head's optimizer state has no name.")
            self.tensors[our_name(name)] = StoredShard(saved.weight.file, array)

    @property
    def is_first_generation(self) -> bool:
        """Whether its head overrides state_dict, which omits torch's entry for the module."""
        return "" not in module_metadata(self.buffers)

    def described(self, head: StoredHead) -> StoredHead:
        head = replace(head, buffers=self.buffers)
        if self.head_state is None:
            return head
        return replace(head, step=self.head_state.step, settings=self.head_state.settings)


def peek(folder: Folder, name: str) -> HeadFile | None:
    """Load a file, or return None if it is something else or is damaged."""
    with probing():
        file = SourceFile(folder.location / name)
        if torch_file.recognises(file, file.start(24)):
            return load(file)
    return None


def counters(state: dict[str, Any]) -> tuple[int | None, int | None]:
    """Return the epoch and the step, on which the ranks of one save agree."""
    return step_count(state.get("epoch")), step_count(state.get("global_step"))
