"""Fills a model from stored weights, or builds the network that the weights belong to."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from pyshard.checkpoint.backbones import networks
from pyshard.checkpoint.backbones.matching import Match, Shape, is_nncf_key
from pyshard.checkpoint.backbones.recognition import Recognition
from pyshard.checkpoint.backbones.select import UnknownNetworkError
from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.reader import Reader
from pyshard.errors import ArgumentError, WeightsError, listed, root_cause, warn
from pyshard.models.iresnet import IResNet
from pyshard.models.loading.stored import StoredWeights, open_network, open_weights
from pyshard.models.mbf import Mbf
from pyshard.models.modules import freeze, heads_in, is_quantized, unwrapped
from pyshard.models.vit import Vit
from pyshard.training.resume.modules import match, read_state
from pyshard.training.resume.state import materialise, read_tensor


def _with_shape(name: str, shape: Shape) -> str:
    return f"{name} {shape}" if shape else name


def _describe_mismatches(found: Match) -> str:
    """List what does not fit, or return "" if everything does."""
    problems = {
        "Missing from the file": [_with_shape(each.name, each.wanted) for each in found.missing],
        "Not in the model": [_with_shape(each.name, each.stored) for each in found.unexpected],
        "Of another shape": [
            f"{each.name} is {each.stored} in the file and {each.wanted} in the model"
            for each in found.misshapen
        ],
    }
    return " ".join(f"{kind}: {listed(items)}." for kind, items in problems.items() if items)


def fill_model(
    model: nn.Module, state: dict[str, Any], stored: StoredWeights, strict: bool | None
) -> None:
    """Load lazy arrays into a model, after checking all of their names and shapes.

    `strict` is as in `load_checkpoint`.
    """
    own = model.state_dict()
    found = match(own, state)
    name, misfits = stored.name, _describe_mismatches(found)
    if not found.has_weights:
        raise WeightsError(
            f"Nothing in {name} fits the model. Is it another model's? {misfits}{stored.remedy}"
        )
    if strict is None and not found.is_whole:
        raise WeightsError(
            f"{name} does not fit the model. {misfits}{stored.remedy} To load what fits, call "
            "load_checkpoint with strict=False."
        )
    if strict and misfits:
        raise WeightsError(f"{name} does not fit the model. {misfits}{stored.remedy}")
    if misfits:
        warn(f"{name} was loaded in part. {misfits}{stored.remedy}")
    values = read_state(own, found, name, in_place=True)
    try:
        model.load_state_dict(values, strict=False)  # NNCF's quantizers work out their levels here.
    except RuntimeError as error:
        raise WeightsError(f"{name} does not fit the model: {root_cause(error)}") from error
    if stored.found is not None:
        _freeze_lacking(model, stored.found.lacking)


def _freeze_lacking(model: nn.Module, lacking: list[str]) -> None:
    """Freeze the layers that the stored class lacks, which were filled in to do nothing."""
    endings = tuple(f".{key}" for key in lacking)
    for name, parameter in model.named_parameters():
        if f".{name}".endswith(endings):
            parameter.requires_grad_(False)
    for name, module in model.named_modules():
        if f".{name}.running_mean".endswith(endings):
            freeze(module)


def float_part(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict without what NNCF added."""
    kept = tree.StateDict((key, value) for key, value in state.items() if not is_nncf_key(key))
    kept.attributes = getattr(state, "attributes", None)
    return kept


def plain_compression(compression: Any) -> Any:
    """Load a compression state with NNCF's enums as plain values, so NNCF is not imported."""

    def change(node: Any) -> Any:
        is_call = isinstance(node, tree.Instance) and isinstance(node.callable, tree.Global)
        is_enum = is_call and isinstance(node.args, tuple) and len(node.args) == 1
        return node.args[0] if is_enum and node.callable.module.startswith("nncf.") else node

    return materialise(tree.rewrite(compression, change))


def _placement(map_location: Any) -> Callable[[torch.Tensor, str], torch.Tensor]:
    def place(tensor: torch.Tensor, saved_on: str) -> torch.Tensor:
        if isinstance(map_location, dict):
            return tensor.to(map_location.get(saved_on, "cpu"))
        if callable(map_location):
            moved = map_location(tensor.untyped_storage(), saved_on)
            return tensor if moved is None else tensor.to(moved.device)
        return tensor.to(map_location or "cpu")

    if not (map_location is None or isinstance(map_location, dict) or callable(map_location)):
        try:
            torch.empty(0, device=map_location)
        except (RuntimeError, TypeError, AssertionError) as error:
            raise ArgumentError(
                f"map_location {map_location!r} is not a device on this machine."
            ) from error
    return place


def _placed_state(stored: StoredWeights, place: Callable[..., torch.Tensor]) -> dict[str, Any]:
    state: dict[str, Any] = OrderedDict()
    with Reader() as reader:
        for name, value in stored.state.items():
            if isinstance(value, LazyArray):
                state[name] = place(read_tensor(value, reader), getattr(value, "device", "cpu"))
    return state


def _chosen(
    model: nn.Module, stored: StoredWeights, weights: str, strict: bool | None
) -> dict[str, Any]:
    if stored.is_otx and weights == "base":
        if stored.base is None:
            raise WeightsError(
                f"{stored.name} has no state_to_build, the weights from before compression. To "
                'load those from after it, pass weights="tuned".'
            )
        return stored.base
    if is_quantized(model):
        return stored.state
    if strict is not False and not stored.is_compressed and any(map(is_nncf_key, stored.state)):
        raise WeightsError(
            f"{stored.name} has quantizers, but does not say where they go. To load its float "
            "weights without them, pass strict=False to load_checkpoint."
        )
    return float_part(stored.state)


def load_checkpoint(
    model: nn.Module,
    filename: Any,
    map_location: Any = None,
    strict: bool | None = None,
    *,
    weights: Literal["base", "tuned"] = "base",
    trust: bool = False,
    key: str | None = None,
) -> tuple[Any, dict[str, Any] | None]:
    """Load a backbone's float weights, with no code run and no NNCF needed.

    Weights that `load_backbone` would recognise are translated to arcface_torch's names and
    layout, if the model has those.

    Args:
        filename: A file, a checkpoint's folder, an fsspec URL, or an opened Checkpoint.
        map_location: Where the returned tensors go, as for `torch.load`. By default the CPU. The
            model stays where it is.
        strict: By default the file must have all of the model's tensors, and no more layers. Other
            modules beside them, such as a head, are named in a warning. True makes those an error
            too, and False loads whatever fits, with a warning.
        weights: From an OTX file, the weights from before compression ("base"), or from after
            quantization-aware training ("tuned"). Other files hold only one set.
        trust: Also read TorchScript and pickled modules, which can run any code.
        key: The part of the checkpoint to load, such as "state_dict.ema". It is needed if
            several parts fit the model, or if the part is not in the usual place.

    Returns:
        For a compressed checkpoint, NNCF's compression state and the state dict with the
        quantizers in it. For any other, `(None, None)`.
    """
    model = unwrapped(model)
    if weights not in ("base", "tuned"):
        raise ArgumentError(f"weights must be 'base' or 'tuned', got {weights!r}.")
    if any(head.partition.world_size > 1 for head in heads_in(model)):
        raise ArgumentError(
            f"{type(model).__name__} holds a sharded head, and every rank would get the same "
            "centres. Load the backbone alone, and the head with load_training_state."
        )
    place = _placement(map_location)

    def attempt(_: KeepOpen) -> tuple[Any, dict[str, Any] | None]:
        with open_weights(filename, model, key=key, trust=trust) as stored:
            fill_model(model, _chosen(model, stored, weights, strict), stored, strict)
            if not stored.is_compressed:
                return None, None
            return plain_compression(stored.compression), _placed_state(stored, place)

    return read_consistently([filename], attempt)


def build_network(found: Recognition) -> nn.Module:
    """Build a recognised network with uninitialised weights, ready to be filled."""
    network = found.network
    model: nn.Module
    # Initial values would take longer than the loading, and move the caller's random stream.
    with torch.device("meta"):
        if isinstance(network, networks.IResNet):
            model = IResNet(network)
        elif isinstance(network, networks.Vit):
            model = Vit(network)
        else:
            assert isinstance(network, networks.Mbf)
            model = Mbf(network)
    model.to_empty(device="cpu")
    for name, buffer in model.named_buffers():
        if name.endswith("num_batches_tracked"):
            buffer.zero_()
    return model.eval()


def load_backbone(src: Any, *, key: str | None = None, trust: bool = False) -> nn.Module:
    """Recognise the network in a run or a weights file, and return it loaded, in eval mode.

    It is on the CPU, in float32, and has arcface_torch's key names, whichever trainer saved it.
    A PyshardWarning says if the source declares an unusual input, such as BGR images.

    Args:
        src: A file, a checkpoint's folder, an fsspec URL, or an opened Checkpoint.
        key: The part that holds it, such as "state_dict.ema", if there are several networks.
        trust: Also read TorchScript and pickled modules, which can run any code.
    """

    def attempt(_: KeepOpen) -> nn.Module:
        with open_network(src, key=key, trust=trust) as (stored, found):
            if any(map(is_nncf_key, stored.state)):
                warn(
                    f"{stored.name} is quantized, and only its float weights are loaded. For the "
                    "quantizers, use restore_quantized."
                )
            for note in stored.input.notes:
                warn(note)
            model = build_network(found)
            fill_model(model, float_part(stored.state), stored, strict=True)
            return model

    try:
        return read_consistently([src], attempt)
    except UnknownNetworkError as error:
        error.args = (f"{error} Build the model yourself, and fill it with load_checkpoint.",)
        raise
