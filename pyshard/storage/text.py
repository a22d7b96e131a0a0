"""Reads and writes small text files."""

import json

from pyshard.storage.output import Staging


class Undecodable(ValueError):
    def __init__(self, line: int) -> None:
        super().__init__(f"line {line} is not UTF-8")
        self.line = line


def decode(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 of Excel and PowerShell, and drop a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise Undecodable(error.object.count(b"\n", 0, error.start) + 1) from error


def write_bytes(staging: Staging, data: bytes) -> None:
    with staging as draft:
        draft.write_file(staging.name, data)
        staging.commit()


def write_text(staging: Staging, text: str) -> None:
    """Write UTF-8. A file name in the text that is not UTF-8 becomes an escape."""
    write_bytes(staging, text.encode(errors="backslashreplace"))
