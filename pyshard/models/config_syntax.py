"""YAML and JSON as plain data, refusing what their usual parsers would silently misread."""

import json
import re
from collections.abc import Hashable
from itertools import islice
from typing import Any

import yaml

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
# Python refuses to print a much larger one.
_MAX_INTEGER_BITS = 14_000
# PyYAML's own parser explains errors better, but needs about a second for this many characters.
_LONG_TEXT = 50_000
# libyaml, which PyYAML's wheels include.
_QuickLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_TAG = "tag:yaml.org,2002:"
# PyYAML follows YAML 1.1, where 1e-4 is a string, 010 is 8 and 1:30 is 90. These follow 1.2.
_INTEGER = re.compile(r"[-+]?(?:[0-9][0-9_]*|0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+)\Z")
_FLOAT = re.compile(
    r"(?:[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))\Z"
)
_JSON_TOKEN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}\[\]]')
# A string need not be closed, or each quote in one that is not would start a scan to the end.
_JSON_VALUE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[{\[]|[^\s"{}\[\],:]+')
_TOO_MANY = f"it expands beyond the limit of {MAX_VALUES:,} values"
_TOO_DEEP = f"the nesting is beyond the limit of {MAX_DEPTH} levels"


class Malformed(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def _duplicate(key: object, line: int, first_line: int) -> Malformed:
    return Malformed(
        line, f"the key {key!r:.200} is already on line {first_line}. Remove one of them"
    )


class _Loader(yaml.SafeLoader):
    # Dates stay strings too, as they would be in JSON.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [r for r in resolvers if not r[0].endswith((":int", ":float", ":timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        # The count of values and of levels below each finished node, with its aliases expanded.
        self._extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line = event.start_mark.line + 1
        if self._depth > MAX_DEPTH:
            raise Malformed(line, _TOO_DEEP)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._extent(node)
        elif node not in self._extents:
            raise Malformed(line, f"the alias *{event.anchor} is inside its own anchor")
        values, levels = self._extents[node]
        if self._depth + levels > MAX_DEPTH:
            raise Malformed(line, _TOO_DEEP)
        if values > MAX_VALUES:
            raise Malformed(line, _TOO_MANY)
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1, 0
        children = node.value
        if isinstance(node, yaml.MappingNode):
            # Now, since merging (<<) later adds keys that the mapping's own may override.
            self._require_distinct([key for key, _ in node.value])
            children = [child for pair in node.value for child in pair]
        below = [self._extents[child] for child in children]
        return 1 + sum(n for n, _ in below), 1 + max((levels for _, levels in below), default=0)

    def _require_distinct(self, keys: list[yaml.Node]) -> None:
        lines: dict[Hashable, int] = {}
        for node in keys:
            line = node.start_mark.line + 1
            if not isinstance(node, yaml.ScalarNode):
                raise Malformed(line, "a key is a list or a mapping, and must be a plain value")
            key = "<<" if node.tag == _TAG + "merge" else self.construct_object(node, deep=True)
            if key in lines:
                raise _duplicate(key, line, lines[key])
            lines[key] = line

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            problem = f"{node.value!r:.60} is not a valid {node.tag.removeprefix(_TAG)}"
            raise Malformed(node.start_mark.line + 1, problem) from error

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        text = str(self.construct_scalar(node)).replace("_", "")
        value = int(text, 10 if text.lstrip("+-").isdigit() else 0)
        if value.bit_length() > _MAX_INTEGER_BITS:
            raise Malformed(node.start_mark.line + 1, "a number has too many digits")
        return value


class _LongLoader(_Loader):
    """The same rules, over libyaml's events."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        self._parser = _QuickLoader(text)

    def check_event(self, *choices: Any) -> Any:
        return self._parser.check_event(*choices)

    def peek_event(self) -> Any:
        return self._parser.peek_event()

    def get_event(self) -> Any:
        return self._parser.get_event()


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that either version of YAML would read as something else."""


for _kind in (_Loader, _Dumper):
    for _name, _pattern in (("int", _INTEGER), ("float", _FLOAT)):
        _kind.add_implicit_resolver(_TAG + _name, _pattern, list("+-.0123456789"))
_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)


def _count_yaml(text: str) -> None:
    """Refuses too many values in a fraction of the time and memory that building them takes."""
    count = 0
    sizes: dict[str | None, int] = {}
    # The anchor of each list or mapping that is open, and the count before it.
    scopes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _QuickLoader):
        if isinstance(event, yaml.ScalarEvent):
            count += 1
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            scopes.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = scopes.pop()
            sizes[anchor] = count - before
        if count > MAX_VALUES or len(scopes) > MAX_DEPTH:
            problem = _TOO_MANY if count > MAX_VALUES else _TOO_DEEP
            raise Malformed(event.start_mark.line + 1 if event.start_mark else 1, problem)


def _load_yaml(text: str) -> Any:
    if len(text) > _LONG_TEXT:
        # libyaml would give the position of a forbidden character in bytes.
        yaml.reader.Reader(text)
        _count_yaml(text)
        return _LongLoader(text).get_single_data()
    loader = _Loader(text)
    try:
        return loader.get_single_data()
    except (ValueError, OverflowError) as error:  # The scanner lets these out, as for "\UFFFFFFFF".
        raise Malformed(loader.line + 1, "an escape or a number is out of range") from error


def parse_yaml(text: str) -> Any:
    try:
        return _load_yaml(text)
    except yaml.MarkedYAMLError as error:
        mark, begun = error.problem_mark, error.context_mark
        context = f", {error.context} from line {begun.line + 1}" if begun and error.context else ""
        raise Malformed(mark.line + 1 if mark else 1, f"{error.problem}{context}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Malformed(line, f"the character U+{error.character:04X} is not allowed") from error


def parse_json(text: str) -> Any:
    if excess := next(islice(_JSON_VALUE.finditer(text), MAX_VALUES, None), None):
        raise Malformed(text.count("\n", 0, excess.start()) + 1, _TOO_MANY)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise Malformed(error.lineno, f"{error.msg} (column {error.colno})") from error
    except RecursionError:
        document = None  # The scan finds the line.
    except ValueError as error:
        raise Malformed(1, "a number has too many digits") from error
    _scan_json(text)
    return document


def _scan_json(text: str) -> None:
    """The json module's hooks are not told which line they are on."""
    scopes: list[dict[str, int]] = []
    line, position = 1, 0
    for token in _JSON_TOKEN.finditer(text):
        line, position = line + text.count("\n", position, token.start()), token.start()
        if token[0] in ("{", "["):
            scopes.append({})
            if len(scopes) > MAX_DEPTH:
                raise Malformed(line, _TOO_DEEP)
        elif token[0] in ("}", "]"):
            scopes.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in scopes[-1]:
                raise _duplicate(key, line, scopes[-1][key])
            scopes[-1][key] = line


def format_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def format_json(document: Any) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
