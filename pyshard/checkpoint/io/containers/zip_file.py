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

from pyshard.checkpoint.io.arrays import InMemory, Writable
from pyshard.checkpoint.io.sink import OutputFile
from pyshard.checkpoint.io.source import Payload

MAGIC = b"PK\x03\x04"
_ENTRY_MAGIC = b"PK\x01\x02"
# More than a pickle within its own limit can refer to.
_MAX_MEMBERS = 250_000
_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_ZIP64_END = struct.Struct("<4sQHHIIQQQQ")
_ZIP64_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4sHHHHIIH")
_CRC_OFFSET = 14
_OVERFLOW = 0xFFFFFFFF
_ALIGNMENT = 64
_VERSION = 45  # The one that zip64 needs.
# Then UTF-8 names, no compression, and the first time and date that zip can hold.
_COMMON = (_VERSION, 0x800, 0, 0, 0x21)


class _Window(io.RawIOBase):
    """A payload as a file of its own, which refuses reads longer than a header may be."""

    def __init__(self, payload: Payload, stream: BinaryIO) -> None:
        self._payload = payload
        self._stream = stream
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._payload.size}
        position = origins[whence] + offset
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
        data = self._stream.read(size)
        # zipfile reads the directory at once, and then makes a large object of every entry.
        if data.count(_ENTRY_MAGIC) > _MAX_MEMBERS:
            raise self._payload.file.error(f"has more members than the limit of {_MAX_MEMBERS}.")
        return data


def directory(archive: Payload) -> list[zipfile.ZipInfo]:
    file = archive.file
    with file.stream() as stream:
        try:
            return zipfile.ZipFile(cast(BinaryIO, _Window(archive, stream))).infolist()
        except zipfile.BadZipFile as error:
            raise file.error("is truncated or damaged: its zip directory is unreadable.") from error


def members(archive: Payload) -> dict[str, Payload]:
    file = archive.file
    entries = directory(archive)
    result = {}
    with file.stream(archive.offset + entry.header_offset for entry in entries) as stream:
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
                file, archive.offset + start, entry.file_size, crcs=crcs, block=entry.file_size
            )
    return result


class ZipWriter:
    """Writes an archive that begins at the file's current position."""

    def __init__(self, file: OutputFile) -> None:
        self._file = file
        self._base = file.position
        self._directory: list[bytes] = []

    def add(self, name: str, data: Writable | bytes, header: bytes = b"") -> None:
        """Add a member, with `header` before its data."""
        array = InMemory(np.frombuffer(data, np.uint8)) if isinstance(data, bytes) else data
        encoded = name.encode()
        size = len(header) + array.nbytes
        offset = self._file.position - self._base
        self._file.write(_local_header(encoded, size, offset) + header)
        crc = crc32_combine(crc32(header), self._file.stream_with_crc(array), array.nbytes)
        self._file.patch(self._base + offset + _CRC_OFFSET, struct.pack("<I", crc))
        self._directory.append(_directory_entry(encoded, size, offset, crc))

    def close(self) -> None:
        directory = b"".join(self._directory)
        start = self._file.position - self._base
        self._file.write(directory + _end_records(len(self._directory), len(directory), start))


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    """Build a member's header, with no CRC yet, padded so that the data is aligned."""
    extra = _zip64(size, size)
    padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    size = min(size, _OVERFLOW)
    return _LOCAL.pack(MAGIC, *_COMMON, 0, size, size, len(name), len(extra)) + name + extra


def _directory_entry(name: bytes, size: int, offset: int, crc: int) -> bytes:
    extra = _zip64(size, size, offset)
    size, offset = min(size, _OVERFLOW), min(offset, _OVERFLOW)
    unused = 0, 0, 0, 0  # The comment's length, the disk, and two kinds of attribute.
    fields = _VERSION, *_COMMON, crc, size, size, len(name), len(extra), *unused, offset
    return _CENTRAL.pack(_ENTRY_MAGIC, *fields) + name + extra


def _end_records(count: int, size: int, start: int) -> bytes:
    """Build the records that locate the directory: zip64's, its locator, and the classic one."""
    zip64 = _ZIP64_END.pack(
        b"PK\x06\x06", _ZIP64_END.size - 12, _VERSION, _VERSION, 0, 0, count, count, size, start
    )
    locator = _ZIP64_LOCATOR.pack(b"PK\x06\x07", 0, start + size, 1)
    count, start = min(count, 0xFFFF), min(start, _OVERFLOW)
    return zip64 + locator + _END.pack(b"PK\x05\x06", 0, 0, count, count, size, start, 0)


def _zip64(*values: int) -> bytes:
    """Build the extra field for those values that do not fit into 32 bits."""
    large = [value for value in values if value >= _OVERFLOW]
    return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large) if large else b""
