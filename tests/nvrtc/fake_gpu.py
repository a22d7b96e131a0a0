"""A machine with a fake driver, and arrays that claim to be on its cards. It needs no framework."""

import ctypes
import json
import os
import struct
import sys

import numpy as np

from tests.standin import device_arrays, mock_cupy


class FakeDriver:
    """Loads fake_driver.cpp's library, which then answers for libcuda.so.1 in this process."""

    def __init__(self, path, capabilities):
        os.environ["FAKE_CUDA_DEVICES"] = " ".join(map(str, capabilities))
        self.library = ctypes.CDLL(str(path))
        self.library.fake_take_log.restype = ctypes.c_char_p

    def take_calls(self):
        return [json.loads(line) for line in self.library.fake_take_log().splitlines()]

    def fail(self, *, load=0, launch=0):
        self.library.fake_set_statuses(load, launch)

    def current_context(self):
        context = ctypes.c_void_p()
        assert self.library.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def make_current(self, ordinal):
        device, context = ctypes.c_int(), ctypes.c_void_p()
        assert self.library.cuInit(0) == 0
        assert self.library.cuDeviceGet(ctypes.byref(device), ordinal) == 0
        assert self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
        assert self.library.cuCtxPushCurrent_v2(context) == 0
        return context.value


def install_cupy():
    """Makes the mock of CuPy keep its arrays in ordinary memory."""
    device_arrays.allocate = lambda shape, dtype, device: np.zeros(shape, dtype)
    sys.modules["cupy"] = mock_cupy


def reshard_on(device, dtype="float16"):
    """Reshards 3 shards to 2. Returns the values, and the sources' and results' host memory."""
    import pyshard

    whole = np.arange(300 * 64, dtype=np.float32).reshape(300, 64)
    shards = [mock_cupy.from_numpy(part, device) for part in np.split(whole, 3)]
    results = [mock_cupy.from_numpy(np.zeros((150, 64), dtype), device) for _ in range(2)]
    pyshard.reshard(shards, 2, dtype=dtype, out=results)
    return whole, [*map(mock_cupy.to_numpy, shards)], [*map(mock_cupy.to_numpy, results)]


def check_first_reshard(driver, device):
    """The probe and the mover are compiled and loaded, and the mover gets the right launch."""
    with mock_cupy.context.on_new_stream(device) as stream:
        _, sources, results = reshard_on(device)
    probe, load, launch = calls = driver.take_calls()
    assert [each["call"] for each in calls] == ["load", "load", "launch"], calls
    assert [each["device"] for each in calls] == [device] * 3
    assert "probe_kernel" in probe["symbol"]
    assert "move_kernelIfNS_7Float16E" in launch["symbol"]
    assert launch["symbol"] == load["symbol"]
    assert launch["stream"] == stream
    # The runs have 6,400, 3,200, 3,200 and 6,400 elements, and a tile holds up to 4,096.
    assert (launch["grid"], launch["block"]) == ([6, 1, 1], [256, 1, 1]), launch["grid"]
    argument = bytes.fromhex(launch["argument"])
    for array in (*sources, *results):
        assert struct.pack("P", array.ctypes.data) in argument
