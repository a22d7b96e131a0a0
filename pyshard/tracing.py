"""Switching NNCF's tracing off and on inside a quantized model's forward pass.

NNCF 3 traces with a torch function mode that exists only while the wrapped model's `forward`
runs. So these work from inside that call, and change nothing when put around it.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_MODE_MODULE = "nncf.torch.function_hook.hook_executor_mode"


def no_nncf_trace() -> AbstractContextManager[None]:
    """Hide the operations in the block from NNCF: they get no quantizers, and run in float."""
    return _switched(False) if _MODE_MODULE in sys.modules else nullcontext()


def nncf_trace() -> AbstractContextManager[None]:
    """Show the operations in the block to NNCF again, from inside `no_nncf_trace`."""
    return _switched(True) if _MODE_MODULE in sys.modules else nullcontext()


def is_in_nncf_tracing() -> bool:
    """Whether NNCF sees the operations that run now, as it does in every quantized forward."""
    return any(mode.enabled for mode in _modes())


def _modes() -> list[Any]:
    module = sys.modules.get(_MODE_MODULE)
    if module is None:
        return []
    stack = sys.modules["torch"].overrides._get_current_function_mode_stack()
    return [mode for mode in stack if isinstance(mode, module.FunctionHookMode)]


@contextmanager
def _switched(enabled: bool) -> Iterator[None]:
    # NNCF's own context manager leaves the mode off after an exception.
    before = [(mode, mode.enabled) for mode in _modes()]
    for mode, _ in before:
        mode.enabled = enabled
    try:
        yield
    finally:
        for mode, was_enabled in before:
            mode.enabled = was_enabled
