"""Names the files that people mistake for checkpoints, and says what to pass instead."""

import re
from contextlib import suppress
from typing import NamedTuple

from pyshard.checkpoint.io.containers import zip_file
from pyshard.checkpoint.io.source import SourceFile
from pyshard.errors import CheckpointError, PyshardError

_UNPACK = "Unpack it, and name what comes out."
_SOURCE = "Name the checkpoint that it was made from."
_CONVERT = "Save its arrays by name in an .npz or a safetensors file."
_BESIDE = "Name the file of weights that goes with it."


class _Kind(NamedTuple):
    # Matched against the file's first bytes, or against its name if it is text.
    pattern: bytes | str
    description: str
    remedy: str


_KINDS = (
    _Kind(rb"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    _Kind(rb"BZh[1-9]", "compressed with bzip2", _UNPACK),
    _Kind(rb"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    _Kind(rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    _Kind(rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _UNPACK),
    _Kind(rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    _Kind(
        rb".{257}ustar",
        "a tar archive",
        f"{_UNPACK} If torch 0.1 wrote it, load it with torch and save it again.",
    ),
    _Kind(rb"\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERT),
    _Kind(rb"MATLAB \d\.\d MAT-file", "a MATLAB file", _CONVERT),
    _Kind(rb"GGUF", "a GGUF model", _SOURCE),
    _Kind(rb".{4}TFL3", "a TensorFlow Lite model", _SOURCE),
    _Kind(rb"\x0a\x23\xd7\xce", "a RecordIO data set", "Name a checkpoint."),
    _Kind(rb"(<\?xml[^>]*>\s*)?<net\s", "an OpenVINO model", _SOURCE),
    _Kind(r".*\.pdmodel", "a Paddle program", _BESIDE),
    _Kind(r".*-symbol\.json", "an MXNet graph", _BESIDE),
    _Kind(r".*\.caffemodel", "a Caffe model", _CONVERT),
    _Kind(r".*\.(pb|index|data-\d+-of-\d+)", "a TensorFlow file", _CONVERT),
    # The version of the format, and then the tag of any field that can follow it.
    _Kind(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", "an ONNX model", _SOURCE),
    _Kind(r".*\.(json|ya?ml)", "a configuration or an index", _BESIDE),
)
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


def _refusal(file: SourceFile, description: str, remedy: str) -> CheckpointError:
    return file.error(f"is {description}, which pyshard does not read as a checkpoint. {remedy}")


def explain(file: SourceFile) -> CheckpointError:
    """Return the error for a file that no container recognises."""
    start = file.start(512)
    if _WEB_PAGE.match(start):
        return file.error(
            "is damaged: it holds a web page in place of the data. Download it again."
        )
    for pattern, description, remedy in _KINDS:
        if isinstance(pattern, str):
            is_match = bool(re.fullmatch(pattern, file.name))
        else:
            is_match = bool(re.match(pattern, start, re.DOTALL))
        if is_match:
            return _refusal(file, description, remedy)
    graph = file.location.parent / f"{file.name.removesuffix('.bin')}.xml"
    with suppress(PyshardError):
        if file.location.suffix == ".bin" and graph.exists():
            return _refusal(file, "part of an OpenVINO model", _SOURCE)
    return file.error("is damaged, or not a torch, Paddle, MXNet, NumPy or safetensors file.")


def zip_names(file: SourceFile) -> list[str]:
    """Return a zip archive's member names, or none if the file is no readable archive."""
    with suppress(PyshardError), file.parsing("a zip file"):
        if file.start(len(zip_file.MAGIC)) == zip_file.MAGIC:
            return [entry.filename for entry in zip_file.directory(file.whole())]
    return []


def explain_zip(file: SourceFile, names: list[str]) -> CheckpointError | None:
    """Return the error for an archive with these members, or None if it may be torch's."""
    leaves = {name.rpartition("/")[2] for name in names}
    if leaves & {"archive_format", "serialized_exported_program.json"}:
        return _refusal(file, "a program from torch.export", _SOURCE)
    if "model.weights.h5" in leaves:
        return _refusal(file, "a Keras model", _CONVERT)
    if leaves and not leaves & {"data.pkl", "byteorder", "version"}:
        return _refusal(file, "a zip archive of other files", _UNPACK)
    return None
