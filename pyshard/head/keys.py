"""The seeds of the head's streams of random numbers."""

import hashlib

# So that the text of a numbered key fits what csrc/core/keys.h can hash.
MAX_SEED_BITS = 256


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def key(*parts: object) -> int:
    """64 bits that seed one stream. A release may never change them."""
    return _digest(repr(parts))


def prefix(stream: str, seed: int) -> str:
    """For a stream with a key for each step, which a device makes from its own count of steps."""
    return f"({stream!r}, {seed}, "


def numbered(key_prefix: str, number: int) -> int:
    """The same as `key(stream, seed, number)`."""
    return _digest(f"{key_prefix}{number})")
