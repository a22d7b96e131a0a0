"""Check the arguments, convert by the first route that agrees with torch, and commit."""

import json
import math
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pyshard import events
from pyshard.errors import (
    ArgumentError,
    ArgumentTypeError,
    ModelError,
    StorageError,
    storage_errors,
    warn,
)
from pyshard.models import modules
from pyshard.models.exporting import agreement
from pyshard.models.exporting.onnx_file import OnnxFile
from pyshard.models.exporting.openvino_ir import OpenVinoIr
from pyshard.models.exporting.target import Target
from pyshard.models.exporting.tracebacks import dropping_variables
from pyshard.models.exporting.traced import Traced
from pyshard.storage.local.files import LocalDraft
from pyshard.storage.local.staging import FileStaging
from pyshard.storage.paths import PathLike, as_path, locate

_TARGETS: dict[str, type[Target]] = {".xml": OpenVinoIr, ".onnx": OnnxFile}
_QUANTIZERS = ("FakeQuantize", "QuantizeLinear", "DequantizeLinear")
_FILE_PATH = re.compile(r"""[^\s'"(]*/[^\s'")]*""")


@dataclass(frozen=True)
class ExportReport:
    """`cosine` and `error` are the worst of any sample. `error` is relative to torch's length."""

    files: tuple[Path, ...]
    size: int
    precision: str
    route: str
    # Why each earlier route failed.
    fallbacks: dict[str, str]
    cosine: float
    error: float
    operators: dict[str, int]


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


def _per_channel(value: Any, name: str, example: torch.Tensor) -> torch.Tensor | None:
    if value is None:
        return None
    problem = (
        f"{name} must be one finite number, or one for each of the {example.shape[1]} channels"
    )
    try:
        numbers = torch.as_tensor(value, dtype=torch.float32).detach().cpu().flatten()
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentTypeError(f"{problem}, got {value!r}.") from None
    if len(numbers) not in (1, example.shape[1]) or not numbers.isfinite().all():
        raise ArgumentError(f"{problem}, got {value!r}.")
    if name == "scale" and not numbers.all():
        raise ArgumentError(
            f"scale cannot be 0, since the input is divided by it, but got {value!r}."
        )
    return numbers.reshape(1, -1, *[1] * (example.ndim - 2))


class Export:
    """Making one checks all but the model, which a command is slow to build."""

    def __init__(
        self,
        path: PathLike,
        example_input: Any,
        *,
        fp16: bool,
        mean: Any,
        scale: Any,
        tolerance: float | None,
        overwrite: bool,
    ) -> None:
        self._path = as_path(path, "path")
        if self._path.suffix not in _TARGETS:
            raise ArgumentError(f"{self._path} must end in .xml for OpenVINO, or .onnx for ONNX.")
        is_number = isinstance(tolerance, int | float)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise ArgumentError(f"tolerance must be a finite number, 0 or more, got {tolerance!r}.")
        self._example = _example(example_input)
        self._mean = _per_channel(mean, "mean", self._example)
        self._scale = _per_channel(scale, "scale", self._example)
        self._fp16 = bool(fp16)
        self._tolerance = tolerance
        self._overwrite = overwrite
        self._target = _TARGETS[self._path.suffix]()
        self._settings = {
            "input_shape": [None, *self._example.shape[1:]],
            "mean": None if self._mean is None else self._mean.flatten().tolist(),
            "scale": None if self._scale is None else self._scale.flatten().tolist(),
        }

    def run(
        self, build: Callable[[], tuple[nn.Module, str]], validate: Callable[[Path], Any] | None
    ) -> ExportReport:
        """`build` gives the model, and the framework that its weights came from."""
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
                model, framework = build()
                main = draft.folder / staging.name
                report = self._convert(self._trace(model, framework, job), main, job)
                with dropping_variables():  # It is likely to compile the draft too.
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
        return main, *map(main.with_suffix, self._target.companion_suffixes)

    def _require_room_beside(self, main: Path) -> None:
        for suffix in self._target.companion_suffixes:
            self._staging(main.with_suffix(suffix)).check()

    def _trace(self, model: nn.Module, framework: str, job: events.Job) -> Traced:
        model = modules.unwrapped(model)
        modules.require_no_head(model, "Export the backbone alone.")
        if self._fp16 and modules.is_quantized(model):
            raise ArgumentError(
                "fp16 is for float models, and this one is quantized to int8. Leave fp16 out."
            )
        traced = Traced(model, self._example, self._mean, self._scale)
        shapes = {"input": self._settings["input_shape"]}
        for name, array in zip(traced.output_names, traced.probes[0].outputs, strict=True):
            shapes[name] = [None, *array.shape[1:]]
        job.emit(
            "source",
            framework=framework,
            quantized=traced.is_quantized,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            shapes=shapes,
            versions=events.versions(),
        )
        return traced

    def _convert(self, traced: Traced, draft: Path, job: events.Job) -> ExportReport:
        precision = "fp16" if self._fp16 else "fp32"
        if traced.is_quantized:
            precision = "int8"
        tolerance = agreement.TOLERANCES[precision] if self._tolerance is None else self._tolerance
        fallbacks: dict[str, str] = {}
        for route, convert in self._target.routes(traced).items():
            start = time.perf_counter()
            try:
                # Tracers warn of every Python value that they meet. Running the result is the test.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    converted = convert()
                self._save(converted, draft, precision=precision, route=route)
                saved = time.perf_counter()
                with dropping_variables():
                    found, operators = self._check(draft, traced, tolerance)
            except (StorageError, MemoryError):
                raise
            except Exception as error:  # Converters raise anything.
                fallbacks[route] = modules.summary(error)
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
            )
        raise ModelError(f"{self._path} was not written: every route failed. {_reasons(fallbacks)}")

    def _check(
        self, draft: Path, traced: Traced, tolerance: float
    ) -> tuple[agreement.Agreement, Counter[str]]:
        """The compiled model lives only as long as this call."""
        run, operators = self._target.load(draft)
        # A model that lost its quantizers would agree all the better.
        if traced.is_quantized and not any(operators[name] for name in _QUANTIZERS):
            raise ModelError("The converted model has lost its quantizers.")
        return agreement.measure(run, traced.probes, tolerance), operators

    def _save(self, converted: Any, draft: Path, **settings: str) -> None:
        metadata = {"versions": events.versions(), "settings": settings | self._settings}
        texts = {key: json.dumps(value) for key, value in metadata.items()}
        with storage_errors("write", self._path):
            self._target.save(converted, draft, self._fp16, texts)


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
    """
    modules.require_module(model)
    if validate is not None and not callable(validate):
        raise ArgumentTypeError(f"validate must be a function, got {type(validate).__name__}.")
    prepared = Export(
        path,
        example_input,
        fp16=fp16,
        mean=mean,
        scale=scale,
        tolerance=tolerance,
        overwrite=overwrite,
    )
    return prepared.run(lambda: (model, "torch"), validate)
