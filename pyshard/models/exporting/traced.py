"""The model that an export traces, and the interface of the formats that convert it."""

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pyshard.errors import ModelError, model_errors
from pyshard.models import modules, vit
from pyshard.models.exporting.preprocessing import Preprocessing
from pyshard.models.libraries import require

INPUT_NAME = "input"
# The oldest in which all of NNCF's per-channel quantizers and common layers can be written.
_SCRIPT_OPSET = 17
_FUSED_ATTENTION_OPSET = 14

# JSON, by its key.
Metadata = dict[str, str]


class Probe(NamedTuple):
    input: NDArray[Any]
    outputs: list[NDArray[Any]]


class _Wrapper(nn.Module):
    """Gives every model one signature, and hides NNCF's `forward` from the converters."""

    def __init__(self, model: nn.Module, has_one_output: bool) -> None:
        super().__init__()
        self.model, self.has_one_output = model, has_one_output

    def forward(self, x: torch.Tensor) -> Any:
        output = self.model(x)
        return output[0] if self.has_one_output and isinstance(output, list | tuple) else output


class TracedModel:
    """A private float32 copy of the model, on the CPU and in eval mode.

    `preprocessing` is not traced, since a converter may rename or drop its steps. Each target
    adds it to the converted model.
    """

    def __init__(
        self,
        model: nn.Module,
        example: torch.Tensor,
        preprocessing: Preprocessing | None,
        has_one_output: bool,
    ) -> None:
        with model_errors(f"{type(model).__name__} cannot be copied to the CPU in eval mode"):
            model = copy.deepcopy(model)
            self.module = _Wrapper(model, has_one_output).cpu().float().eval()
        self.preprocessing = preprocessing
        self._input_name = "preprocessed" if preprocessing else INPUT_NAME
        self.is_quantized = modules.is_quantized(model)
        # NNCF's quantizers branch on their data, which torch's newer exporter cannot follow.
        self.suits_dynamo = not self.is_quantized and torch.__version__ >= "2.5"
        # Tracing takes a batch of one for a constant. Other sizes show that it took none.
        batch = example if len(example) > 1 else torch.cat([example, example.flip(-1)])
        self.probes = []
        for x in (batch, batch[:1], torch.cat([batch, batch[:1]])):
            outputs = _arrays(modules.run_forward(model, (x.clone(),)))
            fed = preprocessing.invert(x.numpy()) if preprocessing else x.numpy()
            self.probes.append(Probe(fed, outputs[:1] if has_one_output else outputs))
        self.example = batch
        count = len(self.probes[0].outputs)
        self.output_names = ["embedding", *(f"output_{index}" for index in range(1, count))]

    def onnx_by_dynamo(self, opset: int | None = None) -> Any:
        require("onnxscript", "torch's ONNX exporter")
        program: Any = torch.onnx.export(
            self.module,
            (self.example.clone(),),
            input_names=[self._input_name],
            output_names=self.output_names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
        return program.model_proto

    def onnx_by_torchscript(self, opset: int | None = None) -> Any:
        onnx = require("onnx", "Export to ONNX")
        module = self.module
        file = io.BytesIO()
        if self.is_quantized:
            layers = require("nncf.torch.quantization.layers", "Export in int8")
            module = copy.deepcopy(module)
            # By default NNCF writes an operator that only OpenVINO has.
            for layer in module.modules():
                if isinstance(layer, layers.BaseQuantizer):
                    layer.set_export_mode(layers.QuantizerExportMode.ONNX_QUANTIZE_DEQUANTIZE_PAIRS)
        elif opset is not None and opset < _FUSED_ATTENTION_OPSET:
            # Only here, since a quantized model would lose the fused call's quantizers.
            vit.unfuse_attention(module)
        with torch.no_grad():
            torch.onnx.export(
                module,
                (self.example.clone(),),
                file,  # type: ignore[arg-type]
                input_names=[self._input_name],
                output_names=self.output_names,
                dynamic_axes={key: {0: "batch"} for key in (self._input_name, *self.output_names)},
                opset_version=opset or _SCRIPT_OPSET,
                dynamo=False,
            )
        return onnx.load_from_string(file.getvalue())


def _arrays(output: Any) -> list[NDArray[Any]]:
    outputs = list(output) if isinstance(output, list | tuple) else [output]
    if not outputs or not all(isinstance(each, torch.Tensor) for each in outputs):
        raise ModelError(
            f"To be exported, forward must return a tensor or a tuple of tensors, not this "
            f"{type(output).__name__}. Wrap the model in a module that returns those."
        )
    with model_errors("The model's output cannot be exported"):
        arrays = [each.detach().numpy() for each in outputs]
    if not all(np.isfinite(array).all() for array in arrays):
        raise ModelError("The model gives NaN or infinity in torch. Check its weights and input.")
    return arrays


class ExportFormat(ABC):
    """A file format to export to. Its constructor imports the libraries that it needs."""

    name: str
    # Of the files beside the main one.
    sidecar_suffixes: tuple[str, ...] = ()

    def require_int8(self) -> None:  # noqa: B027
        """Raise if the file, as it was asked for, cannot hold a quantized model."""

    @abstractmethod
    def routes(self, traced: TracedModel) -> dict[str, Callable[[], Any]]:
        """Return the ways to convert the model, by name, the best first."""

    @abstractmethod
    def save(
        self, model: Any, traced: TracedModel, path: Path, fp16: bool, metadata: Metadata
    ) -> None:
        """Write a route's result, with `traced.preprocessing` before it."""
