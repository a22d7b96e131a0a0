"""Configuration files, and merging one configuration into another."""

import copy
import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from pyshard.errors import ArgumentError, ArgumentTypeError, ConfigError
from pyshard.models import config_syntax
from pyshard.models.names import suggestion
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.store import Location
from pyshard.storage.text import Undecodable, decode, write_text

_MAX_BYTES = 16 << 20


def _is_json(file: Location) -> bool:
    if file.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise ArgumentError(f"{file} must end in .yaml, .yml or .json.")
    return file.suffix.lower() == ".json"


def load_config(path: PathLike) -> dict[str, Any]:
    """Read a YAML or JSON mapping. Nothing in it is imported or run."""
    file = locate(path, "path")
    parse = config_syntax.parse_json if _is_json(file) else config_syntax.parse_yaml
    data = file.read_bytes(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{file} is beyond the limit of {_MAX_BYTES >> 20} MiB.")
    try:
        config = parse(decode(data).replace("\r\n", "\n"))
    except Undecodable as error:
        problem = "it is not UTF-8. Save it as UTF-8."
        raise ConfigError(f"{file}, line {error.line}: {problem}") from error
    except config_syntax.Malformed as error:
        line = f", line {error.line}" if error.line else ""
        raise ConfigError(f"{file}{line}: {error}.") from error
    except RecursionError:
        raise ConfigError(f"{file}: it is nested beyond Python's recursion limit.") from None
    if not isinstance(config, dict):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise ConfigError(f"{file}, line 1: expected keys with values, but found {found}.")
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
    file = locate(path, "path")
    is_json = _is_json(file)
    if not isinstance(config, Mapping):
        raise ArgumentTypeError(f"config must be a mapping, got {type(config).__name__}.")
    render = config_syntax.format_json if is_json else config_syntax.format_yaml
    text = render(_plain(config, "config", is_json))
    write_text(file.stage_file(overwrite=True), text)


def strict_update(
    defaults: Mapping[str, Any], overrides: Mapping[str, Any], *, allow_unknown: bool = False
) -> dict[str, Any]:
    """A deep copy of `defaults` with top-level values replaced.

    A key that `defaults` lacks may be misspelt, so it is refused unless `allow_unknown` is set.
    """
    for name, value in (("defaults", defaults), ("overrides", overrides)):
        if not isinstance(value, Mapping):
            raise ArgumentTypeError(f"{name} must be a mapping, got {type(value).__name__}.")
    for key in overrides:
        if key not in defaults and not allow_unknown:
            raise ConfigError(
                f"The key {key!r} is not among the defaults.{suggestion(key, defaults)} To keep "
                "such keys, pass allow_unknown=True."
            )
    return copy.deepcopy({**defaults, **overrides})
