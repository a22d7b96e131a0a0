"""Reads, writes and merges configurations, and refuses what YAML and JSON parsers misread."""

import copy
import dataclasses
import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from pyshard.errors import ArgumentError, ArgumentTypeError, ConfigError, suggestion
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.store import Location
from pyshard.storage.text import Undecodable, decode, write_text

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
# libyaml's parser, which PyYAML's wheels include, is many times faster.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_TAG = "tag:yaml.org,2002:"
# PyYAML follows YAML 1.1, where 1e-4 is a string, 010 is 8 and 1:30 is 90. These follow 1.2.
_INTEGER = re.compile(r"[-+]?(?:[0-9][0-9_]*|0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+)\Z")
_FLOAT = re.compile(
    r"(?:[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))\Z"
)
# PyYAML's constructors let these out, for a value that does not suit its tag.
_BAD_VALUE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_DUPLICATE = "the key {!r:.200} is given twice. Remove one of them"

_MAX_BYTES = 16 << 20


class _Malformed(Exception):
    def __init__(self, problem: str, mark: Any = None) -> None:
        super().__init__(problem)
        # Of the parser's mark, counted from 1.
        self.line = mark and mark.line + 1


class _Loader(_SafeLoader):  # type: ignore[misc]
    # Dates stay strings too, as they would be in JSON.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [r for r in resolvers if not r[0].endswith((":int", ":float", ":timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._merged: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuse a duplicate key, before merging (<<) adds keys that may be overridden."""
        if node in self._merged:
            return
        self._merged.add(node)
        keys = set()
        for each, _ in node.value:
            if isinstance(each, yaml.ScalarNode):
                key = "<<" if each.tag == _TAG + "merge" else self.construct_object(each, deep=True)
                if key in keys:
                    raise _Malformed(_DUPLICATE.format(key), each.start_mark)
                keys.add(key)
        super().flatten_mapping(node)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        text = str(self.construct_scalar(node)).replace("_", "")
        return int(text, 10 if text.lstrip("+-").isdigit() else 0)


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes the strings that either version of YAML would read as another type."""


for _kind in (_Loader, _Dumper):
    for _name, _pattern in (("int", _INTEGER), ("float", _FLOAT)):
        _kind.add_implicit_resolver(_TAG + _name, _pattern, list("+-.0123456789"))
_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)


def _require_within_limits(text: str) -> None:
    """Count values and levels before anything is built, since aliases can multiply them."""
    count = 0
    sizes: dict[str | None, int] = {}
    # The anchor of each list or mapping that is open, and the count before it.
    scopes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            scopes.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = scopes.pop()
            sizes[anchor] = count - before
        if isinstance(event, yaml.NodeEvent):
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MAX_VALUES or len(scopes) > MAX_DEPTH:
            limit = f"{MAX_VALUES:,} values" if count > MAX_VALUES else f"{MAX_DEPTH} levels"
            raise _Malformed(f"it is beyond the limit of {limit}", event.start_mark)


def _parse_yaml(text: str) -> Any:
    try:
        _require_within_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        begun = error.context_mark
        context = f", {error.context} from line {begun.line + 1}" if begun and error.context else ""
        raise _Malformed(f"{error.problem}{context}", error.problem_mark) from error
    except (yaml.YAMLError, *_BAD_VALUE) as error:
        raise _Malformed(f"a value is not valid: {' '.join(str(error).split()):.200}") from error


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise _Malformed(_DUPLICATE.format(key))
        mapping[key] = value
    return mapping


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_distinct)
    except ValueError as error:
        raise _Malformed(str(error)) from error


def _format_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _format_json(document: Any) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def _is_json(file: Location) -> bool:
    if file.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise ArgumentError(f"{file} must end in .yaml, .yml or .json.")
    return file.suffix.lower() == ".json"


def load_config(path: PathLike) -> dict[str, Any]:
    """Read a YAML or JSON mapping. Nothing in it is imported or run."""
    file = locate(path, "path")
    parse = _parse_json if _is_json(file) else _parse_yaml
    data = file.read_bytes(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{file} is beyond the limit of {_MAX_BYTES >> 20} MiB.")
    try:
        config = parse(decode(data).replace("\r\n", "\n"))
    except Undecodable as error:
        problem = "it is not UTF-8. Save it as UTF-8."
        raise ConfigError(f"{file}, line {error.line}: {problem}") from error
    except _Malformed as error:
        line = f", line {error.line}" if error.line else ""
        raise ConfigError(f"{file}{line}: {error}.") from error
    except RecursionError:
        raise ConfigError(f"{file}: it is nested beyond Python's recursion limit.") from None
    if not isinstance(config, dict):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise ConfigError(f"{file}, line 1: expected keys with values, but found {found}.")
    return config


def _plain(value: Any, where: str, is_json: bool, depth: int = 0) -> Any:
    """Convert a value to types that read back the same, so that loading never runs code."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple) and depth >= MAX_DEPTH:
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
    """Write a mapping as YAML or JSON, by the suffix. The file is replaced atomically."""
    file = locate(path, "path")
    is_json = _is_json(file)
    if not isinstance(config, Mapping):
        raise ArgumentTypeError(f"config must be a mapping, got {type(config).__name__}.")
    render = _format_json if is_json else _format_yaml
    text = render(_plain(config, "config", is_json))
    write_text(file.stage_file(overwrite=True), text)


def strict_update(
    defaults: Mapping[str, Any], overrides: Mapping[str, Any], *, allow_unknown: bool = False
) -> dict[str, Any]:
    """Return a deep copy of `defaults`, with its top-level values replaced by `overrides`.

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
