"""The stand-in must object to what a GPU would, or passing on it means nothing."""

import ctypes

import pytest
import torch

from tests import standin

pytestmark = pytest.mark.standin


def reverse(values, has_barrier=True, threads_at_barrier=64):
    """CUDA's error, if there is one."""
    kernel = standin.library("faulty_kernels").reverse_64
    kernel.restype = ctypes.c_char_p
    return kernel(ctypes.c_void_p(values.data_ptr()), has_barrier, threads_at_barrier)


def numbers(count, device="cuda"):
    return torch.arange(count, dtype=torch.int32, device=device)


def test_a_barrier_orders_a_blocks_threads():
    assert reverse(values := numbers(64)) is None
    assert torch.equal(values, numbers(64).flip(0))


@pytest.mark.unsanitized
def test_a_missing_barrier_gives_a_wrong_result():
    reverse(values := numbers(64), has_barrier=False)
    assert not torch.equal(values, numbers(64).flip(0))


@pytest.mark.unsanitized
def test_faults_of_a_kernel_fail_its_launch():
    assert b"reached a barrier" in reverse(numbers(64), threads_at_barrier=63)
    assert b"left an array" in reverse(numbers(63))
    assert b"another device's memory" in reverse(numbers(64, "cuda:1"))


@pytest.mark.unsanitized
def test_launches_are_logged_with_their_traffic_and_waits():
    values, matrix = numbers(64), torch.ones(4, 5, device="cuda")
    with standin.launches() as launches:
        reverse(values)
        values.cumsum(0, dtype=torch.int32).cpu()
        torch.mm(matrix, matrix.T)
    assert [(each.bytes, each.waits) for each in launches[:3]] == [
        (512, False),
        (512, False),
        (256, True),
    ]
    assert [each.is_aligned for each in launches] == [True, True, True, False]


def test_new_memory_is_nan_and_devices_do_not_mix():
    assert torch.empty(3, device="cuda").isnan().all()
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="device"):
            torch.ones(3, device="cuda") + torch.ones(3, device=other)
