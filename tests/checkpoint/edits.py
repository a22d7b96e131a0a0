"""Checkpoints whose trees have been edited, and whose checksums are valid all the same."""

import json
import shutil
from functools import partial

import numpy as np

from pyshard import convert, merge, remap, verify
from pyshard.checkpoint.formats import pyshard_format
from pyshard.checkpoint.io import containers, json_tree
from pyshard.checkpoint.io.arrays import InMemory, LazyArray
from pyshard.checkpoint.io.containers import paddle_file, safetensors_file, torch_file
from pyshard.checkpoint.io.sink import ProgressMeter, staged_output
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import Global, Instance, StateDict, rewrite
from pyshard.checkpoint.opening import open_reader
from pyshard.checkpoint.operations.summary import provenance, summarise
from pyshard.cli import display
from pyshard.storage.paths import locate

VALUES = [
    None,
    True,
    -1,
    7,
    2**70,
    0.5,
    float("nan"),
    "",
    "text",
    "../\0\ud800",
    b"bytes",
    [],
    [[1], {}],
    (),
    (1, "a"),
    {1},
    {},
    {"a": 1},
    {3: {}},
    StateDict(),
    Global("a", "b"),
    Instance(Global("a", "b"), ()),
    InMemory(np.array(np.nan, np.float32)),
    InMemory(np.ones(3, np.uint8)),
    InMemory(np.ones((0, 2), np.float32)),
    InMemory(np.ones((26, 8), np.int64)),
]
KEYS = [None, 7, "", "weight", "state", "a/b", "\ud800", (1, 2)]


def places(tree, limit=3):
    """(container, key) for all entries, but for few of those that are alike."""
    found, seen = [], set()

    def visit(node):
        if id(node) in seen:
            return
        seen.add(id(node))
        if isinstance(node, dict):
            keys = list(node)
            is_uniform = len({type(value) for value in node.values()}) == 1 and len(keys) > 8
            keys = keys[:limit] + keys[-1:] if is_uniform else keys
        else:
            keys = range(min(len(node), limit)) if isinstance(node, list) else []
        for key in keys:
            found.append((node, key))
            visit(node[key])

    visit(tree)
    return found


def edit(tree, place, change):
    """`change` is the index of a value, or past those of a key, or past those means deletion."""
    everywhere = places(tree)
    node, key = everywhere[place % len(everywhere)]
    if change < len(VALUES):
        node[key] = rewrite(VALUES[change], lambda same: same)
    elif change < len(VALUES) + len(KEYS) and isinstance(node, dict):
        node[KEYS[change - len(VALUES)]] = node.pop(key)
    else:
        del node[key]
    return key


CHANGES = len(VALUES) + len(KEYS) + 1


def _load(path):
    return containers.load(SourceFile(locate(path, "path")))


def _save(path, value, save):
    staging = locate(path, "path").stage_file(overwrite=True)
    with staged_output(staging, ProgressMeter()) as sink:
        return sink.save(staging.name, value, save)


def edit_files(source, folder, pattern, change):
    """Every file that matches, and so on all ranks alike."""
    shutil.copytree(source, folder)
    for path in sorted(source.glob(pattern)):
        tree = _load(path)
        change(tree)
        is_torch = path.suffix in torch_file.SUFFIXES
        _save(folder / path.name, tree, torch_file.save if is_torch else paddle_file.save)


def edit_our_state(source, folder, change):
    shutil.copytree(source, folder)
    manifest = json.loads((source / "manifest.json").read_text())
    name = manifest["state"]["file"]
    arrays = safetensors_file.load(SourceFile(locate(source / name, "path")))
    parts = json_tree.decode(json.loads(arrays.pop("$tree").load().tobytes()), arrays)
    change(parts)
    document, arrays = json_tree.encode(parts)
    arrays["$tree"] = InMemory(np.frombuffer(json.dumps(document).encode(), np.uint8))
    assert all(isinstance(array, LazyArray) for array in arrays.values())
    manifest["state"] |= _save(folder / name, arrays, pyshard_format._save)
    (folder / "manifest.json").write_text(json.dumps(pyshard_format._with_checksum(manifest)))


def edit_our_manifest(source, folder, change):
    shutil.copytree(source, folder)
    manifest = json.loads((source / "manifest.json").read_text())
    change(manifest)
    as_json = json.loads(json.dumps(manifest, default=lambda other: [], skipkeys=True))
    (folder / "manifest.json").write_text(json.dumps(pyshard_format._with_checksum(as_json)))


def inspect(checkpoint, out):
    summary = summarise(open_reader(checkpoint))
    json.dumps(summary)
    display.checkpoint(summary)
    display.show(*provenance(open_reader(checkpoint)), verify(checkpoint))


def append(checkpoint, out):
    remap(checkpoint, out, range(checkpoint.num_classes), num_classes=checkpoint.num_classes + 2)


def convert_to(format, world_size, checkpoint, out):
    convert(checkpoint, out, format=format, world_size=world_size)


def operations(own_format, template_source):
    formats = dict.fromkeys([own_format, "pyshard", "arcface-torch", "dcp", "tface", "plsc"])
    formats |= dict.fromkeys(["arcface-paddle", "cvlface"])
    return [
        inspect,
        append,
        lambda checkpoint, out: merge(checkpoint, out.with_suffix(".safetensors")),
        lambda checkpoint, out: convert(template_source, out, template=checkpoint),
        partial(convert_to, own_format, 1),
        *(partial(convert_to, format, 2) for format in formats),
    ]
