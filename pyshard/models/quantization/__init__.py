"""Puts NNCF 3's quantizers into a model: newly calibrated, or from a checkpoint."""

import copy
import inspect
import itertools
import json
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from pyshard.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    ModelError,
    PyshardError,
    WeightsError,
    integer,
    listed,
    root_cause,
    suggestion,
)
from pyshard.models import modules
from pyshard.models.libraries import require
from pyshard.models.loading import fill_model, plain_compression
from pyshard.models.loading.stored import RECORDED_CONFIG, StoredWeights, open_weights
from pyshard.models.quantization import nncf2
from pyshard.models.quantization.private_api import is_recomputing_outside_nncf
from pyshard.private_api import NNCF_HOOKS
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.private_api import add_state_dict_hook
from pyshard.training.resume.state import device_of

Model = TypeVar("Model", bound=nn.Module)
_PURPOSE = "Quantization"


def _require_quantizable(model: nn.Module) -> None:
    name = type(model).__name__
    if modules.unwrapped(model) is not model:
        raise ArgumentError(f"Quantize the model before wrapping it in {name}.")
    modules.require_no_head(model, "Quantize the backbone alone.")
    if modules.is_quantized(model):
        raise ArgumentError(f"This {name} is already quantized. Start from a float one.")
    if type(model).forward is nn.Sequential.forward:
        raise ArgumentError(
            "NNCF cannot quantize a bare nn.Sequential, which would call the quantizers as its "
            "last layer. Put it in a module whose forward calls it."
        )


def _config_text(model: nn.Module) -> str:
    """Return NNCF's config as JSON, since it holds an enum that `torch.load` refuses."""
    config = require("nncf.torch", _PURPOSE).get_config(model)
    return json.dumps(config, default=lambda member: member.value)


def _record_config(model: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Record the config in a state dict, so that any saved copy says where quantizers go."""
    if any(key.startswith(prefix + NNCF_HOOKS) for key in state):  # nncf.strip removes them.
        metadata[RECORDED_CONFIG] = _config_text(model)


def _refuse_recomputation(module: nn.Module, _: Any) -> None:
    """Raise if a submodule is run again outside `forward`, where no quantizer acts."""
    if not torch.compiler.is_compiling() and is_recomputing_outside_nncf():
        raise ModelError(
            f"Activation checkpointing runs a {type(module).__name__} of a quantized model again "
            "without its quantizers, which gives wrong gradients. Turn it off, or checkpoint the "
            "quantized model as a whole."
        )


def _insert(model: nn.Module, config: Any) -> None:
    for module in model.modules():
        if module is not model:
            module.register_forward_pre_hook(_refuse_recomputation)
    require("nncf.torch", _PURPOSE).load_from_config(model, config)
    add_state_dict_hook(model, _record_config)
    getattr(model, NNCF_HOOKS).train(model.training)
    if modules.is_frozen(model):
        modules.freeze(model)


def _arguments(example: Any, model: nn.Module) -> tuple[Any, ...]:
    """Turn an example into the arguments of `forward`, on the model's device."""
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))

    def placed(value: Any) -> Any:
        value = torch.tensor(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(like) if value.is_floating_point() else value.to(like.device)

    return tuple(map(placed, example if isinstance(example, tuple) else (example,)))


def _images(batch: Any) -> Any:
    images = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if not isinstance(images, torch.Tensor | np.ndarray):
        raise ArgumentTypeError(
            f"A batch must be images, or (images, labels), got {type(batch).__name__}. For "
            "anything else, pass an nncf.Dataset."
        )
    return images


def _check(model: nn.Module, options: dict[str, Any]) -> None:
    _require_quantizable(model)
    known = list(inspect.signature(require("nncf", _PURPOSE).quantize).parameters)[2:]
    for name in options:
        if name not in known:
            raise ArgumentError(
                f"nncf.quantize has no option {name!r}. It has: {listed(known, 12)}."
                + suggestion(name, known)
            )


def _calibrate(model: nn.Module, data: Any, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    nncf = require("nncf", _PURPOSE)
    model = copy.deepcopy(model).eval()
    if not isinstance(data, nncf.Dataset):
        if isinstance(data, torch.Tensor | np.ndarray) or not isinstance(data, Iterable):
            raise ArgumentTypeError(
                f"data must give batches, as a DataLoader or images.split(32) does, but it is a "
                f"{type(data).__name__}."
            )
        # NNCF goes over them more than once, which would use up a generator.
        count = integer(options.get("subset_size", 300), "subset_size", 1)
        batches = [_images(batch) for batch in itertools.islice(data, count)]
        if not batches:
            raise ArgumentError("data is empty. Calibration needs at least one batch of images.")
        for index, batch in enumerate(batches):
            if not torch.as_tensor(_arguments(batch, model)[0]).isfinite().all():
                raise ArgumentError(f"Batch {index} of data holds NaN or infinity.")
        modules.run_forward(model, _arguments(batches[0], model))
        data = nncf.Dataset(batches, lambda batch: _arguments(batch, model))
        options = options | {"subset_size": len(batches)}
    try:
        quantized = nncf.quantize(model, data, **options)
    except PyshardError:
        raise
    except Exception as error:
        raise ModelError(
            f"NNCF cannot quantize {type(model).__name__}: {root_cause(error)}"
        ) from error
    if not list(getattr(quantized, NNCF_HOOKS).named_hooks()):
        raise ModelError(f"NNCF found nothing to quantize in {type(model).__name__}.")
    state = quantized.state_dict()
    state.update({k: v.cpu() for k, v in state.items() if isinstance(v, torch.Tensor)})
    return _config_text(quantized), state


def quantize(model: Model, data: Any, *, group: Any = None, **nncf_options: Any) -> Model:
    """Calibrate int8 quantizers and put them into `model` itself, not into a copy.

    All ranks call it, before DDP and the optimizer are built. The first calibrates, and all get
    its quantizers and weights.

    Args:
        data: Batches of images or of (images, labels), or an `nncf.Dataset`. Only the first
            rank's is read.
        group: The ranks that hold this model. By default all.
        nncf_options: For `nncf.quantize`. `subset_size` counts batches.
    """
    comm = TorchCommunicator.from_group(group).on_device(device_of(model))
    comm.run_on_all_ranks(lambda: _check(model, nncf_options))
    # Ranks that calibrated on their own data could disagree on a quantizer's sign, which DDP's
    # broadcast does not repair.
    calibrations = comm.run_on_all_ranks(
        lambda: _calibrate(model, data, nncf_options) if comm.rank == 0 else ("", {})
    )
    config, state = calibrations[0]
    _insert(model, json.loads(config))
    model.load_state_dict(state)
    return model


class _Probe(nn.Module):
    has_fired = False

    def forward(self, value: Any) -> Any:
        self.has_fired = True
        return value


def _require_firing(model: nn.Module, inputs: tuple[Any, ...], name: str) -> None:
    """Raise unless each quantizer runs: NNCF ignores one whose place it never reaches."""
    hooks = getattr(model, NNCF_HOOKS)
    places = [hook.rpartition(".")[0] for hook, _ in hooks.named_hooks(remove_duplicate=False)]
    probes = {place: _Probe() for place in places}
    for place, probe in probes.items():
        hooks.get_submodule(place).add_module("probe", probe)
    modules.run_forward(model, inputs)
    idle = [place.partition(".")[2] for place, probe in probes.items() if not probe.has_fired]
    if idle:
        raise WeightsError(
            f"{len(idle)} of the {len(probes)} quantizers in {name} did not fire: {listed(idle)}. "
            "They are placed by the names of modules, of their calls and of forward's arguments. "
            "Use the model's code as it was when it was quantized."
        )


def restore(model: Model, stored: StoredWeights, example_input: Any) -> Model:
    _require_quantizable(model)
    require("nncf.torch", _PURPOSE)
    if stored.compression is None:
        raise WeightsError(
            f"{stored.name} describes no quantizers. Load it with load_checkpoint, then call "
            "quantize."
        )
    # A refusal must leave the caller's model as it was, so a copy goes first.
    trial = copy.deepcopy(model).eval()
    inputs = _arguments(example_input, model)
    modules.run_forward(trial, inputs)
    config, state = plain_compression(stored.compression), stored.state
    try:
        if "builder_state" in config:
            config, state = nncf2.upgrade(trial, inputs, config, state, stored.name)
        elif "trace_parameters" in config:
            raise WeightsError(
                f"{stored.name} is from NNCF 2's get_config, which NNCF 3 cannot restore. Load "
                "its weights with load_checkpoint, and quantize again."
            )
        _insert(trial, config)
    except PyshardError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{stored.name} has a malformed description of its quantizers: {root_cause(error)}"
        ) from error
    fill_model(trial, state, stored, strict=True)
    _require_firing(trial, inputs, stored.name)
    _insert(model, config)
    fill_model(model, state, stored, strict=True)
    return model


def restore_quantized(
    model: Model, filename: Any, example_input: Any, *, trust: bool = False, key: str | None = None
) -> Model:
    """Put a checkpoint's quantizers and tuned weights into the float `model` itself.

    `filename` and `key` are as for `load_checkpoint`. The checkpoint is from NNCF 3, OTX 1.x or
    `save_training_state`. The model is run once on `example_input`, a batch or a tuple of
    `forward`'s arguments. Unless every quantizer fires, it is refused and left as it was.
    """
    _require_quantizable(model)
    with open_weights(filename, model, key=key, trust=trust) as stored:
        return restore(model, stored, example_input)
