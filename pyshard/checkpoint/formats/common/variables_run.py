"""A run, from the files of arcface_paddle and PLSC 2.2, which have one for each variable."""

from typing import Any

from pyshard.checkpoint.containers import paddle_file
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common.companions import paddle_tree
from pyshard.checkpoint.optimizer_state import plain_settings, step_count
from pyshard.checkpoint.run import Run, Tensors
from pyshard.checkpoint.streaming.lazy import LazyArray

_VELOCITY = "_velocity_0"
_MASTER = "_fp32_master_0"


def read(contents: Contents, weights: Tensors, meta: dict[str, Any]) -> Run:
    def state(name: str, ending: str) -> LazyArray | None:
        array = paddle_file.unwrap(paddle_tree(contents, f"{name}{ending}.pdopt"))
        return array if array is not None and array.shape == weights[name].shape else None

    moments = {}
    for name in weights:
        if velocity := state(name, _VELOCITY) or state(name, _MASTER + _VELOCITY):
            moments[name] = {"momentum": velocity}
    rate = meta.get("lr_state")
    rate = rate if isinstance(rate, dict) else {}
    # It is the number of the last epoch, from 0.
    epoch = step_count(meta.get("epoch"))
    return Run(
        weights={name: state(name, _MASTER) or array for name, array in weights.items()},
        moments=moments,
        settings=plain_settings({"lr": rate.get("last_lr")}),
        epochs=None if epoch is None else epoch + 1,
        steps=step_count(rate.get("last_epoch")),
    )


def _rate(run: Run) -> dict[str, Any]:
    state = {"last_epoch": run.steps or 0, "last_lr": run.rate or 0.0}
    # With a warm-up, the scheduler reads this too. It then works out its own step.
    return state | {"LinearWarmup_LR": dict(state)}


def meta(run: Run) -> dict[str, Any]:
    return {"epoch": (run.epochs or 0) - 1, "lr_state": _rate(run)}


def files(run: Run, is_static: bool) -> dict[str, Any]:
    """Each shared file's tree, by its name."""

    def tree(variable: str, array: LazyArray) -> Any:
        return paddle_file.static(array) if is_static else paddle_file.dynamic(variable, array)

    trees = {f"{name}.pdparam": tree(name, array) for name, array in run.weights.items()}
    for name, moments in run.moments.items():
        trees[f"{name}{_VELOCITY}.pdopt"] = tree(name + _VELOCITY, moments["momentum"])
    if not is_static:
        trees["LR_Scheduler.pdopt"] = _rate(run)
    return trees
