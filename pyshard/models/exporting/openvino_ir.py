"""Writes OpenVINO's IR: an .xml graph, and its weights in a .bin."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyshard.models.exporting.traced import INPUT_NAME, ExportFormat, Metadata, TracedModel
from pyshard.models.libraries import require


class OpenVinoIr(ExportFormat):
    name = "openvino"
    sidecar_suffixes = (".bin",)

    def __init__(self) -> None:
        self._openvino = require("openvino", "Export to OpenVINO")

    def routes(self, traced: TracedModel) -> dict[str, Callable[[], Any]]:
        def convert(source: Any, **options: Any) -> Any:
            shape = self._openvino.PartialShape([-1, *traced.example.shape[1:]])
            model = self._openvino.convert_model(source, input=[shape], **options)
            names = INPUT_NAME, *traced.output_names
            for port, name in zip((*model.inputs, *model.outputs), names, strict=True):
                port.get_tensor().set_names({name})
            return model

        def through(make_onnx: Callable[[], Any]) -> Callable[[], Any]:
            return lambda: convert(io.BytesIO(make_onnx().SerializeToString()))

        routes = {
            "direct": lambda: convert(traced.module, example_input=traced.example.clone()),
            "onnx-torchscript": through(traced.onnx_by_torchscript),
        }
        if traced.suits_dynamo:
            routes["onnx-dynamo"] = through(traced.onnx_by_dynamo)
        return routes

    def save(
        self, model: Any, traced: TracedModel, path: Path, fp16: bool, metadata: Metadata
    ) -> None:
        if steps := traced.preprocessing:
            processor = self._openvino.preprocess.PrePostProcessor(model)
            layout = "N...C" if steps.mean.shape[-1] > 1 else "NC..."
            processor.input().tensor().set_layout(self._openvino.Layout(layout))
            processor.input().preprocess().mean(steps.mean.ravel()).scale(steps.scale.ravel())
            model = processor.build()
        for key, value in metadata.items():
            model.set_rt_info(value, ["pyshard", key])
        self._openvino.save_model(model, path, compress_to_fp16=fp16)
