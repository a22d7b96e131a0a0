"""Derives the keys of the head's random streams from its seed."""

import hashlib

# The limit keeps the text of a numbered key within what csrc/core/keys.h can hash.
MAX_SEED_BITS = 256


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def key(*parts: object) -> int:
    """Hash the parts to the 64-bit key of one stream. A release must never change the result."""
    return _digest(repr(parts))


def prefix(stream: str, seed: int) -> str:
    """Return the text from which a device derives each step's key, by adding its step count."""
    return f"({stream!r}, {seed}, "


def numbered(key_prefix: str, number: int) -> int:
    """Return `key(stream, seed, number)` from a `prefix`, as csrc/core/keys.h does."""
    return _digest(f"{key_prefix}{number})")
