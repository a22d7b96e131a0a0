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
    "matplotlib": "plot",
    "fsspec": "url",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
}


def missing(package: str, problem: str) -> UnavailableError:
    return UnavailableError(f"{problem} Run: pip install 'pyshard[{_EXTRAS[package]}]'")


def import_optional(module: str, purpose: str) -> Any:
    """Import a module, or raise an error that begins with `purpose` and names the extra."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        problem = f"{purpose} needs {package}, which cannot be imported ({error})."
        raise missing(package, problem) from error
