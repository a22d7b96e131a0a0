"""gpu-check must never report a pass that it has not seen. Its stages run as real processes."""

import os
import re
import sys
import textwrap
import time
from pathlib import Path

import pytest

from tools import gpu_check
from tools.gpu_check import Machine, Stage

pytestmark = pytest.mark.build

PASSING = "def test_sound():\n    assert True\n"
MACHINE = Machine("1 x a card", "90")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty project, in place of ours."""
    root = tmp_path / "project"
    for name in ("BUILD", "SITE", "STAMP", "RESULTS"):
        path = getattr(gpu_check, name).relative_to(gpu_check.ROOT)
        monkeypatch.setattr(gpu_check, name, root / path)
    monkeypatch.setattr(gpu_check, "ROOT", root)
    monkeypatch.setattr(gpu_check, "USUAL_TOOLKIT", tmp_path / "usual")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_timeout")
    write(root / "pyproject.toml", "[tool.pytest.ini_options]")
    write(root / "CMakeLists.txt", "")
    return root


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def write_tool(path, script=""):
    write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return str(path)


@pytest.fixture
def run_tests(root, capsys):
    """Whether a stage passes on these test modules, and what the terminal shows."""

    def run(*modules, arguments=(), sanitizer=None, seconds=60):
        for index, text in enumerate(modules):
            write(root / "tests" / f"test_{index}.py", text)
        stage = gpu_check.pytest_stage("trial", ["tests", *arguments], sanitizer)
        return gpu_check.run(stage, seconds), capsys.readouterr().out

    return run


def test_each_test_is_shown_while_it_runs_and_then_with_its_time(run_tests):
    module = f"""
        import pathlib, time

        def test_slow():
            time.sleep(1)
            assert pathlib.Path({str(gpu_check.RESULTS)!r}).read_text().endswith("::test_slow ")
    """
    passed, shown = run_tests(module)
    assert passed, shown
    assert "trial: passed" in shown
    assert re.search(r"::test_slow PASSED in [1-9]\.\d s\n", shown)
    assert shown == gpu_check.RESULTS.read_text()


@pytest.mark.parametrize(
    "module",
    [
        "def test_it(): pytest.skip('no card')",
        "@pytest.mark.skip(reason='no card')\ndef test_it(): ...",
        "pytest.skip('no card', allow_module_level=True)",
    ],
)
def test_a_skip_fails(run_tests, module):
    passed, shown = run_tests(PASSING, f"import pytest\n{module}")
    assert not passed
    assert "A skip fails gpu-check. Skipped: no card" in shown


def test_a_stage_in_which_nothing_ran_fails(run_tests):
    passed, shown = run_tests(PASSING, arguments=["-k", "nothing"])
    assert not passed
    assert "no test passed" in shown


def test_a_process_that_quits_early_fails(run_tests):
    passed, shown = run_tests("import os\ndef test_it(): os._exit(0)")
    assert not passed
    assert "ended before its tests did" in shown


def test_a_failure_is_shown_before_the_stage_ends_and_a_timeout_names_its_test(run_tests, root):
    module = """
        import pathlib, subprocess, time

        def test_wrong():
            print("a clue")
            assert 1 + 1 == 3

        def test_endless():
            pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
            time.sleep(100)
    """
    passed, shown = run_tests(module, seconds=6)
    assert not passed
    for text in (shown, gpu_check.RESULTS.read_text()):
        assert "assert (1 + 1) == 3" in text
        assert "a clue" in text
        assert "test_endless \ntrial: FAILED: timed out after 6 s" in text
    assert has_ended(int((root / "child").read_text()))


def has_ended(pid):
    for _ in range(100):
        try:
            if "zombie" in Path(f"/proc/{pid}/status").read_text():
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


WAYS_TO_NEED = [
    "import {0}",
    "pytest.importorskip('{0}')",
    "def test_it(): pytest.importorskip('{0}')",
]


def absent(name, code):
    """A module that runs `code` where the package is not installed."""
    hide = f"""
        import sys, pytest

        class Absent:
            def find_spec(self, name, *_):
                if name == {name!r}:
                    raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

        sys.meta_path.insert(0, Absent())
    """
    return textwrap.dedent(hide) + code.format(name)


def test_what_needs_an_absent_framework_is_left_out_and_named(run_tests):
    passed, shown = run_tests(*(absent("paddle", code) for code in WAYS_TO_NEED), PASSING)
    assert passed
    for name in ("test_0.py", "test_1.py", "test_2.py::test_it"):
        assert f"left out tests/{name}, since paddle is not installed" in shown


def test_a_stage_with_every_test_left_out_fails(run_tests):
    passed, shown = run_tests(absent("jax", WAYS_TO_NEED[-1]))
    assert not passed
    assert "no test passed" in shown


@pytest.mark.parametrize("code", WAYS_TO_NEED)
def test_any_other_absent_package_fails(run_tests, code):
    passed, shown = run_tests(absent("zlib_ng", code), PASSING)
    assert not passed
    assert "No module named 'zlib_ng'" in shown


def test_the_parts_of_a_stage_run_each_test_once(run_tests):
    module = "import pytest\n@pytest.mark.parametrize('n', range(5))\ndef test_it(n): assert n < 5"
    assert "all 3 passed" in run_tests(module, arguments=["--part=1/2"])[1]
    assert "all 2 passed" in run_tests(module, arguments=["--part=2/2"])[1]
    results = gpu_check.RESULTS.read_text()
    assert [results.count(f"test_it[{n}] PASSED") for n in range(5)] == [1] * 5


def test_a_sanitizers_finding_fails_a_stage_whose_tests_pass(run_tests, tmp_path):
    script = 'while [ "${1#--}" != "$1" ]; do shift; done; "$@"; echo "= Invalid write"; exit 1'
    write_tool(tmp_path / "home/bin/compute-sanitizer", script)
    passed, shown = run_tests(PASSING, sanitizer="memcheck")
    assert not passed
    assert "all 1 passed" in shown
    assert "Invalid write" in shown


def test_a_tool_is_sought_in_cuda_home_then_on_path_then_in_the_usual_place(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    with pytest.raises(SystemExit, match=r"needs nvcc.*CUDA_HOME"):
        gpu_check.find_tool("nvcc")
    for place in ("usual", "path", "home"):
        tool = write_tool(tmp_path / place / "bin/nvcc")
        assert gpu_check.find_tool("nvcc") == tool


def test_missing_packages_are_named_as_pip_knows_them(monkeypatch):
    for module in ("zlib_ng", "yaml"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=r": pyyaml zlib-ng$"):
        gpu_check.require_packages()


# Installs the project's `extension.py` as pyshard._C.
BUILD = """
import pathlib, shutil, sys
package = pathlib.Path(sys.argv[1], "pyshard")
package.mkdir(parents=True, exist_ok=True)
(package / "__init__.py").touch()
shutil.copy("csrc/extension.py", package / "_C.py")
with open(package / "_C.py", "a") as extension:
    print(f"\\ndef uses_nvrtc(): return {sys.argv[2] == 'NVRTC'}", file=extension)
devices = "from pyshard._C import probe\\ndef cuda_compiler(): return 'a mock'"
(package / "devices.py").write_text(devices)
"""
SOUND_EXTENSION = "def cuda_devices(): return ['a card']\ndef probe(index): ...\n"
MARKED_TESTS = """
    import pytest

    @pytest.mark.gpu
    def test_kernel(): assert True

    @pytest.mark.gpu
    @pytest.mark.nccl
    def test_ranks(): assert True

    @pytest.mark.gpu
    @pytest.mark.standin
    def test_standin(): assert False

    def test_host(): assert False
"""


@pytest.fixture
def check(root, tmp_path, monkeypatch, capsys):
    """The whole tool's exit status and output, with a mock for the compiler and the card."""
    write_tool(tmp_path / "home/bin/nvcc")
    write(root / "csrc/extension.py", SOUND_EXTENSION)
    write(root / "tests/training/test_marked.py", MARKED_TESTS)
    command = [sys.executable, "-c", BUILD, str(gpu_check.SITE)]
    monkeypatch.setattr(gpu_check, "build_command", lambda folder, mode: [*command, mode])
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: MACHINE)
    # -S leaves out an editable install of pyshard, which would come before the mock.
    python, *probe = gpu_check.probe_stage().command
    monkeypatch.setattr(gpu_check, "probe_stage", lambda: Stage("probe", [python, "-S", *probe]))
    return lambda *stages: (gpu_check.main(list(stages)), capsys.readouterr().out)


def test_stages_share_a_build_while_it_is_current_and_keep_each_others_results(check, root):
    runs = [check("build"), check("tests"), check("nccl")]
    assert [status for status, _ in runs] == [0, 0, 0]
    assert ["== build" in shown for _, shown in runs] == [True, False, False]
    results = gpu_check.RESULTS.read_text()
    assert results.count("test_kernel PASSED") == results.count("test_ranks PASSED") == 1
    assert results.index("build: passed") < results.index("tests-training: passed")

    write(root / "csrc/extension.py", SOUND_EXTENSION + "# Changed.")
    assert "== build" in check("probe")[1]


def test_the_build_for_nvrtc_needs_no_nvcc_and_its_probe_loads_every_kernel(
    check, root, monkeypatch
):
    write(root / "csrc/extension.py", SOUND_EXTENSION + "def load_all_kernels(_): return [1, 2]")
    assert "compiled and loaded" not in check("build")[1]
    monkeypatch.delattr(gpu_check, "find_tool")
    status, shown = check("--nvrtc", "tests")
    assert status == 0
    assert "== build" in shown
    assert "2 kernels were compiled and loaded" in shown
    assert "gpu-check passed with NVRTC" in shown


def test_a_failed_build_is_not_reused(check, root):
    assert check("build")[0] == 0
    (root / "csrc/extension.py").unlink()
    for _ in range(2):
        status, shown = check("tests")
        assert status == 1
        assert "build: FAILED" in shown
        assert "== tests" not in shown


@pytest.mark.parametrize("function", ["cuda_devices", "probe"])
def test_cudas_error_is_shown_and_no_test_runs(check, root, function):
    broken = f"def {function}(*_): raise RuntimeError('CUDA driver version is insufficient')"
    write(root / "csrc/extension.py", SOUND_EXTENSION + broken)
    status, shown = check("tests")
    assert status == 1
    assert "CUDA driver version is insufficient" in shown
    assert "== tests" not in shown


def test_the_probe_refuses_another_build_than_its_own(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.fspath(gpu_check.TOOLS.parent))
    assert not gpu_check.run(gpu_check.probe_stage())
    assert "not the build in" in capsys.readouterr().out


def test_one_failed_stage_fails_the_run_but_the_others_still_run(check, root):
    write(
        root / "tests/resharding/test_it.py", MARKED_TESTS.replace("assert True", "assert False", 1)
    )
    status, shown = check("tests")
    assert status == 1
    assert "tests-training: passed" in shown
    assert "gpu-check FAILED: tests-resharding." in shown


@pytest.mark.parametrize("arguments", [["test"], ["--part=3/2"]])
def test_wrong_usage_is_refused(check, arguments):
    with pytest.raises(SystemExit) as caught:
        check(*arguments)
    assert caught.value.code == 2
