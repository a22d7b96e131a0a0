"""Imports NNCF and the export libraries with their telemetry off, and controls NNCF's tracing."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from pyshard import private_api
from pyshard.extras import import_optional, missing

# Each library reads its switch when it is imported. A value that the user has set stands.
_TELEMETRY_OFF = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}
_FIRST_TELEMETRY_WITH_OPT_OUT = (2026, 5)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package) if find_spec(package) else None
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _switch_telemetry_off() -> None:
    for name, value in _TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)
    if os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1" and "openvino_telemetry" not in sys.modules:
        version = _version("openvino_telemetry")
        if version and _release(version) < _FIRST_TELEMETRY_WITH_OPT_OUT:
            # It would ignore the switch. Its users fall back on stubs when it cannot be imported.
            sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def require(module: str, purpose: str) -> Any:
    """Import a module of an optional library. `purpose` begins the sentence if it is missing."""
    package = module.partition(".")[0]
    _switch_telemetry_off()
    if package == "nncf":
        check_nncf_is_enabled()
        # Its first forward pass compiles C++, which can outlast its own limit of a minute.
        os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "600")
    return import_optional(module, purpose)


def get_nncf_version() -> str | None:
    """Return the installed NNCF's version, or None. NNCF is not imported."""
    return _version("nncf")


def is_nncf_enabled() -> bool:
    """Whether NNCF 3 or later is installed. NNCF is not imported."""
    version = get_nncf_version()
    return version is not None and _release(version) >= (3,)


def check_nncf_is_enabled() -> None:
    """Raise a RuntimeError that says what to install, unless `is_nncf_enabled()`."""
    if not is_nncf_enabled():
        version = get_nncf_version()
        found = f"{version} is installed" if version else "it is not installed"
        raise missing("nncf", f"Quantization needs NNCF 3, and {found}.")


def is_accuracy_aware_training_set(nncf_config: Mapping[str, Any]) -> bool:
    """Whether an NNCF 2 configuration asks for accuracy-aware training. False without NNCF."""
    return is_nncf_enabled() and nncf_config.get("accuracy_aware_training") is not None


def no_nncf_trace() -> AbstractContextManager[None]:
    """Hide the operations in the block from NNCF: they get no quantizers, and run in float.

    Use it inside the model's `forward`. NNCF 3 traces only while that runs, so the block changes
    nothing when it is put around the call.
    """
    return private_api.nncf_tracing(enabled=False)


def nncf_trace() -> AbstractContextManager[None]:
    """Show the operations in the block to NNCF again, from inside `no_nncf_trace`."""
    return private_api.nncf_tracing(enabled=True)


def is_in_nncf_tracing() -> bool:
    """Whether NNCF sees the operations that run now, as it does in every quantized forward."""
    return private_api.is_nncf_tracing()
