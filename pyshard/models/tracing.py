"""Switching NNCF's tracing off and on inside a quantized model's forward pass.

NNCF 3 traces with a torch function mode that exists only while the wrapped model's `forward`
runs. So these work from inside that call, and change nothing when put around it.
"""

from contextlib import AbstractContextManager

from pyshard import private_api


def no_nncf_trace() -> AbstractContextManager[None]:
    """Hide the operations in the block from NNCF: they get no quantizers, and run in float."""
    return private_api.nncf_tracing(enabled=False)


def nncf_trace() -> AbstractContextManager[None]:
    """Show the operations in the block to NNCF again, from inside `no_nncf_trace`."""
    return private_api.nncf_tracing(enabled=True)


def is_in_nncf_tracing() -> bool:
    """Whether NNCF sees the operations that run now, as it does in every quantized forward."""
    return private_api.is_nncf_tracing()
