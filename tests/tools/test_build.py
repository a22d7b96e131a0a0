"""How the build finds nvcc, by real CMake runs on a tiny project."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

MODULE = Path(__file__).resolve().parents[2] / "cmake" / "EnableCuda.cmake"
PATH = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
CMAKE = shutil.which("cmake", path=PATH)
NINJA = shutil.which("ninja", path=PATH)
CXX = shutil.which("g++")
NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
pytestmark = [
    pytest.mark.build,
    pytest.mark.skipif(not (CMAKE and NINJA and CXX), reason="needs cmake, ninja and g++"),
]

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(tiny LANGUAGES ${{LANGUAGES}})
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
include("{MODULE}")
file(WRITE "${{CMAKE_BINARY_DIR}}/reason" "${{no_cuda_reason}}")
message(STATUS "with_nvrtc is ${{with_nvrtc}}")
if(with_cuda)
  add_library(tiny STATIC tiny.cu)
elseif(CMAKE_CXX_COMPILER_LOADED)
  add_executable(tiny tiny.cpp)
  target_compile_definitions(tiny PRIVATE "REASON=\\"${{no_cuda_reason}}\\"")
endif()
"""
FAKE_NVCC = """#!/bin/sh
case "$1" in
  --version)
    echo "nvcc: NVIDIA (R) Cuda compiler driver"
    echo "Cuda compilation tools, release {version}, V{version}.0" ;;
  --list-gpu-code) printf 'sm_%s\\n' {codes} ;;
  -v) echo '#$ NVVMIR_LIBRARY_DIR=/nvvm/libdevice' ;;
  *) echo "{error}" >&2; exit 1 ;;
esac
"""


def fake_nvcc(root, version="11.4", codes="70 80", error="broken"):
    """Answers questions about itself, and compiles nothing."""
    nvcc = root / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(FAKE_NVCC.format(version=version, codes=codes, error=error))
    nvcc.chmod(0o755)
    return nvcc


@dataclass
class Configured:
    succeeded: bool
    output: str
    reason: str | None

    @property
    def tried(self):
        names = re.findall(r"^-- Trying (.*?/nvcc)$", self.output, re.MULTILINE)
        return list(map(Path, names))

    @property
    def architectures(self):
        return re.search(r"architectures: (.*)", self.output)[1]

    def says(self, words):
        return words in " ".join(self.output.split())


class Project:
    """Sees no nvcc but those that a test puts in its way."""

    def __init__(self, folder, tools):
        self.folder = folder
        self.binary = folder / "build"
        self.environment = {"PATH": str(tools), "CXX": CXX}
        self.options = {"LANGUAGES": "NONE", "PYSHARD_CUDA_FOLDERS": ""}
        (folder / "CMakeLists.txt").write_text(PROJECT)
        (folder / "tiny.cu").write_text("__global__ void tiny(int* out) { *out = 1; }\n")
        (folder / "tiny.cpp").write_text("#include <cstdio>\nint main() { std::puts(REASON); }\n")

    def add_to_path(self, nvcc):
        self.environment["PATH"] += f"{os.pathsep}{nvcc.parent}"

    def cmake(self, *arguments):
        return subprocess.run(
            [CMAKE, *arguments],
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def configure(self, **options):
        options = self.options | {"CMAKE_MAKE_PROGRAM": NINJA} | options
        defines = [f"-D{name}={value}" for name, value in options.items()]
        run = self.cmake("-S", self.folder, "-B", self.binary, "-GNinja", *defines)
        succeeded = run.returncode == 0
        reason = (self.binary / "reason").read_text() if succeeded else None
        return Configured(succeeded, run.stdout, reason)

    def build(self):
        run = self.cmake("--build", self.binary, "--verbose")
        assert run.returncode == 0, run.stdout
        return run.stdout


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """What compilers and their wrappers call, apart from any nvcc that is installed beside it."""
    folder = tmp_path_factory.mktemp("tools")
    for name in ("gcc", "g++", "as", "ld", "ar", "ranlib", "sh", "rm"):
        if program := shutil.which(name):
            (folder / name).symlink_to(program)
    return folder


@pytest.fixture
def project(tmp_path, tools):
    return Project(tmp_path, tools)


def test_without_nvcc_the_build_is_for_nvrtc(project):
    result = project.configure()
    assert result.reason == "no nvcc was found"
    assert result.says("with_nvrtc is TRUE")
    assert not result.says("Warning")


def test_with_an_nvcc_that_is_no_use_the_build_warns_and_is_for_nvrtc(project, tmp_path):
    project.add_to_path(fake_nvcc(tmp_path / "cuda"))
    result = project.configure()
    assert result.says("with_nvrtc is TRUE")
    assert result.says("CMake Warning")
    assert result.says("set CUDA_HOME")


@pytest.mark.parametrize(
    ("version", "reason"),
    [(None, "no nvcc was found"), ("11.8", "older than 12.0"), ("12.0", "cannot build")],
)
def test_on_makes_each_problem_an_error_with_the_remedy(project, tmp_path, version, reason):
    if version:
        project.add_to_path(fake_nvcc(tmp_path / "cuda", version))
    result = project.configure(PYSHARD_CUDA="ON")
    assert not result.succeeded
    assert result.says(reason)
    assert result.says("set CUDA_HOME")


@pytest.mark.parametrize(("mode", "with_nvrtc"), [("OFF", "FALSE"), ("NVRTC", "TRUE")])
def test_off_and_nvrtc_do_not_search(project, tmp_path, mode, with_nvrtc):
    project.add_to_path(fake_nvcc(tmp_path / "cuda"))
    result = project.configure(PYSHARD_CUDA=mode)
    assert result.reason == f"PYSHARD_CUDA was {mode}"
    assert result.says(f"with_nvrtc is {with_nvrtc}")
    assert result.tried == []
    assert not result.says("Warning")


def test_the_search_goes_past_toolkits_that_are_no_use(project, tmp_path):
    roots = ["path", "later_path", "conda", "cuda", "opt", "cuda-12.10", "cuda-12.9", "cuda-9.2"]
    roots += ["site/nvidia/cu13", "venv/lib/python3.12/site-packages/nvidia/cu13"]
    compilers = [fake_nvcc(tmp_path / root, f"11.{n}") for n, root in enumerate(roots)]
    (tmp_path / "cuda-13.0").symlink_to(tmp_path / "cuda")
    project.add_to_path(compilers[0])
    project.add_to_path(compilers[1])
    project.environment["CUDA_HOME"] = str(tmp_path / "only_the_runtime")
    project.environment["CONDA_PREFIX"] = str(tmp_path / "conda")
    project.environment["VIRTUAL_ENV"] = str(tmp_path / "venv")
    result = project.configure(
        PYSHARD_CUDA_FOLDERS=f"{tmp_path}/cuda;{tmp_path}/opt;{tmp_path}/cuda-*",
        Python_SITEARCH=tmp_path / "site",
    )
    assert result.tried == compilers
    assert result.reason == "nvcc 11.0 is older than 12.0"


CHOICES = [
    "-DCMAKE_CUDA_COMPILER",
    "CUDACXX",
    "-DCUDAToolkit_ROOT",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDAToolkit_ROOT",
]


@pytest.mark.parametrize("first", CHOICES)
def test_only_the_first_explicit_choice_is_tried(project, tmp_path, first):
    project.add_to_path(fake_nvcc(tmp_path / "path"))
    for choice in CHOICES[CHOICES.index(first) :]:
        nvcc = fake_nvcc(tmp_path / f"with {choice}")
        settings = project.options if choice.startswith("-D") else project.environment
        names_the_compiler = choice in CHOICES[:2]
        settings[choice.removeprefix("-D")] = str(nvcc if names_the_compiler else nvcc.parents[1])
    assert project.configure().tried == [tmp_path / f"with {first}" / "bin" / "nvcc"]


def test_cudacxx_may_be_a_name_with_arguments(project, tmp_path):
    nvcc = fake_nvcc(tmp_path / "cuda")
    project.add_to_path(nvcc)
    project.environment["CUDACXX"] = "nvcc -allow-unsupported-compiler"
    assert project.configure().tried == [nvcc]


def test_a_chosen_nvcc_that_is_missing_does_not_fail_the_build(project):
    project.environment["CUDACXX"] = "/missing/nvcc"
    assert project.configure().reason == "no working nvcc is at /missing/nvcc"


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("#error -- unsupported GNU version!", "cannot compile with this C++ compiler"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_70'", "cannot compile for compute_70"),
        ("cuda_fp16.h:1: fatal error: nv/target: No such file", "cannot find nv/target"),
        ("something else", "cannot build a test program"),
    ],
)
def test_an_nvcc_that_cannot_compile_does_not_fail_the_build(project, tmp_path, error, reason):
    project.add_to_path(fake_nvcc(tmp_path / "cuda", "12.4", error=error))
    result = project.configure()
    assert result.reason.endswith(reason)
    assert result.says(error)


def test_the_reason_is_safe_in_a_string_literal(project):
    project.environment["CUDACXX"] = "'/a\"b/??/#$%é/nvcc'"
    result = project.configure(LANGUAGES="CXX")
    project.build()
    printed = subprocess.check_output(project.binary / "tiny", text=True)
    assert printed.strip() == result.reason == "no working nvcc is at /a_b/__/_____/nvcc"


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("50 52 53 60 61 62 70 72 75 80 86 87 89 90", "70-real;80-real;90"),
        ("50 60 70 75 80 86 90 90a 100 101 103 120 121", "70-real;80-real;90-real;100-real;120"),
        ("75 80 86 90 103 110 100 120 121 107", "75-real;80-real;90-real;100-real;110-real;120"),
    ],
)
def test_each_major_gets_machine_code_and_the_newest_ptx(project, tmp_path, codes, expected):
    project.add_to_path(fake_nvcc(tmp_path / "cuda", "12.4", codes))
    assert project.configure().architectures == expected


def test_the_users_architectures_win(project, tmp_path):
    project.add_to_path(fake_nvcc(tmp_path / "cuda", "12.4"))
    project.environment["CUDAARCHS"] = "86;89"
    assert project.configure().architectures == "86;89"
    assert project.configure(CMAKE_CUDA_ARCHITECTURES="90-real").architectures == "90-real"


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_a_reused_build_directory_follows_an_nvcc_that_comes_and_goes(project, tmp_path):
    project.options |= {"LANGUAGES": "CXX", "PYSHARD_CUDA_FOLDERS": tmp_path / "cuda"}
    assert project.configure().reason == "no nvcc was found"

    nvcc = fake_nvcc(tmp_path / "cuda")
    nvcc.write_text(f'#!/bin/sh\nexec "{NVCC}" "$@"\n')
    result = project.configure()
    assert result.succeeded, result.output
    if re.search(r"older than|with this C\+\+ compiler", result.reason):
        pytest.skip(result.reason)
    assert result.reason == "", result.output
    assert result.says("with_nvrtc is FALSE")
    commands = project.build()
    assert "sm_80" in commands
    assert "sm_90" in commands

    nvcc.unlink()
    assert project.configure().reason == "no nvcc was found"
    assert "tiny.cpp" in project.build()
