"""torch devices that are neither the host nor CUDA, as mps and xpu are."""

import numpy as np
import pytest
import torch

from pyshard import _C, PyshardError
from pyshard.checkpoint.io.arrays import InMemory
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.torch_tensors import OnDevice, lazy_array, read_into
from pyshard.partition import Segment
from pyshard.resharding.frameworks import TORCH, UNREACHABLE
from tests import standin
from tests.ranks import run_ranks
from tests.resharding.test_reference import check_a_device_without_kernels


def reshard_on_another_device():
    standin.add_other_device()
    check_a_device_without_kernels("other", "no kernels for other devices")
    view = TORCH.view(torch.ones(4, 3).to("other"), 0, "x")
    with pytest.raises(ValueError, match="neither the host's nor CUDA's"):
        _C.move([view], [view], [Segment(0, 0, 4, 0, 0)], _C.Queue(UNREACHABLE))


def stream_on_another_device():
    standin.add_other_device()
    for values in (torch.randn(2500, 515), torch.randn(0, 3), torch.tensor(2.5)):
        array = lazy_array(torch.nn.Parameter(values.to("other")))
        assert isinstance(array, OnDevice)
        np.testing.assert_array_equal(array.load(), values.numpy())
        out = torch.empty(values.shape, dtype=torch.bfloat16, device="other")
        with Reader() as reader:
            assert read_into(array, out, reader) is out
        assert torch.equal(out.cpu(), values.bfloat16())
    broadcast = torch.ones(1).to("other").expand(3)
    with Reader() as reader, pytest.raises(PyshardError, match="broadcast view"):
        read_into(InMemory(np.ones(3, np.float32)), broadcast, reader)


@pytest.mark.standin
@pytest.mark.parametrize("check", [reshard_on_another_device, stream_on_another_device])
def test_another_kind_of_device_works(check):
    run_ranks(1, check)


def test_meta_tensors_are_not_streamed():
    meta = torch.empty(3, device="meta")
    with pytest.raises(PyshardError, match="meta device"):
        lazy_array(meta)
    with Reader() as reader, pytest.raises(PyshardError, match="out is on the meta device"):
        read_into(InMemory(np.ones(3, np.float32)), meta, reader)
