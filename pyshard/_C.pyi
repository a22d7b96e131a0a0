"""The native extension. It is private: the Python layer validates arguments before calling it."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from numpy.typing import ArrayLike, NDArray

from pyshard.partition import Segment

class View:
    """An array of any framework, with the given axis moved to the front."""

    @staticmethod
    def of_numpy(array: NDArray[Any], axis: int) -> View: ...
    @staticmethod
    def of_dlpack(capsule: object, axis: int, managed_device: int = -2) -> View:
        """Managed memory counts as `managed_device`'s, since a capsule need not name its GPU."""
    @staticmethod
    def of_torch(capsule: object, storage: object, axis: int, /) -> View:
        """A torch tensor's capsule, checked against the tensor's untyped storage."""
    @staticmethod
    def unreachable(
        address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int, axis: int
    ) -> View:
        """The layout of memory that no kernel can use, for checks. Strides are in bytes."""
    @property
    def shape(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...
    @property
    def device(self) -> int:
        """A CUDA ordinal, -1 for the host, or -2 for memory that no kernel can use."""
    @property
    def writable(self) -> bool: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
    def advise_huge_pages(self) -> None: ...

class Queue:
    """Where work runs: on a CUDA device's stream, or on the host's threads, by default all."""

    def __init__(
        self, device: int = -1, stream: int = 0, threads: int | None = None, openmp: bool = False
    ) -> None:
        """With `openmp`, ops run on the framework's own threads, which are that many."""

def move(
    sources: Sequence[View], targets: Sequence[View], segments: Sequence[Segment], queue: Queue
) -> None:
    """Copy each segment, converting to the targets' dtype."""

def gather(source: View, index: View, target: View, queue: Queue) -> None:
    """target[i] = source[index[i]], converting to the target's dtype."""

class Rule(Enum):
    PLAIN_SGD = 0
    MOMENTUM_SGD = 1
    ADAMW = 2
    AMSGRAD = 3

CHUNK: int
CLASS_BASE: int

def run_op(op: Any, to_dlpack: Callable[[Any], object], is_torch: bool, queue: Queue, /) -> None:
    """Run one of the ops of `pyshard.head.ops`, whose arrays `to_dlpack` exports."""

def read_spans(fd: int, offsets: ArrayLike, buffer: NDArray[Any]) -> bool:
    """Fill equal parts of the buffer from these file offsets. False if the file ends too soon."""

def write_spans(fd: int, offsets: ArrayLike, buffer: NDArray[Any]) -> None: ...
def start_writeback(fd: int, offset: int, length: int, /) -> None: ...
def backends() -> list[str]:
    """The SIMD levels that this processor has, the default first."""

def backend() -> str: ...
def set_backend(name: str, /) -> None: ...
def thread_limit() -> int: ...
def cuda_version() -> int:
    """The toolkit's version, such as 13000, or 0 in a build without nvcc."""

def cuda_architectures() -> list[int]: ...
def why_no_cuda() -> str: ...
def uses_nvrtc() -> bool:
    """Whether each kernel is compiled when it is first launched."""

def load_nvrtc(path: str, /) -> int:
    """Give an NVRTC build its compiler, before any kernel is needed. Returns NVRTC's version."""

def load_all_kernels(device: int, /) -> list[tuple[str, int]]:
    """Compile and load every kernel with NVRTC. Returns their names and argument sizes."""

def cuda_devices() -> list[str]:
    """Return the GPUs' names. Raises RuntimeError with CUDA's error if no driver fits the build."""

def probe(device: int, /) -> None:
    """Raises RuntimeError, with CUDA's error, if the kernels cannot run on the device."""
