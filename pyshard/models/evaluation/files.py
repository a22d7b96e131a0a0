"""Makes an Embedder of an ONNX or OpenVINO file, without torch."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pyshard.errors import ModelError, model_errors, storage_errors
from pyshard.models import inputs
from pyshard.models.evaluation.embedder import Embedder
from pyshard.models.inputs import RAW_PIXELS, USUAL_SIDES, Fields, ImageInput
from pyshard.models.runtimes import LOADERS, Graph

# Operators of ONNX and OpenVINO that rearrange or resample pixels, and keep their range.
_KEEP_RANGE = """
    Identity Cast CastLike Convert ConvertLike Transpose Reshape Flatten Squeeze Unsqueeze Expand
    Broadcast Tile Gather Slice StridedSlice Split VariadicSplit Concat Reverse ReverseSequence Pad
    Resize Upsample Interpolate SpaceToDepth AveragePool AvgPool GlobalAveragePool MaxPool Dropout
    QuantizeLinear DequantizeLinear DynamicQuantizeLinear FakeQuantize Result
"""
# A network's first layer, and what reads no pixel.
_END_PREPROCESSING = """
    Conv ConvInteger QLinearConv FusedConv Convolution GroupConvolution Gemm MatMul Shape ShapeOf
"""


def _arithmetic_on_input(graph: Graph) -> str | None:
    """Find an operator that may change the pixels' range before the network's first layer."""
    pixels = {graph.input_name}
    for operator, sources, results in graph.nodes:
        if not pixels.isdisjoint(sources) and operator not in _END_PREPROCESSING.split():
            if operator not in _KEEP_RANGE.split():
                return operator
            pixels.update(results)
    return None


def _recorded(metadata: dict[str, str], path: Path) -> Fields:
    with model_errors(f"{path} has a damaged record of its input"):
        if "input" in metadata:
            record = json.loads(metadata["input"])
            assumed = record.pop("assumed")
            fields = inputs.read_record(record, str(path))
            return {name: value for name, value in fields.items() if name not in assumed}
        # An export from an earlier release says only whether it normalises.
        settings = json.loads(metadata.get("settings", "{}"))
        return dict(RAW_PIXELS) if settings.get("mean") or settings.get("scale") else {}


def _input_of(graph: Graph, path: Path, options: Fields) -> ImageInput:
    if len(graph.shape) != 4:
        raise ModelError(f"{path} takes shape {graph.shape}, and not a batch of images.")
    _, channels, *sides = graph.shape
    fixed: Fields = {"layout": "nchw", "dtype": graph.dtype}
    if channels not in (1, 3) and sides[-1] in (1, 3):
        _, *sides, channels = graph.shape
        fixed["layout"] = "nhwc"
    if graph.dtype == "uint8":
        fixed |= RAW_PIXELS
    doubts = {}
    if channels and all(sides):
        fixed["size"] = (channels, *sides)
    elif any(side not in (None, *USUAL_SIDES) for side in sides):
        doubts["size"] = f"takes shape {graph.shape}, which does not fix the images' size"
    if not graph.metadata and (operator := _arithmetic_on_input(graph)):
        doubts["mean"] = doubts["scale"] = (
            f"applies {operator} to its input, so it may normalise the pixels itself, and then "
            "needs mean 0 and scale 1"
        )
    recorded = _recorded(graph.metadata, path) | fixed
    usual = {"size": (channels or 3, *USUAL_SIDES)}
    known = inputs.decide(str(path), options, recorded=recorded, declared=usual, doubts=doubts)
    return ImageInput(**known)


def _run(graph: Graph, problem: str, batch: NDArray[Any]) -> NDArray[Any]:
    with model_errors(problem):
        return graph.run(batch)[0]


def embedder(path: Path, batch_size: int, options: Fields) -> Embedder:
    with storage_errors("read", path):
        path.stat()
    with model_errors(f"{path} cannot be loaded"):
        graph = LOADERS[path.suffix.lower()](path)
    input = _input_of(graph, path, options)
    return Embedder(
        run=partial(_run, graph, f"{path} fails on images of size {input.size} (--input-size)"),
        input=input,
        batch_size=graph.shape[0] or batch_size,
        is_batch_fixed=graph.shape[0] is not None,
    )
