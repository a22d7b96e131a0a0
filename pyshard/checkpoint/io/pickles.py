"""Reads a pickle into an inert tree, and writes such a tree as a pickle.

Python's unpickler will not do, even with `find_class` overridden: it loads every byte string whole,
and a few bytes can make it allocate gigabytes or overflow the C stack.
"""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

from pyshard.checkpoint.io.arrays import bytes_of
from pyshard.checkpoint.io.source import (
    MAX_COLLECTIONS,
    MAX_HEADER_BYTES,
    MAX_INTEGER_BYTES,
    MAX_NODES,
    LimitError,
    Payload,
    SourceFile,
)
from pyshard.checkpoint.io.tree import (
    Global,
    Instance,
    Persistent,
    StateDict,
    as_global,
    require_shallow,
)
from pyshard.errors import ArgumentTypeError

ORDERED_DICT = Global("collections", "OrderedDict")
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MAX_KEY_PARTS = 64
_MAX_NAME_BYTES = 1024
_LONG_TEXT_BYTES = 1024
TOO_LONG = f"its pickle is beyond the limit of {MAX_HEADER_BYTES >> 20} MiB"

LATIN_1 = Global("_codecs", "encode")
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_CALLS = {"reduce": pickle.REDUCE, "new": pickle.NEWOBJ, "new_ex": pickle.NEWOBJ_EX}


@dataclass(frozen=True, eq=False)
class LongText:
    """A string that is still in its file. In protocol 2 it may be an array, of any size."""

    payload: Payload
    encoding: str

    def load(self) -> str:
        return str(bytes_of(self.payload).load().data, self.encoding, "surrogatepass")


class Unpickler:
    """Reads a pickle. Subclasses recognise their own arrays in `reduce` and `persistent`.

    The other methods are the machine that the tables of opcodes drive.
    With `file`, which `stream` must then read, long strings stay in it, as Payload or LongText.
    """

    def __init__(self, stream: BinaryIO, size: int, file: SourceFile | None = None) -> None:
        self._stream = stream
        self._size = size
        self._file = file
        self._bytes_read = 0
        self._collections = 0
        self.stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def reduce(self, call: Instance) -> Any:
        return call

    def persistent(self, identifier: Any) -> Any:
        return Persistent(identifier)

    def load(self) -> Any:
        """Read the next pickle. A malformed one raises ValueError or LookupError."""
        self.stack, self._marks, self.memo = [], [], {}
        read, memo, from_bytes = self._stream.read, self.memo, int.from_bytes
        for _ in range(MAX_NODES):
            code = read(1)
            # These three are half of a state dict's instructions, so they are spared the calls.
            if code == b"r":  # LONG_BINPUT
                memo[from_bytes(read(4), "little")] = self.stack[-1]
            elif code == b"K":  # BININT1
                self.stack.append(from_bytes(read(1), "little"))
            elif code == b"h":  # BINGET
                self.stack.append(memo[from_bytes(read(1), "little")])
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
        raise LimitError(f"its pickle is beyond the limit of {MAX_NODES} instructions")

    def read_number(self, width: int, signed: bool = False) -> int:
        # A short read means the end of the stream, which the next opcode reports.
        return int.from_bytes(self._stream.read(width), "little", signed=signed)

    def read_sized(self, width: int) -> bytes:
        return self.read_bytes(self.read_number(width))

    def read_bytes(self, length: int) -> bytes:
        if length > self._size:
            raise ValueError("it ends early")
        self._bytes_read += length
        if self._bytes_read > MAX_HEADER_BYTES:
            raise LimitError(TOO_LONG)
        return self._stream.read(length)

    def read_integer(self, width: int) -> int:
        length = self.read_number(width)
        if length > MAX_INTEGER_BYTES:
            raise LimitError(f"an integer is beyond the limit of {MAX_INTEGER_BYTES} bytes")
        return int.from_bytes(self.read_bytes(length), "little", signed=True)

    def counted(self, collection: Any) -> Any:
        """Count a new collection against the limit: one byte of pickle can take 216 in memory."""
        self._collections += 1
        if self._collections > MAX_COLLECTIONS:
            raise LimitError(f"it is beyond the limit of {MAX_COLLECTIONS} lists, dicts and sets")
        return collection

    def read_blob(self, width: int) -> bytes | Payload:
        length = self.read_number(width)
        if self._file is None:
            return self.read_bytes(length)
        return self._skip(self._file, length)

    def _skip(self, file: SourceFile, length: int) -> Payload:
        payload = Payload(file, self._stream.tell(), length)
        self._stream.seek(length, 1)
        return payload

    def read_text(self, width: int, encoding: str = "utf-8") -> str | LongText:
        length = self.read_number(width)
        if length > _LONG_TEXT_BYTES and self._file is not None:
            return LongText(self._skip(self._file, length), encoding)
        return self.read_bytes(length).decode(encoding, "surrogatepass")

    def read_line(self) -> str:
        line = self._stream.readline(_MAX_NAME_BYTES + 1).removesuffix(b"\n")
        if len(line) > _MAX_NAME_BYTES:
            raise LimitError(f"a global's name is beyond the limit of {_MAX_NAME_BYTES} bytes")
        return line.decode()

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
        pairs = zip(_checked_keys(items[::2]), items[1::2], strict=True)
        dict.update(target.assigned if type(target) is Instance else target, pairs)

    def add(self, items: list[Any]) -> None:
        set.update(self.stack[-1], _checked_keys(items))


def _checked_keys(keys: Any) -> Any:
    """Refuse deep or much-shared tuples, whose hashing would overflow the stack or never end."""
    for key in keys:
        if isinstance(key, tuple | frozenset):
            parts = [key]
            for part in parts:
                if isinstance(part, tuple | frozenset):
                    parts.extend(part)
                if len(parts) > _MAX_KEY_PARTS:
                    raise LimitError(f"a key is beyond the limit of {_MAX_KEY_PARTS} parts")
    return keys


def _global(module: Any, name: Any) -> Global:
    found = as_global(module, name)
    return Global(_PYTHON_2_MODULES.get(module, module), found.name)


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
    pickle.LONG1: lambda u: u.read_integer(1),
    pickle.LONG4: lambda u: u.read_integer(4),
    pickle.BINFLOAT: lambda u: struct.unpack(">d", u.read_bytes(8))[0],
    pickle.SHORT_BINUNICODE: lambda u: u.read_text(1),
    pickle.BINUNICODE: lambda u: u.read_text(4),
    pickle.BINUNICODE8: lambda u: u.read_text(8),
    pickle.SHORT_BINSTRING: lambda u: u.read_text(1, "latin-1"),
    pickle.BINSTRING: lambda u: u.read_text(4, "latin-1"),
    pickle.SHORT_BINBYTES: lambda u: u.read_sized(1),
    pickle.BINBYTES: lambda u: u.read_blob(4),
    pickle.BINBYTES8: lambda u: u.read_blob(8),
    pickle.BYTEARRAY8: lambda u: Instance(Global("builtins", "bytearray"), (u.read_blob(8),)),
    pickle.EMPTY_TUPLE: lambda u: (),
    pickle.TUPLE1: lambda u: u.pop(1),
    pickle.TUPLE2: lambda u: u.pop(2),
    pickle.TUPLE3: lambda u: u.pop(3),
    pickle.TUPLE: lambda u: tuple(u.since_mark()),
    pickle.EMPTY_LIST: lambda u: u.counted([]),
    pickle.EMPTY_DICT: lambda u: u.counted({}),
    pickle.EMPTY_SET: lambda u: u.counted(set()),
    pickle.FROZENSET: lambda u: u.counted(frozenset(_checked_keys(u.since_mark()))),
    pickle.GLOBAL: lambda u: _global(u.read_line(), u.read_line()),
    pickle.STACK_GLOBAL: lambda u: _global(*u.pop(2)),
    pickle.REDUCE: Unpickler.call,
    pickle.NEWOBJ: Unpickler.new,
    pickle.NEWOBJ_EX: Unpickler.new_with_keywords,
    pickle.BINPERSID: lambda u: u.persistent(u.stack.pop()),
}


class Pickler:
    """Writes only opcodes that `weights_only=True` accepts. Subclasses add `save_other`."""

    def __init__(self, write: Callable[[bytes], object], protocol: int) -> None:
        self.write = write
        self._protocol = protocol
        # Holds each node too, so that its id cannot be reused.
        self._memo: dict[Any, tuple[bytes, Any]] = {}
        self._slots = 0

    def dump(self, tree: Any) -> None:
        self.write(pickle.PROTO + bytes([self._protocol]))
        self.save(tree)
        self.write(pickle.STOP)

    def save_other(self, node: Any) -> None:
        raise ArgumentTypeError(f"A {type(node).__name__} cannot be stored in this format.")

    def save(self, node: Any) -> None:
        kind = type(node)
        if node is None or kind is bool:
            self.write(_CONSTANTS[node])
        elif kind is int:
            self._save_int(node)
        elif kind is float:
            self.write(pickle.BINFLOAT + struct.pack(">d", node))
        elif (known := self._memo.get(_memo_key(node))) is not None:
            self.write(pickle.LONG_BINGET + known[0])
        elif kind is list:
            self._begin(pickle.EMPTY_LIST, node)
            self._save_contents(node, {}, None)
        elif kind is dict:
            self._begin(pickle.EMPTY_DICT, node)
            self._save_contents([], node, None)
        elif kind is StateDict:
            self.save(ORDERED_DICT)
            self._begin(pickle.EMPTY_TUPLE + pickle.REDUCE, node)
            self._save_contents([], node, node.attributes)
        elif kind is Instance:
            self.save(node.callable)
            if node.opcode == "new_ex":
                positional, keywords = node.args
                self.save(positional)
                self.save(keywords)
            else:
                self.save(node.args)
            self._begin(_CALLS[node.opcode], node)
            self._save_contents(node.appended, node.assigned, node.state)
        else:
            self._save_immutable(node)
            self._begin(b"", node)

    def _begin(self, opcodes: bytes, node: Any) -> None:
        slot = struct.pack("<I", self._slots)
        self._slots += 1
        self._memo[_memo_key(node)] = slot, node
        self.write(opcodes + pickle.LONG_BINPUT + slot)

    def _save_group(self, items: Any, opcode: bytes) -> None:
        self.write(pickle.MARK)
        for item in items:
            self.save(item)
        self.write(opcode)

    def _save_contents(self, appended: list[Any], assigned: dict[Any, Any], state: Any) -> None:
        if appended:
            self._save_group(appended, pickle.APPENDS)
        if assigned:
            self._save_group(chain.from_iterable(assigned.items()), pickle.SETITEMS)
        if state is not None:
            self.save(state)
            self.write(pickle.BUILD)

    def _save_int(self, number: int) -> None:
        if -(2**31) <= number < 2**31:
            self.write(pickle.BININT + struct.pack("<i", number))
        else:
            self.write(pickle.dumps(number, 2)[2:-1])  # Without its PROTO and STOP.

    def _save_immutable(self, node: Any) -> None:
        kind = type(node)
        if kind is str:
            text = node.encode("utf-8", "surrogatepass")
            self.write(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
        elif kind is Global:
            self.write(pickle.GLOBAL + f"{node.module}\n{node.name}\n".encode())
        elif kind is tuple:
            self._save_group(node, pickle.TUPLE)
        elif kind in (set, frozenset):
            self.save(Instance(Global("builtins", kind.__name__), (list(node),)))
        elif kind is Persistent:
            self.save(node.id)
            self.write(pickle.BINPERSID)
        elif kind is Payload:
            self.save(bytes_of(node).load().tobytes())
        elif kind is bytes and self._protocol < 3:
            self.save(Instance(LATIN_1, (node.decode("latin-1"), "latin1")))
        elif kind is bytes:
            self.write(bytes_opcode(len(node)) + node)
        else:
            self.save_other(node)


def _memo_key(node: Any) -> Any:
    return node if type(node) in (str, Global) else id(node)


def bytes_opcode(length: int) -> bytes:
    if length < 2**32:
        return pickle.BINBYTES + struct.pack("<I", length)
    return pickle.BINBYTES8 + struct.pack("<Q", length)
