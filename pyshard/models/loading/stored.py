"""Opens a model's stored weights, with what NNCF needs, from a file, a run or a URL."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from pyshard.checkpoint import detection
from pyshard.checkpoint.backbones import families, matching, parts, select, translation
from pyshard.checkpoint.backbones.image_input import Beside, DeclaredInput
from pyshard.checkpoint.backbones.matching import Shape, is_nncf_key
from pyshard.checkpoint.backbones.parts import ENVELOPES, Part
from pyshard.checkpoint.backbones.recognition import Recognition
from pyshard.checkpoint.backbones.select import StoredNetwork, UnknownNetworkError
from pyshard.checkpoint.consistency import hold_open
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.dcp import DCP
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.formats.pyshard_format import MANIFEST
from pyshard.checkpoint.io import containers, tree
from pyshard.checkpoint.io.arrays import LazyArray, bytes_of
from pyshard.checkpoint.io.containers import dcp_folder, torch_file
from pyshard.checkpoint.io.containers.paddle_file import NAME_TABLE
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.torch_tensors import lazy_array
from pyshard.checkpoint.opening import Checkpoint, CheckpointReader, open_reader
from pyshard.checkpoint.run import Run
from pyshard.errors import CheckpointError, WeightsError, listed, probing, root_cause
from pyshard.private_api import COMPILED_CHILD
from pyshard.storage.paths import locate, shown
from pyshard.storage.store import Location
from pyshard.training.resume.modules import shapes

# A tree or a run's Contents, and its framework.
_Content = tuple[Any, str]

# The entry of a state dict's metadata in which our quantized models describe their quantizers.
RECORDED_CONFIG = "nncf_config"

# The key under which `pyshard train` saves its recipe.
RECIPE = "pyshard.recipe"

_TRUST = "If you trust its author, pass trust=True (--trust)."
_OBJECTS = f"It holds pickled objects, and reading those can run code. {_TRUST}"


def _is_dcp_member(location: Location) -> bool:
    """Whether this is one of DCP's files, which mean nothing without their folder."""
    return location.name == dcp_folder.METADATA or location.suffix == ".distcp"


def _read_run(run: CheckpointReader) -> _Content:
    if run.format == DCP.name:
        return _read_dcp(Folder(run.location))
    if run.format == PLAIN.name:
        return containers.load(run.files[0]), run.contents.framework
    return run.contents, run.contents.framework


def _read_folder(location: Location) -> _Content:
    """Read a folder's run, or just its backbone if its head cannot be read."""
    try:
        return _read_run(open_reader(location))
    except CheckpointError:
        folder = Folder(location)
        found = detection.list_checkpoints(folder)
        if len(found) != 1:
            raise
        format, prefix, _ = found[0]
        if format is DCP:
            return _read_dcp(folder)
        if not (names := folder.present(*format.backbone_files(prefix))):
            raise
    return folder.load(names[0]), format.framework


def _read_dcp(folder: Folder) -> _Content:
    """Read a DCP folder with the keys as the user saved them, and nothing taken for a head."""
    items = dcp_folder.load(folder.file)
    with folder.file(dcp_folder.METADATA).parsing("a DCP index"):
        values = {item.path: item.whole() for item in items.values()}
        return dcp_folder.unflatten_state(values), "torch"


class _Selection(NamedTuple):
    part: Part
    # The state dict that it came from, before any translation.
    as_stored: dict[str, Any]
    # The network, if it was recognised. The part then has arcface_torch's names.
    found: Recognition | None = None
    # A sentence for the error, if the part does not fit.
    remedy: str = ""


# Takes a tree or a run's Contents, its name and its framework. None if it has no state dict.
_Select = Callable[[Any, str, str], _Selection | None]


@dataclass(frozen=True, kw_only=True)
class StoredWeights:
    """A model's lazy tensors, named as in the file without the prefix of their part."""

    name: str
    state: dict[str, Any]
    # OTX's float weights from before compression.
    base: dict[str, Any] | None = None
    is_otx: bool = False
    # NNCF 3's config or NNCF 2's compression state, as an inert tree.
    compression: Any = None
    framework: str = "torch"
    # The network, if it was recognised.
    found: Recognition | None = None
    # A sentence for the error, if the weights do not fit.
    remedy: str = ""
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


def _from_otx(part: Part, stored: StoredWeights) -> StoredWeights | None:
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
            base=part.same_part_of(base) if parts.is_state_dict(base) else None,
            is_otx=True,
            compression=fields.get("compression_ctrl"),
        )
    return None


def _with_compression(stored: StoredWeights, part: Part, is_usual: bool) -> StoredWeights:
    # A description of quantizers that lies beside a float part is some other part's.
    if not is_usual and not any(map(is_nncf_key, part.state)):
        return stored
    if otx := _from_otx(part, stored):
        return otx
    configs = [_recorded_config(part.state, stored.name), *map(_compression_beside, part.envelopes)]
    config = next((config for config in configs if config is not None), None)
    return replace(stored, compression=config)


def _as_torch(located: StoredNetwork) -> _Selection:
    """Select the network alone, under arcface_torch's names."""
    part, found = located
    if found.family in families.ARCFACE_TORCH_FAMILIES:
        return _Selection(select.network_alone(located), part.state, found)
    weights = translation.to_torch(Run(weights=part.state), found).weights
    return _Selection(replace(part, state=tree.StateDict(weights)), part.state, found)


def _network(key: str | None, source: Any, name: str, framework: str) -> _Selection | None:
    located = select.find_network(source, name, key)
    return None if located is None else _as_torch(located)


def _translated(
    wanted: Mapping[str, Shape], key: str | None, source: Any, name: str
) -> _Selection | None:
    """Select the translated network, if it is recognised and the model has those names."""
    try:
        located = select.find_network(source, name, key)
    except UnknownNetworkError:
        return None
    if located is None or located.found.family in families.ARCFACE_TORCH_FAMILIES:
        return None
    selection = _as_torch(located)
    state = (select.find_weights(wanted, Part(selection.part.state), name) or selection.part).state
    if not matching.match(wanted, state).has_weights:
        return None
    return selection._replace(part=replace(selection.part, state=state))


def _for_model(
    wanted: Mapping[str, Shape], key: str | None, source: Any, name: str, framework: str
) -> _Selection | None:
    """Select the part that fits, as stored or translated, or else the part that was searched."""
    linears = translation.paddle_linears(source)
    turned = tree.updated(source, linears) if linears else source
    place = select.search_root(turned, name, key, wanted)
    part = select.find_weights(wanted, place, name)
    may_differ = part is None or framework == "paddle"
    if may_differ and (translated := _translated(wanted, key, source, name)):
        return translated
    remedy = "" if part else select.similar_parts_hint(wanted, turned, place)
    part = part or place
    if not parts.is_state_dict(part.state):
        if places := remedy or select.state_dicts_hint(source):
            raise WeightsError(f"Nothing in {name} fits the model. Is it another model's?{places}")
        return None
    if framework == "paddle":
        values = matching.match(wanted, part.state).values
        known = set(map(id, linears.values()))
        translation.require_no_square({k: v for k, v in values.items() if id(v) not in known}, name)
    return _Selection(part, part.state, remedy=remedy)


def _as_lazy(node: Any) -> Any:
    if isinstance(node, torch.nn.Module):
        node = node.state_dict()
    if isinstance(node, dict):
        return {key: _as_lazy(value) for key, value in node.items()}
    return lazy_array(node) if isinstance(node, torch.Tensor) else node


def _run_code(file: SourceFile, is_script: bool) -> Any:
    with file.stream() as stream:
        try:
            if is_script:
                return _as_lazy(torch.jit.load(stream, "cpu"))
            return _as_lazy(torch.load(stream, "cpu", weights_only=False))
        except Exception as error:
            raise file.error(f"cannot be loaded by torch: {root_cause(error)}") from error


def _has_objects_with_tensors(content: Any) -> bool:
    objects = [node for node in tree.all_nodes(content) if isinstance(node, tree.Instance)]
    return any(isinstance(node, LazyArray) for node in tree.all_nodes(objects))


def _no_state_dict(content: Any, name: str) -> WeightsError:
    message = f"No state dict was found in {name}."
    if isinstance(content, Contents):
        message += " This checkpoint has no backbone. Name the backbone's own file."
    elif isinstance(content, dict) and content:
        message += f" Its keys are: {listed(key for key, _ in parts.named_entries(content))}."
    elif isinstance(content, LazyArray):
        message += " It holds one tensor, which has no name."
    elif isinstance(content, list) and any(isinstance(each, LazyArray) for each in content):
        message += " Its tensors have no names. Save them again as a dict, by name."
    return WeightsError(message)


def _is_pickled_model(content: Any, name: str, key: str | None) -> bool:
    """Whether the place to search holds an object, such as a whole module."""
    if not _has_objects_with_tensors(content):
        return False
    try:
        node = select.search_root(content, name, key).state
    except WeightsError:  # The key may lead into an object.
        return True
    if isinstance(node, dict) and any(isinstance(node.get(k), tree.Instance) for k in ENVELOPES):
        return True
    return not any(parts.state_dicts(Part(node)))


def _read_file(file: SourceFile, name: str, key: str | None, trust: bool) -> Any:
    if torch_file.is_torchscript(file):
        if not trust:
            raise WeightsError(f"{name} is TorchScript, which is code. {_TRUST}")
        return _run_code(file, is_script=True)
    content = containers.load(file)
    if not _is_pickled_model(content, name, key):
        return content
    if not trust:
        raise WeightsError(f"No state dict was found in {name}. {_OBJECTS}")
    return _run_code(file, is_script=False)


def _files_beside(folder: Location) -> Beside:
    def data(name: str) -> LazyArray | None:
        with probing():
            return bytes_of(SourceFile(folder / name).whole())
        return None

    return data


@contextmanager
def _open(source: Any, choose: _Select, key: str | None, trust: bool) -> Iterator[StoredWeights]:
    with ExitStack() as stack:
        if isinstance(source, Checkpoint):
            name, beside = str(source.path), _files_beside(open_reader(source).location)
            content, framework = _read_run(open_reader(source))
        else:
            location = locate(source, "filename")
            stack.enter_context(closing(location.store))
            name = shown(source)
            folder = location if location.is_folder() else location.parent
            beside = _files_beside(folder)
            if folder is location or _is_dcp_member(location):
                content, framework = _read_folder(folder)
            else:
                content = _read_file(SourceFile(location), name, key, trust)
                has_table = isinstance(content, dict) and NAME_TABLE in content
                framework = "paddle" if has_table or location.suffix == ".pdparams" else "torch"
        if (selection := choose(content, name, framework)) is None:
            raise _no_state_dict(content, name)
        part = selection.part
        # So that a trainer's next save does not take the files away.
        hold_open(list({payload.file for payload in tree.payloads(part.state)}), stack)
        is_usual = part.path == select.default_part(content).path
        stored = StoredWeights(
            name=name if is_usual or not part.key else f"{part.key!r} in {name}",
            state=part.state,
            framework=framework,
            found=selection.found,
            remedy=selection.remedy,
            input=DeclaredInput(content, selection.as_stored, beside),
        )
        yield _with_compression(stored, part, is_usual)


def open_weights(
    source: Any, model: torch.nn.Module, *, key: str | None, trust: bool
) -> AbstractContextManager[StoredWeights]:
    """Open the part of `source` that is for `model`. It can be read until the block ends."""
    return _open(source, partial(_for_model, shapes(model.state_dict()), key), key, trust)


@contextmanager
def open_network(
    source: Any, *, key: str | None, trust: bool
) -> Iterator[tuple[StoredWeights, Recognition]]:
    """Open the one recognised network in `source`, as `open_weights` would."""
    with _open(source, partial(_network, key), key, trust) as stored:
        assert stored.found is not None
        yield stored, stored.found


def recorded_network(source: str) -> Any:
    """Return the backbone's configuration, if `source` is a checkpoint of `pyshard train`."""
    location = locate(source, "filename")
    if not (location.is_folder() and (location / MANIFEST).exists()):
        return None
    recipe = None
    with probing():  # Opening the weights will say what is wrong.
        recipe = open_reader(location).contents.state.get(RECIPE)
    return recipe.get("backbone") if isinstance(recipe, dict) else None
