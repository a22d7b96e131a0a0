"""One rank's file of arcface_torch or a fork: whether it is one, and taking it apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyshard.checkpoint import containers
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import Head
from pyshard.checkpoint.formats.common import head_places, keys, shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.formats.common.head_places import Place, RankFile
from pyshard.checkpoint.formats.common.keys import KeyPath
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import checked, module_metadata, updated
from pyshard.checkpoint.optimizer_state import (
    HeadState,
    OptimizerState,
    is_matrix,
    is_optimizer,
    our_name,
    step_count,
)
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import probing

HEAD = "state_dict_softmax_fc"
_ROLES = {
    "state_dict_backbone": "model",
    "state_optimizer": "optimizer",
    "state_lr_scheduler": "scheduler",
}


def _require_weight(file: SourceFile, layer: dict[Any, Any]) -> None:
    """A fork may wrap its head, or call the centres something else. Its file is not damaged."""
    matrices = {name: array for name, array in layer.items() if is_matrix(array)}
    if "weight" not in layer and matrices and all(type(name) is str for name in matrices):
        key = f"{HEAD}.{keys.likeliest_first(matrices)[0]}"
        raise file.error(
            f"has no 'weight' in its {HEAD}. To read {key!r} as the centres, pass that as key "
            "(--key), and plain as format (--format)."
        )


def load(file: SourceFile) -> RankFile:
    tree = containers.load(file)
    with file.parsing("an arcface_torch checkpoint"):
        state = {_ROLES.get(key) or key: value for key, value in checked(tree, dict).items()}
        layer = shards.for_any_rank(state.pop(HEAD))
        _require_weight(file, layer)
        weight = Shard(file, layer.pop("weight"))
        shards.require_matrices([weight])
        checked(state.get("model", {}), dict)
        if state.get("optimizer") and not is_optimizer(state["optimizer"]):
            # Several under the one key cannot play the role of the backbone's.
            state["state_optimizer"] = state.pop("optimizer")
            if not head_places.optimizers({"several": state["state_optimizer"]}):
                raise ValueError("its optimizer's state is malformed")
    return RankFile(weight, layer, state)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where every rank has its per-class tensors."""

    place: Place | None
    buffers: Sequence[str]
    extras: dict[str, KeyPath]

    @staticmethod
    def of(first: RankFile, last: RankFile, options: ReadOptions) -> "Layout":
        layout = Layout(
            place=head_places.place_of_centres(first, last),
            buffers=head_places.per_class_buffers(first, options),
            extras={},
        )
        rest = Rank(first, layout).state
        return replace(layout, extras=head_places.extras(rest, first.shape[0], options))


class Rank:
    """One file, taken apart into the head's tensors and the rest."""

    def __init__(self, saved: RankFile, layout: Layout) -> None:
        file = saved.weight.file
        saved = saved._replace(layer=updated(saved.layer, {}))
        self.state: dict[str, Any] = saved.state
        self.buffers = saved.layer
        self.tensors = {"weight": saved.weight}
        self.head_state: HeadState | None = None
        with file.parsing("laid out as the other ranks' files are"):
            if layout.place is not None:
                self._take_optimizer_state(saved, layout.place)
            self.tensors |= head_places.take_buffers(saved, layout.buffers)
            for name, path in layout.extras.items():
                self.tensors[name] = Shard(file, keys.value_at(self.state, path))
                self.state = keys.without_value(self.state, path)
        self.model = self.state.get("model", {})
        self.checksums = {}
        for name, array in self.model.items():
            if isinstance(array, torch_file.Tensor):
                self.checksums[name] = array.payload.crcs

    def _take_optimizer_state(self, saved: RankFile, place: Place) -> None:
        rows, width = saved.shape

        def is_per_class(value: Any) -> bool:
            # Adafactor keeps a column, which is an extra tensor, and a row, which is not per class.
            is_factor = is_matrix(value) and value.shape in ((rows, 1), (1, width))
            return is_matrix(value) and (value.shape == saved.shape or not is_factor)

        optimizer = OptimizerState(keys.value_at(self.state, place.optimizer))
        optimizer, self.head_state = optimizer.take_head(place.parameter, is_per_class)
        self.state = keys.with_value(self.state, place.optimizer, optimizer.tree)
        for name, array in self.head_state.per_class.items():
            if type(name) is not str:
                raise saved.weight.file.error("is damaged: the head's optimizer state has no name.")
            self.tensors[our_name(name)] = Shard(saved.weight.file, array)

    @property
    def is_first_generation(self) -> bool:
        """Those heads override state_dict, which leaves out torch's entry for the module."""
        return "" not in module_metadata(self.buffers)

    def described(self, head: Head) -> Head:
        head = replace(head, buffers=self.buffers)
        if self.head_state is None:
            return head
        return replace(head, step=self.head_state.step, settings=self.head_state.settings)


def peek(folder: Folder, name: str) -> RankFile | None:
    """None if the file is something else, or is damaged."""
    with probing():
        file = SourceFile(folder.location / name)
        if torch_file.recognises(file, file.start(24)):
            return load(file)
    return None


def counters(state: dict[str, Any]) -> tuple[int | None, int | None]:
    """The epoch and the step, on which the ranks of one save agree."""
    return step_count(state.get("epoch")), step_count(state.get("global_step"))
