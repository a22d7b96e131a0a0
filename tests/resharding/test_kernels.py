"""The same cases on every SIMD level and on a GPU, against the reference."""

import itertools
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pyshard import _C, Partition, reshard, sliced_concat
from pyshard.checkpoint.io.torch_tensors import as_numpy
from pyshard.resharding.dtypes import dtype_name
from pyshard.resharding.frameworks import TORCH
from tests.resharding.support import assert_same_bits, hard_to_round, plain_operators
from tests.standin import device_arrays, mock_cupy

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
WIDTHS = [torch.uint8, torch.int16, torch.int32, torch.int64, torch.complex128]


def random(shape, dtype, device):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, device=device).to(dtype)
    return torch.randint(0, 256, shape, device=device).to(dtype)


def by_reference(function, *args, **options):
    with plain_operators():
        return function(*args, **options)


@pytest.mark.parametrize(("axis", "out_axis"), list(itertools.product([0, 1], repeat=2)))
@pytest.mark.parametrize(
    ("source", "target"), [*itertools.permutations(FLOATS, 2), *((t, t) for t in WIDTHS)], ids=str
)
def test_every_layout_and_type_matches_the_reference(device, source, target, axis, out_axis):
    for sizes, width in [([100, 0, 1, 150], 507), ([128, 64, 192], 128), ([3, 2], 1), ([0], 4)]:
        whole = random((sum(sizes), width), source, device)
        shards = [x.movedim(0, axis).contiguous() for x in whole.split(sizes)]
        options = {"class_axis": axis, "out_class_axis": out_axis, "dtype": target}
        result = reshard(shards, 3, **options)
        for actual, expected in zip(
            result, by_reference(reshard, shards, 3, **options), strict=True
        ):
            assert actual.is_contiguous()
            assert torch.equal(actual, expected)
        # The two share a plan, which must be right too.
        assert torch.equal(torch.cat(result, out_axis).movedim(out_axis, 0), whole.to(target))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_conversions_round_as_torch_does(device, source, target):
    values = torch.from_numpy(hard_to_round(dtype_name(source)).view(np.uint8)).view(source)
    through = values.float() if target.itemsize == 2 else values
    (actual,) = reshard([values.to(device)], 1, dtype=target)
    (plain,) = by_reference(reshard, [values.to(device)], 1, dtype=target)
    assert_same_bits(as_numpy(actual.cpu()), as_numpy(plain.cpu()))
    assert_same_bits(as_numpy(actual.cpu()), as_numpy(through.to(target)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("axis", "out_axis"), list(itertools.product([0, 1], repeat=2)))
def test_large_results_are_right_and_stay_inside_out(device, dtype, axis, out_axis):
    """Big enough for threads and streaming stores, and out of step with the cache lines."""
    whole = torch.randn(33_001, 515, device=device)
    shards = [x.movedim(0, axis).contiguous() for x in whole.tensor_split(3)]
    sizes = Partition.balanced(len(whole), 2).sizes
    memory = [torch.full((n * 515 + 10,), 7, dtype=dtype, device=device) for n in sizes]
    out = [m[3:-7].view((515, -1) if out_axis else (-1, 515)) for m in memory]
    reshard(shards, 2, class_axis=axis, out_class_axis=out_axis, dtype=dtype, out=out)
    assert torch.equal(torch.cat(out, out_axis).movedim(out_axis, 0), whole.to(dtype))
    assert all((m[:3] == 7).all() and (m[-7:] == 7).all() for m in memory)


@pytest.mark.parametrize("classes", [1, 49, 64, 65, 127])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_transposes_are_right_wherever_a_row_starts_in_a_sector(device, dtype, classes):
    """An odd stride starts the rows at every offset. The gaps between them must stay."""
    rows = random((classes, 72), dtype, device)
    memory = torch.full((72, 161), 7, dtype=dtype, device=device)
    expected = memory.cpu().clone()
    expected[:, 3 : 3 + classes] = rows.cpu().T
    reshard([rows], 1, out_class_axis=1, out=[memory[:, 3 : 3 + classes]])
    assert torch.equal(memory.cpu(), expected)


@pytest.mark.parametrize("width", [8, 127, 128, 131, 143, 256, 640])
@pytest.mark.parametrize(("source", "target"), [("u1", "u1"), ("f2", "f8"), ("f4", "f4")])
def test_streamed_transposes_are_right_at_the_edges_of_a_band(host_backend, source, target, width):
    itemsize = np.dtype(target).itemsize
    classes = (33 << 20) // (width * itemsize)
    noise = np.random.default_rng(0).integers(0, 256, 10_007).astype(source)
    columns = np.resize(noise, (width, classes))
    expected = columns.T.astype(target, order="C")
    memory = np.empty(columns.size + 200, target)
    aligned = -memory.ctypes.data % 64 // itemsize + 64
    for start in (aligned, aligned + 1):
        end = start + columns.size
        memory[:] = 7
        out = memory[start:end].reshape(classes, width)
        reshard([columns], 1, class_axis=1, out_class_axis=0, dtype=target, out=[out])
        assert np.array_equal(out, expected)
        assert (memory[:start] == 7).all()
        assert (memory[end:] == 7).all()


class Memory(NamedTuple):
    """Where a test's arrays are. torch has no negative strides, so on a GPU they are CuPy's."""

    allocate: Callable  # From a shape and a dtype, to a NumPy array.
    wrap: Callable  # From a NumPy view of that, to an argument for pyshard.
    takes_any_dtype_and_address: bool


ON_HOST = Memory(np.empty, np.asarray, takes_any_dtype_and_address=True)
ON_STANDIN = Memory(
    allocate=partial(device_arrays.allocate, device=1),
    wrap=partial(mock_cupy.ndarray, device=1),
    takes_any_dtype_and_address=False,
)


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", mock_cupy)


@st.composite
def strided(draw, where, shape, dtype, *, broadcast):
    """An array in any axis order, with gaps, reversals and an unaligned start, and its memory."""
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -3] + [0] * broadcast)) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    outer = [shape[i] * abs(steps[i]) if steps[i] else 1 for i in order]
    odd_offset = 1 if where.takes_any_dtype_and_address else 3 * dtype.itemsize
    offset = draw(st.sampled_from([0, 0, odd_offset, dtype.itemsize]))
    memory = where.allocate((offset + math.prod(outer) * dtype.itemsize,), np.uint8)
    memory[...] = np.random.default_rng(0).integers(0, 100, len(memory), np.uint8)
    array = memory[offset:].view(dtype).reshape(outer).transpose(np.argsort(order))
    array = array[tuple(slice(None, None, step or 1) for step in steps)]
    return (np.broadcast_to(array, shape) if broadcast else array), memory


def check_any_strides(data, where):
    names = ["u1", "i2", "f4", "f8", "c16", ml_dtypes.bfloat16]
    if where.takes_any_dtype_and_address:
        names += [">f4", np.clongdouble]
    dtype = np.dtype(data.draw(st.sampled_from(names)))
    rest = data.draw(st.lists(st.sampled_from([1, 2, 3, 9]), max_size=4))
    axis, out_axis = (data.draw(st.integers(0, len(rest))) for _ in range(2))
    target = np.dtype("f8") if dtype == np.dtype("f4") else dtype

    def draw_arrays(sizes, axis, dtype, broadcast):
        shapes = [(*rest[:axis], n, *rest[axis:]) for n in sizes]
        drawn = [data.draw(strided(where, shape, dtype, broadcast=broadcast)) for shape in shapes]
        return zip(*drawn, strict=True)

    sizes = data.draw(st.lists(st.sampled_from([0, 1, 2, 17]), min_size=1, max_size=3))
    to = Partition.balanced(sum(sizes), data.draw(st.integers(1, 3)))
    shards, _ = draw_arrays(sizes, axis, dtype, True)
    out, memories = draw_arrays(to.sizes, out_axis, target, False)
    pristine = [memory.copy() for memory in memories]
    saved = [array.copy() for array in out]

    options = {"class_axis": axis, "out_class_axis": out_axis, "dtype": target}
    reshard(map(where.wrap, shards), to, out=map(where.wrap, out), **options)
    for actual, expected in zip(out, by_reference(reshard, shards, to, **options), strict=True):
        assert actual.tobytes() == expected.tobytes()
    for array, before in zip(out, saved, strict=True):
        array[...] = before
    assert all(map(np.array_equal, memories, pristine)), "bytes between out's elements changed"


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_strides_match_the_reference(host_backend, data):
    check_any_strides(data, ON_HOST)


@pytest.mark.standin
@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_strides_match_the_reference_in_the_cuda_kernel(cupy, data):
    check_any_strides(data, ON_STANDIN)


def test_sliced_permuted_and_expanded_tensors(device):
    base = torch.randn(37, 6, 5, 4, 7, device=device)
    for x in (
        base[::2, :, ::2, 1:, :5],
        base.permute(0, 4, 2, 1, 3),
        base[:1].expand(9, -1, -1, -1, -1),
    ):
        for axis in range(5):
            pieces = [(x, 1, 3), (x, 0, 3)]
            expected = torch.cat([x.narrow(axis, 1, 2), x.narrow(axis, 0, 3)], axis)
            assert torch.equal(sliced_concat(pieces, axis=axis), expected)
            assert torch.equal(by_reference(sliced_concat, pieces, axis=axis), expected)


def test_more_regions_than_one_launch_holds(device):
    whole = torch.randn(5000, 6, device=device)
    assert torch.equal(torch.cat(reshard(whole.tensor_split(700), 450)), whole)


@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 130), (50, 3, 2, 4, 2)])
@pytest.mark.parametrize("count", [0, 1, 77])
def test_rows_are_gathered_by_index(device, shape, count):
    source = torch.randn(shape, device=device)
    index = torch.randint(50, (count,), device=device)
    for layout in (source, source.movedim(0, -1).contiguous().movedim(-1, 0)):
        target = torch.zeros((count, *shape[1:]), dtype=torch.bfloat16, device=device)
        views = [TORCH.view(x, 0, "x") for x in (layout, index, target)]
        _C.gather(*views, TORCH.queue(views[0].device))
        assert torch.equal(target, source[index].bfloat16())


@pytest.mark.parametrize(
    "device", ["portable", pytest.param("cuda", marks=pytest.mark.hardware)], indirect=True
)
def test_more_than_2_to_the_32_elements(device):
    width = 2**16 + 1
    row = torch.randint(0, 256, (width,), dtype=torch.uint8, device=device)
    marker = torch.full((1, width), 7, dtype=torch.uint8, device=device)
    big = sliced_concat([(row.expand(2**16, -1), 0, 2**16), (marker, 0, 1)])
    assert big.numel() > 2**32
    assert all(torch.equal(big[i], row) for i in (0, 2**15, 2**16 - 1))
    assert torch.equal(sliced_concat([(big, 2**16, 2**16 + 1)]), marker)
    edge = reshard([big[:, -70:]], 1, out_class_axis=1)[0]
    assert torch.equal(edge, big[:, -70:].T)


def check_offsets_past_2_to_the_32(where):
    """The pages between the rows are never touched, so this needs no memory."""
    source, target = (where.allocate((5, 2**30 + 64), np.uint8)[:, -40:] for _ in range(2))
    source[...] = np.arange(200).reshape(5, 40)
    transposed = where.allocate((40, 5), np.uint8)
    for layout, out, out_axis in [
        (source, target, 0),
        (source[::-1], target, 0),
        (source, transposed, 1),
        (transposed, target, 1),
        (source[:, ::2], target[:, :20], 0),
    ]:
        out[...] = 255
        reshard([where.wrap(layout)], 1, out_class_axis=out_axis, out=[where.wrap(out)])
        np.testing.assert_array_equal(out, np.moveaxis(layout, 0, out_axis))


def test_offsets_past_2_to_the_32_on_every_backend(host_backend):
    check_offsets_past_2_to_the_32(ON_HOST)


@pytest.mark.standin
def test_offsets_past_2_to_the_32_in_the_cuda_kernel(cupy):
    check_offsets_past_2_to_the_32(ON_STANDIN)
