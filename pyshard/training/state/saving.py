"""Every rank writes its own shard, and rank 0 commits them all."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pyshard.checkpoint import detection, torch_state
from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.detection import PathLike, as_path
from pyshard.checkpoint.formats import native
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.streaming.lazy import zeros
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.sink import Meter, Sink
from pyshard.checkpoint.streaming.tensors import lazy
from pyshard.errors import ArgumentError, ExistsError, StorageError, listed
from pyshard.storage.local.staging import FolderStaging
from pyshard.training.head import PartialFC
from pyshard.training.rng import capture_streams
from pyshard.training.state.inventory import RNG, Inventory, head_prefixes, parameters_of
from pyshard.training.state.trees import inert

# A network file system may take a moment to show another machine's new file.
_PATIENCE_SECONDS = 3


def _per_class(head: PartialFC, inventory: Inventory) -> dict[str, Tensor]:
    key = inventory.optimizer_of(head)
    state = {} if key is None else inventory.optimizers[key].state.get(head.weight, {})
    rows = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.ndim}
    if odd := [name for name, value in rows.items() if value.shape != head.weight.shape]:
        raise ArgumentError(
            f"The optimizer {key!r} keeps {listed(odd)} for the head, which has another shape than "
            "the centres, and so cannot be resharded."
        )
    return {"weight": head.weight} | {torch_state.our_name(k): v for k, v in sorted(rows.items())}


def _describe(head: PartialFC, inventory: Inventory) -> Head:
    """Its tensors have the right shapes, but no values: those are in the shards."""
    shape = head.num_classes, head.embedding_size
    fields: dict[str, Any] = {}
    tensors = {k: zeros(shape, lazy(v[:0]).dtype) for k, v in _per_class(head, inventory).items()}
    if (key := inventory.optimizer_of(head)) is not None:
        optimizer = inventory.optimizers[key]
        group = next(g for g in optimizer.param_groups if head.weight in set(g["params"]))
        step = optimizer.state.get(head.weight, {}).get("step")
        settings = torch_state.plain_settings(inert({**group, "params": None}, key))
        fields = {"settings": settings, "step": step if step is None else int(step)}
        if key == inventory.roles["optimizer"]:
            fields["parameter"] = [p is head.weight for p in parameters_of(optimizer)].index(True)
    buffers = {k: v for k, v in head.state_dict().items() if k != "weight"} | {"draw": head._draw}
    return Head(head.partition, tensors, buffers=inert(buffers, "The head"), **fields)


def _state_dict(value: Any, inventory: Inventory) -> Any:
    """Without the heads' parts."""
    state = value.state_dict()
    if isinstance(value, nn.Module):
        prefixes = head_prefixes(value)
        for key in [key for key in state if key.startswith(prefixes)]:
            del state[key]
    elif any(value is optimizer for optimizer in inventory.optimizers.values()):
        weights = {head.weight for head in inventory.heads.values()}
        for index, parameter in enumerate(parameters_of(value)):
            if parameter in weights and index in state["state"]:
                entry = state["state"][index].items()
                state["state"][index] = {
                    k: v for k, v in entry if getattr(v, "shape", None) != parameter.shape
                }
    return state


def _require_ours(path: Path) -> None:
    for found in detection.survey(Folder(path)) if path.is_dir() else ():
        if found.format is not native.PYSHARD:
            raise ExistsError(
                f"{path} holds a checkpoint of {found}, which is not replaced. Save to another "
                "folder."
            )


def _find(staging: FolderStaging, token: str) -> Path:
    """The folder that rank 0 has prepared, by this rank's own path."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        for place in staging.places:
            with suppress(OSError):
                if place.name in os.listdir(place.parent) and token in os.listdir(place):
                    return place / "new"
        time.sleep(0.05)
    raise StorageError(
        f"{staging.shown} is not the folder that rank 0 writes to. Every rank must pass the same "
        "path, on a file system that they share."
    )


def save_training_state(path: PathLike, state: Mapping[str, Any], *, group: Any = None) -> None:
    """Write a checkpoint that any world size can load, replacing the last one atomically.

    A collective call. `state` names heads, objects with a `state_dict`, and plain values. Each
    rank writes its own classes and random state; all else is taken from rank 0.
    """
    inventory = Inventory(state, group)
    ranks, contents = inventory.ranks, {}
    destination = ranks.together(lambda: as_path(path, "path"))[ranks.rank]
    staging = FolderStaging(destination, True, native.MANIFEST, share=True)
    with ExitStack() as stack, Reader() as reader:

        def prepare() -> tuple[str, str]:
            inventory.check()
            token, heads = native.new_token(), inventory.heads.items()
            if ranks.rank == 0:
                values = inventory.values | {
                    k: _state_dict(v, inventory) for k, v in inventory.objects.items()
                }
                contents.update(
                    {key: inert(value, f"state[{key!r}]") for key, value in values.items()}
                )
                _require_ours(staging.destination)
                (stack.enter_context(staging).folder.parent / token).touch()
            return token, str(
                {k: (h.num_classes, h.embedding_size, *_per_class(h, inventory)) for k, h in heads}
            )

        tokens, layouts = zip(*ranks.together(prepare), strict=True)
        if odd := [rank for rank, layout in enumerate(layouts) if layout != layouts[0]]:
            raise ArgumentError(
                f"Rank 0 saves the heads {layouts[0]}, but rank {odd[0]} saves {layouts[odd[0]]}."
            )
        folder = ranks.together(lambda: _find(staging, tokens[0]))[ranks.rank]
        sink = Sink(folder, staging.shown, reader, Meter(None))

        def write() -> tuple[list[Any], Any]:
            files = {
                native.shard_name(i, ranks.rank, ranks.size, tokens[0]): {
                    k: lazy(v) for k, v in _per_class(head, inventory).items()
                }
                for i, head in enumerate(inventory.heads.values())
            }
            entries = native.write_files(files, sink)
            sink.finish()
            return entries, inert(capture_streams(inventory.device), RNG)

        entries, streams = zip(*ranks.together(write), strict=True)

        def commit() -> None:
            if ranks.rank == 0:
                heads = {name: _describe(head, inventory) for name, head in inventory.heads.items()}
                whole = Contents(
                    "training",
                    heads,
                    "torch",
                    contents | {RNG: list(streams)},
                    inventory.roles,
                    native.PYSHARD.origin,
                    {
                        "values": list(inventory.values),
                        "seeds": {name: head._shard.seed for name, head in inventory.heads.items()},
                        "optimizers": {
                            k: inventory.head_indices(o) for k, o in inventory.optimizers.items()
                        },
                    },
                )
                native.write_manifest(
                    whole,
                    dict(zip(heads, zip(*entries, strict=True), strict=True)),
                    tokens[0],
                    sink,
                )
                sink.finish()
                staging.commit()
                stack.close()

        ranks.together(commit)
