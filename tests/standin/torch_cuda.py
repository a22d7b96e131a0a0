"""The functions of `torch.cuda` that the CPU build lacks."""

import itertools
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.standin import library

DEVICES = 2
MEMORY = 4 << 30
_handles = itertools.count(0x100, 0x100)


@dataclass(frozen=True)
class Stream:
    """Only a handle, so that a test can see which stream a kernel was given."""

    cuda_stream: int = field(default_factory=lambda: next(_handles))

    def synchronize(self):
        pass

    def wait_stream(self, other):
        pass


_streams = [Stream(0) for _ in range(DEVICES)]
# Random numbers on the stand-in come from the CPU's generator. These are only stored and fetched.
_generators = [torch.full([16], index, dtype=torch.uint8) for index in range(DEVICES)]


def _current_device():
    return library().standin_current_device()


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _current_device() if index is None else index


def _exchange_device(index):
    previous = _current_device()
    if index >= 0:
        library().standin_set_device(index)
    return previous


@contextmanager
def _stream(stream):
    index = _current_device()
    previous, _streams[index] = _streams[index], stream
    try:
        yield
    finally:
        _streams[index] = previous


class CUDAGraph:
    """Only the one that was captured last can be replayed."""

    def replay(self):
        library().standin_replay()


_captures = []


@contextmanager
def _graph(graph):
    library().standin_begin_capture()
    _captures.append(graph)
    try:
        yield
    finally:
        _captures.pop()
        library().standin_end_capture()


class Event:
    """Work is over when its call returns, so this notes the host's time."""

    def __init__(self, enable_timing=False):
        self._time = None

    def record(self):
        self._time = time.perf_counter()

    def query(self):
        return False  # As if the device were still behind the host.

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000


def _set_rng_state(state, device=None):
    _generators[_index(device)] = state.clone()


def _manual_seed(seed, device=None):
    words = seed.to_bytes(16, "little", signed=True)
    _generators[_index(device)] = torch.tensor(list(words), dtype=torch.uint8)


def _manual_seed_all(seed):
    for index in range(DEVICES):
        _manual_seed(seed, index)


def _do_nothing(*args, **options):
    pass


def _deepcopy(tensor, memo, on_host=torch.Tensor.__deepcopy__):
    """torch's CPU build cannot make the bare storage that its own copy starts from."""
    if not tensor.is_cuda:
        return on_host(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def patch():
    replacements = {
        "CUDAGraph": CUDAGraph,
        "Event": Event,
        "Stream": Stream,
        "_exchange_device": _exchange_device,
        "_lazy_init": _do_nothing,
        "_maybe_exchange_device": _exchange_device,
        "_sleep": _do_nothing,
        "current_device": _current_device,
        "current_stream": lambda device=None: _streams[_index(device)],
        "device_count": lambda: DEVICES,
        "empty_cache": _do_nothing,
        "get_device_name": lambda device=None: "stand-in",
        "get_rng_state": lambda device=None: _generators[_index(device)].clone(),
        "graph": _graph,
        "is_available": lambda: True,
        "is_bf16_supported": lambda *args, **options: True,
        "is_current_stream_capturing": lambda: bool(_captures),
        "is_initialized": lambda: True,
        "manual_seed": _manual_seed,
        "manual_seed_all": _manual_seed_all,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "set_device": lambda device: _exchange_device(_index(device)),
        "set_rng_state": _set_rng_state,
        "stream": _stream,
        "synchronize": _do_nothing,
    }
    vars(torch.cuda).update(replacements)
    torch.Tensor.__deepcopy__ = _deepcopy
    torch.optim.Optimizer._accelerator_graph_capture_health_check = _do_nothing
