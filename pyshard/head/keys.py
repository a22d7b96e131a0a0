"""The seeds of the head's streams of random numbers."""

import hashlib


def key(*parts: object) -> int:
    """64 bits that seed one stream. A release may never change them."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")
