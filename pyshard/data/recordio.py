"""MXNet's RecordIO: frames that make up records, each with a header, labels and a payload."""

import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pyshard.errors import DataError, storage_errors

_MAGIC = 0xCED7230A
_MAGIC_BYTES = _MAGIC.to_bytes(4, "little")
_FRAME = struct.Struct("<II")
_HEADER = struct.Struct("<IfQQ")
_FLOAT = struct.Struct("<f")
# A frame, and as much of its record as has the class in it, whichever way that is stored.
_START = struct.Struct("<IIIfQQf")
_LENGTH_BITS = 29
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


class BadRecordError(Exception):
    """A record is damaged. The caller puts the record's name before the message."""


class TruncatedError(BadRecordError):
    def __init__(self) -> None:
        super().__init__("is cut off by the end of the file")


class Record(NamedTuple):
    label: float
    payload: bytes
    # How many labels it has as an array.
    flag: int
    id: int

    @property
    def is_marker(self) -> bool:
        """Whether it has labels and no image, as insightface's header and identity ranges do."""
        return self.flag > 0 and not self.payload.strip(b"\0")


def _parsed(data: bytes) -> Record:
    if len(data) < _HEADER.size:
        raise BadRecordError("is too short for a header")
    flag, label, number, _ = _HEADER.unpack_from(data)
    start = _HEADER.size + _FLOAT.size * flag
    if start > len(data):
        raise BadRecordError(f"is too short for its {flag} labels")
    if flag:
        (label,) = _FLOAT.unpack_from(data, _HEADER.size)
    return Record(label, data[start:], flag, number)


def framed(key: int, label: int, payload: bytes) -> bytes:
    """Return a record as the file holds it. Raises ValueError if it is too long."""
    data = _HEADER.pack(0, label, key, 0) + payload
    if len(data) >> _LENGTH_BITS:
        raise ValueError(f"is beyond RecordIO's limit of {1 << _LENGTH_BITS - 20} MiB")
    # Wherever the magic occurs at a multiple of 4, the record is split and the magic left out.
    parts, start, position = [], 0, data.find(_MAGIC_BYTES)
    while position >= 0:
        if position % 4 == 0:
            parts.append(data[start:position])
            start = position + 4
        position = data.find(_MAGIC_BYTES, position + 1)
    padding = bytes(-len(data) % 4)
    if not parts:
        return _FRAME.pack(_MAGIC, len(data)) + data + padding
    kinds = [_FIRST, *[_MIDDLE] * (len(parts) - 1), _LAST]
    frames = zip(kinds, [*parts, data[start:]], strict=True)
    return (
        b"".join(_FRAME.pack(_MAGIC, k << _LENGTH_BITS | len(x)) + x for k, x in frames) + padding
    )


class RecordFile:
    """A `.rec` file, read by position so that forked processes can share it.

    It is not mapped: the kernel would read far ahead of each random record, and a file that
    shrank would kill the process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with storage_errors("read", path):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def __getstate__(self) -> tuple[Path, int]:
        return self.path, self.size

    def __setstate__(self, state: Any) -> None:
        path, size = state
        RecordFile.__init__(self, path)
        if self.size != size:
            raise DataError(f"{path} has changed since the dataset was opened. Open it again.")

    def _read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._descriptor, length, offset)
        if len(data) < length:
            raise TruncatedError
        return data

    def joined(self, offset: int) -> tuple[bytes, int]:
        """Return a record's bytes, and the offset at which the next record begins."""
        parts: list[bytes] = []
        while True:
            magic, word = _FRAME.unpack(self._read(offset, _FRAME.size))
            part, length = divmod(word, 1 << _LENGTH_BITS)
            if magic != _MAGIC or part not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                raise BadRecordError("breaks off" if parts else "does not begin there")
            parts.append(self._read(offset + _FRAME.size, length))
            offset += _FRAME.size + length + -length % 4
            if part in (_WHOLE, _LAST):
                # The writer splits a record wherever the magic occurs in it, and leaves that out.
                return _MAGIC_BYTES.join(parts), offset

    def record(self, offset: int) -> Record:
        return _parsed(self.joined(offset)[0])

    def _usual(self, offset: int) -> tuple[float, int, int] | None:
        """Return the label and the payload's range, if the record lies in one sound frame."""
        start = os.pread(self._descriptor, _START.size, offset)
        if len(start) < _START.size:
            return None
        magic, length, flag, label, _, _, first = _START.unpack(start)
        skipped = _HEADER.size + _FLOAT.size * flag
        if magic != _MAGIC or length >> _LENGTH_BITS or length < skipped:
            return None
        return first if flag else label, offset + _FRAME.size + skipped, length - skipped

    def sample(self, offset: int) -> tuple[float, bytes]:
        """Return a record's label and payload, more quickly than `record` does."""
        if (usual := self._usual(offset)) is None:
            return self.record(offset)[:2]
        label, start, length = usual
        return label, self._read(start, length)

    def label(self, offset: int) -> float:
        usual = self._usual(offset)
        return self.record(offset).label if usual is None else usual[0]

    def end(self, offset: int) -> int:
        """Return where the next record begins, without reading this one's image."""
        if (usual := self._usual(offset)) is None:
            return self.joined(offset)[1]
        _, start, length = usual
        return start + length + -length % 4

    def walk(self) -> Iterator[tuple[int, Record]]:
        """Yield each record with its offset, in the file's order."""
        offset = number = 0
        while offset < self.size:
            try:
                data, following = self.joined(offset)
                yield offset, _parsed(data)
            except BadRecordError as error:
                remedy = "Copy it again."
                if self.path.suffix == ".bin":
                    remedy = "A file of pairs, such as lfw.bin, is for read_pairs."
                raise DataError(
                    f"{self.path} is damaged, or not a RecordIO file: record number {number:,}, "
                    f"at byte {offset:,}, {error}. {remedy}"
                ) from None
            offset, number = following, number + 1
