"""The ops between a step's matrix products, each as a dataclass of its arguments.

A `Backend` runs an op through the struct of the same name in csrc/core, or through its reference in
the framework's operators. Every array is contiguous, and an op allocates nothing.

B is the global batch size, D the embedding size, and n the number of this rank's classes. The
sampled classes lie in s *slots*. `index` lists them in ascending order, and any slots left over
hold n, as padding. An `index` of None means every class. A sample's *positive* class is its label,
and all others are its *negatives*.

With K *sub-centres*, a row of `weight` holds K centres, and each class in `index` takes K adjacent
slots. A sample sees only the nearest of a class's centres, and of equals the first.

An array has the accumulate dtype, float32 or float64, unless it is marked *compute*: the dtype of
the matrix products. `weight` is the stored centres, and `d_x` is the gradient of `x`.
"""

import math
from dataclasses import dataclass
from typing import Any

from pyshard import _C

# An array of the backend's framework.
Array = Any

# How many classes' marks are counted together.
CHUNK = _C.CHUNK
# A vector is divided by its norm, or by this if that is less.
MIN_NORM = 1e-12

# The slot of a sample whose class is not among this rank's.
OTHER_RANK, IGNORED, WRONG_LABEL = -1, -2, -3

# A rank's `statistics` are its count of sampled classes, or -1 if they did not fit, and then
# these rows of B numbers. The rows from COSINE_SUM or from BEST on may be left out.
#   ROW_MAX, SUM_EXP   the exponentials of the negative logits add up to exp(ROW_MAX) * SUM_EXP
#   COSINE             with the positive centre, or 0 if another rank has that centre
#   COSINE_SUM         over all sampled classes
#   BEST               the cosine of the nearest class. That is CLASS_HIGH * CLASS_BASE + CLASS_LOW,
#                      since one float32 could not hold every class's number.
ROW_MAX, SUM_EXP, COSINE, COSINE_SUM, BEST, CLASS_HIGH, CLASS_LOW = range(STATISTICS := 7)
CLASS_BASE = _C.CLASS_BASE

# The rows of `results`, [RESULTS, B], which are the same on every rank.
#   NORM              of the embedding
#   NEGATIVE_LSE      the log-sum-exp of the negative logits, or -inf if there are none
#   POSITIVE_COSINE   with the positive centre, before the margin
#   SAMPLE_LOSS       before the sample's weight
NORM, NEGATIVE_LSE, POSITIVE_COSINE, SAMPLE_LOSS = range(4)
# Then come the mean loss's derivatives: by NEGATIVE_LSE, times the scale; by POSITIVE_COSINE; by
# the target, which is that cosine with its margin; and by the total of COSINE_SUM.
LSE_GRAD, COSINE_GRAD, TARGET_GRAD, SUM_GRAD = range(4, RESULTS := 8)

# The entries of `reweighting`, [THRESHOLDS + B], whose last B are the samples' thresholds. Above
# its threshold, a negative cosine c counts as CONSTANT + LINEAR * c + QUADRATIC * c ** 2. HEADROOM
# is the logarithm of a bound on that polynomial's derivative.
CONSTANT, LINEAR, QUADRATIC, HEADROOM = range(THRESHOLDS := 4)

# The kinds of fault.
LABEL_FAULT, CAPACITY_FAULT = 1, 2


def accumulate_dtype_of(weight: Array) -> str:
    """Return the dtype of all arithmetic on these centres outside the matrix products."""
    return "float64" if weight.element_size() == 8 else "float32"


@dataclass(slots=True, kw_only=True)
class InitCentres:
    """Fills the centres with near-normal numbers, each a hash of `key` and its global position."""

    out: Array  # [n, K * D], as `weight`
    first_class: int
    key: int
    deviation: float


@dataclass(slots=True, kw_only=True)
class MarkClasses:
    """Marks each class that is a label, or whose hash has its top 53 bits below `threshold`."""

    labels: Array  # int64. Other ranks' classes are ignored.
    ignore_index: int | None
    first_class: int
    # These two give the hash's key, as in `keys.numbered`.
    key_prefix: str
    draws: Array  # One int64
    threshold: int
    marks: Array  # [n] uint8
    counts: Array  # [ceil(n / CHUNK)] int64


@dataclass(slots=True, kw_only=True)
class ListClasses:
    """Lists the marked classes in `index`, as many as fit."""

    marks: Array
    counts: Array
    index: Array  # [s / K] int64
    sampled: Array | None  # One int64: how many are marked


@dataclass(slots=True, kw_only=True)
class PrepareBatch:
    """Normalizes the embeddings, finds the slot of each label, and starts the statistics."""

    embeddings: Array  # [B, D]
    labels: Array  # [B] int64
    ignore_index: int | None
    weight: Array
    index: Array | None
    sampled: Array | None  # None if there is no padding.
    first_class: int
    all_classes: int
    scale: float
    slots: Array  # [B] int64: of the label's nearest sub-centre
    normalized: Array  # [B, D]
    normalized_compute: Array
    results: Array
    statistics: Array  # [1, 1 + rows * B]


@dataclass(slots=True, kw_only=True)
class HardNegatives:
    """A margin on the negative cosines c that are above cos(the positive angle + m2) - m3.

    Each counts as (t + 1) * c + t, as in MV-Softmax. With `running_t`, each counts as
    c * (running_t + c), as in CurricularFace.
    """

    m2: float = 0
    m3: float = 0
    t: float = 0
    # One float32 or float64. The batch's mean positive cosine enters it first, by `momentum`.
    running_t: Array | None = None
    momentum: float = 0


@dataclass(slots=True, kw_only=True)
class PrepareReweighting:
    """Computes `reweighting` from all ranks' positive cosines.

    A step that has a fault, as in `CrossEntropy`, or a cosine that is not finite, leaves
    `running_t` alone.
    """

    margin: HardNegatives
    statistics: Array  # [ranks, 1 + rows * B], as `PrepareBatch` left each rank's
    slots: Array
    fault: Array | None
    reweighting: Array


@dataclass(slots=True, kw_only=True)
class GatherCentres:
    """Writes the normalized centres of `count` slots, and zeros for all padding."""

    weight: Array
    index: Array | None
    first_slot: int
    count: int
    out: Array  # [padded, D] compute
    # These have an entry for every slot.
    inverse_norms: Array | None
    checksums: Array | None  # int64: of each stored centre's bits


@dataclass(slots=True, kw_only=True)
class Exponentiate:
    """Turns a tile's cosines into exp(scale * cosine - row_max), and adds them to the statistics.

    The positive class, the padding and all but each class's nearest sub-centre become 0, and do not
    count. A cosine that `reweighting` changes counts as changed, and what is stored for it is
    multiplied by the derivative of that change. A non-zero `filter_threshold` changes the cosines
    above it to 0. The search for the nearest class takes every cosine as it is, and of equals the
    first.
    """

    logits: Array  # [B, padded] compute
    tile: int
    first_slot: int
    count: int
    index: Array | None
    sampled: Array | None
    first_class: int
    slots: Array
    scale: float
    filter_threshold: float
    # [tiles, B]: each row's highest logit, at least -scale, plus HEADROOM. So no result exceeds 1.
    row_max: Array | None
    statistics: Array | None
    sub_centres: int = 1
    reweighting: Array | None = None


@dataclass(slots=True, kw_only=True)
class UpdateTopK:
    """Keeps each sample's k highest cosines so far, and of equal cosines the lowest classes.

    Each row is a binary heap, whose root is the farthest class. A row of equal numbers is a valid
    start.
    """

    logits: Array  # [B, padded] compute
    count: int
    first_class: int  # The class of the first column.
    cosines: Array  # [B, k]
    classes: Array  # [B, k] int64
    sub_centres: int = 1


@dataclass(slots=True, kw_only=True)
class CombineRanks:
    """Reduces the ranks' statistics to NEGATIVE_LSE, POSITIVE_COSINE and the predictions.

    Of classes that are equally near, the lowest is predicted.
    """

    statistics: Array  # [ranks, 1 + rows * B]
    results: Array
    predictions: Array | None  # [B] int64


@dataclass(slots=True, kw_only=True)
class MarginParameters:
    """A built-in margin: cos(m1 * angle + m2) - m3, or with running statistics AdaFace of `m2`."""

    m1: float = 1
    m2: float = 0
    m3: float = 0
    # Whether the target goes on falling where the widened angle passes pi.
    keeps_falling: bool = True
    # A cosine up to this has only `fallback_margin` subtracted.
    min_cosine: float = -math.inf
    fallback_margin: float = 0
    # AdaFace's statistics, one float32 each. The batch enters them first, weighted by `momentum`.
    batch_mean: Array | None = None
    batch_std: Array | None = None
    h: float = 0
    momentum: float = 0


@dataclass(slots=True, kw_only=True)
class CrossEntropy:
    """Computes the mean loss, and the rows of `results` from SAMPLE_LOSS on.

    A label out of range, or more sampled classes than slots on any rank, is a *fault*. From then
    until the host clears `fault`, the losses are NaN, the gradients are 0, and neither `draws` nor
    the margin's statistics change.
    """

    results: Array
    statistics: Array  # [ranks, 1 + rows * B]
    rank: int
    # This rank's part of the batch.
    own_start: int
    own_stop: int
    labels: Array
    slots: Array
    weights: Array | None  # [B]
    # Either a built-in margin, or the positive cosines as a user's margin has left them.
    margin: MarginParameters | None
    targets: Array | None  # [B]
    straight_through: bool
    scale: float
    label_smoothing: float
    loss: Array  # One number
    max_factor: Array  # One number above 0, which bounds this rank's factors in `TileBackward`
    # None where the host has ruled faults out.
    fault: Array | None  # One float32: 0, or NaN
    cause: Array | None  # [2] int64: on the rank that caused it, its kind and the label
    draws: Array | None  # One int64, which goes up by 1


@dataclass(slots=True, kw_only=True)
class TileBackward:
    """Accumulates the last tile's share of `d_normalized`, and scales the embeddings for this tile.

    The gradient of a tile's cosines is its exponentials times a factor for each sample, LSE_GRAD *
    exp(row_max - NEGATIVE_LSE). That factor is cheaper to apply to a product's result, or to its
    other operand. `d_loss` is left out until the end.
    """

    tile: int
    results: Array
    row_max: Array
    # For the last tile: d_normalized += factors * product. Tile 0's share overwrites it.
    product: Array | None  # [B, D] compute
    d_normalized: Array | None
    # For this tile: scaled_embeddings = factors / max_factor * normalized. That is at most 1, so
    # float16 neither overflows nor underflows.
    normalized: Array
    max_factor: Array
    scaled_embeddings: Array | None  # [B, D] compute


@dataclass(slots=True, kw_only=True)
class FactoredGradient:
    """The centres' gradient after 16-bit products, in a form that the update reads directly.

    A row is `factors[0] * products + factors[1] * centres + inverse_norms * smoothing_grad`. A
    label's row has a large part that 16 bits would spoil, so `label_rows` holds it in full.
    """

    products: Array  # [padded, D] compute
    # These three are as `GatherCentres` left them. Only a GPU's update has a use for the checksums.
    centres: Array
    inverse_norms: Array
    checksums: Array | None
    smoothing_grad: Array | None  # [D]
    factors: Array  # [s, 2]
    label_rows: Array  # [B, D]
    label_positions: Array  # [s] int64: in `label_rows`, or -1
    sub_centres: int


@dataclass(slots=True, kw_only=True)
class CentresBackward:
    """Takes the gradient of a tile's normalized centres back through the normalization.

    The incoming gradient is `d_loss * max_factor * product + smoothing_grad`. The result overwrites
    `centres`, or after 16-bit products goes into `factored`. A row's norm is finite only if the row
    is, so overflow checks and clipping need not read the rows.
    """

    first_slot: int
    count: int
    centres: Array  # [padded, D] compute
    product: Array  # [padded, D] compute
    inverse_norms: Array  # [s]
    d_loss: Array
    max_factor: Array
    smoothing_grad: Array | None  # [D]
    row_norms: Array  # [s]
    factored: FactoredGradient | None


@dataclass(slots=True, kw_only=True)
class AddPositiveGradient:
    """Adds each sample's gradient on its positive centre to `rows` or `factored`, and the norms.

    The gradient of the positive cosine is `d_loss * COSINE_GRAD`, plus any `d_cosines` from a
    user's margin.
    """

    weight: Array
    index: Array | None
    slots: Array
    normalized: Array
    results: Array
    d_loss: Array
    d_cosines: Array | None
    rows: Array | None  # [s, D]
    factored: FactoredGradient | None
    row_norms: Array


@dataclass(slots=True, kw_only=True)
class EmbeddingsBackward:
    """Completes `d_normalized`, and turns it into this rank's share of the embeddings' gradient.

    It adds the last tile's `product` as `TileBackward` would, SUM_GRAD * `centre_sum`, and the
    positive centres' part. The share is multiplied by `factor`, except for the part from `d_norms`.
    """

    weight: Array
    index: Array | None
    slots: Array
    normalized: Array
    results: Array
    row_max: Array
    product: Array | None  # None if there are no tiles.
    centre_sum: Array | None  # [D]
    d_loss: Array
    d_cosines: Array | None
    d_norms: Array | None
    factor: float
    d_normalized: Array


@dataclass(slots=True, kw_only=True)
class ExpandGradient:
    """Multiplies out the rows of a factored gradient."""

    factored: FactoredGradient
    rows: Array  # [s, D]


@dataclass(slots=True, kw_only=True)
class FlagNonFinite:
    """Sets `flags[0]` to 1 if a value is not finite or `found_inf` is set, and otherwise to 0.

    `flags[1]` counts the times that the flag was set with no loss scaler at work.
    """

    values: Array  # A vector
    found_inf: Array | None  # One float32
    flags: Array  # [2] float32


# The coefficients of a step. With g = gradient_factor * gradient, for SGD plus decay * weight:
#   m = first_moment = keep_first * first_moment + take_first * g
#   v = second_moment = keep_second * second_moment + take_second * g ** 2
#   SGD: weight -= lr * g, or with momentum lr * (gradient_share * g + momentum_share * m)
#   AdamW: weight = decay * weight - lr * m / (root_correction * sqrt(v) + eps)
COEFFICIENTS = (
    *("lr", "gradient_factor", "decay", "keep_first", "take_first", "keep_second", "take_second"),
    *("gradient_share", "momentum_share", "root_correction", "eps"),
)


@dataclass(slots=True, kw_only=True)
class PrepareUpdate:
    """Counts a step unless it is skipped, and computes its coefficients from torch's settings."""

    rule: _C.Rule
    lr: float
    weight_decay: float
    maximize: bool
    momentum: float = 0
    dampening: float = 0
    nesterov: bool = False
    betas: tuple[float, float] = (0, 0)
    eps: float = 0
    # Each of these is one number.
    lr_on_device: Array | None  # In place of `lr`.
    factor: Array | None  # Multiplies the gradient.
    skip: Array | None  # float32
    step: Array | None  # float32
    coefficients: Array  # One for each of COEFFICIENTS
    key_prefix: str
    key: Array | None  # One int64: that of `keys.numbered` for the step


@dataclass(slots=True, kw_only=True)
class Update:
    """Takes one step. bfloat16 is rounded stochastically, by a hash of `key` and the class."""

    rule: _C.Rule
    coefficients: Array
    weight: Array
    # The rule's state, each like `weight`. Only AMSGrad has the third.
    first_moment: Array | None = None
    second_moment: Array | None = None
    max_second_moment: Array | None = None
    # One of these two is the gradient.
    gradient: Array | None  # [s / K, K * D]
    factored: FactoredGradient | None
    index: Array | None
    every_row: bool  # Whether rows with no gradient move too, as if it were zero.
    skip: Array | None
    key: Array | None
    first_class: int
