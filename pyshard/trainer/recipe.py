"""A training run's settings, read from YAML and checked."""

import dataclasses
import difflib
import inspect
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import yaml

import pyshard
from pyshard.models import ImageInput, load_config

Settings = TypeVar("Settings")

_SHIPPED = Path(__file__).with_name("recipes")
_MARGINS = {
    "arcface": "ArcFace",
    "cosface": "CosFace",
    "combined": "CombinedMargin",
    "adaface": "AdaFace",
    "curricularface": "CurricularFace",
    "mvsoftmax": "MVSoftmax",
    "softmax": "Margin",
}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a name",
    dict: "keys with values",
    list: "a list",
}


class TrainingError(pyshard.PyshardError, ValueError):
    """A run cannot begin, or cannot go on."""


def _within(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def _one_of(*choices: str) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The chance that an image gets each change."""

    flip: float = _within(0.5, 0, 1)
    shrink: float = _within(0.0, 0, 1)
    blur: float = _within(0.0, 0, 1)
    colour: float = _within(0.0, 0, 1)
    grey: float = _within(0.0, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/trainer.md explains the keys."""

    backbone: dict[str, Any]
    input_size: list[int] = field(default_factory=lambda: [3, 112, 112])
    jitter: float = _within(0.0, 0, 0.4)
    augment: Augmentation = field(default_factory=Augmentation)

    margin: dict[str, Any] = field(default_factory=dict)
    sub_centres: int = _within(1, 1)
    sample_rate: float = _within(1.0, 0, 1)

    batch_size: int = _within(dataclasses.MISSING, 2)
    accumulate: int = _within(1, 1)
    steps: int | None = _within(None, 1)
    epochs: float | None = _within(None, 0)
    warmup_steps: int | None = _within(None, 0)
    warmup_epochs: float | None = _within(None, 0)

    optimizer: str = _one_of("sgd", "adamw")
    lr: float = _within(dataclasses.MISSING, 0)
    power: float = _within(1.0, 0)
    momentum: float = _within(0.9, 0, 1)
    weight_decay: float = _within(5e-4, 0)
    clip_norm: float | None = _within(5.0, 0)
    precision: str = _one_of("float32", "float16", "bfloat16")
    checkpoint_activations: bool = False

    log_every: int = _within(50, 1)
    save_every: int = _within(2000, 1)
    evaluate_every: int | None = _within(None, 1)
    keep: int = _within(3, 1)
    workers: int = _within(2, 0)
    max_bad_records: int = _within(0, 0)
    seed: int = _within(0, 0, 2**31)

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise TrainingError("Give either steps or epochs. To unset one, use --set steps=null.")
        if None not in (self.warmup_steps, self.warmup_epochs):
            raise TrainingError("Give either warmup_steps or warmup_epochs, not both.")
        if self.clip_norm == 0:
            raise TrainingError(
                "clip_norm 0 would remove every gradient. For no clipping, use null."
            )
        ImageInput(self.input_size)
        self.new_margin()

    @property
    def step_size(self) -> int:
        """The images in one step of the optimizer, over all ranks."""
        return self.batch_size * self.accumulate

    def new_margin(self) -> pyshard.Margin:
        settings = dict(self.margin)
        name = re.sub(r"[\W_]|margin$", "", str(settings.pop("name", "arcface")).lower())
        _require_known([name], _MARGINS, "There is no margin")
        kind = getattr(pyshard, _MARGINS[name])
        parameters = inspect.signature(kind).parameters
        _require_known(settings, parameters, f"The margin {name} has no key")
        for key, value in settings.items():
            _checked(f"margin.{key}", value, type(parameters[key].default))
        margin: pyshard.Margin = kind(**settings)
        return margin


def _require_known(keys: Collection[Any], known: Collection[str], problem: str) -> None:
    for key in keys:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known)}."
            raise TrainingError(f"{problem} {key!r}. {hint}")


def _checked(name: str, value: Any, annotation: Any) -> Any:
    if type(None) in get_args(annotation):
        return None if value is None else _checked(name, value, get_args(annotation)[0])
    if dataclasses.is_dataclass(annotation) and isinstance(annotation, type):
        return _built(annotation, _checked(name, value, dict), f"{name}.")
    kind = get_origin(annotation) or annotation
    if kind is int and type(value) is float and value.is_integer():  # As in `steps: 1e5`.
        return int(value)
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise TrainingError(f"{name} must be {_KINDS[kind]}, got {value!r}.")
    return value


def _built(kind: type[Settings], values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Check each key, type and range, and build the dataclass."""
    annotations, arguments = get_type_hints(kind), {}
    _require_known(values, annotations, f"There is no key {prefix}".rstrip())
    for each in dataclasses.fields(kind):  # type: ignore[arg-type]
        name = prefix + each.name
        if each.name not in values:
            if each.default is each.default_factory is dataclasses.MISSING:
                raise TrainingError(f"The key {name!r} is missing.")
            continue
        value = arguments[each.name] = _checked(name, values[each.name], annotations[each.name])
        if "choices" in each.metadata:
            _require_known([value], each.metadata["choices"], f"There is no {name}")
        if "range" in each.metadata and value is not None:
            low, high = each.metadata["range"]
            if not low <= value <= high or value == math.inf:
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise TrainingError(f"{name} must be {bounds}, got {value}.")
    return kind(**arguments)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)  # YAML would take 1e-4 for a string.
    except ValueError:
        return yaml.safe_load(text)


def _apply(values: dict[str, Any], change: str) -> None:
    """Apply a change such as `margin.scale=32`."""
    path, equals, text = change.partition("=")
    *parents, key = path.strip().split(".")
    try:
        if not (equals and key and text):
            raise ValueError
        for parent in parents:
            values = values.setdefault(parent, {})
        values[key] = _parsed(text)
    except (AttributeError, TypeError, ValueError, yaml.YAMLError):
        raise TrainingError(f"--set needs KEY=VALUE, such as lr=0.1, got {change!r}.") from None


def read_recipe(source: str, changes: Sequence[str] = ()) -> Recipe:
    """Read a file, or a shipped recipe by its name, and apply the changes of `--set`."""
    path: str | Path = source
    if re.fullmatch(r"\w+", source) and not Path(source).is_file():
        _require_known([source], sorted(x.stem for x in _SHIPPED.iterdir()), "There is no recipe")
        path = _SHIPPED / f"{source}.yaml"
    values = load_config(path)
    for change in changes:
        _apply(values, change)
    try:
        return _built(Recipe, values)
    except pyshard.PyshardError as error:
        raise TrainingError(f"In the recipe: {error}") from None


@dataclass(frozen=True)
class Schedule:
    """A rate that rises evenly from 0 during the warm-up, and then falls to 0 at the last step."""

    recipe: Recipe
    steps_per_epoch: int

    def __post_init__(self) -> None:
        if self.warmup >= self.total:
            raise TrainingError(
                f"The run has {self.total:,} steps, which must be more than its warm-up of "
                f"{self.warmup:,}. An epoch has {self.steps_per_epoch:,}."
            )

    @property
    def total(self) -> int:
        return self.recipe.steps or round((self.recipe.epochs or 0) * self.steps_per_epoch)

    @property
    def warmup(self) -> int:
        recipe = self.recipe
        return recipe.warmup_steps or round((recipe.warmup_epochs or 0) * self.steps_per_epoch)

    def rate(self, step: int) -> float:
        """Return the learning rate after `step` steps."""
        if step < self.warmup:
            return self.recipe.lr * step / self.warmup
        left = (self.total - step) / (self.total - self.warmup)
        return float(self.recipe.lr * left**self.recipe.power)
