"""The margins' formulas, which change each sample's cosine with the centre of its class.

Each framework mixes these classes into its own kind of module, so `forward` uses only `Operators`
and methods that all frameworks' tensors have. A user's subclass builds on `forward`. For the
built-in margins themselves, the head runs the same formulas in csrc/core/loss.h.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from pyshard.errors import ArgumentError, ArgumentTypeError, listed, number
from pyshard.head import ops
from pyshard.head.ops import Array
from pyshard.resharding.dtypes import dtype_name

# Copies of a margin's buffers, which a recomputed forward pass uses in place of the originals.
Buffers = dict[str, Array] | None

_EPSILON = {"float64": 2**-52, "float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}
_ADAFACE_EPSILON = 1e-3


class Operators(NamedTuple):
    """The operators that frameworks spell differently, or that one does in fewer launches."""

    # (x, low, high)
    clip: Callable[[Array, float, float], Array]
    # (x, y, factor) -> x - factor * y
    subtract: Callable[[Array, Array, float], Array]
    floor_divide: Callable[[Array, float], Array]
    # (condition, x, y)
    where: Callable[[Array, Array, Array], Array]
    # (x, like) -> x in the dtype of `like`
    cast_like: Callable[[Array, Array], Array]
    # (value) -> a float32 vector of that one number
    statistic: Callable[[float], Array]


def angles_of(cosines: Array, operators: Operators) -> Array:
    """Return arccos, with no gradient at -1 and 1, where the true gradient is infinite."""
    limit = 1 - _EPSILON[dtype_name(cosines.dtype)]
    inner = operators.clip(cosines, -limit, limit).acos()
    return inner + (cosines.clip(-1, 1).acos() - inner).detach()


class Margin:
    """The settings that every margin has. Its `forward` leaves the cosines as they are."""

    _operators: ClassVar[Operators]
    # The settings of a built-in class, besides those that every margin has.
    _settings: ClassVar[tuple[str, ...]] = ()

    training: bool
    register_buffer: Any
    children: Any

    def __init__(
        self, scale: float = 64.0, *, filter_threshold: float = 0.0, straight_through: bool = False
    ) -> None:
        super().__init__()
        self.scale = number(scale, "scale", math.ulp(0))
        self.filter_threshold = number(filter_threshold, "filter_threshold", 0, 1)
        self.straight_through = straight_through

    def __setattr__(self, name: str, value: Any) -> None:
        is_built_in = type(self).__module__.partition(".")[0] == "pyshard"
        settings = (*self._settings, "scale", "filter_threshold", "straight_through")
        is_setting = name in (*settings, "training") or name.startswith("_")
        is_number = isinstance(value, int | float) or getattr(value, "ndim", None) == 0
        if is_built_in and is_number and not is_setting:
            if hasattr(getattr(self, name, None), "fill_"):
                raise ArgumentError(f"{name} is a buffer. To set it, call {name}.fill_({value}).")
            raise ArgumentError(
                f"{type(self).__name__} has no setting {name!r}, so that would change nothing. It "
                f"has: {listed(settings)}."
            )
        super().__setattr__(name, value)

    def forward(self, cosines: Array, norms: Array) -> Array:
        """Return the cosines with the margin applied.

        Both arguments have an entry for each sample of the global batch, and are the same on every
        rank.

        Args:
            cosines: Each sample's cosine with the centre of its class.
            norms: The norm of each sample's embedding.
        """
        return cosines

    def _kernel_parameters(self, buffers: Buffers) -> ops.MarginParameters | None:
        """Describe this class's `forward` to csrc/core/loss.h. A new margin may leave it out."""
        return ops.MarginParameters()

    def _statistic(self, name: str, buffers: Buffers) -> Array:
        """Return a buffer that holds a running statistic."""
        value = getattr(self, name) if buffers is None else buffers[name]
        if value.element_size() < 4:
            raise ArgumentTypeError(
                f"The margin's {name} is {dtype_name(value.dtype)}, which would round its updates "
                "away. For 16-bit centres, pass dtype to PartialFC, and do not cast the margin."
            )
        return value

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in settings_of(self).items() if value)


def settings_of(margin: Margin) -> dict[str, Any]:
    return {k: v for k, v in vars(margin).items() if k[0] != "_" and k != "training"}


def _alias(name: str) -> Any:
    """Return a property that is a second name for a setting."""
    return property(lambda self: getattr(self, name), lambda self, x: setattr(self, name, x))


class CombinedMargin(Margin):
    _settings: ClassVar[tuple[str, ...]] = ("m1", "m2", "m3")

    def __init__(
        self,
        scale: float = 64.0,
        m1: float = 1.0,
        m2: float = 0.3,
        m3: float = 0.2,
        *,
        filter_threshold: float = 0.0,
        straight_through: bool = False,
    ) -> None:
        super().__init__(
            scale, filter_threshold=filter_threshold, straight_through=straight_through
        )
        self.m1, self.m2, self.m3 = number(m1, "m1", 0), number(m2, "m2"), number(m3, "m3")

    def forward(self, cosines: Array, norms: Array) -> Array:
        if self.m1 == 1 and self.m2 == 0:
            return cosines - self.m3
        operators = self._operators
        angles = angles_of(cosines, operators)
        if self.m1 != 1:
            angles = self.m1 * angles
        angles = angles + self.m2
        if self.straight_through:
            targets = angles.cos()
        else:
            # Past pi the cosine rises again, and would push a sample further off. Keep it falling.
            turns = operators.floor_divide(angles.detach(), math.pi).clip(min=0)
            targets = operators.subtract(operators.subtract(angles, turns, math.pi).cos(), turns, 2)
        return targets - self.m3 if self.m3 else targets

    def _kernel_parameters(self, buffers: Buffers) -> ops.MarginParameters | None:
        if not are_numbers(self.m1, self.m2, self.m3):
            return None
        return ops.MarginParameters(m1=self.m1, m2=self.m2, m3=self.m3)


class ArcFace(CombinedMargin):
    _settings = ("margin", "m1", "m2", "m3")
    margin = _alias("m2")

    def __init__(
        self,
        scale: float = 64.0,
        margin: float = 0.5,
        *,
        filter_threshold: float = 0.0,
        straight_through: bool = False,
    ) -> None:
        super().__init__(
            scale,
            1,
            margin,
            0,
            filter_threshold=filter_threshold,
            straight_through=straight_through,
        )


class CosFace(CombinedMargin):
    _settings = ("margin", "m1", "m2", "m3")
    margin = _alias("m3")

    def __init__(
        self, scale: float = 64.0, margin: float = 0.4, *, filter_threshold: float = 0.0
    ) -> None:
        super().__init__(scale, 1, 0, margin, filter_threshold=filter_threshold)


class AdaFace(Margin):
    _settings = ("margin", "h", "momentum")

    def __init__(
        self,
        scale: float = 64.0,
        margin: float = 0.4,
        h: float = 0.333,
        momentum: float = 0.01,
        *,
        filter_threshold: float = 0.0,
    ) -> None:
        super().__init__(scale, filter_threshold=filter_threshold)
        self.margin, self.h = number(margin, "margin"), number(h, "h")
        self.momentum = number(momentum, "momentum", 0, 1)
        self.register_buffer("batch_mean", self._operators.statistic(20.0))
        self.register_buffer("batch_std", self._operators.statistic(100.0))

    def forward(self, cosines: Array, norms: Array) -> Array:
        operators = self._operators
        mean, std = self._statistic("batch_mean", None), self._statistic("batch_std", None)
        if cosines.shape[0] == 0:
            return cosines
        is_finite, norms = norms.isfinite().all(), norms.detach().clip(0.001, 100)
        if self.training and norms.shape[0] > 1:
            for running, seen in ((mean, norms.mean()), (std, norms.std())):
                change = self.momentum * (operators.cast_like(seen, running) - running)
                running.add_(operators.where(is_finite, change, 0 * running))
        mean, spread = (operators.cast_like(x, norms) for x in (mean, std + _ADAFACE_EPSILON))
        quality = (self.h * (norms - mean) / spread).clip(-1, 1)
        angles = angles_of(cosines, operators) - self.margin * quality
        angles = angles.clip(_ADAFACE_EPSILON, math.pi - _ADAFACE_EPSILON)
        return angles.cos() - self.margin * (1 + quality)

    def _kernel_parameters(self, buffers: Buffers) -> ops.MarginParameters | None:
        mean, std = self._statistic("batch_mean", buffers), self._statistic("batch_std", buffers)
        is_float32 = mean.element_size() == std.element_size() == 4
        if not (is_float32 and are_numbers(self.margin, self.h, self.momentum)):
            return None
        momentum = self.momentum if self.training else 0
        return ops.MarginParameters(
            m2=self.margin, batch_mean=mean, batch_std=std, h=self.h, momentum=momentum
        )


def kernel_parameters(margin: Any, buffers: Buffers = None) -> ops.MarginParameters | None:
    """Return the kernel's form of a margin, or None if autograd must run its `forward`."""
    owner = next(kind for kind in type(margin).__mro__ if "_kernel_parameters" in vars(kind))
    is_overridden = getattr(margin.forward, "__func__", None) is not vars(owner).get("forward")
    if is_overridden or margin._is_intercepted():  # noqa: SLF001
        return None
    parameters: ops.MarginParameters | None = margin._kernel_parameters(buffers)  # noqa: SLF001
    return parameters


def are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) for value in values)
