"""Filling a model from stored weights, and saying exactly what does not fit."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from pyshard.checkpoint.backbones.matching import Match, Shape
from pyshard.checkpoint.backbones.names import is_nncf_key
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.operations.one_save import Hold, on_one_save
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.errors import ArgumentError, WeightsError, listed, warn
from pyshard.models.modules import heads_in, is_quantized, summary, unwrapped
from pyshard.models.stored import Stored, reading
from pyshard.training.state.modules import match, read_state
from pyshard.training.state.trees import materialise, read_tensor


def _with_shape(name: str, shape: Shape) -> str:
    return f"{name} {shape}" if shape else name


def _misfits(found: Match) -> str:
    """Empty if all fits."""
    problems = {
        "Missing from the file": [_with_shape(each.name, each.wanted) for each in found.missing],
        "Not in the model": [_with_shape(each.name, each.stored) for each in found.unexpected],
        "Of another shape": [
            f"{each.name} is {each.stored} in the file and {each.wanted} in the model"
            for each in found.misshapen
        ],
    }
    return " ".join(f"{kind}: {listed(items)}." for kind, items in problems.items() if items)


def fill(model: nn.Module, state: dict[str, Any], stored: Stored, strict: bool) -> None:
    """Like `load_state_dict`, from lazy arrays. Names and shapes are checked before any change."""
    own = model.state_dict()
    found = match(own, state)
    name, misfits = stored.name, _misfits(found)
    if misfits and stored.better:
        misfits += (
            f" Pass key (--key) for a part that fits better: {listed(map(repr, stored.better))}."
        )
    if not found.has_weights:
        raise WeightsError(f"Nothing in {name} fits the model. Is it another model's? {misfits}")
    if misfits and strict:
        raise WeightsError(f"{name} does not fit the model. {misfits}")
    if misfits:
        warn(f"{name} was loaded in part. {misfits}")
    values = read_state(own, found, name, in_place=True)
    try:
        model.load_state_dict(values, strict=False)  # NNCF's quantizers work out their levels here.
    except RuntimeError as error:
        raise WeightsError(f"{name} does not fit the model: {summary(error)}") from error


def float_part(state: dict[str, Any]) -> dict[str, Any]:
    """Without what NNCF added."""
    kept = tree.StateDict((key, value) for key, value in state.items() if not is_nncf_key(key))
    kept.attributes = getattr(state, "attributes", None)
    return kept


def plain_compression(compression: Any) -> Any:
    """With each of NNCF's enums as its value, so that NNCF need not be imported."""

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


def _placed_state(stored: Stored, place: Callable[..., torch.Tensor]) -> dict[str, Any]:
    state: dict[str, Any] = OrderedDict()
    with Reader() as reader:
        for name, value in stored.state.items():
            if isinstance(value, LazyArray):
                state[name] = place(read_tensor(value, reader), getattr(value, "device", "cpu"))
    return state


def _chosen(model: nn.Module, stored: Stored, weights: str) -> dict[str, Any]:
    if stored.is_otx and weights == "base":
        if stored.base is not None:
            return stored.base
        warn(f"{stored.name} has no state_to_build, so the model gets the tuned weights.")
    if is_quantized(model):
        return stored.state
    if not stored.is_compressed and any(map(is_nncf_key, stored.state)):
        warn(f"{stored.name} does not say where its quantizers go, so they are left out.")
    return float_part(stored.state)


def load_checkpoint(
    model: nn.Module,
    filename: Any,
    map_location: Any = None,
    strict: bool = False,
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
        strict: Missing, unexpected and mis-shaped keys are an error, not a warning.
        weights: From an OTX file, the weights from before compression ("base"), or from after
            quantization-aware training ("tuned"). Other files hold only one set.
        trust: Also read TorchScript and pickled modules, which can run any code.
        key: The part of the checkpoint to load, such as "state_dict.ema". It is needed only if
            several parts fit the model.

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

    def attempt(_: Hold) -> tuple[Any, dict[str, Any] | None]:
        with reading(filename, model, key=key, strict=strict, trust=trust) as stored:
            fill(model, _chosen(model, stored, weights), stored, strict)
            if not stored.is_compressed:
                return None, None
            return plain_compression(stored.compression), _placed_state(stored, place)

    return on_one_save([filename], attempt)
