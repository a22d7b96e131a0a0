import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyshard.checkpoint.io import arrays
from pyshard.checkpoint.io.arrays import InMemory, Joined, Slice

MATRIX = np.arange(60, dtype=np.float32).reshape(12, 5)


def in_two_parts(array):
    """Neither in memory nor in one file, so that no view can take a short cut."""
    return Joined([InMemory(array[:5]), InMemory(array[5:])])


@given(st.integers(0, 36), st.integers(0, 3), st.integers(1, 4))
def test_any_rows_of_a_reshaped_range_are_those_of_numpy(first, start, count):
    view = arrays.reshaped(in_two_parts(MATRIX), (4, 2, 3), first)
    rows = range(start, min(4, start + count))
    expected = MATRIX.reshape(-1)[first : first + 24].reshape(4, 2, 3)[rows.start : rows.stop]
    np.testing.assert_array_equal(Slice(view, rows).load(), expected)


@pytest.mark.parametrize("lazy", [InMemory, in_two_parts])
def test_a_view_of_a_view_has_its_own_buffer(lazy):
    flat = arrays.flattened(arrays.transposed(lazy(MATRIX)))
    view = arrays.transposed(arrays.reshaped(flat, (7, 8), 3))
    np.testing.assert_array_equal(view.load(), MATRIX.T.reshape(-1)[3:59].reshape(7, 8).T)
