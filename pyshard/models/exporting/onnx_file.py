"""Writes ONNX files, in standard operators only."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError, ModelError, integer, listed
from pyshard.models.exporting.preprocessing import Preprocessing
from pyshard.models.exporting.traced import INPUT_NAME, ExportFormat, Metadata, TracedModel
from pyshard.models.libraries import require

# The two names of the domain of standard operators.
_STANDARD = ("", "ai.onnx")
_OLDEST_OPSET = 11
_PER_CHANNEL_OPSET = 13
# torch's newer exporter writes this opset or a later one, whatever it is asked for.
_DYNAMO_OPSET = 18
_NEWEST_TORCHSCRIPT_OPSET = 20


class OnnxFile(ExportFormat):
    name = "onnx"

    def __init__(self, opset: int | None = None) -> None:
        self._onnx = require("onnx", "Export to ONNX")
        require("onnxruntime", "Checking an ONNX export")
        self._opset = None if opset is None else integer(opset, "opset (--opset)")
        newest = self._onnx.defs.onnx_opset_version()
        if self._opset is not None and not _OLDEST_OPSET <= self._opset <= newest:
            raise ArgumentError(
                f"opset (--opset) must be from {_OLDEST_OPSET} to the newest that torch and ONNX "
                f"Runtime know, which is at most {newest}, got {opset}."
            )

    def _is_older_than(self, opset: int) -> bool:
        return self._opset is not None and self._opset < opset

    def require_int8(self) -> None:
        if self._is_older_than(_PER_CHANNEL_OPSET):
            raise ArgumentError(
                f"Opset {self._opset} cannot express int8 with a scale for each channel, which "
                f"QuantizeLinear takes from opset {_PER_CHANNEL_OPSET}. Use that opset, or export "
                "the float model (--float)."
            )

    def routes(self, traced: TracedModel) -> dict[str, Callable[[], Any]]:
        routes = {"dynamo": traced.onnx_by_dynamo, "torchscript": traced.onnx_by_torchscript}
        if not traced.suits_dynamo or self._is_older_than(_DYNAMO_OPSET):
            del routes["dynamo"]
        if self._opset is None:
            return dict(routes)
        if self._opset > _NEWEST_TORCHSCRIPT_OPSET and len(routes) > 1:
            del routes["torchscript"]
        return {name: partial(route, self._opset) for name, route in routes.items()}

    def _require_opset(self, model: Any) -> None:
        """torch may write another opset than it was asked for, or only relabel its operators."""
        written = [each.version for each in model.opset_import if each.domain in _STANDARD]
        if written != [self._opset]:
            raise ModelError(f"torch wrote opset {listed(written)}, and not {self._opset}.")
        if foreign := {node.op_type for node in model.graph.node if node.domain not in _STANDARD}:
            raise ModelError(f"Opset {self._opset} cannot express {listed(sorted(foreign))}.")
        self._onnx.checker.check_model(model)

    def save(
        self, model: Any, traced: TracedModel, path: Path, fp16: bool, metadata: Metadata
    ) -> None:
        self._store_quantized_weights(model.graph)
        if fp16:
            self._store_half_weights(model.graph)
        if steps := traced.preprocessing:
            self._prepend(model.graph, steps)
        for node in model.graph.node:
            # They hold stack traces, with the paths of the machine that exported.
            node.ClearField("metadata_props")
            node.ClearField("doc_string")
        for key, value in metadata.items():
            model.metadata_props.add(key=f"pyshard.{key}", value=value)
        if self._opset is not None:
            self._require_opset(model)
        path.write_bytes(model.SerializeToString())

    def _prepend(self, graph: Any, steps: Preprocessing) -> None:
        """Put the steps first in the graph, and name each after its operator.

        insightface feeds raw pixels only if the first eight nodes have a name that begins with
        "Sub" and a name that begins with "Mul". Otherwise it would normalise them as well.
        """
        port = graph.input[0]
        nodes: list[Any] = []

        def add(operator: str, constant: Any = None, **attributes: Any) -> None:
            name = f"{operator}_{INPUT_NAME}"
            sources = [nodes[-1].output[0] if nodes else INPUT_NAME]
            if constant is not None:
                sources.append(f"{name}.constant")
                graph.initializer.append(self._onnx.numpy_helper.from_array(constant, sources[1]))
            nodes.append(self._onnx.helper.make_node(operator, sources, [name], name, **attributes))

        if steps.reverses_channels:
            add("Gather", np.array([2, 1, 0], np.int64), axis=1)
        add("Sub", steps.mean)
        add("Mul", 1 / steps.scale)
        if steps.moves_channels_last:
            add("Transpose", perm=[0, 2, 3, 1])
            dims = port.type.tensor_type.shape.dim
            dims.insert(1, dims.pop())
        nodes[-1].output[0], port.name = port.name, INPUT_NAME
        for node in reversed(nodes):
            graph.node.insert(0, node)

    def _store_half_weights(self, graph: Any) -> None:
        """Store weights as fp16, as OpenVINO's files do. Runtimes fold the casts away."""
        onnx = self._onnx
        for weight in graph.initializer:
            # Vectors are few, and hold the variances, which fp16 can round to zero.
            if weight.data_type != onnx.TensorProto.FLOAT or len(weight.dims) < 2:
                continue
            values, name = onnx.numpy_helper.to_array(weight), weight.name
            if np.abs(values).max(initial=0) <= np.finfo(np.float16).max:
                half = onnx.numpy_helper.from_array(values.astype(np.float16), f"{name}.fp16")
                weight.CopyFrom(half)
                cast = onnx.helper.make_node("Cast", [half.name], [name], to=onnx.TensorProto.FLOAT)
                graph.node.insert(0, cast)

    def _store_quantized_weights(self, graph: Any) -> None:
        """Store weights as integers. torch writes floats, and a node that rounds each."""
        helper = self._onnx.numpy_helper
        constants = {weight.name: weight for weight in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
        folded = [
            node
            for node in graph.node
            if node.op_type == "QuantizeLinear" and all(name in constants for name in node.input)
        ]
        for node in folded:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 1)
            values = _rounded(axis, *(helper.to_array(constants[name]) for name in node.input))
            graph.initializer.append(helper.from_array(values, node.output[0]))
            graph.node.remove(node)
        used = {name for node in graph.node for name in node.input}
        for weight in list(graph.initializer):
            if weight.name not in used and any(weight.name == node.input[0] for node in folded):
                graph.initializer.remove(weight)


def _rounded(axis: int, values: NDArray[Any], scale: NDArray[Any], zero: NDArray[Any]) -> Any:
    """Compute what QuantizeLinear does."""
    shape = [-1 if index == axis % values.ndim else 1 for index in range(values.ndim)]
    levels = np.rint(values / scale.reshape(shape)) + zero.reshape(shape)
    limits = np.iinfo(zero.dtype)
    return levels.clip(limits.min, limits.max).astype(zero.dtype)
