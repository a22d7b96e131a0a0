import gc
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from pyshard import _C, devices
from pyshard.cli import main
from tests import standin
from tests.storage import s3

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=20_000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

SIMD_LEVELS = ["portable", "avx2", "avx512"]
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
KINDS_OF_GPU_TEST = ["hardware", "standin", "two_gpus", "nccl"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(item.get_closest_marker(name) for name in KINDS_OF_GPU_TEST):
            item.add_marker(pytest.mark.gpu)
    # Not skipped: on a GPU, a skip is taken for a fault.
    need_two = [item for item in items if item.get_closest_marker("two_gpus")]
    if need_two and has_one_gpu():
        items[:] = [item for item in items if not item.get_closest_marker("two_gpus")]
        config.hook.pytest_deselected(items=need_two)


def has_one_gpu():
    import torch

    return torch.cuda.device_count() == 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and not standin.IS_ACTIVE:
        pytest.skip("needs the stand-in")
    if item.get_closest_marker("hardware") and standin.IS_ACTIVE:
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, or `make test` with torch's CPU build, for the stand-in")
        devices.probe(0)  # Or the references would pass these tests in the kernels' place.


@pytest.fixture
def all_threads(monkeypatch):
    """Undoes the limit of one thread that importing Paddle sets, for this process and children."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def use_backend(name):
    if name not in _C.backends():
        pytest.skip(f"this processor has no {name}")
    default = _C.backend()
    _C.set_backend(name)
    yield "cpu"
    _C.set_backend(default)


@pytest.fixture(params=SIMD_LEVELS)
def host_backend(request, all_threads):
    """Each SIMD level."""
    yield from use_backend(request.param)


@pytest.fixture(params=[*SIMD_LEVELS, GPU])
def device(request, all_threads):
    """A torch device, once for each backend."""
    if request.param == "cuda":
        yield "cuda"
    else:
        yield from use_backend(request.param)


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """The real frameworks' checkpoints, by name. Tests must not change them."""
    from tests.checkpoint import cases

    root = tmp_path_factory.mktemp("cases")
    subprocess.run(["tar", "-xf", cases.DATA / "checkpoints.tar.xz", "-C", root], check=True)
    return {name: cases.Case(root / name) for name in cases.NAMES}


@pytest.fixture(scope="session")
def full_run(tmp_path_factory):
    """Gives a real trainer's run with a real network, by name. Tests must not change it."""
    from tests.checkpoint.full_runs import FullRun

    root = tmp_path_factory.mktemp("full_runs")
    yield cache(lambda name: FullRun(name, root))
    shutil.rmtree(root)  # They take 2 GB.


@pytest.fixture
def copy_of(cases, tmp_path):
    """Makes a copy of one of them, to damage."""
    return lambda name: Path(shutil.copytree(cases[name].path, tmp_path / name))


@pytest.fixture
def run(cases, capsys, tmp_path, monkeypatch):
    """Runs a command line in which `{name}` is a test checkpoint. Gives status, output, errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line.format(**{name: case.path for name, case in cases.items()})))
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def s3_server():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in s3.ENVIRONMENT.items():
            patch.setenv(name, value)
        with closing(s3.Server()) as server:
            patch.setenv("AWS_ENDPOINT_URL", server.environment["AWS_ENDPOINT_URL"])
            yield server


@pytest.fixture
def bucket(s3_server):
    """A new one, on the tests' own server."""
    return s3.Bucket(s3_server)


@pytest.hookimpl(hookwrapper=True)
def pytest_collection():
    """What the frameworks' imports create lives to the end, so the collector need never scan it."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def pytest_collection_finish():
    if paddle := sys.modules.get("paddle"):
        paddle.disable_signal_handler()  # It would hide the traceback of a crash.
