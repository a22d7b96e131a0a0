"""Reads a pickle into an inert tree.

Python's unpickler will not do, even with `find_class` overridden: it loads every byte string
whole, and a few bytes can make it allocate gigabytes or overflow the C stack.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any, BinaryIO

from pyshard.checkpoint.inert.tree import (
    Global,
    Instance,
    Persistent,
    StateDict,
    require_shallow,
)
from pyshard.checkpoint.streaming.source import MAX_NODES, Payload, SourceFile

ORDERED_DICT = Global("collections", "OrderedDict")
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MAX_KEY_PARTS = 64


class Unpickler:
    """Subclasses recognise what their container defines in `reduce` and `persistent`.

    With `file`, which `stream` must then read, long byte strings stay in it as Payloads.
    """

    def __init__(self, stream: BinaryIO, size: int, file: SourceFile | None = None) -> None:
        self._stream, self._size, self._file = stream, size, file
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def reduce(self, call: Instance) -> Any:
        return call

    def persistent(self, identifier: Any) -> Any:
        return Persistent(identifier)

    def load(self) -> Any:
        """The next pickle in the stream. A malformed one raises ValueError or LookupError."""
        self._stack, self._marks, self._memo = [], [], {}
        read, memo, from_bytes = self._stream.read, self._memo, int.from_bytes
        for _ in range(MAX_NODES):
            code = read(1)
            # These three are half of a state dict's instructions, so they are spared the calls.
            if code == b"r":  # LONG_BINPUT
                memo[from_bytes(read(4), "little")] = self._stack[-1]
            elif code == b"K":  # BININT1
                self._stack.append(from_bytes(read(1)))
            elif code == b"h":  # BINGET
                self._stack.append(memo[from_bytes(read(1))])
            elif (make := _VALUES.get(code)) is not None:
                value = make(self)  # This may end a mark, and so change which list is the stack.
                self._stack.append(value)
            elif (action := _ACTIONS.get(code)) is not None:
                action(self)
            elif code == pickle.STOP:
                require_shallow(self._stack[-1])
                return self._stack[-1]
            else:
                raise ValueError(f"unsupported pickle opcode {code!r}" if code else "it ends early")
        raise ValueError(f"its pickle is beyond the limit of {MAX_NODES} instructions")

    def _number(self, width: int, signed: bool = False) -> int:
        # A short read means the end of the stream, which the next opcode reports.
        return int.from_bytes(self._stream.read(width), "little", signed=signed)

    def _sized(self, width: int) -> bytes:
        return self._bytes(self._number(width))

    def _bytes(self, length: int) -> bytes:
        if length > self._size:
            raise ValueError("it ends early")
        return self._stream.read(length)

    def _blob(self, width: int) -> bytes | Payload:
        length = self._number(width)
        if self._file is None:
            return self._bytes(length)
        payload = Payload(self._file, self._stream.tell(), length)
        self._stream.seek(length, 1)
        return payload

    def _text(self, width: int) -> str:
        return self._sized(width).decode("utf-8", "surrogatepass")

    def _line(self) -> str:
        return self._stream.readline(1024).decode().removesuffix("\n")

    def _pop(self, count: int) -> tuple[Any, ...]:
        items = tuple(self._stack[-count:])
        if len(items) < count:
            raise ValueError("its stack runs out")
        del self._stack[-count:]
        return items

    def _mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _put(self, key: int) -> None:
        self._memo[key] = self._stack[-1]

    def _call(self) -> Any:
        call = Instance(*self._pop(2))
        if type(call.callable) is Global and call.callable == ORDERED_DICT and call.args == ():
            return StateDict()
        return self.reduce(call)

    def _new(self) -> Instance:
        kind, args = self._pop(2)
        return Instance(kind, args, "new")

    def _new_with_keywords(self) -> Instance:
        kind, args, keywords = self._pop(3)
        return Instance(kind, (args, keywords), "new_ex")

    def _build(self) -> None:
        state, target = self._stack.pop(), self._stack[-1]
        if type(target) is StateDict:
            target.attributes = state
        elif type(target) is Instance:
            target.state = state
        else:
            raise ValueError(f"it sets the state of a {type(target).__name__}")

    def _append(self, items: Any) -> None:
        target = self._stack[-1]
        list.extend(target.appended if type(target) is Instance else target, items)

    def _assign(self, items: Any) -> None:
        target = self._stack[-1]
        pairs = zip(_keys(items[::2]), items[1::2], strict=True)
        dict.update(target.assigned if type(target) is Instance else target, pairs)

    def _add(self, items: list[Any]) -> None:
        set.update(self._stack[-1], _keys(items))


def _keys(keys: Any) -> Any:
    """Hashing a deep or much-shared tuple would overflow the stack, or never end."""
    for key in keys:
        if isinstance(key, tuple | frozenset):
            parts = [key]
            for part in parts:
                if isinstance(part, tuple | frozenset):
                    parts.extend(part)
                if len(parts) > _MAX_KEY_PARTS:
                    raise ValueError(f"a key is beyond the limit of {_MAX_KEY_PARTS} parts")
    return keys


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or "\n" in module + name:
        raise ValueError("a global's name is malformed")
    return Global(_PYTHON_2_MODULES.get(module, module), name)


# Protocols 2 to 5, without out-of-band buffers and the extension registry.
_ACTIONS: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.PROTO: lambda u: u._number(1),
    pickle.FRAME: lambda u: u._number(8),
    pickle.MARK: Unpickler._mark,
    pickle.POP: lambda u: u._stack.pop(),
    pickle.POP_MARK: Unpickler._since_mark,
    pickle.BINPUT: lambda u: u._put(u._number(1)),
    pickle.MEMOIZE: lambda u: u._put(len(u._memo)),
    pickle.APPEND: lambda u: u._append(u._pop(1)),
    pickle.APPENDS: lambda u: u._append(u._since_mark()),
    pickle.SETITEM: lambda u: u._assign(u._pop(2)),
    pickle.SETITEMS: lambda u: u._assign(u._since_mark()),
    pickle.ADDITEMS: lambda u: u._add(u._since_mark()),
    pickle.BUILD: Unpickler._build,
}
# These push what they return.
_VALUES: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.LONG_BINGET: lambda u: u._memo[u._number(4)],
    pickle.NONE: lambda u: None,
    pickle.NEWTRUE: lambda u: True,
    pickle.NEWFALSE: lambda u: False,
    pickle.BININT2: lambda u: u._number(2),
    pickle.BININT: lambda u: u._number(4, signed=True),
    pickle.LONG1: lambda u: u._number(u._number(1), signed=True),
    pickle.LONG4: lambda u: int.from_bytes(u._sized(4), "little", signed=True),
    pickle.BINFLOAT: lambda u: struct.unpack(">d", u._bytes(8))[0],
    pickle.SHORT_BINUNICODE: lambda u: u._text(1),
    pickle.BINUNICODE: lambda u: u._text(4),
    pickle.BINUNICODE8: lambda u: u._text(8),
    pickle.SHORT_BINSTRING: lambda u: u._sized(1).decode("latin-1"),
    pickle.BINSTRING: lambda u: u._sized(4).decode("latin-1"),
    pickle.SHORT_BINBYTES: lambda u: u._sized(1),
    pickle.BINBYTES: lambda u: u._blob(4),
    pickle.BINBYTES8: lambda u: u._blob(8),
    pickle.BYTEARRAY8: lambda u: Instance(Global("builtins", "bytearray"), (u._blob(8),)),
    pickle.EMPTY_TUPLE: lambda u: (),
    pickle.TUPLE1: lambda u: u._pop(1),
    pickle.TUPLE2: lambda u: u._pop(2),
    pickle.TUPLE3: lambda u: u._pop(3),
    pickle.TUPLE: lambda u: tuple(u._since_mark()),
    pickle.EMPTY_LIST: lambda u: [],
    pickle.EMPTY_DICT: lambda u: {},
    pickle.EMPTY_SET: lambda u: set(),
    pickle.FROZENSET: lambda u: frozenset(_keys(u._since_mark())),
    pickle.GLOBAL: lambda u: _global(u._line(), u._line()),
    pickle.STACK_GLOBAL: lambda u: _global(*u._pop(2)),
    pickle.REDUCE: Unpickler._call,
    pickle.NEWOBJ: Unpickler._new,
    pickle.NEWOBJ_EX: Unpickler._new_with_keywords,
    pickle.BINPERSID: lambda u: u.persistent(u._stack.pop()),
}
