"""Filling a model from stored weights, and saying exactly what does not fit."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.tensors import read_into
from pyshard.errors import ArgumentError, CheckpointError, WeightsError, listed, warn
from pyshard.models.modules import heads_in, is_quantized, summary, unwrapped
from pyshard.models.stored import Stored, is_nncf_key, metadata, plain_names, reading
from pyshard.resharding.dtypes import dtype_name
from pyshard.training.state.trees import materialise


def _read(array: LazyArray, reader: Reader) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"A stored tensor is {array.dtype.name}, which torch does not have.")
    tensor: torch.Tensor = read_into(array, torch.empty(array.shape, dtype=dtype), reader)
    return tensor


def _shape(value: Any) -> tuple[int, ...] | None:
    """None for extra state, and for a lazy module's parameter, which takes any shape."""
    if nn.parameter.is_lazy(value):
        return None
    return tuple(value.shape) if isinstance(value, LazyArray | torch.Tensor) else None


def _fits(stored: Any, own: Any) -> bool:
    # torch before 0.4 had no scalars.
    return _shape(own) in (None, _shape(stored)) or (_shape(own), _shape(stored)) == ((), (1,))


def _match(own: dict[str, Any], state: dict[str, Any], name: str, strict: bool) -> dict[str, Any]:
    """The stored value for each of the model's keys that has one of the right shape."""
    keys = {plain: key for key, plain in plain_names(own).items()}
    # Of what is not a tensor, such as Paddle's table of names, only extra state is the model's.
    kept = [k for k, v in state.items() if isinstance(v, LazyArray) or k.endswith("_extra_state")]
    found = {plain: state[key] for key, plain in plain_names(kept).items()}
    matched = {keys[k]: v for k, v in found.items() if k in keys and _fits(v, own[keys[k]])}
    problems = {
        "Missing from the file": [
            f"{k} {_shape(own[key]) or ''}".rstrip()
            for k, key in keys.items()
            if k not in found and not k.endswith("num_batches_tracked")
        ],
        "Not in the model": [
            f"{k} {_shape(v) or ''}".rstrip() for k, v in found.items() if k not in keys
        ],
        "Of another shape": [
            f"{k} is {_shape(v)} in the file and {_shape(own[keys[k]])} in the model"
            for k, v in found.items()
            if k in keys and keys[k] not in matched
        ],
    }
    report = " ".join(f"{kind}: {listed(items)}." for kind, items in problems.items() if items)
    if all(key.endswith("num_batches_tracked") for key in matched):
        raise WeightsError(f"Nothing in {name} fits the model. Is it another model's? {report}")
    if report and strict:
        raise WeightsError(f"{name} does not fit the model. {report}")
    if report:
        warn(f"{name} was loaded in part. {report}")
    return matched


def fill(model: nn.Module, state: dict[str, Any], name: str, strict: bool) -> None:
    """Like `load_state_dict`, from lazy arrays. Names and shapes are checked before any change."""
    own = model.state_dict()
    if any(isinstance(value, torch.Tensor) and value.is_meta for value in own.values()):
        raise ArgumentError("The model is on the meta device. Call to_empty(device=...) first.")
    matched = _match(own, state, name, strict)
    # Reading into the model's own memory spares a copy, and allocating as much again. Tied
    # weights are read once, so that two threads never write to one place.
    places = {key: own[key].data_ptr() for key, v in matched.items() if _is_direct(v, own[key])}
    readers = set({place: key for key, place in places.items()}.values())
    values: Any = OrderedDict.fromkeys(matched)
    with Reader() as reader:

        def read(key: str) -> None:
            stored = matched[key]
            if key in readers:
                read_into(stored, own[key], reader)
            if key in places:
                values[key] = own[key]
            else:
                is_array = isinstance(stored, LazyArray)
                values[key] = _read(stored, reader) if is_array else materialise(stored)

        # Threads would spend longer waiting for the interpreter than reading the small ones.
        large = dict.fromkeys(k for k, v in matched.items() if getattr(v, "nbytes", 0) >= 1 << 18)
        reader.spread(read, list(large))
        for key in (key for key in matched if key not in large):
            read(key)
    # Modules still get their say: NNCF's quantizers work out their levels here. torch skips
    # the copy of a tensor onto itself.
    values._metadata = {
        module: {"version": entry["version"]}
        for module, entry in (getattr(own, "_metadata", {}) | metadata(state)).items()
        if "version" in entry
    }
    try:
        model.load_state_dict(values, strict=False)
    except RuntimeError as error:
        raise WeightsError(f"{name} does not fit the model: {summary(error)}") from error


def _is_direct(stored: Any, own: Any) -> bool:
    return (
        isinstance(stored, LazyArray)
        and type(own) is torch.Tensor
        and own.is_cpu
        and own.layout is torch.strided
        and (tuple(own.shape), dtype_name(own.dtype)) == (stored.shape, stored.dtype.name)
        # Views of one storage may overlap in part.
        and own.nbytes == own.untyped_storage().nbytes()
    )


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
            raise ArgumentError(f"map_location {map_location!r} is not a device here.") from error
    return place


def _chosen(model: nn.Module, stored: Stored, weights: str) -> dict[str, Any]:
    if stored.is_otx and weights == "base":
        if stored.base is not None:
            return stored.base
        warn(f"{stored.name} has no state_to_build, so the model gets the tuned weights.")
    if is_quantized(model):
        return stored.state
    if not stored.is_compressed and any(map(is_nncf_key, stored.state)):
        warn(f"{stored.name} has quantizers that it does not describe. They are left out.")
    return float_part(stored.state)


def load_checkpoint(
    model: nn.Module,
    filename: Any,
    map_location: Any = None,
    strict: bool = False,
    *,
    weights: Literal["base", "tuned"] = "base",
    trust: bool = False,
) -> tuple[Any, dict[str, Any] | None]:
    """Load a backbone's float weights, with no code run and no NNCF needed.

    Args:
        filename: A file, a trainer's checkpoint folder, an fsspec URL, or an opened Checkpoint.
        map_location: Where the returned tensors go, as for `torch.load`. By default the CPU. The
            model stays where it is.
        strict: Missing, unexpected and mis-shaped keys are an error, not a warning.
        weights: From an OTX file, the weights from before compression ("base"), or from after
            quantization-aware training ("tuned"). Other files hold only one set.
        trust: Also read TorchScript and pickled modules, which can run any code.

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
    with reading(filename, trust) as stored:
        fill(model, _chosen(model, stored, weights), stored.name, strict)
        if not stored.is_compressed:
            return None, None
        with Reader() as reader:
            state = OrderedDict(
                (key, place(_read(value, reader), getattr(value, "device", "cpu")))
                for key, value in stored.state.items()
                if isinstance(value, LazyArray)
            )
        return plain_compression(stored.compression), state
