"""A model's stored weights, with what NNCF needs, from a file, a run or a URL."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pyshard.checkpoint import containers
from pyshard.checkpoint.backbones import finding
from pyshard.checkpoint.backbones.finding import Weights
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.opened import Checkpoint, Opened, opened
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.checkpoint.streaming.tensors import lazy
from pyshard.errors import CheckpointError, WeightsError, listed
from pyshard.models.modules import summary
from pyshard.private_api import COMPILED_CHILD
from pyshard.storage.paths import locate, shown

# The entry of a state dict's metadata in which our quantized models describe their quantizers.
RECORDED_CONFIG = "nncf_config"

_TRUST = "If you trust its author, pass trust=True (--trust)."


@dataclass(frozen=True, kw_only=True)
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


def _recorded_config(state: dict[str, Any], name: str) -> Any:
    for module, entry in tree.module_metadata(state).items():
        is_root = set(module.split(".")) <= {"", "module", COMPILED_CHILD}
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


def _from_otx(weights: Weights, name: str) -> Stored | None:
    for envelope in weights.envelopes:
        meta = envelope.get("meta")
        if not isinstance(meta, dict) or meta.get("nncf_meta") is None:
            continue
        fields = getattr(meta["nncf_meta"], "state", meta["nncf_meta"])
        if not isinstance(fields, dict):
            raise CheckpointError(f"{name} has a meta.nncf_meta that is not OTX 1.x's.")
        base = fields.get("state_to_build")
        return Stored(
            name=name,
            state=weights.state,
            base=base if finding.is_state_dict(base) else None,
            is_otx=True,
            compression=fields.get("compression_ctrl"),
        )
    return None


def _described(weights: Weights, name: str, framework: str = "torch") -> Stored:
    if stored := _from_otx(weights, name):
        return stored
    configs = [_recorded_config(weights.state, name), *map(_compression_beside, weights.envelopes)]
    config = next((config for config in configs if config is not None), None)
    return Stored(name=name, state=weights.state, compression=config, framework=framework)


def _from_run(run: Opened, name: str) -> Stored:
    weights = finding.in_contents(run.contents, run.contents.key_of("model"))
    if weights is None:
        raise WeightsError(
            f"No state dict was found in {name}: this {run.reading.format} checkpoint has no "
            "backbone. Name the backbone's own file."
        )
    return _described(weights, name, run.contents.framework)


def _as_lazy(node: Any) -> Any:
    if isinstance(node, torch.nn.Module):
        node = node.state_dict()
    if isinstance(node, dict):
        return {key: _as_lazy(value) for key, value in node.items()}
    return lazy(node) if isinstance(node, torch.Tensor) else node


def _run_code(file: SourceFile, is_script: bool) -> Any:
    with file.stream() as stream:
        try:
            if is_script:
                return _as_lazy(torch.jit.load(stream, "cpu"))
            return _as_lazy(torch.load(stream, "cpu", weights_only=False))
        except Exception as error:
            raise file.error(f"cannot be loaded by torch: {summary(error)}") from error


def _from_file(file: SourceFile, name: str, trust: bool) -> Stored:
    if not torch_file.is_torchscript(file):
        content = containers.load(file)
    elif trust:
        content = _run_code(file, is_script=True)
    else:
        raise WeightsError(f"{name} is TorchScript, which is code. {_TRUST}")
    if weights := finding.in_tree(content):
        return _described(weights, name)

    message = f"No state dict was found in {name}."
    if isinstance(content, dict) and content:
        message += f" Its keys are: {listed(content)}."
    if any(isinstance(node, tree.Instance) for node in tree.walk(content)):
        if not trust:
            message += f" It holds pickled objects, which can run code. {_TRUST}"
        elif weights := finding.in_tree(_run_code(file, is_script=False)):
            return _described(weights, name)
    raise WeightsError(message)


@contextmanager
def reading(source: Any, trust: bool) -> Iterator[Stored]:
    """The tensors can be read until the block ends."""
    if isinstance(source, Checkpoint):
        yield _from_run(opened(source), str(source.path))
        return
    location = locate(source, "filename")
    with closing(location.store):
        if location.is_folder():
            yield _from_run(opened(location), shown(source))
        else:
            yield _from_file(SourceFile(location), shown(source), trust)
