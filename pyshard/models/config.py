"""Configuration files, and merging one configuration into another."""

import copy
import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyshard.checkpoint.detection import PathLike, as_path
from pyshard.checkpoint.operations.convert import filling
from pyshard.checkpoint.streaming.sink import Meter
from pyshard.errors import ArgumentError, ArgumentTypeError, ConfigError, storage_errors, warn
from pyshard.models import config_syntax
from pyshard.models.names import suggestion
from pyshard.storage.local.staging import Staging

_MAX_BYTES = 16 << 20


def _is_json(path: Path) -> bool:
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise ArgumentError(f"{path} must end in .yaml, .yml or .json.")
    return path.suffix.lower() == ".json"


def load_config(path: PathLike) -> dict[str, Any]:
    """Read a YAML or JSON mapping, in UTF-8. Nothing in it is imported or run."""
    path = as_path(path, "path")
    parse = config_syntax.parse_json if _is_json(path) else config_syntax.parse_yaml
    with storage_errors("read", path), path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is beyond the limit of {_MAX_BYTES >> 20} MiB.")
    try:
        config = parse(data.decode("utf-8-sig").replace("\r\n", "\n"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: it is not UTF-8. Save it as UTF-8.") from error
    except config_syntax.Malformed as error:
        raise ConfigError(f"{path}, line {error.line}: {error}.") from error
    if not isinstance(config, dict):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise ConfigError(f"{path}, line 1: expected keys with values, but found {found}.")
    return config


def _plain(value: Any, where: str, is_json: bool, depth: int = 0) -> Any:
    """Only what reads back the same, so that a dump never has to be loaded unsafely."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple) and depth >= config_syntax.MAX_DEPTH:
        raise ConfigError(f"{where:.80} contains itself, or is nested too deeply.")
    if isinstance(value, Mapping):
        for key in value:
            if type(key) is not str and (is_json or type(key) not in (int, float, bool)):
                raise ConfigError(f"{where} has the key {key!r}, which must be a string.")
        return {k: _plain(v, f"{where}.{k}", is_json, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(v, f"{where}[{i}]", is_json, depth + 1) for i, v in enumerate(value)]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fsdecode(value))
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        if is_json and not math.isfinite(value):
            raise ConfigError(f"{where} is {value}, which JSON cannot hold. Write YAML.")
        return float(value)
    raise ConfigError(f"{where} is a {type(value).__name__}, which a configuration cannot hold.")


def dump_config(config: Mapping[str, Any], path: PathLike) -> None:
    """Write YAML or JSON, by the suffix. The file is replaced whole or not at all."""
    path = as_path(path, "path")
    is_json = _is_json(path)
    if not isinstance(config, Mapping):
        raise ArgumentTypeError(f"config must be a mapping, got {type(config).__name__}.")
    render = config_syntax.format_json if is_json else config_syntax.format_yaml
    text = render(_plain(config, "config", is_json))
    staging = Staging(path, overwrite=True)
    with filling(staging, Meter(None)) as sink:
        # A file name that is not UTF-8 becomes an escape, which JSON reads back.
        sink.write(staging.destination.name, text.encode(errors="backslashreplace"))


def strict_update(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy of `defaults` with top-level values replaced. Unknown keys are kept, and warn."""
    for name, value in (("defaults", defaults), ("overrides", overrides)):
        if not isinstance(value, Mapping):
            raise ArgumentTypeError(f"{name} must be a mapping, got {type(value).__name__}.")
    for key in overrides:
        if key not in defaults:
            warn(f"The key {key!r} is not among the defaults.{suggestion(key, defaults)}")
    return copy.deepcopy({**defaults, **overrides})
