"""The build for a machine with no nvcc, with NVIDIA's real NVRTC and a fake driver.

The kernels are compiled, loaded and launched here, but never run. A process can load only one
extension and one driver, so each test has a process of its own. TEST_NVRTC may name another
libnvrtc than that of the CUDA 12 wheel.
"""

import ctypes
import functools
import json
import os
import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib import metadata
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from pyshard import _C, PyshardWarning, devices
from pyshard.cli import main
from tests.nvrtc.fake_gpu import FakeDriver, check_first_reshard, install_cupy, reshard_on

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/dev/nvrtc"
CHILD = """
import importlib, importlib.util, json, sys
import pyshard

extension, module, test, parameters = sys.argv[1:]
spec = importlib.util.spec_from_file_location("pyshard._C", extension)
pyshard._C = sys.modules["pyshard._C"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pyshard._C)
getattr(importlib.import_module(module), test).__wrapped__(**json.loads(parameters))
"""


def in_own_process(body):
    @functools.wraps(body)
    def test(**parameters):
        extension = next(BUILD.glob("_C.*.so"), None)
        assert extension, f"{BUILD} is not built. Run `make install`."
        arguments = [extension, body.__module__, body.__name__, json.dumps(parameters)]
        environment = {k: v for k, v in os.environ.items() if k != "PYSHARD_STANDIN"}
        command = [sys.executable, "-c", CHILD, *arguments]
        child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr

    return test


def machine_with(*capabilities):
    """Loads NVRTC, as a framework does, and a driver with these cards."""
    warnings.simplefilter("error", PyshardWarning)
    install_cupy()
    driver = FakeDriver(BUILD / "libcuda.so.1", capabilities)
    wheel = metadata.distribution("nvidia-cuda-nvrtc-cu12")
    default = wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    ctypes.CDLL(os.environ.get("TEST_NVRTC", str(default)))
    return driver


def info():
    with redirect_stdout(StringIO()) as shown, pytest.raises(SystemExit, match="0"):
        main(["info"])
    return " ".join(shown.getvalue().split())


def kernels_in_the_source():
    text = "".join(path.read_text() for path in (ROOT / "csrc/cuda").rglob("*.cu*"))
    return set(re.findall(r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", text))


@pytest.mark.build
@pytest.mark.parametrize("capability", [70, 90])
@in_own_process
def test_every_kernel_compiles_and_takes_an_argument_of_the_hosts_size(capability):
    driver = machine_with(capability)
    devices.probe(0)
    kernels = _C.load_all_kernels(0)
    templates = {re.match(r"pyshard::cuda::(\w+)", name)[1] for name, _ in kernels}
    assert templates == kernels_in_the_source(), templates

    probe, *loads = driver.take_calls()
    loads.insert([name for name, _ in kernels].index("pyshard::cuda::probe_kernel"), probe)
    assert len({load["symbol"] for load in loads}) == len(kernels)
    for (name, host_bytes), load in zip(kernels, loads, strict=True):
        assert load["argument_bytes"] == host_bytes, (name, host_bytes, load)


@in_own_process
def test_each_card_loads_a_kernel_once_and_gets_its_launches():
    driver = machine_with(90, 80)
    for device in (1, 0):
        check_first_reshard(driver, device)
    for device in (0, 1):
        reshard_on(device)
        (call,) = driver.take_calls()
        assert (call["call"], call["device"], call["stream"]) == ("launch", device, 0)


@in_own_process
def test_a_card_that_nvrtc_does_not_know_gets_the_code_of_an_earlier_one_of_its_kind():
    check_first_reshard(machine_with(99), 0)


@pytest.mark.parametrize("current", [None, 0, 1])
@in_own_process
def test_the_current_context_is_left_as_it_was_even_after_an_error(current):
    driver = machine_with(90, 90)
    before = None if current is None else driver.make_current(current)
    check_first_reshard(driver, 1)
    assert driver.current_context() == before

    driver.fail(load=200, launch=719)
    with pytest.raises(RuntimeError, match=r"unknown error \(CUDA error 719\)"):
        reshard_on(1)
    with pytest.raises(RuntimeError, match=r"kernel image is invalid \(CUDA error 200\)"):
        reshard_on(1, "float64")
    assert driver.current_context() == before

    driver.fail()
    reshard_on(1, "float64")
    assert [each["call"] for each in driver.take_calls()] == ["load", "launch"]


@in_own_process
def test_threads_that_meet_at_a_new_kernel_load_it_once():
    driver = machine_with(90, 80)
    jobs = [(device, dtype) for device in (0, 1) for dtype in ("float16", "float64")] * 3
    start = threading.Barrier(len(jobs))

    def launch(job):
        start.wait()
        for _ in range(20):
            reshard_on(*job)

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(launch, jobs))
    calls = driver.take_calls()
    loads = [(each["symbol"], each["device"]) for each in calls if each["call"] == "load"]
    assert len(loads) == len(set(loads)) == 6, loads
    assert len(calls) - len(loads) == 20 * len(jobs)


@in_own_process
def test_info_says_which_way_each_card_gets_its_kernels():
    machine_with(90, 61)
    shown = info()
    assert "NVRTC on first use, because no nvcc was found" in shown
    assert re.search(r"cuda:0 \(fake sm_90\): native kernels, compiled by NVRTC 1\d\.\d", shown)
    assert "cuda:1 (fake sm_61): plain operators" in shown


@in_own_process
def test_nvrtcs_builtins_are_loaded_for_it_since_some_wheels_cannot_find_their_own():
    machine_with(90)
    assert "libnvrtc-builtins" not in Path("/proc/self/maps").read_text()
    devices.cuda_compiler()
    assert "libnvrtc-builtins" in Path("/proc/self/maps").read_text()


def check_fallback(reason, remedy):
    with pytest.warns(PyshardWarning, match=f"plain operators.*{reason}.*{remedy}") as caught:
        whole, _, results = reshard_on(0)
    assert len(caught) == 1
    np.testing.assert_array_equal(np.concatenate(results), whole.astype(np.float16))
    reshard_on(0)  # A second warning would be an error.


@pytest.mark.parametrize(
    ("capabilities", "reason", "remedy"),
    [
        ([], "driver cannot be used: no CUDA-capable device", "driver 525"),
        ([61], "need sm_70 or later, and this card is sm_61", "a V100 or a later card"),
        ([250], "cannot compile for sm_250", "an NVRTC that knows the card"),
    ],
)
@in_own_process
def test_plain_operators_stand_in_for_a_card_that_does_not_fit(capabilities, reason, remedy):
    machine_with(*capabilities)
    check_fallback(reason, remedy)


@in_own_process
def test_plain_operators_stand_in_if_the_driver_refuses_the_code():
    machine_with(90).fail(load=200)
    check_fallback("kernel image is invalid", "nvidia-smi")


@in_own_process
def test_plain_operators_stand_in_if_there_is_no_nvrtc():
    from cuda import pathfinder

    machine_with(90)
    error = pathfinder.DynamicLibNotFoundError("Failure finding libnvrtc.so")
    with mock.patch.object(pathfinder, "load_nvidia_dynamic_lib", side_effect=error):
        check_fallback("does not load: Failure finding", "pip install nvidia-cuda-nvrtc-cu12")


@in_own_process
def test_plain_operators_stand_in_if_there_is_no_pathfinder():
    machine_with(90)
    sys.modules["cuda.pathfinder"] = None
    check_fallback("cannot look for NVRTC", "pip install cuda-pathfinder")


@in_own_process
def test_a_library_that_is_not_nvrtc_is_refused_and_not_kept():
    driver = machine_with(90)
    with pytest.raises(RuntimeError, match="undefined symbol: nvrtcVersion"):
        _C.load_nvrtc("libm.so.6")
    with pytest.raises(RuntimeError, match="NVRTC has not been loaded"):
        _C.probe(0)
    check_first_reshard(driver, 0)


def has_a_driver():
    command = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.skipif(has_a_driver(), reason="needs a machine with no NVIDIA driver")
@in_own_process
def test_a_machine_with_no_driver_does_not_look_for_nvrtc():
    install_cupy()
    check_fallback("driver cannot be used: libcuda.so.1", "driver 525")
    assert "cuda.pathfinder" not in sys.modules
