"""Opens an ONNX or OpenVINO file on the CPU, to check or score it. Neither needs torch."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pyshard.models.libraries import require

# From a batch to all outputs.
Runner = Callable[[NDArray[Any]], list[NDArray[Any]]]

_FATAL_ONLY = 4
_METADATA = ("input", "settings")


class Graph(NamedTuple):
    # Never a closure: a traceback would hold that, and so the compiled model, even after its
    # variables were dropped.
    run: Runner
    input_name: str
    # None for a size that may be any.
    shape: list[int | None]
    dtype: str
    # What our export recorded, as JSON.
    metadata: dict[str, str]
    # Each operator with the names of its inputs and outputs, in the order of execution.
    nodes: list[tuple[str, Sequence[str], Sequence[str]]]


def _run_onnx(session: Any, batch: NDArray[Any]) -> Any:
    return session.run(None, {session.get_inputs()[0].name: batch})


def _load_onnx(path: Path) -> Graph:
    onnx, runtime = (require(name, "Running an ONNX file") for name in ("onnx", "onnxruntime"))
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # Its errors are raised as well as logged.
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    port, entries = session.get_inputs()[0], session.get_modelmeta().custom_metadata_map
    nodes = onnx.load(path, load_external_data=False).graph.node
    dtype = port.type.removeprefix("tensor(").removesuffix(")")
    return Graph(
        run=partial(_run_onnx, session),
        input_name=port.name,
        shape=[size if type(size) is int and size > 0 else None for size in port.shape],
        dtype="float32" if dtype == "float" else dtype,
        metadata={k: entries[f"pyshard.{k}"] for k in _METADATA if f"pyshard.{k}" in entries},
        nodes=[(node.op_type, node.input, node.output) for node in nodes],
    )


def _run_openvino(compiled: Any, batch: NDArray[Any]) -> Any:
    return list(compiled(batch).to_tuple())


@cache
def _core_of(process: int) -> Any:
    """Return the process's one Core. Two that ended out of order would crash the next signal."""
    core = require("openvino", "Running an OpenVINO model").Core()
    core.set_property({"ENABLE_MMAP": False})  # An export's next route may replace the file.
    return core


def _load_openvino(path: Path) -> Graph:
    core = _core_of(os.getpid())  # An inherited one has lost its threads.
    model = core.read_model(path)
    # Left to itself it computes in bfloat16 where it can, which hides errors and varies by machine.
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    port, keys = model.inputs[0], [key for key in _METADATA if model.has_rt_info(["pyshard", key])]
    return Graph(
        run=partial(_run_openvino, compiled),
        input_name=port.get_node().name,
        shape=[size.get_length() if size.is_static else None for size in port.partial_shape],
        dtype=port.element_type.to_dtype().name,
        metadata={key: model.get_rt_info(["pyshard", key]).astype(str) for key in keys},
        nodes=[
            (op.get_type_name(), [each.get_node().name for each in op.input_values()], [op.name])
            for op in model.get_ordered_ops()
        ],
    )


LOADERS = {".onnx": _load_onnx, ".xml": _load_openvino}


@contextmanager
def clearing_tracebacks() -> Iterator[None]:
    """Keep an error from holding a compiled model alive through its traceback's variables.

    OpenVINO's and ONNX Runtime's models own threads, so a forked worker that collects one hangs or
    aborts.
    """
    # One that the caller is handling joins the chain, and is not ours to change.
    seen = {id(sys.exc_info()[1])}
    try:
        yield
    except BaseException as error:
        chain: list[BaseException | None] = [error]
        while chain:
            link = chain.pop()
            if link is not None and id(link) not in seen:
                seen.add(id(link))
                traceback.clear_frames(link.__traceback__)
                chain += [link.__cause__, link.__context__]
                if isinstance(members := getattr(link, "exceptions", None), tuple):  # A group's.
                    chain += members
        raise
