import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyshard import _C, Partition, PyshardError, reshard, sliced_concat
from pyshard.partition import Segment

A = np.ones((4, 3), np.float32)
T = torch.ones(4, 3)


def freed():
    tensor = torch.ones(4, 3)
    tensor.untyped_storage().resize_(4)
    return tensor


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        ((np.ones((4, 2), np.float32), 0, 2), r"piece 1 has shape \(4, 2\)"),
        ((np.ones(4, np.float32), 0, 2), r"piece 1 has shape \(4,\)"),
        ((A.astype("f8"), 0, 2), "piece 1 is float64"),
        ((A.astype(">f4"), 0, 2), "piece 1 is >f4"),
        ((T, 0, 2), "piece 1 is a torch array"),
        ((A.tolist(), 0, 2), "piece 1, got list"),
        ((np.ma.array(A), 0, 2), "piece 1: its mask"),
        ((A, 3, 5), r"\[3, 5\) of piece 1"),
        ((A, -2, 0), "of piece 1"),
        ((A, 3, 1), "of piece 1"),
        ((A, 0, 2**70), "of piece 1"),
        ((A, 0, 2.0), "stop of piece 1"),
        ((A, 0), "as piece 1"),
    ],
)
def test_a_bad_piece_is_named_before_anything_is_written(piece, message):
    out = np.zeros((6, 3), np.float32)
    with pytest.raises(PyshardError, match=message):
        sliced_concat([(A, 0, 4), piece], out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros((3, 3), np.float32), r"out\[1\] of shape \(2, 3\)"),
        (np.zeros((2, 3)), r"out\[1\] of dtype float32"),
        (np.broadcast_to(np.float32(0), (2, 3)), r"out\[1\]: it is read-only"),
        (np.lib.stride_tricks.as_strided(A.copy(), (2, 3), (4, 4)), "elements overlap"),
        (A[::-2], r"out\[1\]: it overlaps shard 0"),
        (torch.zeros(2, 3), r"out\[1\] is a torch array"),
    ],
)
def test_a_bad_out_is_named_before_anything_is_written(bad, message):
    first = np.zeros((2, 3), np.float32)
    with pytest.raises(PyshardError, match=message):
        reshard([A], 2, out=[first, bad])
    assert not first.any()


def test_outs_may_interleave_with_inputs_but_not_overlap_each_other():
    memory = np.arange(36.0).reshape(4, 9)
    reshard([memory[:, :4]], 2, class_axis=1, out=[memory[:, 4:6], memory[:, 6:8]])
    np.testing.assert_array_equal(memory[:, 4:8], memory[:, :4])
    with pytest.raises(PyshardError, match=r"out\[1\]: it overlaps out\[0\]"):
        reshard([memory[:, :4]], 2, class_axis=1, out=[memory[:, 4:6], memory[:, 5:7]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reshard([], 2), "at least one"),
        (lambda: reshard(A, 2), "a list as shards"),
        (lambda: reshard([A], 0), "world_size"),
        (lambda: reshard([A], Partition.ceil(5, 2)), "holds 4 classes.* for 5"),
        (lambda: reshard([A], 2, class_axis=2), "class_axis 2"),
        (lambda: reshard([A], 2, out_class_axis=-3), "out_class_axis -3"),
        (lambda: reshard([np.array(1.0)], 1), "0 dimensions"),
        (lambda: reshard([A], 2, dtype="int32"), "float32 to int32"),
        (lambda: reshard([A], 2, dtype="float33"), "not a dtype"),
        (lambda: reshard([A.astype(">f4")], 2, dtype="f2"), "byte order"),
        (lambda: reshard([A.astype(object)], 2), "not numeric"),
        (lambda: reshard([A], 2, out=[A]), "2 arrays as out"),
        (lambda: reshard([A], 2, device="cpu"), "applies to torch"),
        (lambda: reshard([T], 2, device="nowhere"), "nowhere"),
        (lambda: reshard([T, T.to("meta")], 2), "shard 1: it is on the meta device"),
        (lambda: reshard([T.to_sparse()], 2), "not a plain dense"),
        (lambda: reshard([T.to_mkldnn()], 2), "not a plain dense"),
        (lambda: reshard([T], 2, device="meta"), "on the meta device"),
        (lambda: reshard([T.cfloat()], 1, out=[T.cfloat().conj()]), "lazily conjugated"),
        (lambda: reshard([freed()], 2), "freed or shrunk"),
        (lambda: reshard([T], 1, out=[torch.ones(3).expand(4, 3)]), "elements overlap"),
        (lambda: reshard([A], 1, out=[A]), "overlaps shard 0"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert isinstance(caught.value, PyshardError)


extremes = st.integers(-2, 6) | st.sampled_from([2**63 - 1, -(2**63), 2**31])


@given(st.tuples(st.integers(0, 1), extremes, extremes, st.integers(0, 1), extremes))
def test_the_extension_checks_bounds_itself(run):
    source, start, stop, target, offset = run
    views = [_C.View.of_numpy(A, 0)], [_C.View.of_numpy(np.zeros_like(A), 0)]
    if source == target == 0 and 0 <= start <= stop <= 4 and 0 <= offset <= 4 - (stop - start):
        _C.move(*views, [Segment(*run)], _C.Queue())
    else:
        with pytest.raises((ValueError, IndexError)):
            _C.move(*views, [Segment(*run)], _C.Queue())


def test_the_extension_checks_indices_itself():
    arrays = A, np.array([0, 4]), np.zeros((2, 3), np.float32)
    with pytest.raises(ValueError, match="out of range"):
        _C.gather(*(_C.View.of_numpy(x, 0) for x in arrays), _C.Queue())


def test_a_checkpoints_path_is_sent_to_convert():
    with pytest.raises(PyshardError, match=r"convert\(src, dst"):
        reshard("run", 6)
