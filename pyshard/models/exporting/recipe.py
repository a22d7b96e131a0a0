"""The backbone that a checkpoint and perhaps a configuration describe, for the commands."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from pyshard.checkpoint.backbones.names import is_nncf_key
from pyshard.checkpoint.backbones.networks import Network
from pyshard.checkpoint.backbones.select import UnknownNetworkError
from pyshard.errors import ArgumentError, ConfigError, PyshardWarning, WeightsError, warn
from pyshard.models import inputs, quantization, recognised
from pyshard.models.config import load_config
from pyshard.models.exporting import samples
from pyshard.models.loading import fill, float_part
from pyshard.models.module_config import ModuleConfig, as_module_config
from pyshard.models.names import suggestion
from pyshard.models.registry import ModuleRegistry
from pyshard.models.stored import Stored, reading, reading_network
from pyshard.storage.paths import PathLike, shown

_BATCH = 8


def _configured(source: PathLike) -> tuple[ModuleConfig, Any]:
    """The backbone and its input size."""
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
    # Those belong to training. The weights come from the checkpoint.
    return dataclasses.replace(backbone, load_path=None, save_path=None), config.get("input_size")


class _Stock(NamedTuple):
    network: Network
    is_bgr: bool


class Recipe:
    """Without a configuration, the network is recognised from the checkpoint.

    `mean` and `scale` are those of the export.
    """

    def __init__(
        self,
        config: PathLike | None,
        checkpoint: str,
        *,
        input_size: list[int] | None,
        images: PathLike | None,
        key: str | None,
        trust: bool,
        mean: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
    ) -> None:
        self._checkpoint, self._key, self._trust = checkpoint, key, trust
        self.input_of_size = partial(inputs.before_export, mean=mean, scale=scale)
        # Known once it is built.
        self.is_bgr = False
        is_array = images is not None and not samples.are_records(images)
        self._backbone: ModuleConfig | None = None
        if config is None:
            size = self._recognised_size(input_size, may_be_none=is_array)
        else:
            self._backbone, size = _configured(config)
            size = input_size or size
            is_left_to_images = size is None and is_array
            if not is_left_to_images and not _is_shape(size):
                found = "none" if size is None else repr(size)
                raise ConfigError(
                    f"{shown(config)} needs an input_size such as [3, 112, 112], but has {found}. "
                    "Set it there, or pass --input-size."
                )

        self._images: torch.Tensor | None = None
        if images is None:
            noise = torch.rand([2, *size], generator=torch.Generator().manual_seed(0))
            self.example = 2 * noise - 1
            return
        if is_array:
            self._images = samples.from_array(images, size)
        else:
            input = dataclasses.replace(self.input_of_size(size), is_bgr=self.has_bgr_weights())
            self._images = samples.from_records(images, input)
        self.example = self._images[:_BATCH]

    @cached_property
    def _stock(self) -> _Stock:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PyshardWarning)  # `build` gives them.
            with reading_network(self._checkpoint, key=self._key, trust=self._trust) as pair:
                stored, found = pair
                return _Stock(found.network, stored.input.order == "bgr")

    def has_bgr_weights(self) -> bool:
        """Unlike `is_bgr`, it is known before building, and also for a class of the user's own."""
        try:
            return self._stock.is_bgr
        except WeightsError:
            return False

    def _recognised_size(self, given: list[int] | None, *, may_be_none: bool) -> Any:
        try:
            network = self._stock.network
        except UnknownNetworkError as error:
            error.args = (f"{error} Name its class in a CONFIG, as --help shows.",)
            raise
        if given is not None or may_be_none:
            return given
        if network.input_size is None:
            raise ArgumentError(
                f"The {network.name} in {shown(self._checkpoint)} is for images that are not "
                "square. Pass their size as --input-size."
            )
        _, *sides = network.input_size
        if tuple(sides) != inputs.USUAL_SIZE[1:]:
            warn(
                f"The weights in {shown(self._checkpoint)} fit images of several sizes, and "
                f"{sides[0]} x {sides[1]} is taken. Pass the size that they were trained on as "
                "--input-size."
            )
        return list(network.input_size)

    @contextmanager
    def _reading(self) -> Iterator[tuple[nn.Module, Stored]]:
        source, key, trust = self._checkpoint, self._key, self._trust
        if self._backbone is None:
            with reading_network(source, key=key, trust=trust) as (stored, found):
                yield recognised.build(found), stored
        else:
            model = ModuleRegistry().create(self._backbone)
            with reading(source, model, key=key, trust=trust) as stored:
                yield model, stored

    def build(
        self, precision: str | None, on_loaded: Callable[[nn.Module], None] = lambda _: None
    ) -> tuple[nn.Module, str]:
        """`precision` is "float", "int8", or None for the checkpoint's own.

        `on_loaded` sees the model before any calibration.
        """
        with self._reading() as (model, stored):
            self.is_bgr = stored.input.order == "bgr"
            is_quantized = stored.is_compressed or any(map(is_nncf_key, stored.state))
            if precision == "int8" and not is_quantized and self._images is None:
                raise ArgumentError(
                    f"{stored.name} is not quantized, so --int8 needs --images to calibrate on."
                )
            if is_quantized and precision != "float":
                model = quantization.restore(model, stored, self.example)
            else:
                fill(model, float_part(stored.state), stored, strict=True)
        on_loaded(model)
        if precision == "int8" and not is_quantized and self._images is not None:
            quantization.quantize(model, self._images.split(_BATCH))
        return model, stored.framework


def _is_shape(size: Any) -> bool:
    return isinstance(size, list) and bool(size) and all(type(n) is int and n > 0 for n in size)
