"""Finds a model's weights, and what NNCF needs, in the many shapes that checkpoints have."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pyshard.checkpoint import containers
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.opened import Checkpoint, opened
from pyshard.checkpoint.streaming import tensors
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import CheckpointError, WeightsError, listed
from pyshard.models import sources
from pyshard.models.modules import NNCF_HOOKS, summary

# The entry of a state dict's `_metadata` in which our quantized models describe their quantizers.
RECORDED_CONFIG = "nncf_config"

_ENVELOPES = ("state_dict", "model", "state_dict_backbone", "model_state_dict", "model_state")
_WRAPPERS = ("module.", "nncf_module.")
_TRUST = "If you trust its author, pass trust=True (--trust)."


@dataclass(frozen=True)
class Stored:
    """Tensors are lazy, and their names are as in the file."""

    name: str
    state: dict[str, Any]
    # OTX's float weights from before compression.
    base: dict[str, Any] | None = None
    is_otx: bool = False
    # NNCF 3's config or NNCF 2's compression state, as an inert tree.
    compression: Any = None
    framework: str = "torch"

    @property
    def is_compressed(self) -> bool:
        return self.is_otx or self.compression is not None


def is_nncf_key(key: str) -> bool:
    """Whether NNCF, of any version, added this entry to a state dict."""
    return (
        NNCF_HOOKS in key
        or ".pre_ops." in key
        or key.startswith(("_nncf.", "external_quantizers."))
        or key.endswith(".nncf_padding_value")
    )


def plain_names(keys: Iterable[str]) -> dict[str, str]:
    """Each key without what DDP, torch.compile, NNCF 2.4 and MXNet put before it."""
    names = {key: key.replace("_orig_mod.", "") for key in keys}
    names = {k: name[4:] if name[:4] in ("arg:", "aux:") else name for k, name in names.items()}
    while True:
        own = [name for name in names.values() if not is_nncf_key(name)]
        wrapper = next((w for w in _WRAPPERS if own and all(n.startswith(w) for n in own)), None)
        if wrapper is None:
            return names
        names = {key: name.removeprefix(wrapper) for key, name in names.items()}


def metadata(state: Any) -> dict[str, Any]:
    """What torch records beside a state dict, by module."""
    attributes = getattr(state, "attributes", None)
    found = attributes.get("_metadata") if isinstance(attributes, dict) else None
    entries = found.items() if isinstance(found, dict) else ()
    return {key: entry for key, entry in entries if type(key) is str and isinstance(entry, dict)}


def _is_state(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and all(type(key) is str for key in node)
        and any(isinstance(value, LazyArray) for value in node.values())
    )


def _recorded_config(state: dict[str, Any], name: str) -> Any:
    for module, entry in metadata(state).items():
        is_root = set(module.split(".")) <= {"", "module", "_orig_mod"}
        if is_root and RECORDED_CONFIG in entry:
            try:
                return json.loads(entry[RECORDED_CONFIG])
            except (TypeError, ValueError, RecursionError) as error:
                raise CheckpointError(f"{name} has a damaged list of quantizers.") from error
    return None


def _compression_beside(envelope: dict[str, Any]) -> Any:
    for key in ("nncf_config", "config"):
        if isinstance(config := envelope.get(key), dict) and "compression_state" in config:
            return config
    state = envelope.get("compression_state")
    return {"compression_state": state} if isinstance(state, list) else state


def _find(node: Any, name: str, framework: str = "torch") -> Stored | None:
    envelopes: list[dict[str, Any]] = []
    while isinstance(node, dict) and not any(node is seen for seen in envelopes):
        inner = next((node[key] for key in _ENVELOPES if isinstance(node.get(key), dict)), None)
        if inner is None:
            break
        envelopes.insert(0, node)
        node = inner
    if not _is_state(node):
        return None
    for envelope in envelopes:
        if isinstance(meta := envelope.get("meta"), dict) and meta.get("nncf_meta") is not None:
            fields = getattr(meta["nncf_meta"], "state", meta["nncf_meta"])
            if not isinstance(fields, dict):
                raise CheckpointError(f"{name} has a meta.nncf_meta that is not OTX 1.x's.")
            base = fields.get("state_to_build")
            base = base if _is_state(base) else None
            return Stored(name, node, base, True, fields.get("compression_ctrl"))
    configs = [_recorded_config(node, name), *map(_compression_beside, envelopes)]
    config = next((config for config in configs if config is not None), None)
    return Stored(name, node, compression=config, framework=framework)


def _from_checkpoint(checkpoint: Checkpoint, name: str) -> Stored:
    contents = checkpoint._contents
    envelope = {**contents.state, "state_dict": contents.role("model") or {}}
    if stored := _find(envelope, name, contents.framework):
        return stored
    raise WeightsError(
        f"No state dict was found in {name}: this {contents.format} checkpoint has no backbone. "
        "Name the backbone's own file."
    )


def _as_lazy(node: Any) -> Any:
    if isinstance(node, torch.nn.Module):
        node = node.state_dict()
    if isinstance(node, dict):
        return {key: _as_lazy(value) for key, value in node.items()}
    return tensors.lazy(node) if isinstance(node, torch.Tensor) else node


def _run_code(file: SourceFile, is_script: bool) -> Any:
    try:
        if is_script:
            return _as_lazy(torch.jit.load(file.path, "cpu"))
        return _as_lazy(torch.load(file.path, "cpu", weights_only=False))
    except Exception as error:
        raise file.error(f"cannot be loaded by torch: {summary(error)}") from error


def _from_file(path: Path, name: str, trust: bool) -> Stored:
    file = SourceFile(path)
    if torch_file.is_torchscript(file):
        if not trust:
            raise WeightsError(f"{name} is TorchScript, which is code. {_TRUST}")
        content = _run_code(file, is_script=True)
    else:
        content = containers.load(file)
    if stored := _find(content, name):
        return stored
    has_objects = any(isinstance(node, tree.Instance) for node in tree.walk(content))
    if has_objects and trust and (stored := _find(_run_code(file, is_script=False), name)):
        return stored
    keys = f" Its keys are: {listed(content)}." if isinstance(content, dict) and content else ""
    hint = f" It holds pickled objects, which can run code. {_TRUST}"
    raise WeightsError(
        f"No state dict was found in {name}.{keys}{hint if has_objects and not trust else ''}"
    )


@contextmanager
def reading(source: Any, trust: bool) -> Iterator[Stored]:
    """The tensors can be read until the block ends."""
    if isinstance(source, Checkpoint):
        yield _from_checkpoint(source, str(source.path))
        return
    with sources.local(source) as path:
        name = sources.shown(source)
        yield (
            _from_checkpoint(opened(path), name) if path.is_dir() else _from_file(path, name, trust)
        )
