"""Checks an export's arguments, converts by the first route that agrees with torch, and commits."""

import json
import math
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pyshard import events
from pyshard.errors import (
    ArgumentError,
    ArgumentTypeError,
    ModelError,
    StorageError,
    listed,
    root_cause,
    storage_errors,
    warn,
)
from pyshard.models import inputs, modules, runtimes
from pyshard.models.exporting import agreement, preprocessing
from pyshard.models.exporting.onnx_file import OnnxFile
from pyshard.models.exporting.openvino_ir import OpenVinoIr
from pyshard.models.exporting.preprocessing import Preprocessing
from pyshard.models.exporting.traced import ExportFormat, TracedModel
from pyshard.models.inputs import Fields, ImageInput
from pyshard.models.runtimes import clearing_tracebacks
from pyshard.storage.local.files import LocalDraft
from pyshard.storage.local.staging import FileStaging
from pyshard.storage.paths import PathLike, as_path, locate

_QUANTIZERS = ("FakeQuantize", "QuantizeLinear", "DequantizeLinear")
_FILE_PATH = re.compile(r"""[^\s'"(]*/[^\s'")]*""")


@dataclass(frozen=True)
class ExportReport:
    """What `export` wrote.

    Attributes:
        files: The files, of `size` bytes in all.
        precision: How the weights are stored, such as "int8".
        route: The converter whose result agreed with torch.
        fallbacks: Why each earlier route failed.
        cosine: The lowest cosine between a sample's outputs in torch and in the export.
        error: The highest relative error of any sample.
        operators: How often the graph uses each operator.
        input: The images that the file takes, or None if its input is no image.
    """

    files: tuple[Path, ...]
    size: int
    precision: str
    route: str
    fallbacks: dict[str, str]
    cosine: float
    error: float
    operators: dict[str, int]
    input: ImageInput | None


class ExportSource(NamedTuple):
    """A model to export, with a batch that it takes and what is known of its input."""

    model: nn.Module
    example: Any
    input: Fields
    # The one that its weights came from.
    framework: str = "torch"


def _example(value: Any) -> torch.Tensor:
    example = torch.tensor(value) if isinstance(value, np.ndarray) else value
    if not isinstance(example, torch.Tensor) or not example.is_floating_point():
        found = getattr(value, "dtype", type(value).__name__)
        raise ArgumentTypeError(f"example_input must be a tensor of floats, got {found}.")
    if example.ndim < 2 or not example.numel():
        raise ArgumentError(
            "example_input must be a batch, of a shape such as (2, 3, 112, 112), but its shape is "
            f"{tuple(example.shape)}."
        )
    if not example.isfinite().all():
        raise ArgumentError("example_input holds NaN or infinity.")
    return example.detach().cpu().float().contiguous()


class Export:
    """One export. All arguments are checked before the model is built, which is slow."""

    def __init__(
        self,
        path: PathLike,
        *,
        fp16: bool,
        mean: Any,
        scale: Any,
        tolerance: float | None,
        overwrite: bool,
        consumer: str | None,
        opset: int | None,
    ) -> None:
        self._path = as_path(path, "path")
        if self._path.suffix not in (".xml", ".onnx"):
            raise ArgumentError(f"{self._path} must end in .xml for OpenVINO, or .onnx for ONNX.")
        is_number = isinstance(tolerance, int | float)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise ArgumentError(f"tolerance must be a finite number, 0 or more, got {tolerance!r}.")
        if consumer not in (None, *preprocessing.CONSUMERS):
            known = listed(preprocessing.CONSUMERS)
            raise ArgumentError(f"consumer (--for) must be one of {known}, got {consumer!r}.")
        if consumer and self._path.suffix != ".onnx":
            raise ArgumentError(f"{consumer} reads ONNX, so {self._path} must end in .onnx.")
        if opset is not None and self._path.suffix != ".onnx":
            raise ArgumentError(f"opset (--opset) is for ONNX, so {self._path} must end in .onnx.")
        self._consumer = consumer
        # The mean and scale that the file is asked to apply, if any.
        self.normalisation = preprocessing.normalisation(mean, scale)
        self._fp16 = bool(fp16)
        self._tolerance = tolerance
        self._overwrite = overwrite
        self._target: ExportFormat = (
            OnnxFile(opset) if self._path.suffix == ".onnx" else OpenVinoIr()
        )
        self._settings = {
            name: None if value is None else np.ravel(self.normalisation[name]).tolist()
            for name, value in (("mean", mean), ("scale", scale))
        } | {"consumer": consumer}
        if opset is not None:
            self._settings["opset"] = int(opset)

    def require_int8(self) -> None:
        """Raise if a quantized model could not be written, which saves calibrating in vain."""
        self._target.require_int8()

    def run(
        self, build: Callable[[], ExportSource], validate: Callable[[Path], Any] | None
    ) -> ExportReport:
        with events.job(
            "export",
            format=self._target.name,
            fp16=self._fp16,
            tolerance=self._tolerance,
            validate=validate is not None,
            overwrite=self._overwrite,
            **self._settings,
        ) as job:
            staging = self._staging(self._path)
            if staging.target.suffix != self._path.suffix:
                raise ArgumentError(
                    f"{self._path} is a link to a file that does not end in {self._path.suffix}. "
                    "Name another path."
                )
            with staging as draft:
                self._require_room_beside(staging.target)
                main = draft.folder / staging.name
                report = self._convert(build(), main, job)
                with clearing_tracebacks():  # It is likely to compile the draft too.
                    verdict = validate(main) if validate else None
                if verdict is not None and not verdict:
                    raise ModelError(
                        f"validate refused the export, so {self._path} was not written."
                    )
                self._finish(draft, main)
                self._require_room_beside(staging.target)
                staging.commit()
            return report

    def _staging(self, path: Path) -> FileStaging:
        return FileStaging(locate(path, "path"), self._overwrite)

    def _finish(self, draft: LocalDraft, main: Path) -> None:
        files = self._files(main)
        for file in files:
            draft.sync_file(file.name)
        # validate may have left files of its own.
        with storage_errors("write", self._path):
            for stray in set(draft.folder.iterdir()) - set(files):
                stray.rename(draft.scratch().folder / f"stray-{stray.name}")

    def _files(self, main: Path) -> tuple[Path, ...]:
        return main, *map(main.with_suffix, self._target.sidecar_suffixes)

    def _require_room_beside(self, main: Path) -> None:
        for suffix in self._target.sidecar_suffixes:
            self._staging(main.with_suffix(suffix)).check()

    def _trace(
        self, source: ExportSource, steps: Preprocessing | None, job: events.Job
    ) -> TracedModel:
        model = modules.unwrapped(source.model)
        modules.require_no_head(model, "Export the backbone alone.")
        if self._fp16 and modules.is_quantized(model):
            raise ArgumentError(
                "fp16 is for float models, and this one is quantized to int8. Leave fp16 out."
            )
        if modules.is_quantized(model):
            self.require_int8()
        traced = TracedModel(
            model, _example(source.example), steps, has_one_output=bool(self._consumer)
        )
        shapes = {"input": [None, *traced.probes[0].input.shape[1:]]}
        for name, array in zip(traced.output_names, traced.probes[0].outputs, strict=True):
            shapes[name] = [None, *array.shape[1:]]
        job.emit(
            "source",
            framework=source.framework,
            quantized=traced.is_quantized,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            shapes=shapes,
            versions=events.versions(),
        )
        return traced

    def _convert(self, source: ExportSource, draft: Path, job: events.Job) -> ExportReport:
        steps, input = preprocessing.plan(source.input, bool(self.normalisation), self._consumer)
        traced = self._trace(source, steps, job)
        metadata: dict[str, Any] = {"versions": events.versions()}
        if input:
            # A default is no fact, so an option may still correct it.
            defaults = ["order"] if steps else ["order", "mean", "scale"]
            assumed = [name for name in defaults if name not in source.input]
            metadata["input"] = asdict(input) | {"assumed": assumed}
        precision = "fp16" if self._fp16 else "fp32"
        if traced.is_quantized:
            precision = "int8"
        tolerance = agreement.TOLERANCES[precision] if self._tolerance is None else self._tolerance
        shape = [None, *traced.probes[0].input.shape[1:]]
        settings = {"precision": precision, "input_shape": shape, **self._settings}
        fallbacks: dict[str, str] = {}
        for route, convert in self._target.routes(traced).items():
            start = time.perf_counter()
            try:
                # Tracers warn of every Python value that they meet. Running the result is the test.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    converted = convert()
                metadata["settings"] = settings | {"route": route}
                texts = {key: json.dumps(value) for key, value in metadata.items()}
                with storage_errors("write", self._path):
                    self._target.save(converted, traced, draft, self._fp16, texts)
                saved = time.perf_counter()
                with clearing_tracebacks():
                    found, operators = self._check(draft, traced, tolerance)
            except (StorageError, MemoryError):
                raise
            except Exception as error:  # Converters raise anything.
                fallbacks[route] = root_cause(error)
                reason = _FILE_PATH.sub("<path>", fallbacks[route])
                duration = round(time.perf_counter() - start, 4)
                job.emit("fallback", route=route, reason=reason, duration=duration)
                continue
            size = sum(file.stat().st_size for file in self._files(draft))
            durations = {"convert": saved - start, "check": time.perf_counter() - saved}
            job.emit("route", route=route, durations={k: round(v, 4) for k, v in durations.items()})
            counts = dict(operators.most_common())
            job.emit("result", precision=precision, bytes=size, operators=counts, **found._asdict())
            if fallbacks:
                warn(f"The export took the {route} route. {_reasons(fallbacks)}")
            return ExportReport(
                files=self._files(self._path),
                size=size,
                precision=precision,
                route=route,
                fallbacks=fallbacks,
                cosine=found.cosine,
                error=found.error,
                operators=counts,
                input=input,
            )
        raise ModelError(f"{self._path} was not written: every route failed. {_reasons(fallbacks)}")

    def _check(
        self, draft: Path, traced: TracedModel, tolerance: float
    ) -> tuple[agreement.Agreement, Counter[str]]:
        """Run the draft against torch. The compiled model lives only as long as this call."""
        graph = runtimes.LOADERS[draft.suffix](draft)
        operators = Counter(operator for operator, _, _ in graph.nodes)
        # A model that lost its quantizers would agree all the better.
        if traced.is_quantized and not any(operators[name] for name in _QUANTIZERS):
            raise ModelError("The converted model has lost its quantizers.")
        return agreement.measure(graph.run, traced.probes, tolerance), operators


def _reasons(fallbacks: dict[str, str]) -> str:
    return " ".join(f"[{route}] {reason}" for route, reason in fallbacks.items())


def export(
    model: nn.Module,
    path: PathLike,
    example_input: Any,
    *,
    fp16: bool = False,
    mean: Any = None,
    scale: Any = None,
    validate: Callable[[Path], Any] | None = None,
    tolerance: float | None = None,
    overwrite: bool = False,
    input: ImageInput | None = None,
    consumer: str | None = None,
    opset: int | None = None,
) -> ExportReport:
    """Write a backbone as OpenVINO IR (.xml) or ONNX (.onnx), for any batch size.

    It is int8 if the model is quantized. The file is run and compared with torch before it is
    put in place. The model is left as it is.

    Args:
        example_input: A batch as `model` takes it, so already normalised.
        fp16: Store a float model's weights in half the space.
        mean: With `scale`, makes the file compute `model((input - mean) / scale)`. Each is a
            number, or one for each channel.
        validate: Called with the path of the draft. It refuses by raising, or returning False.
        tolerance: The largest distance from torch's output, relative to that output's length.
            By default 0.001, or 0.02 for fp16 and 0.3 for int8.
        input: The images that `model` takes, for the file's record. By default they are assumed
            to be RGB, normalised by `mean` and `scale`, or else as (x - 127.5) / 127.5.
        consumer: "insightface" or "opencv". The ONNX file then takes what that library feeds it,
            converts that to `input`, and has the embedding as its only output.
        opset: The ONNX opset to write, from 11. By default torch's exporter chooses.
    """
    modules.require_module(model)
    if validate is not None and not callable(validate):
        raise ArgumentTypeError(f"validate must be a function, got {type(validate).__name__}.")
    if input is not None and not isinstance(input, ImageInput):
        raise ArgumentTypeError(f"input must be an ImageInput, got {type(input).__name__}.")
    job = Export(
        path,
        fp16=fp16,
        mean=mean,
        scale=scale,
        tolerance=tolerance,
        overwrite=overwrite,
        consumer=consumer,
        opset=opset,
    )
    shape = tuple(_example(example_input).shape[1:])
    if input and input.shape != shape:
        raise ArgumentError(f"example_input has images of shape {shape}, but input {input.shape}.")
    recorded = asdict(input) if input else {"size": shape}
    known = inputs.decide("The model", job.normalisation, recorded=recorded, declared={}, doubts={})
    return job.run(lambda: ExportSource(model, example_input, known), validate)
