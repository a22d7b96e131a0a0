"""An ONNX or OpenVINO file as an embedder. Neither needs torch."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pyshard.errors import ModelError, PyshardError, storage_errors, warn
from pyshard.models import runtimes
from pyshard.models.evaluation.embedder import Embedder
from pyshard.models.extras import require
from pyshard.models.inputs import USUAL_SIZE, Floats, Input

_ARITHMETIC = {"Sub", "Subtract", "Mul", "Multiply", "Div", "Divide", "Add"}


class _Loaded(NamedTuple):
    run: Callable[[Floats], NDArray[Any]]
    # None for a size that may be any.
    shape: list[int | None]
    # What our export recorded, as JSON.
    settings: str | None
    # The operators that take the input.
    first_operators: set[str]


def _run_onnx(session: Any, batch: Floats) -> Any:
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


def _load_onnx(path: Path) -> _Loaded:
    onnx, runtime = (require(name, "Evaluating an ONNX file") for name in ("onnx", "onnxruntime"))
    session = runtimes.onnx_session(runtime, path)
    port = session.get_inputs()[0]
    nodes = onnx.load(path, load_external_data=False).graph.node
    return _Loaded(
        run=partial(_run_onnx, session),
        shape=[size if type(size) is int and size > 0 else None for size in port.shape],
        settings=session.get_modelmeta().custom_metadata_map.get("pyshard.settings"),
        first_operators={node.op_type for node in nodes if port.name in node.input},
    )


def _run_openvino(compiled: Any, batch: Floats) -> Any:
    return compiled(batch)[0]


def _load_openvino(path: Path) -> _Loaded:
    openvino = require("openvino", "Evaluating an OpenVINO model")
    model, compiled = runtimes.openvino_model(openvino, path)
    port, place = model.inputs[0], ["pyshard", "settings"]
    return _Loaded(
        run=partial(_run_openvino, compiled),
        shape=[size.get_length() if size.is_static else None for size in port.partial_shape],
        settings=model.get_rt_info(place).astype(str) if model.has_rt_info(place) else None,
        first_operators={each.get_node().get_type_name() for each in port.get_target_inputs()},
    )


LOADERS = {".onnx": _load_onnx, ".xml": _load_openvino}


def _blaming(path: Path, problem: str, work: Callable[..., Any], argument: Any) -> Any:
    try:
        return work(argument)
    except PyshardError:
        raise
    except Exception as error:  # The runtimes have their own classes.
        raise ModelError(f"{path} {problem}: {' '.join(str(error).split())[-300:]}") from None


def _takes_pixels(loaded: _Loaded, path: Path) -> bool:
    if loaded.settings is not None:
        settings = _blaming(path, "has damaged settings", json.loads, loaded.settings)
        return settings.get("mean") is not None or settings.get("scale") is not None
    if loaded.first_operators and loaded.first_operators <= _ARITHMETIC:
        warn(
            f"{path} begins with arithmetic on its input, so it is given pixels from 0 to 255. If "
            "it wants them normalised, pass --mean and --scale."
        )
        return True
    return False


def embedder(path: Path, batch_size: int, **given: Any) -> Embedder:
    """`given` are fields of `Input`, in place of what the file shows."""
    with storage_errors("read", path):
        path.stat()
    loaded = _blaming(path, "cannot be loaded", LOADERS[path.suffix.lower()], path)
    if len(loaded.shape) != 4:
        raise ModelError(f"{path} takes shape {loaded.shape}, and not a batch of images.")
    batch, *sizes = loaded.shape
    found = Input(size=[size or usual for size, usual in zip(sizes, USUAL_SIZE, strict=True)])
    if not given.keys() & {"mean", "scale"} and _takes_pixels(loaded, path):
        found = replace(found, mean=[0], scale=[1])
    return Embedder(
        run=partial(_blaming, path, "fails on the images", loaded.run),
        input=replace(found, **given),
        batch_size=batch or batch_size,
        is_batch_fixed=batch is not None,
    )
