"""The pyshard format: safetensors shards and a JSON manifest. docs/file-format.md specifies it."""

import datetime
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

import pyshard
from pyshard.checkpoint.containers import safetensors_file
from pyshard.checkpoint.contents import FACTORS, Contents, Convention, Head
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert import json_tree
from pyshard.checkpoint.inert.tree import require_shallow
from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray
from pyshard.checkpoint.streaming.reader import checksum
from pyshard.checkpoint.streaming.sink import OutputFile, Sink
from pyshard.checkpoint.streaming.source import MAX_SHARDS
from pyshard.checkpoint.streaming.stored import StoredArray
from pyshard.errors import PyshardError
from pyshard.partition import Partition

VERSION = 1
MANIFEST = "manifest.json"
_MEMBER = r"(?:head\d+-\d{5,}-of-\d{5,}|state)-[0-9a-f]{16}\.safetensors"
_TREE = "$tree"


def new_token() -> str:
    """Makes a checkpoint's file names unlike those of the one that it replaces."""
    return secrets.token_hex(8)


def shard_name(index: int, rank: int, world_size: int, token: str) -> str:
    return f"head{index}-{rank:05}-of-{world_size:05}-{token}.safetensors"


def _save(arrays: Mapping[str, LazyArray], file: OutputFile) -> dict[str, Any]:
    order, header = safetensors_file.write_header(arrays, file)
    blocks = {
        key: {"rows": arrays[key].block_rows, "crc32": file.stream_with_block_crcs(arrays[key])}
        for key in order
    }
    return {"size": file.position, "header_crc32": checksum(header), "blocks": blocks}


def write_files(files: Mapping[str, Mapping[str, LazyArray]], sink: Sink) -> list[dict[str, Any]]:
    """Returns their entries in the manifest."""
    return [{"file": name, **entry} for name, entry in sink.save_all(files, _save).items()]


def write_manifest(
    contents: Contents, entries: Mapping[str, Sequence[Any]], token: str, sink: Sink
) -> None:
    """Write all but the shards, whose `entries` are given by head and rank."""
    heads = contents.heads
    extras = {
        name: {
            "step": h.step,
            "settings": h.settings,
            "buffers": h.buffers,
            "parameter": h.parameter,
        }
        for name, h in heads.items()
    }
    parts = {
        "state": contents.state,
        "heads": extras,
        "native": contents.native,
        "companions": contents.companions,
    }
    document, arrays = json_tree.encode(parts)
    arrays[_TREE] = InMemory(np.frombuffer(json.dumps(document).encode(), np.uint8))
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    step = {"time": now, "writer": f"pyshard {pyshard.__version__}", "source": contents.format}
    manifest = {
        "format": "pyshard",
        "version": VERSION,
        "provenance": [*contents.provenance, step],
        "framework": contents.framework,
        "origin": contents.origin,
        "roles": contents.roles,
        "heads": {
            name: {
                "num_classes": head.num_classes,
                "embedding_size": head.embedding_size,
                "partition": head.partition.sizes,
                "momentum_convention": sorted(head.convention),
                "tensors": {
                    k: {"dtype": v.dtype.name, "shape": v.shape} for k, v in head.tensors.items()
                },
                "shards": entries[name],
            }
            for name, head in heads.items()
        },
        "state": write_files({f"state-{token}.safetensors": arrays}, sink)[0],
    }
    sink.write(MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")


def _read_file(folder: Folder, entry: Mapping[str, Any]) -> dict[str, LazyArray]:
    """The file's arrays, with the manifest's checksums attached."""
    file = folder.file(entry["file"])
    if file.size != entry["size"]:
        raise file.error(
            f"is truncated or from another run: it has {file.size} bytes, and {MANIFEST} says "
            f"{entry['size']}."
        )
    if checksum(file.read(0, 8 + file.unpack("<Q", 0)[0])) != entry["header_crc32"]:
        raise file.error("is corrupt or from another run: its header fails its CRC-32 checksum.")
    arrays: dict[str, LazyArray] = {}
    for name, array in safetensors_file.load(file).items():
        assert isinstance(array, StoredArray)
        rows, crcs = entry["blocks"][name]["rows"], tuple(entry["blocks"][name]["crc32"])
        if len(crcs) != len(range(0, array.rows if array.nbytes else 0, rows)):
            raise ValueError(f"{name} in {file.name} has the wrong number of checksums")
        payload = replace(array.payload, crcs=crcs, block=rows * array.row_bytes)
        arrays[name] = StoredArray(payload, array.dtype, array.shape)
    return arrays


def _read_head(folder: Folder, entry: Mapping[str, Any], extras: Mapping[str, Any]) -> Head:
    if not 0 < len(entry["shards"]) <= MAX_SHARDS:
        raise ValueError(f"a head must have from 1 to {MAX_SHARDS} shards")
    ranks = [
        {k: Shard(folder.file(shard["file"]), v) for k, v in _read_file(folder, shard).items()}
        for shard in entry["shards"]
    ]
    found = shards.collect(ranks)
    convention = frozenset(entry["momentum_convention"])
    head = shards.join({k: found[k] for k in entry["tensors"]}, convention=convention, **extras)
    described = {
        k: {"dtype": v.dtype.name, "shape": list(v.shape)} for k, v in head.tensors.items()
    }
    actual = list(head.partition.sizes), head.num_classes, head.embedding_size, described
    stated = entry["partition"], entry["num_classes"], entry["embedding_size"], entry["tensors"]
    if actual != stated or len(found) != len(described) or not convention <= FACTORS.keys():
        raise ValueError("it describes a head otherwise than the shards do")
    if len({shard["file"] for shard in entry["shards"]}) != len(ranks):
        raise ValueError("it lists a shard twice")
    return head


class Pyshard(WritableFormat):
    name, framework = "pyshard", ""
    tensors = roles = dtypes = None
    several_heads, manifest = True, MANIFEST

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.balanced(num_classes, world_size)

    def convention(self, base: Contents, head: Head, dtype: np.dtype[Any]) -> Convention:
        return head.convention

    def takes_state_of(self, contents: Contents) -> bool:
        return True

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        members = [match[0] for match in folder.matching(_MEMBER)]
        if MANIFEST not in folder:
            return {"": members} if members and not folder.is_mid_commit else {}
        with suppress(PyshardError):
            manifest = folder.json(MANIFEST)
            if isinstance(manifest, dict) and manifest.get("format") == self.name:
                named = set(re.findall(_MEMBER, json.dumps(manifest)))
                return {"": [MANIFEST, *(name for name in members if name in named)]}
        return {"": [MANIFEST, *members]} if members else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        manifest, file = folder.json(MANIFEST), folder.file(MANIFEST)
        with file.parsing("a pyshard manifest"):
            if (version := manifest["version"]) != VERSION:
                raise file.error(
                    f"is in version {version!r} of the pyshard format, but pyshard "
                    f"{pyshard.__version__} reads up to version {VERSION}. Upgrade pyshard."
                )
            arrays = _read_file(folder, manifest["state"])
            tree = arrays.pop(_TREE)
            file.require_header_size(tree.nbytes)
            parts = json_tree.decode(json.loads(tree.load().tobytes()), arrays)
            require_shallow(parts)
            heads = {
                k: _read_head(folder, v, parts["heads"][k]) for k, v in manifest["heads"].items()
            }
            contents = folder.contents(
                self.name,
                str.__str__(manifest["framework"]),
                heads,
                roles={str.__str__(k): str.__str__(v) for k, v in manifest["roles"].items()},
                origin=str.__str__(manifest["origin"]),
                native=parts["native"],
                provenance=list(manifest["provenance"]),
            )
            return replace(
                contents, state=dict(parts["state"]), companions=dict(parts["companions"])
            )

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        token, ranks = new_token(), range(contents.world_size)
        entries = {}
        for index, (name, head) in enumerate(contents.heads.items()):
            files = {shard_name(index, r, len(ranks), token): head.shard(r) for r in ranks}
            entries[name] = write_files(files, sink)
        write_manifest(contents, entries, token, sink)

    def write_companions(self, contents: Contents, sink: Sink) -> None:
        """They are in the state file."""


PYSHARD = Pyshard()
FORMATS = [PYSHARD]
