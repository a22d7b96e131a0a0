"""The passes between a step's matrix products, each as a record of its arguments.

A `Backend` runs them: natively, through the struct of the same name in csrc/core, or as plain twins
in the framework's own operators. Every array is contiguous, and a pass allocates nothing.

B is the global batch, D the embedding size, and n this rank's classes. The sample has s slots. Its
`index` lists the sampled classes in ascending order, and any slots left over hold n, as padding. An
`index` of None is every class. An array is of the *real* type, float32 or float64, unless it is
*narrow*, as the products' operands are. `weight` is the stored centres. `d_x` is the gradient of
`x`.
"""

from dataclasses import dataclass
from typing import Any

from pyshard import _C

# An array of the backend's framework.
Array = Any

# The classes whose marks are counted together.
CHUNK = _C.CHUNK
# A vector is divided by its norm, or by this if that is less.
MIN_NORM = 1e-12

# What stands in place of a sample's slot, if its class is none of this rank's.
OTHER_RANK, IGNORED, WRONG_LABEL = -1, -2, -3

# A rank's `statistics` are its count of sampled classes, or -1 if they were more than s, and then
# these rows of B numbers. The rows from COSINE_SUM or from BEST on may be left out.
#   ROW_MAX, SUM_EXP    the exponentials of the other classes' logits add up to exp(ROW_MAX) * SUM_EXP
#   COSINE       with the sample's own centre, or 0 if another rank has that
#   COSINE_SUM   over all sampled classes
#   BEST         the cosine of the nearest class, which is CLASS_HIGH * CLASS_BASE + CLASS_LOW,
#                since one float32 could not hold every class's number
ROW_MAX, SUM_EXP, COSINE, COSINE_SUM, BEST, CLASS_HIGH, CLASS_LOW = range(STATISTICS := 7)
CLASS_BASE = _C.CLASS_BASE

# The rows of `results`, [RESULTS, B], which are the same on every rank.
#   NORM           of the embedding
#   NEGATIVE_LSE   the log sum exp of the other classes' logits, or -inf if there are none
#   POSITIVE_COSINE     with the sample's own centre, before the margin
#   SAMPLE_LOSS    before the sample's weight
NORM, NEGATIVE_LSE, POSITIVE_COSINE, SAMPLE_LOSS = range(4)
# Then the mean loss's derivatives: by NEGATIVE_LSE, times the scale; by POSITIVE_COSINE; by that cosine
# with its margin; and by the total of COSINE_SUM.
LSE_GRAD, COSINE_GRAD, TARGET_GRAD, SUM_GRAD = range(4, RESULTS := 8)

# The kinds of fault.
LABEL_FAULT, CAPACITY_FAULT = 1, 2


def accumulate_dtype_of(weight: Array) -> str:
    """Return the dtype of all arithmetic on these centres outside the matrix products."""
    return "float64" if weight.element_size() == 8 else "float32"


@dataclass(slots=True, kw_only=True)
class InitCentres:
    """Bell-shaped numbers, each a hash of `key` and of its place among all ranks' centres."""

    out: Array  # [n, D], as `weight`
    first_class: int
    key: int
    deviation: float


@dataclass(slots=True, kw_only=True)
class MarkClasses:
    """Marks each class that is a label, or whose hash has its top 53 bits below `threshold`."""

    labels: Array  # int64. Those of no class of ours are ignored.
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
    """The marked classes, as many as fit."""

    marks: Array
    counts: Array
    index: Array  # [s] int64
    sampled: Array | None  # One int64: how many are marked


@dataclass(slots=True, kw_only=True)
class PrepareBatch:
    """Normalises the embeddings, finds each one's slot, and starts the statistics."""

    embeddings: Array  # [B, D]
    labels: Array  # [B] int64
    ignore_index: int | None
    weight: Array
    index: Array | None
    sampled: Array | None  # None if there is no padding.
    first_class: int
    all_classes: int
    scale: float
    slots: Array  # [B] int64
    normalized: Array  # [B, D]
    normalized_compute: Array
    results: Array
    statistics: Array  # [1, 1 + rows * B]


@dataclass(slots=True, kw_only=True)
class GatherCentres:
    """The centres of `count` slots as unit vectors, and zeros for all padding."""

    weight: Array
    index: Array | None
    first_slot: int
    count: int
    out: Array  # [padded, D] narrow
    # These have an entry for every slot of the sample.
    inverse_norms: Array | None
    checksums: Array | None  # int64: of each stored centre's bits


@dataclass(slots=True, kw_only=True)
class Exponentiate:
    """Turns a tile's cosines into exp(scale * cosine - peak), and adds them to the statistics.

    The sample's own class and the padding become 0, and do not count. A cosine above a
    `filter_threshold` that is not 0 counts as a cosine of 0, and becomes 0: it has no gradient.
    For the nearest class, every cosine counts as it is, and of equal ones the first.
    """

    logits: Array  # [B, padded] narrow
    tile: int
    first_slot: int
    count: int
    index: Array | None
    sampled: Array | None
    first_class: int
    slots: Array
    scale: float
    filter_threshold: float
    row_max: Array | None  # [tiles, B]: each row's highest logit, and at least -scale
    statistics: Array | None


@dataclass(slots=True, kw_only=True)
class UpdateTopK:
    """Keeps each sample's k highest cosines so far, and of equal ones the lowest classes.

    A sample's are a binary heap, whose first entry is the farthest. Any equal numbers start it.
    """

    logits: Array  # [B, padded] narrow
    count: int
    first_class: int  # Of the first column.
    cosines: Array  # [B, k]
    classes: Array  # [B, k] int64


@dataclass(slots=True, kw_only=True)
class CombineRanks:
    """Fills in NEGATIVE_LSE and POSITIVE_COSINE. Of classes that are equally near, the lowest wins."""

    statistics: Array  # [ranks, 1 + rows * B]
    results: Array
    predictions: Array | None  # [B] int64


@dataclass(slots=True, kw_only=True)
class MarginParameters:
    """A built-in margin: cos(m1 * angle + m2) - m3, or with running statistics AdaFace's `m2`."""

    m1: float = 1
    m2: float = 0
    m3: float = 0
    # One float32 each. The batch goes into them first, with the weight `momentum`.
    batch_mean: Array | None = None
    batch_std: Array | None = None
    h: float = 0
    momentum: float = 0


@dataclass(slots=True, kw_only=True)
class CrossEntropy:
    """The mean loss, and the rows of `results` from SAMPLE_LOSS on.

    A wrong label, or any rank's sample that did not fit, is a *fault*. From then until someone
    clears `fault`, the losses are NaN, the slopes 0, and neither `draws` nor the margin changes.
    """

    results: Array
    statistics: Array  # Of all ranks.
    rank: int
    # This rank's part of the batch.
    own_start: int
    own_stop: int
    labels: Array
    slots: Array
    weights: Array | None  # [B]
    # Either a built-in margin, or the own cosines as a user's margin has left them.
    margin: MarginParameters | None
    targets: Array | None  # [B]
    straight_through: bool
    scale: float
    label_smoothing: float
    loss: Array  # One number
    max_factor: Array  # One number above 0: no factor of `TileBackward` on this rank is larger.
    # None where the host has ruled faults out.
    fault: Array | None  # One float32: 0, or NaN
    cause: Array | None  # [2] int64: on the rank that caused it, its kind and the label
    draws: Array | None  # One int64, which goes up by 1


@dataclass(slots=True, kw_only=True)
class TileBackward:
    """The work on the samples between two tiles' products in the backward pass.

    The gradient of a tile's cosines is its exponentials, times a factor for each sample:
    LSE_GRAD * exp(peak - NEGATIVE_LSE). That is cheaper to apply to a product's result, or to its
    other operand. `d_loss` is left out until the end.
    """

    tile: int
    results: Array
    row_max: Array
    # Of the tile before: d_normalized += factors * product. The first one finds d_normalized unfilled.
    product: Array | None  # [B, D] narrow
    d_normalized: Array | None
    # Of this one: factors / largest * units. That is at most 1, so float16 neither overflows nor
    # loses it all.
    normalized: Array
    max_factor: Array
    scaled_embeddings: Array | None  # [B, D] narrow


@dataclass(slots=True, kw_only=True)
class FactoredGradient:
    """The centres' gradient after 16-bit products, which the update reads as it is.

    A row is `factors[0] * products + factors[1] * centres + inverse_norms * smoothing_grad`. A label's row
    has a large part that 16 bits would spoil, and is whole in `label_rows`.
    """

    products: Array  # [padded, D] narrow
    # These three are as `GatherCentres` left them. Only a GPU's update has a use for the checksums.
    centres: Array
    inverse_norms: Array
    checksums: Array | None
    smoothing_grad: Array | None  # [D]
    factors: Array  # [s, 2]
    label_rows: Array  # [B, D]
    label_positions: Array  # [s] int64: in `label_rows`, or -1


@dataclass(slots=True, kw_only=True)
class CentresBackward:
    """From the gradient of a tile's unit centres, `d_loss * max_factor * product + smoothing_grad`, to theirs.

    That takes the place of real `centres`, or for 16-bit ones goes into `factored`. A row's norm
    is finite only if the row is, so checking and clipping need not read the rows.
    """

    first_slot: int
    count: int
    centres: Array  # [padded, D] narrow
    product: Array  # [padded, D] narrow
    inverse_norms: Array  # [s]
    d_loss: Array
    max_factor: Array
    smoothing_grad: Array | None  # [D]
    row_norms: Array  # [s]
    factored: FactoredGradient | None


@dataclass(slots=True, kw_only=True)
class AddPositiveGradient:
    """Adds each sample's pull on its own centre to `rows` or `factored`, and keeps the norms right.

    The pull is `d_loss * COSINE_GRAD`, plus any `d_cosines` from a user's margin.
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

    It adds the last tile's `product` as `TileBackward` would, SUM_GRAD * `centre_sum`, and the pull of
    the own centres. The share is multiplied by `factor`, but for the part from `d_norms`.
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
    """Writes out the rows of a factored gradient."""

    factored: FactoredGradient
    rows: Array  # [s, D]


@dataclass(slots=True, kw_only=True)
class FlagNonFinite:
    """Sets `flags[0]` to 1 if a value is not finite or a loss scaler has found one, or else to 0.

    `flags[1]` counts the times that it was set with no scaler at work.
    """

    values: Array  # A vector
    found_inf: Array | None  # One float32
    flags: Array  # [2] float32


# What `PrepareUpdate` works out. With g = gradient_factor * gradient, for SGD plus decay * weight:
#   first = keep_first * first + take_first * g
#   second = keep_second * second + take_second * g ** 2
#   SGD: weight -= lr * g, or with momentum lr * (gradient_share * g + momentum_share * first)
#   AdamW: weight = decay * weight - lr * first / (root_correction * sqrt(second) + eps)
COEFFICIENTS = (
    *("lr", "gradient_factor", "decay", "keep_first", "take_first", "keep_second", "take_second"),
    *("gradient_share", "momentum_share", "root_correction", "eps"),
)


@dataclass(slots=True, kw_only=True)
class PrepareUpdate:
    """Counts a step unless it is skipped, and works out its numbers. The settings are torch's."""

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
    """One optimizer step. bfloat16 is rounded stochastically, by a hash of `key` and the class."""

    rule: _C.Rule
    coefficients: Array
    weight: Array
    # The rule's state, each like `weight`. AMSGrad's `peak` is the highest `second` so far.
    first_moment: Array | None = None
    second_moment: Array | None = None
    max_second_moment: Array | None = None
    # One of these two is the gradient.
    gradient: Array | None  # [s, D]
    factored: FactoredGradient | None
    index: Array | None
    every_row: bool  # Whether rows with no gradient move too, as if it were zero.
    skip: Array | None
    key: Array | None
    first_class: int
