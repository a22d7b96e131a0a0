"""Writes an inert tree as a pickle, with only the opcodes that `weights_only=True` accepts."""

import pickle
import struct
from collections.abc import Callable
from itertools import chain
from typing import Any

from pyshard.checkpoint.inert.tree import Global, Instance, Persistent, StateDict
from pyshard.checkpoint.inert.unpickler import ORDERED_DICT
from pyshard.checkpoint.streaming.source import Payload
from pyshard.checkpoint.streaming.stored import bytes_of
from pyshard.errors import ArgumentTypeError

LATIN_1 = Global("_codecs", "encode")
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_CALLS = {"reduce": pickle.REDUCE, "new": pickle.NEWOBJ, "new_ex": pickle.NEWOBJ_EX}


class Pickler:
    """Subclasses write their container's arrays in `save_other`."""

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
        elif (known := self._memo.get(_key(node))) is not None:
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
        self._memo[_key(node)] = slot, node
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


def _key(node: Any) -> Any:
    return node if type(node) in (str, Global) else id(node)


def bytes_opcode(length: int) -> bytes:
    if length < 2**32:
        return pickle.BINBYTES + struct.pack("<I", length)
    return pickle.BINBYTES8 + struct.pack("<Q", length)
