"""The private parts of NNCF that quantization relies on. Each function has a test."""

from importlib import import_module
from typing import Any, NamedTuple

from torch import nn

from pyshard.private_api import NNCF_MODES, active_nncf_modes
from pyshard.training.private_api import running_backward


def is_recomputing_outside_nncf() -> bool:
    return running_backward() is not None and not active_nncf_modes()


class NncfCall(NamedTuple):
    function: Any
    # What NNCF 3 calls it.
    name: str
    # The modules that were running, the outermost first.
    modules: list[nn.Module]


def record_nncf_calls(model: nn.Module, inputs: tuple[Any, ...]) -> list[NncfCall]:
    """Run a float model as NNCF would, and record its calls. NNCF must be imported first."""
    modes = import_module(NNCF_MODES)
    calls = []

    class Recorder(modes.FunctionHookMode):  # type: ignore[name-defined, misc]
        def execute_post_hooks(self, output: Any, op_meta: Any) -> Any:
            calls.append(NncfCall(op_meta.func, op_meta.op_name, list(self.module_call_stack)))
            return output

    with Recorder(model, modes.HookStorage()):
        model.forward(*inputs)
    return calls
