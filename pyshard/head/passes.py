"""The passes between a step's matrix products, each as a record of its arguments.

A `Backend` runs them: natively, through the struct of the same name in csrc/core, or as plain twins
in the framework's own operators. Every array is contiguous, and a pass allocates nothing.

B is the global batch, D the embedding size, n this rank's classes, and s those of them that are
sampled. A slot is a class's place in the sample. An array is of the *real* type, float32 or
float64, unless it is *narrow*, as the products' operands are. `weight` is the stored centres.
`d_x` is the gradient of `x`.
"""

from dataclasses import dataclass
from typing import Any

from pyshard import _C

# An array of the backend's framework.
Array = Any

# The classes whose marks are counted together.
CHUNK = _C.CHUNK
# The rows of a rank's statistics. For each sample, the exponentials of the other classes' logits
# add up to exp(PEAK) * SUM. COSINE is with its own centre, or 0 if another rank has that.
PEAK, SUM, COSINE = range(STATISTICS := 3)
# The rows of each sample's nearest class so far: its cosine, and its number as
# CLASS_HIGH * CLASS_BASE + CLASS_LOW, since one float32 could not hold every number.
BEST, CLASS_HIGH, CLASS_LOW = range(NEAREST := 3)
CLASS_BASE = _C.CLASS_BASE
# A vector is divided by its norm, or by this if that is less.
MIN_NORM = 1e-12


@dataclass(slots=True, kw_only=True)
class DrawCentres:
    """Bell-shaped numbers, each a hash of `key` and of its place among all ranks' centres."""

    out: Array  # [n, D], as `weight`
    first_class: int
    key: int
    deviation: float


@dataclass(slots=True, kw_only=True)
class MarkSample:
    """Marks each class that is a label, or whose hash has its top 53 bits below `threshold`."""

    labels: Array  # int64. Those of no class of ours are ignored.
    first_class: int
    key: int
    threshold: int
    marks: Array  # [n] uint8
    counts: Array  # [ceil(n / CHUNK)] int64


@dataclass(slots=True, kw_only=True)
class ListSample:
    """The marked classes, ascending."""

    marks: Array
    counts: Array
    index: Array  # [s] int64


@dataclass(slots=True, kw_only=True)
class PrepareSamples:
    """Normalises the embeddings, finds each one's class, and starts the statistics."""

    embeddings: Array  # [B, D]
    labels: Array  # [B] int64
    weight: Array
    index: Array | None  # None is every class.
    first_class: int
    scale: float
    classes: Array  # [B] int64: rows of `weight`, or -1 for another rank's class
    slots: Array  # [B] int64, or -1
    units: Array  # [B, D]
    narrow_units: Array
    norms: Array  # [B]
    inverse_norms: Array
    statistics: Array  # [STATISTICS, B]


@dataclass(slots=True, kw_only=True)
class GatherCentres:
    """`weight[index]` as unit vectors, and then rows of zeros."""

    weight: Array
    index: Array | None
    out: Array  # [padded, D] narrow


@dataclass(slots=True, kw_only=True)
class Exponentiate:
    """Turns a tile's cosines into exp(scale * cosine - peak), and adds them to the statistics.

    The sample's own class and the padding become 0, and do not count. A cosine above a
    `filter_threshold` that is not 0 counts as a cosine of 0, and becomes 0: it has no gradient.
    For `nearest`, every cosine counts as it is, and of equal ones the first.
    """

    logits: Array  # [B, padded] narrow
    slots: Array
    first_slot: int
    count: int  # Of the columns that are not padding.
    scale: float
    filter_threshold: float
    peaks: Array  # [B]: each row's highest logit, and at least -scale
    statistics: Array | None
    nearest: Array | None = None  # [NEAREST, B]
    # With `first_class`, each column's class. If it is None, the slots are the rank's classes.
    index: Array | None = None  # [count]
    first_class: int = 0


@dataclass(slots=True, kw_only=True)
class CombineRanks:
    """Each sample's log sum exp of other classes' logits, and its cosine with its own centre."""

    statistics: Array  # [ranks, STATISTICS, B]
    others: Array  # [B]: -inf if there is no other class
    cosines: Array


@dataclass(slots=True, kw_only=True)
class TileFactors:
    """The gradient of a tile's cosines is its exponentials, times these factors for each sample.

    They are cheaper to apply to a product's other operand, or to its result.
    """

    d_others: Array
    others: Array
    peaks: Array
    scale: float
    factors: Array  # [B]
    largest: Array  # [1]: of their magnitudes, and above 0


@dataclass(slots=True, kw_only=True)
class StartUnitGradient:
    """d_units = d_cosines * the sample's own centre as a unit vector, where that is ours."""

    weight: Array
    classes: Array
    d_cosines: Array
    d_units: Array


@dataclass(slots=True, kw_only=True)
class AddUnitGradient:
    """d_units += factors * product."""

    product: Array  # [B, D] narrow
    factors: Array
    d_units: Array


@dataclass(slots=True, kw_only=True)
class WeighUnits:
    """out = factors / largest * units: at most 1, so float16 neither overflows nor loses it all."""

    units: Array
    factors: Array
    largest: Array
    out: Array  # [B, D] narrow


@dataclass(slots=True, kw_only=True)
class ProjectCentres:
    """From the gradient of the unit centres, `largest * product`, to that of `weight[index]`.

    A row's norm is finite only if the row is, so checking and clipping need not read the rows.
    """

    weight: Array
    index: Array | None
    product: Array  # [padded, D] narrow
    largest: Array
    rows: Array  # [count, D]
    row_norms: Array  # [count]


@dataclass(slots=True, kw_only=True)
class AddOwnGradient:
    """Adds each sample's pull on its own centre to the gradient, and keeps the norms right."""

    weight: Array
    units: Array
    classes: Array
    slots: Array
    d_cosines: Array
    rows: Array  # [s, D]
    row_norms: Array


@dataclass(slots=True, kw_only=True)
class AddCommonGradient:
    """Adds a gradient that all the unit centres share to that of `weight[index]`."""

    weight: Array
    index: Array | None
    d_unit: Array  # [D]
    rows: Array  # [count, D]
    row_norms: Array


@dataclass(slots=True, kw_only=True)
class ProjectEmbeddings:
    """From the gradients of the units and the norms to that of the embeddings, times `factor`."""

    d_units: Array
    d_norms: Array
    units: Array
    inverse_norms: Array
    factor: float
    out: Array


@dataclass(frozen=True, slots=True, kw_only=True)
class Coefficients:
    """With g = gradient_factor * gradient, and for SGD plus decay * weight:

    first = keep_first * first + take_first * g
    second = keep_second * second + take_second * g ** 2
    SGD: weight -= lr * g, or with momentum lr * (gradient_share * g + momentum_share * first)
    AdamW: weight = decay * weight - lr * first / (root_correction * sqrt(second) + eps)
    """

    lr: float
    gradient_factor: float
    decay: float
    keep_first: float = 0
    take_first: float = 0
    keep_second: float = 0
    take_second: float = 0
    gradient_share: float = 0
    momentum_share: float = 0
    root_correction: float = 0
    eps: float = 0


@dataclass(slots=True, kw_only=True)
class Update:
    """One optimizer step. bfloat16 is rounded stochastically, by a hash of `key` and the class."""

    rule: _C.Rule
    coefficients: Coefficients
    weight: Array
    # The rule's state, each like `weight`. AMSGrad's `peak` is the highest `second` so far.
    first: Array | None = None
    second: Array | None = None
    peak: Array | None = None
    gradient: Array  # [s, D]
    index: Array | None
    factor: Array | None  # [1]: multiplies the gradient
    every_row: bool  # Whether rows with no gradient move too, as if it were zero.
    key: int
    first_class: int
