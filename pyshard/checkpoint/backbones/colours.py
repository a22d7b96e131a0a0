"""Whether a backbone was trained on BGR images, which its weights alone do not show."""

import re
from collections.abc import Callable

from pyshard.checkpoint.backbones import families
from pyshard.checkpoint.backbones.locating import Located
from pyshard.checkpoint.streaming.lazy import LazyArray

# Given the name of a file beside the weights, its bytes, or None.
Beside = Callable[[str], LazyArray | None]

# CVLface's, from the most particular.
_CONFIGS = ("model.yaml", "config.yaml", "config.json")
_COLOURS = re.compile(rb"""\bcolor_space["']?\s*:\s*["']?(RGB|BGR)\b""", re.IGNORECASE)
_MAX_CONFIG_BYTES = 1 << 20


def _evidence(located: Located, beside: Beside) -> str:
    prefix = located.part.prefix + located.found.prefix
    if prefix == "model." and located.found.family is families.IR:
        return "it is AdaFace's"
    if prefix.split(".")[-2:] != ["net", ""]:
        return ""
    for name in _CONFIGS:
        data = beside(name)
        is_readable = data is not None and data.nbytes <= _MAX_CONFIG_BYTES
        if data and is_readable and (match := _COLOURS.search(data.load().tobytes())):
            return f"its {name} says so" if match[1].upper() == b"BGR" else ""
    return ""


def notes(located: Located, beside: Beside) -> list[str]:
    """A sentence if it is known to be BGR."""
    if evidence := _evidence(located, beside):
        return [
            f"The backbone expects BGR images, not RGB: {evidence}. In your own code, reverse the "
            "channels of RGB images before it sees them."
        ]
    return []
