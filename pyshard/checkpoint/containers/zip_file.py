"""Uncompressed zip archives, alone or inside another file.

`zipfile` reads the directory. Writing is ours, because members are aligned and written by
several threads.
"""

import io
import struct
import zipfile
from typing import BinaryIO, cast

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from pyshard.checkpoint.streaming.lazy import InMemory, Writable
from pyshard.checkpoint.streaming.sink import OutputFile
from pyshard.checkpoint.streaming.source import Payload

MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_CRC_OFFSET = 14
_OVERFLOW = 0xFFFFFFFF
_ALIGNMENT = 64
# The version that zip64 needs, UTF-8 names, no compression, and the first time that zip can hold.
_COMMON = (45, 0x800, 0, 0, 0x21)


class _Window(io.RawIOBase):
    """A payload as a file of its own, which will not read more than a header at once."""

    def __init__(self, payload: Payload, stream: BinaryIO) -> None:
        self._payload, self._stream, self._position = payload, stream, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._payload.size)[whence]
        if position < 0:
            raise ValueError("it is too short")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._payload.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        self._payload.file.require_header_size(size)
        if size == 0:
            return b""
        self._stream.seek(self._payload.offset + self._position)
        self._position += size
        return self._stream.read(size)


def directory(archive: Payload) -> list[zipfile.ZipInfo]:
    file = archive.file
    with file.stream() as stream:
        try:
            return zipfile.ZipFile(cast(BinaryIO, _Window(archive, stream))).infolist()
        except zipfile.BadZipFile as error:
            raise file.error("is truncated or damaged: its zip directory is unreadable.") from error


def members(archive: Payload) -> dict[str, Payload]:
    file, result, entries = archive.file, {}, directory(archive)
    with file.stream() as stream:
        window = _Window(archive, stream)
        # torch can be told not to compute CRCs, and then stores zero for all of them.
        has_crcs = any(entry.CRC for entry in entries)
        for entry in entries:
            if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
                raise file.error("is compressed or encrypted. Save it again without either.")
            window.seek(entry.header_offset)
            magic, *_, name_length, extra_length = _LOCAL.unpack(window.read(_LOCAL.size))
            start = entry.header_offset + _LOCAL.size + name_length + extra_length
            if magic != MAGIC or start + entry.file_size > archive.size:
                raise file.error(f"is damaged: its member {entry.filename!r} is out of place.")
            crcs = (entry.CRC,) if has_crcs and entry.file_size else ()
            result[entry.filename] = Payload(
                file, archive.offset + start, entry.file_size, crcs, entry.file_size
            )
    return result


class ZipWriter:
    """An archive that begins at the file's current position."""

    def __init__(self, file: OutputFile) -> None:
        self._file, self._base = file, file.position
        self._directory: list[bytes] = []

    def add(self, name: str, data: Writable | bytes, header: bytes = b"") -> None:
        """`header` goes before the data, inside the member."""
        file, encoded = self._file, name.encode()
        array = InMemory(np.frombuffer(data, np.uint8)) if isinstance(data, bytes) else data
        size, offset = len(header) + array.nbytes, file.position - self._base
        sizes = [min(size, _OVERFLOW)] * 2
        extra = _zip64(size, size)
        padding = -(offset + _LOCAL.size + len(encoded) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        file.write(_LOCAL.pack(MAGIC, *_COMMON, 0, *sizes, len(encoded), len(extra)))
        file.write(encoded + extra + header)
        crc = crc32_combine(crc32(header), file.stream_with_crc(array), array.nbytes)
        file.patch(self._base + offset + _CRC_OFFSET, struct.pack("<I", crc))

        extra = _zip64(size, size, offset)
        lengths = len(encoded), len(extra), 0
        fields = (45, *_COMMON, crc, *sizes, *lengths, 0, 0, 0, min(offset, _OVERFLOW))
        self._directory.append(_CENTRAL.pack(b"PK\x01\x02", *fields) + encoded + extra)

    def close(self) -> None:
        directory, count = b"".join(self._directory), len(self._directory)
        start, size = self._file.position - self._base, len(directory)
        short = [min(count, 0xFFFF)] * 2 + [size, min(start, _OVERFLOW)]
        self._file.write(
            directory
            + struct.pack(
                "<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, start
            )
            + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
            + struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, *short, 0)
        )


def _zip64(*values: int) -> bytes:
    """The extra field for those values that do not fit their usual 32 bits."""
    large = [value for value in values if value >= _OVERFLOW]
    return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large) if large else b""
