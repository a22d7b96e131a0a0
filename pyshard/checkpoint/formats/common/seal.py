"""Is the manifest of a checkpoint in our own format what its writer wrote?"""

import json
from collections.abc import Mapping
from typing import Any

from pyshard.checkpoint.streaming.reader import checksum

_CHECKSUM = "crc32"
# In the state file, so that a manifest cannot lose its checksum unnoticed.
IS_SEALED = "manifest_has_crc32"

# What 0.1.0, whose manifests have no checksum, could write.
_KEYS = {"format", "version", "provenance", "framework", "origin", "roles", "heads", "state"}
_ROLES = {"model", "optimizer", "scheduler", "global_step"}
_FRAMEWORKS = {
    "pyshard": "torch",
    "arcface-torch": "torch",
    "arcface-torch-2021": "torch",
    "arcface-torch-2022": "torch",
    "cvlface": "torch",
    "dcp": "torch",
    "tface": "torch",
    "arcface-paddle": "paddle",
    "plsc": "paddle",
    "plsc-0.1": "paddle",
    "mxnet": "mxnet",
}


def _checksum(manifest: Mapping[str, Any]) -> int:
    """Of the values, so that other line ends, indents or orders of keys do no harm."""
    covered = {key: value for key, value in manifest.items() if key != _CHECKSUM}
    return checksum(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode())


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest | {_CHECKSUM: _checksum(manifest)}


def is_sealed(manifest: Mapping[str, Any]) -> bool:
    return _CHECKSUM in manifest


def is_intact(manifest: Mapping[str, Any]) -> bool:
    return not is_sealed(manifest) or manifest[_CHECKSUM] == _checksum(manifest)


def require_agreement(manifest: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    """With the state file's `parts`, which have always had checksums. Raises ValueError."""
    if not manifest["heads"] or manifest["heads"].keys() != parts["heads"].keys():
        raise ValueError("it names other heads than the state file does")
    if is_sealed(manifest):
        return
    if parts.get(IS_SEALED):
        raise ValueError("its checksum has been removed")
    if manifest.keys() != _KEYS:
        raise ValueError("it has other keys than a manifest has")

    origin, framework, roles = manifest["origin"], manifest["framework"], manifest["roles"]
    if origin and _FRAMEWORKS.get(origin) != framework:
        raise ValueError(f"no {framework!r} trainer is called {origin!r}")
    if framework not in ("", "torch") and not origin:
        raise ValueError(f"it has the framework {framework!r}, but no origin")
    is_our_run = isinstance(parts["native"], dict) and "seeds" in parts["native"]
    if is_our_run != (origin == "pyshard"):
        raise ValueError(f"the state file is not from the origin {origin!r}")
    if roles.keys() != (_ROLES if is_our_run else set()):
        raise ValueError("its roles are not those of its origin")
    if any(key and key not in parts["state"] for key in roles.values()):
        raise ValueError("a role names something that the state file does not hold")
