"""The pyshard format: safetensors shards and a JSON manifest. docs/file-format.md specifies it."""

import datetime
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import pyshard
from pyshard.checkpoint.contents import (
    BUFFER,
    FACTORS,
    Contents,
    Convention,
    FormatExtras,
    ReadResult,
    StoredHead,
    UndecodedRecord,
)
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io import json_tree
from pyshard.checkpoint.io.arrays import InMemory, LazyArray, StoredArray
from pyshard.checkpoint.io.containers import safetensors_file
from pyshard.checkpoint.io.reader import checksum
from pyshard.checkpoint.io.sink import OutputFile, Sink
from pyshard.checkpoint.io.source import MAX_NODES, MAX_SHARDS, LimitError, SourceFile
from pyshard.checkpoint.io.tree import checked, checked_array, require_shallow
from pyshard.errors import ArgumentError, CheckpointError, probing
from pyshard.partition import Partition
from pyshard.storage.store import Location

_CHECKSUM = "crc32"
# In the state file, so that a manifest cannot lose its checksum unnoticed.
_HAS_CHECKSUM = "manifest_has_crc32"

# What 0.1.0, whose manifests have no checksum, could write.
_KEYS = {"format", "version", "provenance", "framework", "origin", "roles", "heads", "state"}
_ROLES = {"model", "optimizer", "scheduler", "global_step"}
_FRAMEWORKS = {
    "pyshard": "torch",
    "arcface-torch": "torch",
    "arcface-torch-2021": "torch",
    "arcface-torch-2022": "torch",
    "cvlface": "torch",
    "dcp": "torch",
    "tface": "torch",
    "arcface-paddle": "paddle",
    "plsc": "paddle",
    "plsc-0.1": "paddle",
    "mxnet": "mxnet",
}

VERSION = 1
MANIFEST = "manifest.json"
_MEMBER = r"(?:head\d+-\d{5,}-of-\d{5,}|state)-[0-9a-f]{16}\.safetensors"
_TREE = "$tree"

# What the manifest says of one file: its name, size and checksums.
FileEntry = dict[str, Any]


def _manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """Checksum the values, so that other line ends, indents or key orders do no harm."""
    covered = {key: value for key, value in manifest.items() if key != _CHECKSUM}
    return checksum(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode())


def _with_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest | {_CHECKSUM: _manifest_checksum(manifest)}


def _has_checksum(manifest: Mapping[str, Any]) -> bool:
    return _CHECKSUM in manifest


def _is_intact(manifest: Mapping[str, Any]) -> bool:
    return not _has_checksum(manifest) or manifest[_CHECKSUM] == _manifest_checksum(manifest)


def _require_agreement(manifest: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    """Check a manifest against the state file, which always has checksums. Raises ValueError."""
    if not manifest["heads"] or manifest["heads"].keys() != parts["heads"].keys():
        raise ValueError("it names other heads than the state file does")
    if _has_checksum(manifest):
        return
    if parts.get(_HAS_CHECKSUM):
        raise ValueError("its checksum has been removed")
    if manifest.keys() != _KEYS:
        raise ValueError("it has other keys than a manifest has")

    origin, framework, roles = manifest["origin"], manifest["framework"], manifest["roles"]
    if origin and _FRAMEWORKS.get(origin) != framework:
        raise ValueError(f"no {framework!r} trainer is called {origin!r}")
    if framework not in ("", "torch") and not origin:
        raise ValueError(f"it has the framework {framework!r}, but no origin")
    is_our_run = isinstance(parts["native"], dict) and "seeds" in parts["native"]
    if is_our_run != (origin == "pyshard"):
        raise ValueError(f"the state file is not from the origin {origin!r}")
    if roles.keys() != (_ROLES if is_our_run else set()):
        raise ValueError("its roles are not those of its origin")
    if any(key and key not in parts["state"] for key in roles.values()):
        raise ValueError("a role names something that the state file does not hold")


def new_token() -> str:
    """Return a token that keeps a save's file names apart from those that it replaces."""
    return secrets.token_hex(8)


def shard_name(index: int, rank: int, world_size: int, token: str) -> str:
    return f"head{index}-{rank:05}-of-{world_size:05}-{token}.safetensors"


def _save(arrays: Mapping[str, LazyArray], file: OutputFile) -> dict[str, Any]:
    order, header = safetensors_file.write_header(arrays, file)
    blocks = {}
    for name in order:
        crcs = file.stream_with_block_crcs(arrays[name])
        blocks[name] = {"rows": arrays[name].block_rows, "crc32": crcs}
    return {"size": file.position, "header_crc32": checksum(header), "blocks": blocks}


def write_files(files: Mapping[str, Mapping[str, LazyArray]], sink: Sink) -> list[FileEntry]:
    return [{"file": name, **entry} for name, entry in sink.save_all(files, _save).items()]


def _describe(head: StoredHead) -> dict[str, Any]:
    """Return a head's entry in the manifest, without its shards."""
    tensors = {}
    for name, array in head.tensors.items():
        tensors[name] = {"dtype": array.dtype.name, "shape": list(array.shape)}
    entry = {
        "num_classes": head.num_classes,
        "embedding_size": head.embedding_size,
        "partition": list(head.partition.sizes),
        "momentum_convention": sorted(head.convention),
        "tensors": tensors,
    }
    if head.is_unconfirmed:
        entry["unconfirmed"] = True
    if head.sub_centres > 1:
        entry["sub_centres"] = head.sub_centres
    return entry


def _write_state(contents: Contents, token: str, sink: Sink) -> FileEntry:
    heads = {}
    for name, head in contents.heads.items():
        heads[name] = {
            "step": head.step,
            "settings": head.settings,
            "buffers": head.buffers,
            "parameter": head.parameter,
        }
    record = contents.format_extras.record if contents.format_extras else None
    parts = {
        "state": contents.state,
        "heads": heads,
        "native": record.to_tree() if record else None,
        "companions": contents.sidecars,
        _HAS_CHECKSUM: True,
    }
    document, arrays = json_tree.encode(parts)
    text = json.dumps(document).encode()
    arrays[_TREE] = InMemory(np.frombuffer(text, np.uint8))
    (entry,) = write_files({f"state-{token}.safetensors": arrays}, sink)
    return entry


def write_manifest(
    contents: Contents,
    shard_entries: Mapping[str, Sequence[FileEntry]],
    token: str,
    sink: Sink,
    options: WriteOptions,
) -> FileEntry:
    """Write the state file and the manifest, and return the state file's entry."""
    state = _write_state(contents, token, sink)
    this_write = {
        "time": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "writer": f"pyshard {pyshard.__version__}",
        "source": options.source,
    }
    heads = {}
    for name, head in contents.heads.items():
        heads[name] = _describe(head) | {"shards": shard_entries[name]}
    manifest = {
        "format": "pyshard",
        "version": VERSION,
        "provenance": [*options.provenance, this_write],
        "framework": contents.framework,
        "origin": contents.origin,
        "roles": contents.roles,
        "heads": heads,
        "state": state,
    }
    if options.run is not None:
        manifest["run"] = options.run
    sink.write(MANIFEST, json.dumps(_with_checksum(manifest), indent=1).encode() + b"\n")
    return state


def _read_manifest(file: SourceFile) -> Any:
    with file.parsing("a pyshard manifest"):
        return json_tree.parse(file.read(0, file.size))


def has_unchecked_manifest(result: ReadResult) -> bool:
    """Whether the manifest has no checksum, as those that 0.1.0 wrote."""
    manifests = [file for file in result.files if file.name == MANIFEST]
    return result.format == PYSHARD.name and not _has_checksum(_read_manifest(manifests[0]))


def _read_file(file: SourceFile, entry: FileEntry) -> dict[str, LazyArray]:
    """Return a file's arrays, with the manifest's checksums attached."""
    if file.size != entry["size"]:
        raise file.error(
            f"is truncated or from another run: it has {file.size} bytes, and {MANIFEST} says "
            f"{entry['size']}."
        )
    (header_length,) = file.unpack("<Q", 0)
    if checksum(file.read(0, 8 + header_length)) != entry["header_crc32"]:
        raise file.error("is corrupt or from another run: its header fails its CRC-32 checksum.")
    arrays: dict[str, LazyArray] = {}
    for name, array in safetensors_file.load(file).items():
        assert isinstance(array, StoredArray)
        block_rows = entry["blocks"][name]["rows"]
        crcs = tuple(entry["blocks"][name]["crc32"])
        block_starts = range(0, array.rows if array.nbytes else 0, block_rows)
        if len(crcs) != len(block_starts):
            raise ValueError(f"{name} in {file.name} has the wrong number of checksums")
        payload = replace(array.payload, crcs=crcs, block=block_rows * array.row_bytes)
        arrays[name] = StoredArray(payload, array.dtype, array.shape)
    return arrays


def _read_state(file: SourceFile, entry: FileEntry) -> dict[str, Any]:
    arrays = _read_file(file, entry)
    document = arrays.pop(_TREE)
    file.require_header_size(document.nbytes)
    # A tag makes up to three values of one node.
    tagged = json_tree.parse(document.load().tobytes(), limit=3 * MAX_NODES)
    parts: dict[str, Any] = json_tree.decode(tagged, arrays)
    require_shallow(parts)
    return parts


def require_readable(location: Location, entry: FileEntry) -> None:
    """Read a new state file back, so that one past any of the readers' limits is not committed."""
    file = SourceFile(location)
    try:
        with file.parsing("a pyshard state file"):
            _read_state(file, entry)
    except CheckpointError as error:
        raise ArgumentError(
            f"The state is not saved, since it could not be loaded again. {error}"
        ) from error


class RunRecord(NamedTuple):
    """What a Checkpointer's step says of its run."""

    id: str
    # The step that it went on from, and the one that the run was last rewound to.
    parent: int | None
    rewound_to: int | None


def read_run_record(location: Location) -> RunRecord | None:
    """Return a step's record, or None if its manifest has none or cannot be read."""
    with probing():
        match _read_manifest(SourceFile(location / MANIFEST)):
            case {"run": {"id": str()} as run} as manifest if _is_intact(manifest):
                return RunRecord(*map(run.get, RunRecord._fields))
    return None


def _with_declared(head: StoredHead, options: ReadOptions) -> StoredHead:
    """Turn a buffer that was saved whole into a per-class tensor, if it is declared as one."""
    declared = {}
    for name, value in head.buffers.items():
        has_rows = isinstance(value, LazyArray) and value.shape[:1] == (head.num_classes,)
        if has_rows and options.is_per_class(str(name)):
            declared[f"{BUFFER}{name}"] = value
    buffers = {k: v for k, v in head.buffers.items() if f"{BUFFER}{k}" not in declared}
    return replace(head, tensors=head.tensors | declared, buffers=buffers) if declared else head


def _require_order(entries: Sequence[FileEntry], index: int, state_file: str) -> None:
    """Check that the manifest lists the shards in the order that their names give."""
    token = state_file.removeprefix("state-").removesuffix(".safetensors")
    for rank, entry in enumerate(entries):
        expected = shard_name(index, rank, len(entries), token)
        if entry["file"] != expected:
            raise ValueError(f"it lists {entry['file']} in the place of {expected}")


def _read_head(folder: Folder, entry: Mapping[str, Any], extras: Mapping[str, Any]) -> StoredHead:
    if not entry["shards"]:
        raise ValueError("a head has no shards")
    if len(entry["shards"]) > MAX_SHARDS:
        raise LimitError(f"a head is beyond the limit of {MAX_SHARDS} shards")
    ranks = []
    for shard in entry["shards"]:
        file = folder.file(shard["file"])
        arrays = _read_file(file, shard)
        ranks.append({name: StoredShard(file, array) for name, array in arrays.items()})
    found = shards.collect(ranks)
    head = replace(
        shards.join({name: found[name] for name in entry["tensors"]}),
        convention=frozenset(entry["momentum_convention"]),
        is_unconfirmed="unconfirmed" in entry,
        sub_centres=max(1, checked(entry.get("sub_centres", 1), int)),
        step=None if extras["step"] is None else checked(extras["step"], int),
        settings=checked(extras["settings"], dict),
        buffers=checked(extras["buffers"], dict),
        parameter=None if extras["parameter"] is None else checked(extras["parameter"], int),
    )
    is_as_stated = all(entry[key] == value for key, value in _describe(head).items())
    is_as_stated &= head.tensors["weight"].shape[1] % head.sub_centres == 0
    if not is_as_stated or found.keys() != head.tensors.keys() or head.convention - set(FACTORS):
        raise ValueError("it describes a head otherwise than the shards do")
    return head


def _read_format_extras(origin: str, parts: Mapping[str, Any]) -> FormatExtras | None:
    record = None if parts["native"] is None else UndecodedRecord(parts["native"])
    sidecars = {}
    for name, data in parts["companions"].items():
        sidecars[checked(name, str)] = checked_array(data)
    if not origin and record is None and not sidecars:
        return None
    return FormatExtras(origin=origin, record=record, sidecars=sidecars)


class Pyshard(WritableFormat):
    name = "pyshard"
    framework = ""
    tensors = roles = dtypes = None
    several_heads = True
    is_neutral = True
    manifest = MANIFEST
    unique_names = _MEMBER

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.balanced(num_classes, world_size)

    def convention(self, base: Contents, head: StoredHead, dtype: np.dtype[Any]) -> Convention:
        return head.convention

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        members = [match[0] for match in folder.matching(_MEMBER)]
        if MANIFEST not in folder:
            return {"": members} if members and not folder.is_mid_commit else {}
        with probing():
            manifest = _read_manifest(folder.file(MANIFEST))
            if isinstance(manifest, dict) and manifest.get("format") == self.name:
                named = set(re.findall(_MEMBER, json.dumps(manifest)))
                return {"": [MANIFEST, *(name for name in members if name in named)]}
        return {"": [MANIFEST, *members]} if members else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        manifest = _read_manifest(folder.file(MANIFEST))
        file = folder.file(MANIFEST)
        with file.parsing("a pyshard manifest"):
            if (version := manifest["version"]) != VERSION:
                raise CheckpointError(
                    f"{file.location} is in version {version!r} of the pyshard format, but "
                    f"pyshard {pyshard.__version__} reads up to version {VERSION}. Upgrade pyshard."
                )
            if not _is_intact(manifest):
                raise file.error(
                    "is corrupt or has been edited: it fails its CRC-32 checksum. Copy it again."
                )
            parts = _read_state(folder.file(manifest["state"]["file"]), manifest["state"])
            _require_agreement(manifest, parts)
            heads = {}
            for index, (name, extras) in enumerate(parts["heads"].items()):
                entry = manifest["heads"][name]
                _require_order(entry["shards"], index, manifest["state"]["file"])
                heads[name] = _with_declared(_read_head(folder, entry, extras), options)
            contents = Contents(
                heads=heads,
                framework=checked(manifest["framework"], str),
                state=dict(checked(parts["state"], dict)),
                roles={role: checked(key, str) for role, key in manifest["roles"].items()},
                format_extras=_read_format_extras(checked(manifest["origin"], str), parts),
            )
            return ReadResult(
                contents=contents,
                format=self.name,
                location=folder.location,
                files=folder.files,
                provenance=list(manifest["provenance"]),
            )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        token = new_token()
        entries = {}
        for index, (name, head) in enumerate(contents.heads.items()):
            files = {}
            for rank in range(contents.world_size):
                files[shard_name(index, rank, contents.world_size, token)] = head.shard(rank)
            entries[name] = write_files(files, sink)
        write_manifest(contents, entries, token, sink, options)

    def write_sidecars(self, contents: Contents, sink: Sink) -> None:
        """Write nothing, since the state file holds the sidecars."""


PYSHARD = Pyshard()
FORMATS = [PYSHARD]
