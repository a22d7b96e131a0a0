PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# CI passes ON.
WERROR ?= OFF
# How many tests run at once. Many of them start several ranks.
JOBS ?= 2
SOURCES := $(shell find csrc -type f) $(wildcard tests/standin/*.cpp tests/standin/*.h tests/nvrtc/*.cpp)
NATIVE := $(SOURCES) $(shell find cmake -type f) $(wildcard tests/*/CMakeLists.txt) CMakeLists.txt pyproject.toml
# The stand-in for a GPU extends torch's CPU build. With a CUDA build, the GPU tests need a GPU.
STANDIN = $(shell $(BIN)/python -c "import torch; print('OFF' if torch.version.cuda else 'ON')")

.PHONY: install demo test lint docs format bench sanitize check-packages gpu-check clean

$(VENV)/.tools: requirements-dev.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --requirement requirements-dev.txt
	touch $@

# Where nothing can run nvcc's kernels, two architectures show that they compile, in a third of the
# time. `make check-packages` builds them all.
$(VENV)/.built-$(WERROR): $(VENV)/.tools $(NATIVE)
	$(if $(filter ON,$(STANDIN)),CUDAARCHS="75-real;90") PATH="$(BIN):$$PATH" $(PIP) --no-build-isolation --editable . \
		--config-settings=build-dir=build/dev \
		--config-settings=cmake.define.PYSHARD_STANDIN=$(STANDIN) \
		--config-settings=cmake.define.PYSHARD_NVRTC_TESTS=ON \
		--config-settings=cmake.define.PYSHARD_WERROR=$(WERROR)
	touch $@

install: $(VENV)/.built-$(WERROR)

# The demo has an environment of its own, with no framework. Nothing there can use a GPU, so it
# is built as on a machine with no nvcc, which would take most of its time.
DEMO_VENV ?= .venv-demo

$(DEMO_VENV)/.built: $(NATIVE) $(shell find pyshard -name '*.py' -o -name '*.pyi')
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/python -m pip install --quiet --config-settings=cmake.define.PYSHARD_CUDA=NVRTC .
	touch $@

# Isolated, so that the checkout's pyshard/, which has no extension, cannot hide the installed one.
demo: $(DEMO_VENV)/.built
	$(DEMO_VENV)/bin/python -I benchmarks/demo.py

# Without a cache of bytecode, each of the tests' many processes would compile pyshard again.
# worksteal keeps neighbours, which share fixtures, in one worker, and evens out the end.
test: export PYTHONDONTWRITEBYTECODE =
test: install
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m "not gpu and not build"
	$(if $(filter ON,$(STANDIN)),PYSHARD_STANDIN=build/dev/standin) $(BIN)/pytest -n $(JOBS) --dist worksteal -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

# The site is written to build/site. A broken link or a gap in the reference fails the build.
# PATH gives mkdocstrings the ruff that lays out its signatures.
docs: install
	PATH="$(BIN):$$PATH" $(BIN)/python -m mkdocs build

format: $(VENV)/.tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(SOURCES)

bench: install
	$(BIN)/pytest benchmarks -m "not gpu" --timeout=0 --benchmark-quiet --figures results/figures.json $(ARGS)
	$(BIN)/python -m benchmarks.plots results/figures.json docs/plots

sanitize: install
	PATH="$(BIN):$$PATH" $(BIN)/python tools/sanitize.py $(ARGS)

check-packages: install
	$(BIN)/pytest -n $(JOBS) -m build tests/tools tests/nvrtc
	SKBUILD_CMAKE_DEFINE=PYSHARD_WERROR=$(WERROR) $(BIN)/python tools/check_packages.py $(ARGS)

# Uses the machine's own Python and torch, and no network.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

clean:
	rm -rf build $(VENV) $(DEMO_VENV)
