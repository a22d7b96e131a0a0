"""What `torch.save` writes: the zip form, and (to read only) the older run of pickles."""

import io
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pyshard.checkpoint.io.arrays import Columns, LazyArray, StoredArray, Writable, compact_strides
from pyshard.checkpoint.io.containers import zip_file
from pyshard.checkpoint.io.pickles import Pickler, Unpickler
from pyshard.checkpoint.io.reader import checksum
from pyshard.checkpoint.io.sink import OutputFile
from pyshard.checkpoint.io.source import MAX_HEADER_BYTES, LimitError, Payload, SourceFile
from pyshard.checkpoint.io.tree import Global, Instance, Persistent, StateDict, Storage, checked
from pyshard.resharding.dtypes import numpy_dtype

SUFFIXES = (".pt", ".pth")
_LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_UNTYPED = Global("torch.storage", "UntypedStorage")
_KINDS = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_DTYPES = {f"{kind}Storage": name for name, kind in _KINDS.items()}
_DTYPES |= {"QInt8Storage": "u1", "QUInt8Storage": "u1", "QInt32Storage": "i4", _UNTYPED.name: "u1"}
_TENSOR = Global("torch._utils", "_rebuild_tensor_v2")
_TYPED_TENSOR = Global("torch._utils", "_rebuild_tensor_v3")
_PARAMETER = Global("torch._utils", "_rebuild_parameter")


class PickledTensor(StoredArray):
    """A tensor that remembers its pickle, so that it is written with its storage and flags."""

    call: Instance
    device: str


class _TorchUnpickler(Unpickler):
    def __init__(self, *args: Any, locate: Callable[[Any, int], Payload]) -> None:
        super().__init__(*args)
        self._locate = locate
        self.storages: dict[str, Storage] = {}

    def persistent(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # The older form stores a class's source code like this.
            return identifier[1]
        _, kind, key, device, count = identifier[:5]
        if (type(kind), type(key), type(device), type(count)) != (Global, str, str, int):
            raise ValueError("a storage's description is malformed")
        if key not in self.storages:
            dtype = numpy_dtype(_DTYPES[kind.name])
            payload = self._locate(key, count * dtype.itemsize)
            array = StoredArray.at(payload, dtype, [count])
            self.storages[key] = Storage(kind, array, device)
        return self.storages[key]

    def reduce(self, call: Instance) -> Any:
        function, args = call.callable, call.args
        if type(function) is not Global:
            return call
        if function == _PARAMETER and isinstance(inner := args[0], PickledTensor):
            tensor = PickledTensor(
                inner.payload, inner.dtype, inner.shape, inner.strides, inner.offset
            )
            tensor.device = inner.device
        # A further argument marks a lazily negated view, whose bytes are not its values.
        elif (function, len(args)) in ((_TENSOR, 6), (_TYPED_TENSOR, 7)):
            storage, offset, shape, strides = args[:4]
            dtype = storage.array.dtype if function == _TENSOR else _named_dtype(args[6])
            if dtype is None:
                return call
            # A string in place of a number would be repeated, not multiplied.
            strides = [operator.index(stride) * dtype.itemsize for stride in strides]
            offset = operator.index(offset) * dtype.itemsize
            tensor = PickledTensor(storage.array.payload, dtype, shape, strides, offset)
            if tensor.nbytes > max(storage.array.payload.size, MAX_HEADER_BYTES):
                raise LimitError(
                    f"a tensor repeats its values up to {tensor.nbytes} bytes, beyond the limit "
                    f"of {MAX_HEADER_BYTES}"
                )
            tensor.device = storage.device
        else:
            return call
        tensor.call = call
        return tensor


def _named_dtype(name: Global) -> np.dtype[Any] | None:
    if not name.name.startswith(("uint", "float8_")):
        return None
    try:
        return numpy_dtype(name.name)
    except TypeError:
        return None


def recognises(file: SourceFile, start: bytes) -> bool:
    return start.startswith(zip_file.MAGIC) or _LEGACY_MAGIC in start[:24]


def load(file: SourceFile) -> Any:
    start = file.start(24)
    if not recognises(file, start):
        raise file.error("is damaged, or was not written by torch.save.")
    if start.startswith(zip_file.MAGIC):
        return load_archive(file.whole())
    with file.parsing("a torch file"):
        return _load_legacy(file)


def is_torchscript(file: SourceFile) -> bool:
    if file.start(4) != zip_file.MAGIC:
        return False
    with file.parsing("a zip file"):
        entries = zip_file.directory(file.whole())
    return any(entry.filename.endswith("/constants.pkl") for entry in entries)


def load_archive(archive: Payload) -> Any:
    file = archive.file

    def read(member: Payload) -> bytes:
        data = file.read(member.offset, member.size)
        if member.crcs and checksum(data) != member.crcs[0]:
            raise file.error("is corrupt: its header fails its CRC-32 checksum. Copy it again.")
        return data

    with file.parsing("a torch file"):
        # All are in one folder, which torch names after the file.
        members = {}
        for name, member in zip_file.members(archive).items():
            members[name.partition("/")[2]] = member
        if "byteorder" in members and read(members["byteorder"]) != b"little":
            raise file.error("was written on a big-endian machine, which is not supported.")
        data = read(members["data.pkl"])
        return _TorchUnpickler(
            io.BytesIO(data), len(data), locate=lambda key, _: members[f"data/{key}"]
        ).load()


def _load_legacy(file: SourceFile) -> Any:
    """Read torch's older form. One pass finds the storages' sizes, and a second uses them."""
    with file.stream() as stream:
        first = _TorchUnpickler(stream, file.size, locate=lambda _, size: Payload(file, 0, size))
        first.load()  # The magic number.
        first.load()  # The version.
        if not first.load()["little_endian"]:
            raise file.error("was written on a big-endian machine, which is not supported.")
        start = stream.tell()
        first.load()
        keys = first.load()
        position = stream.tell()
        payloads = {}
        for key in keys:
            array = first.storages[checked(key, str)].array
            if file.unpack("<q", position) != array.shape:
                raise ValueError("a storage's length differs from its description")
            payloads[key] = Payload(file, position + 8, array.nbytes)
            position += 8 + array.nbytes
        stream.seek(start)
        return _TorchUnpickler(stream, file.size, locate=lambda key, _: payloads[key]).load()


class _TorchPickler(Pickler):
    def __init__(self, write: Callable[[bytes], object], device: str) -> None:
        super().__init__(write, protocol=2)
        self._device = device
        self.arrays: list[Writable] = []

    def _storage(self, kind: Global, array: Writable, device: str) -> Persistent:
        self.arrays.append(array)
        count = array.nbytes if kind == _UNTYPED else math.prod(array.shape)
        return Persistent(("storage", kind, str(len(self.arrays) - 1), device, count))

    def save_other(self, node: Any) -> None:
        if isinstance(node, Storage):
            device = "cpu" if node.device == "cpu" else self._device
            self.save(self._storage(node.type, node.array, device))
        elif isinstance(node, PickledTensor):
            self.save(node.call)
        elif isinstance(node, LazyArray | Columns):
            name = _KINDS.get(node.dtype.name)
            kind = Global("torch", f"{name}Storage") if name else _UNTYPED
            storage = self._storage(kind, node, self._device)
            args = storage, 0, node.shape, compact_strides(node.shape), False, StateDict()
            if kind == _UNTYPED:
                self.save(Instance(_TYPED_TENSOR, (*args, Global("torch", node.dtype.name))))
            else:
                self.save(Instance(_TENSOR, args))
        else:
            super().save_other(node)


def save(tree: Any, file: OutputFile, device: str = "cpu") -> None:
    """Write a torch file. `torch.load` will put new tensors, and a GPU's, on `device`."""
    header = io.BytesIO()
    pickler = _TorchPickler(header.write, device)
    pickler.dump(tree)
    archive = zip_file.ZipWriter(file)
    archive.add("archive/data.pkl", header.getvalue())
    archive.add("archive/byteorder", b"little")
    for key, array in enumerate(pickler.arrays):
        archive.add(f"archive/data/{key}", array)
    archive.add("archive/version", b"3\n")
    archive.close()
