"""Imports the libraries that only one of pyshard's extras installs."""

from importlib import import_module
from typing import Any

from pyshard.errors import UnavailableError

_EXTRAS = {
    "torch": "torch",
    "nncf": "nncf",
    "openvino": "openvino",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "PIL": "data",
    "simplejpeg": "data",
    "matplotlib": "plot",
    "fsspec": "url",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
}


def missing(package: str, problem: str, extra: str | None = None) -> UnavailableError:
    return UnavailableError(f"{problem} Run: pip install 'pyshard[{extra or _EXTRAS[package]}]'")


def import_optional(module: str, purpose: str, *, extra: str | None = None) -> Any:
    """Import a module, or raise an error that begins with `purpose` and names the extra."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        problem = f"{purpose} needs {package}, which cannot be imported ({error})."
        raise missing(package, problem, extra) from error
