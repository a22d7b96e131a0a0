"""Opens an exported file on the CPU, for checking it or scoring it. Neither needs torch."""

from pathlib import Path
from typing import Any

_FATAL_ONLY = 4


def onnx_session(onnxruntime: Any, path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # Its errors are raised as well as logged.
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def openvino_model(openvino: Any, path: Path) -> tuple[Any, Any]:
    """As it was read, and compiled."""
    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})  # An export's next route may replace the file.
    model = core.read_model(path)
    # Left to itself it computes in bfloat16 where it can, which hides errors and varies by machine.
    return model, core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
