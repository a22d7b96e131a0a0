"""TFace: each rank's file maps a branch's name to its `[D, n]` head."""

from typing import Any

from pyshard.checkpoint import containers, torch_state
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common import device_tags, shards
from pyshard.checkpoint.formats.common.folder import Folder, Series, require_same
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict
from pyshard.checkpoint.streaming.lazy import Columns
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import listed
from pyshard.partition import Partition


def _series(prefix: str) -> Series:
    return Series(f"HEAD_{prefix}_Split_", "_checkpoint.pth")


def _shared(prefix: str) -> list[str]:
    return [f"{part}_{prefix}_checkpoint.pth" for part in ("Backbone", "META")]


def _branches(file: SourceFile) -> dict[str, tuple[Any, Any]]:
    """Each branch's kernel, and its other buffers. Those are None for a bare tensor."""
    tree = containers.load(file)
    with file.parsing("a TFace head"):
        return {
            str.__str__(name): (layer.pop("kernel"), layer)
            if isinstance(layer, dict)
            else (layer, None)
            for name, layer in dict.items(tree)
        }


class Tface(WritableFormat):
    name, framework = "tface", "torch"
    roles = ("model", "optimizer", "epoch")
    several_heads = True

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        matches = folder.matching(r"HEAD_(Epoch_\d+)_Split_\d+_checkpoint\.pth")
        prefixes = sorted({match[1] for match in matches})
        return {p: folder.members(_series(p)) + folder.present(*_shared(p)) for p in prefixes}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        series = _series(prefix)
        files = [folder.file(series.name(rank)) for rank in range(folder.world_size(series))]
        ranks = [(file, _branches(file)) for file in files]
        require_same(((file, listed(branches)) for file, branches in ranks), "the heads")
        heads, bare = {}, []
        for name, (_, buffers) in ranks[0][1].items():
            found = [Shard(file, branches[name][0]) for file, branches in ranks]
            heads[name] = shards.join(
                {"weight": found}, 1, buffers={} if buffers is None else buffers
            )
            shards.require_rule(heads[name], found, Partition.balanced, options.num_classes)
            bare += [name] * (buffers is None)
        if not heads:
            raise files[0].error("holds no head.")
        model, meta = map(folder.companion, _shared(prefix))
        meta = meta if isinstance(meta, dict) else {}
        return self.contents(
            folder,
            heads,
            state={
                "model": model,
                "optimizer": meta.get("BACKBONE_OPT"),
                "epoch": meta.get("EPOCH"),
            },
            native={"prefix": prefix, "bare": bare, **device_tags.gpus_seen(found)},
            rank_tree=lambda rank: _branches(files[rank % len(files)]),
            rank_differences="the heads' buffers" if any(h.buffers for h in heads.values()) else "",
            next_file=series.name(len(files)),
        )

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        epoch = torch_state.step_count(contents.role("epoch")) or 0
        native = contents.native or {"prefix": f"Epoch_{epoch}", "bare": []}
        files = {}
        for rank, device in enumerate(device_tags.rank_devices(contents, gpus_per_node)):
            old, tree = contents.rank_tree(rank) if contents.rank_tree else {}, {}
            for name, head in contents.heads.items():
                kernel = Columns(head.shard(rank)["weight"])
                buffers = old[name][1] if name in old else head.buffers
                tree[name] = (
                    kernel if name in native["bare"] else StateDict(kernel=kernel, **buffers)
                )
            files[_series(native["prefix"]).name(rank)] = tree, device
        sink.save_all(files, lambda pair, file: torch_file.save(pair[0], file, pair[1]))
        if not contents.native and contents.role("model"):
            meta = {"EPOCH": epoch}
            if optimizer := contents.role("optimizer"):
                parameters = [head.parameter for head in contents.heads.values()]
                meta["BACKBONE_OPT"] = torch_state.without(optimizer, parameters)  # type: ignore[assignment]
            for name, shared in zip(
                _shared(native["prefix"]), (contents.role("model"), meta), strict=True
            ):
                with sink.create(name) as file:
                    torch_file.save(shared, file)


FORMATS = [Tface()]
