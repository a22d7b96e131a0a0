"""What a checkpoint says about its backbone's input, which the weights alone do not show."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from pyshard.checkpoint.backbones import families
from pyshard.checkpoint.backbones.recognition import recognise
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.io.arrays import LazyArray

# The only key of `ImageInput.state_dict()`.
RECORD = "pyshard.image_input"

# Given the name of a file beside the weights, its bytes, or None.
Beside = Callable[[str], LazyArray | None]

_USUAL = {"order": "rgb", "mean": 127.5, "scale": 127.5}
# CVLface's, from the most particular.
_CONFIGS = ("model.yaml", "config.yaml", "config.json")
_COLOURS = re.compile(rb"""\bcolor_space["']?\s*:\s*["']?(RGB|BGR)\b""", re.IGNORECASE)
_MAX_CONFIG_BYTES = 1 << 20


class DeclaredInput:
    """The input that a checkpoint declares for its backbone. Nothing is read until needed.

    `source` is an inert tree or a run's Contents, and `weights` are its backbone as stored.

    No file is read and no network is recognised until that is asked for.
    """

    def __init__(
        self, source: Any, weights: Mapping[str, Any], beside: Beside = lambda _: None
    ) -> None:
        if isinstance(source, Contents):
            source, beside = source.state, source.sidecars.get
        entries = source.items() if isinstance(source, dict) else ()
        # What each ImageInput in the checkpoint keeps under RECORD, by the key of its entry.
        self.records = {k: v[RECORD] for k, v in entries if isinstance(v, dict) and RECORD in v}
        self._weights, self._beside = weights, beside

    @cached_property
    def order(self) -> str | None:
        """The colour order, "rgb" or "bgr", if a trainer's configuration says."""
        for name in _CONFIGS:
            data = self._beside(name)
            is_readable = data is not None and data.nbytes <= _MAX_CONFIG_BYTES
            if data and is_readable and (match := _COLOURS.search(data.load().tobytes())):
                return match[1].decode().lower()
        return None

    @property
    def is_trained_both_ways(self) -> bool:
        """Whether some trainers feed the network's family RGB images, and others BGR."""
        return any(found.family is families.IR for found in recognise(self._weights))

    @property
    def notes(self) -> list[str]:
        """A sentence that describes the input, unless it is RGB with the usual scaling."""
        unusual = {"order": "bgr"} if self.order == "bgr" else {}
        for record in self.records.values():
            fields = record if isinstance(record, dict) else {}
            unusual |= {
                k: fields[k] for k, usual in _USUAL.items() if fields.get(k, usual) != usual
            }
        described = ", ".join(f"{name}={value!r}" for name, value in unusual.items())
        return [f"The backbone's input is not the usual one: {described}."] if unusual else []
