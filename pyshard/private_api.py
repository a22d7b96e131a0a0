"""The private parts of Python and of other libraries that framework-free code relies on.

training/, paddle/ and models/quantization/ each have such a module too. Every function in them has
a test that fails when the library changes.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

# The child in which torch.compile keeps a module, and the one in which NNCF keeps its quantizers.
COMPILED_CHILD = "_orig_mod"
NNCF_HOOKS = "__nncf_hooks"
NNCF_MODES = "nncf.torch.function_hook.hook_executor_mode"


def callers() -> Iterator[tuple[str, FrameType]]:
    """Yield each frame of the call stack with its module's name, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def before_thread_pools_close(call: Callable[[], None]) -> None:
    """Register a call at exit. `atexit` is too late, since it waits for all threads first."""
    import concurrent.futures.thread  # noqa: F401 (the last to register is called first)
    import threading

    threading._register_atexit(call)  # type: ignore[attr-defined]


# Paddle, for resharding. The head's part is in paddle/private_api.py.


def mark_paddle_tensor_written(tensor: Any) -> None:
    """Tell autograd of a change that native code made to the tensor."""
    tensor._bump_inplace_version()


def paddle_place_guard(paddle: Any, place: Any) -> Any:
    """Return a context manager in which Paddle's operators run on that place."""
    return paddle.base.framework._dygraph_place_guard(place)


def active_nncf_modes() -> list[Any]:
    """Return the function modes of the quantized forward passes that are under way."""
    if NNCF_MODES not in sys.modules:
        return []
    stack = sys.modules["torch"].overrides._get_current_function_mode_stack()
    return [mode for mode in stack if isinstance(mode, sys.modules[NNCF_MODES].FunctionHookMode)]


def is_nncf_tracing() -> bool:
    return any(mode.enabled for mode in active_nncf_modes())


def nncf_tracing(*, enabled: bool) -> AbstractContextManager[None]:
    return _nncf_switched(enabled) if NNCF_MODES in sys.modules else nullcontext()


@contextmanager
def _nncf_switched(enabled: bool) -> Iterator[None]:
    # NNCF's own context manager leaves the mode off after an exception.
    before = [(mode, mode.enabled) for mode in active_nncf_modes()]
    for mode, _ in before:
        mode.enabled = enabled
    try:
        yield
    finally:
        for mode, was_enabled in before:
            mode.enabled = was_enabled
