"""Builds the backbone that a checkpoint and perhaps a configuration describe, for the commands."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pyshard.checkpoint.backbones.matching import is_nncf_key
from pyshard.checkpoint.backbones.networks import Network
from pyshard.checkpoint.backbones.select import UnknownNetworkError
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.containers import numpy_file
from pyshard.checkpoint.io.source import SourceFile
from pyshard.data import RecordDataset
from pyshard.errors import ArgumentError, ConfigError, model_errors, suggestion
from pyshard.models import inputs, loading, quantization
from pyshard.models.config import load_config
from pyshard.models.exporting.pipeline import ExportSource
from pyshard.models.inputs import Fields, ImageInput
from pyshard.models.loading import fill_model, float_part
from pyshard.models.loading.stored import (
    StoredWeights,
    open_network,
    open_weights,
    recorded_network,
)
from pyshard.models.module_config import ModuleConfig, as_module_config
from pyshard.models.registry import ModuleRegistry
from pyshard.storage.paths import PathLike, locate, shown

# As many as NNCF calibrates on by default.
_FROM_RECORDS = 300

_BATCH = 8


def _are_records(path: PathLike) -> bool:
    return Path(path).suffix == ".rec" or Path(path).is_dir()


def _images_from_records(path: PathLike, input: ImageInput) -> torch.Tensor:
    """Take images from all over the set, since it is often sorted by person."""
    dataset = RecordDataset(path, transform=input.prepare)
    count = min(len(dataset), _FROM_RECORDS)
    images = [dataset[n * len(dataset) // count][0] for n in range(count)]
    return torch.from_numpy(np.stack(images)).float().contiguous()


def _images_from_array(path: PathLike) -> torch.Tensor:
    file = SourceFile(locate(path, "images"))
    array = numpy_file.load(file)
    if not isinstance(array, LazyArray):
        raise file.error("is an archive. Save the images as one array, with numpy.save.")
    if array.dtype.kind != "f" or len(array.shape) < 2 or 0 in array.shape:
        raise file.error(
            f"holds {array.dtype} of shape {array.shape}, but must hold a batch of images as the "
            "backbone takes them: normalised floats."
        )
    return torch.from_numpy(array.load()).float()


def _configured(source: PathLike, options: Fields) -> tuple[ModuleConfig, Fields]:
    """Read the backbone, and add its input size to the options unless they have one."""
    config, path = load_config(source), shown(source)
    if "backbone" not in config:
        raise ConfigError(
            f"{path} has no 'backbone'. Add one, such as `backbone: {{name: mobilefacenet}}`."
            + suggestion("backbone", config).replace("Did you mean", "Is it misspelt as")
        )
    try:
        backbone = as_module_config(config["backbone"])
    except ConfigError as error:
        raise ConfigError(f"{path}, backbone: {error}") from None
    if "size" not in options and (size := config.get("input_size")) is not None:
        if not (isinstance(size, list) and size and all(type(n) is int and n > 0 for n in size)):
            raise ConfigError(f"{path} needs an input_size such as [3, 112, 112], not {size!r}.")
        options = options | {"size": tuple(size)}
    # Those belong to training. The weights come from the checkpoint.
    return dataclasses.replace(backbone, load_path=None, save_path=None), options


def _recorded(record: Any, checkpoint: str, trust: bool) -> ModuleConfig:
    backbone = as_module_config(record)
    if "." in backbone.name and not trust:
        raise ConfigError(
            f"{shown(checkpoint)} was trained with {backbone.name!r:.200}, and building that would "
            "run code. If you trust it, pass --trust."
        )
    return ModuleConfig(backbone.name, backbone.params)


def _input_of(stored: StoredWeights, network: Network | None, options: Fields) -> Fields:
    """Decide a checkpoint's input. `network` is None for a class that a configuration names."""
    declared: Fields = {}
    doubts = {}
    if stored.input.order:
        declared["order"] = stored.input.order
    elif stored.input.is_trained_both_ways:
        doubts["order"] = "holds a network that some trainers feed RGB images, and others BGR"
    if network is None:
        doubts["size"] = "records no image size, and the configuration has no input_size"
    elif network.input_size == (network.channels, *inputs.USUAL_SIDES):
        declared["size"] = network.input_size
    else:
        doubts["size"] = "has weights that fit images of several sizes, but not 112 x 112"
    records = [inputs.read_record(each, stored.name) for each in stored.input.records.values()]
    recorded = {}
    for name, value in records[0].items() if records else ():
        if all(record[name] == value for record in records):
            recorded[name] = value
        else:
            doubts[name] = f"records inputs with {name} {[record[name] for record in records]}"
    return inputs.decide(stored.name, options, recorded=recorded, declared=declared, doubts=doubts)


class ModelBuilder:
    """Builds the configured network, or without a configuration the recognised one.

    `options` are what the user says of the model's input.
    """

    def __init__(
        self,
        config: PathLike | None,
        checkpoint: str,
        options: Fields,
        *,
        key: str | None,
        trust: bool,
        images: PathLike | None = None,
    ) -> None:
        self._checkpoint, self._key, self._trust, self._images = checkpoint, key, trust, images
        self._backbone: ModuleConfig | None = None
        if config is not None:
            self._backbone, options = _configured(config, options)
        elif key is None and (recorded := recorded_network(checkpoint)) is not None:
            self._backbone = _recorded(recorded, checkpoint, trust)
        self._options = options

    def _users_code(self, action: str) -> AbstractContextManager[None]:
        """Blame the configured class for an error in the block, which runs its code."""
        if self._backbone is None:
            return nullcontext()
        return model_errors(f"The backbone {self._backbone.name} cannot be {action}")

    @contextmanager
    def _reading(self) -> Iterator[tuple[nn.Module, StoredWeights, Network | None]]:
        source, key, trust = self._checkpoint, self._key, self._trust
        if self._backbone is None:
            try:
                with open_network(source, key=key, trust=trust) as (stored, found):
                    yield loading.build_network(found), stored, found.network
            except UnknownNetworkError as error:
                error.args = (
                    f"{error} Name the network in a YAML file, as in `backbone: {{name: "
                    "mobilefacenet}`. Pass that file to export as CONFIG, or to evaluate as "
                    "--config.",
                )
                raise
            return
        with self._users_code("built"):
            model = ModuleRegistry().create(self._backbone)
            model.state_dict()  # `open_weights` would be the first to run its hooks.
        with open_weights(source, model, key=key, trust=trust) as stored:
            yield model, stored, None

    def _input_and_images(
        self, stored: StoredWeights, network: Network | None
    ) -> tuple[Fields, torch.Tensor]:
        path, options, array = self._images, self._options, None
        if path is not None and not _are_records(path):
            array = _images_from_array(path)
            if not stored.input.records:
                options = {"size": tuple(array.shape[1:])} | options
        input = _input_of(stored, network, options)
        shape = ImageInput(**input).shape if "layout" in input else input["size"]
        if path is None:
            noise = torch.rand([2, *shape], generator=torch.Generator().manual_seed(0))
            return input, 2 * noise - 1
        if array is None:
            return input, _images_from_records(path, ImageInput(**input))
        if array.shape[1:] != shape:
            raise ArgumentError(
                f"{shown(path)} holds images of shape {list(array.shape[1:])}, but the model "
                f"takes {list(shape)}."
            )
        return input, array

    def build(
        self, precision: str | None, on_loaded: Callable[[nn.Module, Fields], None] | None = None
    ) -> ExportSource:
        """Build and load the model. `precision` is "float", "int8", or None to keep its own.

        `on_loaded` sees the model and its input before any calibration.
        """
        with self._reading() as (model, stored, network):
            is_quantized = stored.is_compressed or any(map(is_nncf_key, stored.state))
            calibrates = precision == "int8" and not is_quantized
            if calibrates and self._images is None:
                raise ArgumentError(
                    f"{stored.name} is not quantized, so --int8 needs --images to calibrate on."
                )
            input, images = self._input_and_images(stored, network)
            with self._users_code(f"loaded from {stored.name}"):
                if is_quantized and precision != "float":
                    model = quantization.restore(model, stored, images[:_BATCH])
                else:
                    fill_model(model, float_part(stored.state), stored, strict=None)
        if on_loaded:
            on_loaded(model, input)
        if calibrates:
            with self._users_code("quantized"):
                quantization.quantize(model, images.split(_BATCH))
        return ExportSource(model, images[:_BATCH], input, stored.framework)
