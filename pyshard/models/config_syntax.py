"""YAML and JSON as plain data, refusing what their usual parsers would silently misread."""

import json
import re
from typing import Any

import yaml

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


class Malformed(Exception):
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
                    raise Malformed(_DUPLICATE.format(key), each.start_mark)
                keys.add(key)
        super().flatten_mapping(node)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        text = str(self.construct_scalar(node)).replace("_", "")
        return int(text, 10 if text.lstrip("+-").isdigit() else 0)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that either version of YAML would read as something else."""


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
            raise Malformed(f"it is beyond the limit of {limit}", event.start_mark)


def parse_yaml(text: str) -> Any:
    try:
        _require_within_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        begun = error.context_mark
        context = f", {error.context} from line {begun.line + 1}" if begun and error.context else ""
        raise Malformed(f"{error.problem}{context}", error.problem_mark) from error
    except (yaml.YAMLError, *_BAD_VALUE) as error:
        raise Malformed(f"a value is not valid: {' '.join(str(error).split()):.200}") from error


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise Malformed(_DUPLICATE.format(key))
        mapping[key] = value
    return mapping


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_distinct)
    except ValueError as error:
        raise Malformed(str(error)) from error


def format_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def format_json(document: Any) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
