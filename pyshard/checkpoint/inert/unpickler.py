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

    The other methods are the machine that the tables of opcodes drive.
    With `file`, which `stream` must then read, long byte strings stay in it as Payloads.
    """

    def __init__(self, stream: BinaryIO, size: int, file: SourceFile | None = None) -> None:
        self._stream = stream
        self._size = size
        self._file = file
        self.stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def reduce(self, call: Instance) -> Any:
        return call

    def persistent(self, identifier: Any) -> Any:
        return Persistent(identifier)

    def load(self) -> Any:
        """The next pickle in the stream. A malformed one raises ValueError or LookupError."""
        self.stack, self._marks, self.memo = [], [], {}
        read, memo, from_bytes = self._stream.read, self.memo, int.from_bytes
        for _ in range(MAX_NODES):
            code = read(1)
            # These three are half of a state dict's instructions, so they are spared the calls.
            if code == b"r":  # LONG_BINPUT
                memo[from_bytes(read(4), "little")] = self.stack[-1]
            elif code == b"K":  # BININT1
                self.stack.append(from_bytes(read(1)))
            elif code == b"h":  # BINGET
                self.stack.append(memo[from_bytes(read(1))])
            elif (make := _VALUES.get(code)) is not None:
                value = make(self)  # This may end a mark, and so change which list is the stack.
                self.stack.append(value)
            elif (action := _ACTIONS.get(code)) is not None:
                action(self)
            elif code == pickle.STOP:
                require_shallow(self.stack[-1])
                return self.stack[-1]
            else:
                raise ValueError(f"unsupported pickle opcode {code!r}" if code else "it ends early")
        raise ValueError(f"its pickle is beyond the limit of {MAX_NODES} instructions")

    def read_number(self, width: int, signed: bool = False) -> int:
        # A short read means the end of the stream, which the next opcode reports.
        return int.from_bytes(self._stream.read(width), "little", signed=signed)

    def read_sized(self, width: int) -> bytes:
        return self.read_bytes(self.read_number(width))

    def read_bytes(self, length: int) -> bytes:
        if length > self._size:
            raise ValueError("it ends early")
        return self._stream.read(length)

    def read_blob(self, width: int) -> bytes | Payload:
        length = self.read_number(width)
        if self._file is None:
            return self.read_bytes(length)
        payload = Payload(self._file, self._stream.tell(), length)
        self._stream.seek(length, 1)
        return payload

    def read_text(self, width: int) -> str:
        return self.read_sized(width).decode("utf-8", "surrogatepass")

    def read_line(self) -> str:
        return self._stream.readline(1024).decode().removesuffix("\n")

    def pop(self, count: int) -> tuple[Any, ...]:
        items = tuple(self.stack[-count:])
        if len(items) < count:
            raise ValueError("its stack runs out")
        del self.stack[-count:]
        return items

    def mark(self) -> None:
        self._marks.append(self.stack)
        self.stack = []

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marks.pop()
        return items

    def put(self, key: int) -> None:
        self.memo[key] = self.stack[-1]

    def call(self) -> Any:
        call = Instance(*self.pop(2))
        if type(call.callable) is Global and call.callable == ORDERED_DICT and call.args == ():
            return StateDict()
        return self.reduce(call)

    def new(self) -> Instance:
        kind, args = self.pop(2)
        return Instance(kind, args, "new")

    def new_with_keywords(self) -> Instance:
        kind, args, keywords = self.pop(3)
        return Instance(kind, (args, keywords), "new_ex")

    def build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is StateDict:
            target.attributes = state
        elif type(target) is Instance:
            target.state = state
        else:
            raise ValueError(f"it sets the state of a {type(target).__name__}")

    def append(self, items: Any) -> None:
        target = self.stack[-1]
        list.extend(target.appended if type(target) is Instance else target, items)

    def assign(self, items: Any) -> None:
        target = self.stack[-1]
        pairs = zip(_keys(items[::2]), items[1::2], strict=True)
        dict.update(target.assigned if type(target) is Instance else target, pairs)

    def add(self, items: list[Any]) -> None:
        set.update(self.stack[-1], _keys(items))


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
    pickle.PROTO: lambda u: u.read_number(1),
    pickle.FRAME: lambda u: u.read_number(8),
    pickle.MARK: Unpickler.mark,
    pickle.POP: lambda u: u.stack.pop(),
    pickle.POP_MARK: Unpickler.since_mark,
    pickle.BINPUT: lambda u: u.put(u.read_number(1)),
    pickle.MEMOIZE: lambda u: u.put(len(u.memo)),
    pickle.APPEND: lambda u: u.append(u.pop(1)),
    pickle.APPENDS: lambda u: u.append(u.since_mark()),
    pickle.SETITEM: lambda u: u.assign(u.pop(2)),
    pickle.SETITEMS: lambda u: u.assign(u.since_mark()),
    pickle.ADDITEMS: lambda u: u.add(u.since_mark()),
    pickle.BUILD: Unpickler.build,
}
# These push what they return.
_VALUES: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.LONG_BINGET: lambda u: u.memo[u.read_number(4)],
    pickle.NONE: lambda u: None,
    pickle.NEWTRUE: lambda u: True,
    pickle.NEWFALSE: lambda u: False,
    pickle.BININT2: lambda u: u.read_number(2),
    pickle.BININT: lambda u: u.read_number(4, signed=True),
    pickle.LONG1: lambda u: u.read_number(u.read_number(1), signed=True),
    pickle.LONG4: lambda u: int.from_bytes(u.read_sized(4), "little", signed=True),
    pickle.BINFLOAT: lambda u: struct.unpack(">d", u.read_bytes(8))[0],
    pickle.SHORT_BINUNICODE: lambda u: u.read_text(1),
    pickle.BINUNICODE: lambda u: u.read_text(4),
    pickle.BINUNICODE8: lambda u: u.read_text(8),
    pickle.SHORT_BINSTRING: lambda u: u.read_sized(1).decode("latin-1"),
    pickle.BINSTRING: lambda u: u.read_sized(4).decode("latin-1"),
    pickle.SHORT_BINBYTES: lambda u: u.read_sized(1),
    pickle.BINBYTES: lambda u: u.read_blob(4),
    pickle.BINBYTES8: lambda u: u.read_blob(8),
    pickle.BYTEARRAY8: lambda u: Instance(Global("builtins", "bytearray"), (u.read_blob(8),)),
    pickle.EMPTY_TUPLE: lambda u: (),
    pickle.TUPLE1: lambda u: u.pop(1),
    pickle.TUPLE2: lambda u: u.pop(2),
    pickle.TUPLE3: lambda u: u.pop(3),
    pickle.TUPLE: lambda u: tuple(u.since_mark()),
    pickle.EMPTY_LIST: lambda u: [],
    pickle.EMPTY_DICT: lambda u: {},
    pickle.EMPTY_SET: lambda u: set(),
    pickle.FROZENSET: lambda u: frozenset(_keys(u.since_mark())),
    pickle.GLOBAL: lambda u: _global(u.read_line(), u.read_line()),
    pickle.STACK_GLOBAL: lambda u: _global(*u.pop(2)),
    pickle.REDUCE: Unpickler.call,
    pickle.NEWOBJ: Unpickler.new,
    pickle.NEWOBJ_EX: Unpickler.new_with_keywords,
    pickle.BINPERSID: lambda u: u.persistent(u.stack.pop()),
}
