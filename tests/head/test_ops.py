"""Every native op beside its reference, on the arguments that real steps give it."""

import copy
import dataclasses

import pytest
import torch
from torch.testing import assert_close

import pyshard
from pyshard import _C, AdaFace, ArcFace, Margin, PartialFC, optim
from pyshard.head import keys, ops, tiles
from pyshard.training import reference
from pyshard.training.backend import TorchBackend
from tests.training.reference import batch
from tests.training.variants import VARIANTS

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
PRECISIONS = [
    (F64, F64),
    *((stored, compute_dtype) for stored in (F32, BF16) for compute_dtype in (F32, F16, BF16)),
]
# These must be the same on every path, or a seed would not keep its centres and samples.
EXACT = (ops.InitCentres, ops.MarkClasses, ops.ListClasses)


def arrays_of(op, prefix=""):
    """Return an op's arrays, and those of the dataclasses in it."""
    arrays = {}
    for field in dataclasses.fields(op):
        value = getattr(op, field.name)
        if dataclasses.is_dataclass(value):
            arrays |= arrays_of(value, f"{field.name}.")
        elif torch.is_tensor(value):
            arrays[prefix + field.name] = value.detach()
    return arrays


def copy_on_host(op):
    on_host = copy.copy(op)
    for field in dataclasses.fields(op):
        value = getattr(op, field.name)
        if dataclasses.is_dataclass(value):
            setattr(on_host, field.name, copy_on_host(value))
        elif torch.is_tensor(value):
            setattr(on_host, field.name, value.detach().to("cpu", copy=True))
    return on_host


def assert_same(op, actual, expected, name):
    label = f"{type(op).__name__}.{name}"
    if isinstance(op, EXACT) or not expected.is_floating_point():
        assert torch.equal(actual, expected), label
        return
    # One step of the 16-bit types, and what a scale of 64 makes of a few in the others.
    error = torch.finfo(expected.dtype).eps * (1 if expected.itemsize == 2 else 200)
    magnitudes = expected.double().abs().nan_to_num(0, 0, 0)
    typical = magnitudes.mean().item() if expected.numel() else 0
    atol = error * max(typical, torch.finfo(expected.dtype).tiny)
    assert_close(actual, expected, rtol=error, atol=atol, equal_nan=True, msg=lambda m: label + m)


@pytest.fixture
def compared(monkeypatch):
    """Runs each op both ways. Holds the kinds that have been compared."""
    kinds, run_natively = set(), TorchBackend.run

    def run_both(backend, op):
        on_host = copy_on_host(op)
        run_natively(backend, op)
        reference.run(on_host)
        for (name, array), expected in zip(
            arrays_of(op).items(), arrays_of(on_host).values(), strict=True
        ):
            # Each row of the results has a scale of its own.
            pairs = zip(array, expected, strict=True) if name == "results" else [(array, expected)]
            for ours, referenced in pairs:
                assert_same(op, ours.cpu(), referenced, name)
        kinds.add(type(op))

    def unfilled(backend, shape, dtype):
        """As on the stand-in, so that leftovers in memory cannot widen a tolerance."""
        filling = {"int64": -1, "uint8": 255}.get(dtype, torch.nan)
        return torch.full(shape, filling, dtype=getattr(torch, dtype), device=backend.device)

    monkeypatch.setattr(TorchBackend, "run", run_both)
    monkeypatch.setattr(TorchBackend, "empty", unfilled)
    return kinds


def step(head, size, compute_dtype=F32, optimizer=None):
    device = head.weight.device
    x, labels = batch(size, head.embedding_size, head.num_classes, device=device)
    labels[size // 2 :: 3] = head.num_classes - 1  # Many samples of one class.
    with torch.autocast(device.type, compute_dtype, enabled=compute_dtype.itemsize == 2):
        loss = head(x, labels)
    loss.backward()
    optim.clip_grad_norm_([head.weight], 5)
    (optimizer or optim.SGD([head.weight], 0.01, momentum=0.9)).step()
    assert head.weight.grad.isfinite().all()
    head.zero_grad()


@pytest.mark.parametrize(("stored", "compute_dtype"), PRECISIONS, ids=str)
@pytest.mark.parametrize(
    ("width", "rate", "threshold"), [(37, 0.5, 0.2), (512, 1, 0), (507, 0.9, 0), (644, 0.5, 0)]
)
def test_every_op_of_a_step_agrees(
    device, compared, monkeypatch, stored, compute_dtype, width, rate, threshold
):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", tiles.ALIGNMENT)
    head = PartialFC(
        width,
        151,
        margin=ArcFace(filter_threshold=threshold),
        sample_rate=rate,
        dtype=stored,
        device=device,
        logit_budget=41 * 64 * compute_dtype.itemsize,
    )
    step(head, 41, compute_dtype)
    unused = {ops.MarkClasses, ops.ListClasses} if rate == 1 else set()
    unused |= {ops.UpdateTopK, ops.PrepareReweighting}
    unused |= {ops.ExpandGradient} if compute_dtype.itemsize > 2 else set()
    assert compared == reference.IMPLEMENTATIONS.keys() - unused


@pytest.mark.parametrize(
    ("stored", "compute_dtype"), [(F64, F64), (F32, F32), (BF16, F16)], ids=str
)
@pytest.mark.parametrize("rate", [0.5, 1])
def test_predictions_and_smoothing_agree(
    device, compared, monkeypatch, stored, compute_dtype, rate
):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", tiles.ALIGNMENT)
    options = {"label_smoothing": 0.2, "ignore_index": 3, "margin": AdaFace(momentum=0.5)}
    head = PartialFC(37, 151, sample_rate=rate, dtype=stored, device=device, **options)
    x, labels = batch(21, 37, 151, device=device)
    labels[4] = 3
    with torch.autocast(
        head.weight.device.type, compute_dtype, enabled=compute_dtype.itemsize == 2
    ):
        head(x, labels, weights=torch.linspace(0, 1, 21), details=True).loss.backward()
    optim.SGD([head.weight], 0.01).step()
    assert ops.Update in compared


@pytest.mark.parametrize(
    ("stored", "compute_dtype"), [(F64, F64), (F32, F32), (BF16, F16)], ids=str
)
@pytest.mark.parametrize(
    ("name", "width", "rate"),
    [("arcface-3", 64, 0.5), ("arcface-5", 37, 1), ("curricular-2", 37, 0.5), ("mv-arc", 64, 1)],
)
def test_sub_centres_and_hard_negatives_agree(
    device, compared, monkeypatch, stored, compute_dtype, name, width, rate
):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", tiles.ALIGNMENT)
    options = {"sample_rate": rate, "dtype": stored, "device": device, "logit_budget": 1 << 14}
    head = VARIANTS[name].head(pyshard, width, 151, **options)
    step(head, 21, compute_dtype)
    head(*batch(21, width, 151, device=device), details=True)
    assert (ops.PrepareReweighting in compared) != name.startswith("arcface")


def test_a_users_margin_agrees(device, compared):
    class Shrinking(Margin):
        def forward(self, cosines, norms):
            return cosines - 0.01 * norms

    step(PartialFC(12, 90, margin=Shrinking(), device=device), 7)
    assert ops.EmbeddingsBackward in compared


def exponentiate(logits, **fields):
    defaults = {"tile": 0, "index": None, "sampled": None, "first_class": 0, "row_max": None}
    op = ops.Exponentiate(logits=logits, **defaults | fields)
    TorchBackend(logits.device).run(op)
    return op


def test_the_nearest_class_is_the_first_of_equals_and_exact_beyond_float32(device, compared):
    cosines = torch.full([3, 4096], -0.5)
    cosines[0, [7, 3000]], cosines[1, 4000], cosines[:, 4001:] = 0.25, 0.5, 0.9
    statistics = torch.zeros(1, 1 + ops.STATISTICS * 3, device=device)
    nearest = statistics[0, 1:].view(-1, 3)[ops.BEST :]
    nearest[:, 2] = torch.tensor([-0.5, 0, 5])
    exponentiate(
        cosines.to(device),
        slots=torch.full([3], -1, device=device),
        first_slot=64,
        count=4001,
        scale=1,
        filter_threshold=0.1,
        statistics=statistics,
        first_class=2**33 + 1,
    )
    high, low = nearest[1:].long()
    assert (high * ops.CLASS_BASE + low).tolist() == [2**33 + 72, 2**33 + 4065, 5]


@pytest.mark.parametrize("compute_dtype", [F64, F32, BF16], ids=str)
@pytest.mark.parametrize(("k", "sub_centres"), [(1, 1), (6, 1), (300, 1), (6, 3)])
def test_the_same_nearest_classes_are_kept(device, compute_dtype, k, sub_centres):
    """Their heaps may be in different orders."""
    accumulate_dtype, generator = (
        torch.promote_types(compute_dtype, F32),
        torch.Generator().manual_seed(0),
    )
    op = ops.UpdateTopK(
        logits=None,
        count=0,
        sub_centres=sub_centres,
        first_class=2**33,
        cosines=torch.full([2, k], -torch.inf, dtype=accumulate_dtype, device=device),
        classes=torch.zeros(2, k, dtype=torch.int64, device=device),
    )
    on_host = copy_on_host(op)
    for count in (200 * sub_centres, sub_centres, 2049):
        logits = torch.rand(2, tiles.padded(count), generator=generator).to(compute_dtype)
        for each, place in ((op, device), (on_host, "cpu")):
            each.first_class += each.count
            each.logits, each.count = logits.to(place, copy=True), count
        TorchBackend(op.logits.device).run(op)
        reference.run(on_host)
        ours, referenced = (
            [sorted(zip(*row, strict=True)) for row in zip(*pair, strict=True)]
            for pair in ((each.cosines.tolist(), each.classes.tolist()) for each in (op, on_host))
        )
        assert ours == referenced


def test_every_op_has_a_reference():
    records = {each for each in vars(ops).values() if dataclasses.is_dataclass(each)}
    assert (
        records - {ops.MarginParameters, ops.HardNegatives, ops.FactoredGradient}
        == reference.IMPLEMENTATIONS.keys()
    )


@pytest.mark.parametrize(("classes", "width", "size"), [(1, 3, 1), (2, 1, 3), (65, 8, 300)])
def test_tiny_heads_and_large_batches(device, compared, classes, width, size):
    head = PartialFC(width, classes, sample_rate=0.5, device=device)
    x, labels = batch(size, width, classes, device=device)
    head(x, labels)
    assert ops.CombineRanks in compared
    if width > 1:  # In one dimension the whole gradient is rounding error.
        step(head, size)


@pytest.mark.parametrize("compute_dtype", [F64, F32, F16], ids=str)
@pytest.mark.parametrize("count", [1, 63, 2049, 32_768])
def test_rows_of_logits_up_to_the_widest_tile(device, compared, compute_dtype, count):
    accumulate_dtype, padded = torch.promote_types(compute_dtype, F32), tiles.padded(count)
    cosines = torch.rand(4, padded, generator=torch.Generator().manual_seed(0)) * 1.5 - 1
    op = exponentiate(
        cosines.to(device, compute_dtype),
        slots=torch.tensor([100, 99 + count, 100 + count, -1], device=device),
        first_slot=100,
        count=count,
        scale=64,
        filter_threshold=0,
        row_max=torch.zeros(1, 4, dtype=accumulate_dtype, device=device),
        statistics=torch.ones(1, 13, dtype=accumulate_dtype, device=device),
    )
    assert op.logits[:, :count].amax(1).tolist()[2:] == pytest.approx([1, 1], abs=1e-5)
    assert op.logits[0, 0] == op.logits[1, count - 1] == 0
    assert not op.logits[:, count:].any()


@pytest.mark.parametrize("classes", [ops.CHUNK, 5 * ops.CHUNK + 1])
@pytest.mark.parametrize("rate", [0, 0.1, 1])
def test_samples_that_span_chunks_far_into_the_classes(device, compared, classes, rate):
    first, place = 2**33, torch.empty(0, device=device).device
    backend = TorchBackend(place)
    offsets = [-1, 0, 0, ops.CHUNK - 1, classes - 1, classes, -(2**62)]
    mark = ops.MarkClasses(
        labels=torch.tensor(offsets, device=device) + first,
        first_class=first,
        ignore_index=None,
        key_prefix=keys.prefix("sample", 0),
        draws=torch.tensor(3, device=device),
        threshold=int(rate * 2**53),
        marks=backend.empty([classes], "uint8"),
        counts=backend.empty([-(-classes // ops.CHUNK)], "int64"),
    )
    backend.run(mark)
    index = backend.empty([int(mark.counts.sum())], "int64")
    for room in (backend.empty([len(index) + more], "int64") for more in (-2, 300)):
        listing = ops.ListClasses(
            marks=mark.marks, counts=mark.counts, index=room, sampled=backend.empty([1], "int64")
        )
        backend.run(listing)
        assert listing.sampled == len(index)
    backend.run(dataclasses.replace(listing, index=index, sampled=None))
    backend.run(
        ops.InitCentres(
            out=backend.empty([9, 7], "float32"), first_class=first, key=2**63, deviation=0.01
        )
    )
    assert {0, ops.CHUNK - 1, classes - 1} <= set(index.tolist())
    assert len(index) == pytest.approx(rate * classes, rel=0.1, abs=3)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("unsampled", ["decay", "frozen"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.8, "nesterov": True, "maximize": True}),
        (optim.AdamW, {}),
        (optim.AdamW, {"amsgrad": True, "betas": (0.5, 0.6)}),
    ],
)
def test_every_rule_agrees(device, compared, kind, options, unsampled, dtype):
    head = PartialFC(24, 90, sample_rate=0.3, dtype=dtype, device=device)
    optimizer = kind([head.weight], 1e-3, unsampled=unsampled, **options)
    for _ in range(2):
        step(head, 5, optimizer=optimizer)
    assert ops.Update in compared


@pytest.mark.parametrize("seed", [0, -5, 10**13, -(2**keys.MAX_SEED_BITS - 1)])
@pytest.mark.parametrize("step", [0, 8, 9, 2**24 - 1])
def test_a_device_makes_the_keys_that_the_host_would(device, seed, step):
    backend = TorchBackend(torch.empty(0, device=device).device)
    op = ops.PrepareUpdate(
        rule=_C.Rule.PLAIN_SGD,
        lr=1,
        weight_decay=0,
        maximize=False,
        **dict.fromkeys(["lr_on_device", "factor", "skip"]),
        step=torch.tensor(float(step), device=device),
        coefficients=backend.empty([len(ops.COEFFICIENTS)], "float32"),
        key_prefix=keys.prefix("rounding", seed),
        key=backend.empty([1], "int64"),
    )
    backend.run(op)
    assert op.key.item() % 2**64 == keys.key("rounding", seed, step + 1)


def update_of(weight, gradient):
    is_one = [name in ("lr", "gradient_factor") for name in ops.COEFFICIENTS]
    return ops.Update(
        rule=_C.Rule.PLAIN_SGD,
        coefficients=gradient.new_tensor(is_one),
        weight=weight,
        gradient=gradient,
        factored=None,
        index=None,
        every_row=True,
        skip=None,
        key=torch.tensor([7], device=weight.device),
        first_class=2**31,
    )


def test_stochastic_rounding_has_the_same_noise_and_keeps_every_nan(device):
    gradient = torch.full([40, 64], 2.0**-10)
    # The NaN that a GPU's arithmetic gives, and its negative.
    gradient.view(torch.int32)[0] = torch.tensor([0x7FFF_FFFF, -1], dtype=torch.int32).repeat(32)
    ours, referenced = torch.ones(40, 64, dtype=BF16, device=device), torch.ones(40, 64, dtype=BF16)
    TorchBackend(ours.device).run(update_of(ours, gradient.to(device)))
    reference.run(update_of(referenced, gradient))
    assert ours[0].isnan().all()
    assert ours[1:].unique().tolist() == [1 - 2**-8, 1]
    assert_close(ours.cpu(), referenced, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gradient": torch.ones(3, 4)}, "gradient has the wrong shape"),
        ({"gradient": torch.ones(2, 4).double()}, "gradient has the wrong dtype"),
        ({"gradient": torch.ones(4, 2).T}, "gradient is not contiguous"),
        ({"index": torch.tensor([0, 3])}, "index is out of range"),
        ({"first_moment": torch.ones(2, 4)}, "does not fit its rule"),
        ({"weight": torch.ones(2, 4).half()}, "no kernel for these dtypes"),
    ],
)
def test_the_extension_checks_an_op_itself(changes, message):
    op = dataclasses.replace(update_of(torch.ones(2, 4), torch.ones(2, 4)), **changes)
    with pytest.raises(ValueError, match=message):
        TorchBackend(torch.device("cpu")).run(op)
