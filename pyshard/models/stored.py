"""A model's stored weights, with what NNCF needs, from a file, a run or a URL."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from pyshard.checkpoint import containers
from pyshard.checkpoint.backbones import adopting, finding, parts
from pyshard.checkpoint.backbones.choosing import Choice, SeveralFitError
from pyshard.checkpoint.backbones.image_input import Beside, DeclaredInput
from pyshard.checkpoint.backbones.names import is_nncf_key
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.backbones.recognition import Found
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.opened import Checkpoint, opened
from pyshard.checkpoint.operations.one_save import hold_open
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.checkpoint.streaming.stored import bytes_of
from pyshard.checkpoint.streaming.tensors import lazy
from pyshard.errors import CheckpointError, WeightsError, listed, probing, warn
from pyshard.models import folders
from pyshard.models.folders import Chooser
from pyshard.models.modules import summary
from pyshard.private_api import COMPILED_CHILD
from pyshard.storage.paths import locate, shown
from pyshard.storage.store import Location
from pyshard.training.state.modules import shapes

# The entry of a state dict's metadata in which our quantized models describe their quantizers.
RECORDED_CONFIG = "nncf_config"

_TRUST = "If you trust its author, pass trust=True (--trust)."
_OBJECTS = f"It holds pickled objects, and reading those can run code. {_TRUST}"

# Takes a tree or a run's Contents, and as keywords its `name` and the files `beside` it.
_Choose = Callable[..., Choice | None]


@dataclass(frozen=True, kw_only=True)
class Stored:
    """Tensors are lazy, and their names are as in the file, less the prefix of their part."""

    name: str
    state: dict[str, Any]
    # OTX's float weights from before compression.
    base: dict[str, Any] | None = None
    is_otx: bool = False
    # NNCF 3's config or NNCF 2's compression state, as an inert tree.
    compression: Any = None
    framework: str = "torch"
    # The keys of other parts that have more of the model's tensors.
    better: Sequence[str] = ()
    input: DeclaredInput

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


def _from_otx(part: Part, stored: Stored) -> Stored | None:
    for envelope in part.envelopes:
        meta = envelope.get("meta")
        if not isinstance(meta, dict) or meta.get("nncf_meta") is None:
            continue
        fields = getattr(meta["nncf_meta"], "state", meta["nncf_meta"])
        if not isinstance(fields, dict):
            raise CheckpointError(f"The meta.nncf_meta of {stored.name} is not in OTX 1.x's form.")
        base: Any = fields.get("state_to_build")
        return replace(
            stored,
            base=part.same_part_of(base) if finding.is_state_dict(base) else None,
            is_otx=True,
            compression=fields.get("compression_ctrl"),
        )
    return None


def _described(choice: Choice, name: str, framework: str = "torch") -> Stored:
    part = choice.part
    if not choice.is_usual and part.key:
        name = f"{part.key!r} in {name}"
    stored = Stored(
        name=name, state=part.state, framework=framework, better=choice.better, input=choice.input
    )
    # A description of quantizers that lies beside a float part is some other part's.
    if not choice.is_usual and not any(map(is_nncf_key, part.state)):
        return stored
    if otx := _from_otx(part, stored):
        return otx
    configs = [_recorded_config(part.state, name), *map(_compression_beside, part.envelopes)]
    config = next((config for config in configs if config is not None), None)
    return replace(stored, compression=config)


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


def _has_objects_with_tensors(content: Any) -> bool:
    objects = [node for node in tree.walk(content) if isinstance(node, tree.Instance)]
    return any(isinstance(node, LazyArray) for node in tree.walk(objects))


def _in_tree(content: Any, name: str, choose: Chooser) -> Choice:
    if choice := choose(content):
        return choice
    message = f"No state dict was found in {name}."
    if isinstance(content, dict) and content:
        message += f" Its keys are: {listed(key for key, _ in parts.entries(content))}."
    elif isinstance(content, LazyArray):
        message += " It holds one tensor, which has no name."
    elif isinstance(content, list) and any(isinstance(each, LazyArray) for each in content):
        message += " Its tensors have no names. Save them again as a dict, by name."
    raise WeightsError(message)


def _in_file(file: SourceFile, name: str, choose: Chooser, key: str | None, trust: bool) -> Choice:
    if torch_file.is_torchscript(file):
        if not trust:
            raise WeightsError(f"{name} is TorchScript, which is code. {_TRUST}")
        return _in_tree(_run_code(file, is_script=True), name, choose)
    content = containers.load(file)
    if finding.in_tree(content) is None and _has_objects_with_tensors(content):
        if trust:
            return _in_tree(_run_code(file, is_script=False), name, choose)
        # A state dict beside the model, such as an average, must not be taken in its place.
        if key is None and finding.has_object_as_model(content):
            raise WeightsError(f"No state dict was found in {name}. {_OBJECTS}")
    try:
        return _in_tree(content, name, choose)
    except WeightsError as error:
        if isinstance(error, SeveralFitError) or not _has_objects_with_tensors(content):
            raise
        if not trust:
            raise WeightsError(f"{error} {_OBJECTS}") from None
    return _in_tree(_run_code(file, is_script=False), name, choose)


def _files_beside(location: Location) -> Beside:
    def data(name: str) -> LazyArray | None:
        with probing():
            return bytes_of(SourceFile(location.parent / name).whole())
        return None

    return data


def _choice_in(
    source: Any, choose: _Choose, key: str | None, trust: bool, stack: ExitStack
) -> tuple[Choice, str, str]:
    """With the source's name and its framework."""
    if isinstance(source, Checkpoint):
        name = str(source.path)
        chooser = partial(choose, name=name, beside=lambda _: None)
        choice, framework = folders.in_run(opened(source), name, chooser)
        return choice, name, framework
    location = locate(source, "filename")
    stack.enter_context(closing(location.store))
    name = shown(source)
    chooser = partial(choose, name=name, beside=_files_beside(location))
    if location.is_folder():
        choice, framework = folders.in_folder(location, name, chooser)
    elif folders.is_dcp_member(location):
        choice, framework = folders.in_folder(location.parent, name, chooser)
    else:
        choice, framework = _in_file(SourceFile(location), name, chooser, key, trust), "torch"
    return choice, name, framework


@contextmanager
def _reading(
    source: Any, choose: _Choose, key: str | None, trust: bool
) -> Iterator[tuple[Stored, Found | None]]:
    with ExitStack() as stack:
        choice, name, framework = _choice_in(source, choose, key, trust, stack)
        # So that a trainer's next save does not take the files away.
        hold_open(list({payload.file for payload in tree.payloads(choice.part.state)}), stack)
        for note in choice.notes:
            warn(note)
        yield _described(choice, name, framework), choice.found


@contextmanager
def reading(
    source: Any, model: torch.nn.Module, *, key: str | None, strict: bool, trust: bool
) -> Iterator[Stored]:
    """The part of `source` that fits `model`. Its tensors can be read until the block ends."""
    choose = partial(adopting.choose, shapes(model.state_dict()), key=key, strict=strict)
    with _reading(source, choose, key, trust) as (stored, _):
        yield stored


@contextmanager
def reading_network(source: Any, *, key: str | None, trust: bool) -> Iterator[tuple[Stored, Found]]:
    """As `reading`, for the one network in `source` that we recognise."""
    with _reading(source, partial(adopting.network, key=key), key, trust) as (stored, found):
        assert found is not None
        yield stored, found
