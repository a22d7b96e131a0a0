"""What the head needs of a framework, and the native way to run its passes."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from pyshard import _C
from pyshard.head.arrays import Arrays
from pyshard.head.passes import Array
from pyshard.resharding.frameworks import Framework

Side = Literal["left", "right"] | None


class Backend(Arrays, Protocol):
    """A framework on one device. Dtypes go by name, such as "float32"."""

    @property
    def is_host(self) -> bool: ...

    def empty(self, shape: Sequence[int], dtype: str) -> Array: ...

    def zeros(self, shape: Sequence[int], dtype: str) -> Array: ...

    def multiply(self, left: Array, right: Array, out: Array, transposed: Side = None) -> None:
        """A matrix product in the framework's BLAS, with at most one operand transposed."""

    def run(self, work: Any) -> None:
        """One of the records of `passes`."""


def run_natively(work: Any, framework: Framework, array_type: type, queue: _C.Queue) -> None:
    fields = {}
    for name in work.__slots__:
        value = getattr(work, name)
        fields[name] = framework.view(value, 0, name) if isinstance(value, array_type) else value
    _C.run_pass(type(work).__name__, fields, queue)
