# make demo       Trains a small model on a photograph.
# make test       Runs a sample of the tests.
# make docs       Builds the manual into build/docs.
# make bench      Times the kernels against their peers.
# make gpu-check  Builds, tests and times the kernels on this machine's GPU.
# make wheel      Builds the wheels and the sdist into dist/.
#
# The other targets are for CI and maintenance, and docs/development.md describes them.
# Every target sets up what it needs, in $(VENV) and build/.

PYTHON ?= python3
VENV ?= .venv
# A requirement, such as jax==0.10.2, for a new $(VENV). By default, the `flax` extra's.
JAX ?= $(or $(shell grep -o 'jax<[0-9.]*' pyproject.toml),jax)
# More arguments for pytest, the benchmarks or gpu-check.
ARGS ?=
# OPTIMIZE=1 has XLA compile the tests' programs as it does for users, which takes far longer.
OPTIMIZE ?=
# What build-gpu compiles for. An empty list is the default of an install.
CUDA_ARCHS ?= sm_75,sm_80,sm_90,sm_100
ROCM_ARCHS ?=
# The version of the clang that build-rocm fetches. The wheels are built with this one.
CLANG ?= 22

BIN := $(abspath $(VENV))/bin
OUTER_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

NATIVE := CMakeLists.txt $(shell find cpp kernels -type f)
# The last flag picks the older and quicker code generator of jax 0.10.2. Later releases ignore it.
QUICK := --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 \
  --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters
# On a busy machine, the threads of NumPy's BLAS spin for far longer than the oracle computes.
PYTEST := OPENBLAS_NUM_THREADS=1 XLA_FLAGS="$(strip $(XLA_FLAGS) $(if $(OPTIMIZE),,$(QUICK)))" \
  $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
  --compilation-cache=build/jax-cache
ALL_UNLESS_SAMPLED := $(if $(filter --sample,$(ARGS)),,--all)
PYTEST_COMPILING := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 tests/gpu_compile
# The test that is left out starts a process, which would load the installed module.
KERNEL_TESTS := tests/ops tests/transformations/test_forward_mode.py \
  tests/native/test_handlers.py tests/released/test_programs.py \
  --deselect tests/transformations/test_forward_mode.py::test_names_and_transposes_under_either_remat
CMAKE := cmake -S . -G Ninja --log-level WARNING -DPython_EXECUTABLE=$(BIN)/python -DJAXDEFORM_WERROR=ON
TESTING := build/testing$(notdir $(VENV))
CUDA_BUILD := build/cuda$(notdir $(VENV))
ROCM_BUILD := build/rocm$(notdir $(VENV))
HIP_COMPILER := build/hip-clang$(CLANG)
MACOS_BUILD := build/macos$(notdir $(VENV))
# Python itself is not instrumented, so the runtime goes in first, and its leaks are not ours.
# A sanitizer ends the process, so its report would be lost if pytest captured the file descriptors.
SANITIZED = PYTEST_ADDOPTS=--capture=sys \
  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16 \
  LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)"

PARTS := $(addprefix test-all-,lint cpu optimized sanitized simulator gpu-code peers slow wheel)

.PHONY: demo docs test test-peers test-notebooks test-gpu-sim test-asan test-sanitized test-slow \
  test-gpu-compile test-cuda-compile test-rocm-compile compile-with-cuda compile-with-rocm lint \
  build-gpu build-cuda build-rocm cuda-module gpu-count test-machine-code test-interpreted \
  gpu-check bench bench-peers measure notebooks wheel test-wheel build-macos lint-workflows \
  test-without-flax test-gpu-sim-sanitized test-all $(PARTS)

demo: $(VENV)/.jaxdeform $(VENV)/.group-examples
	$(BIN)/python -m examples.demo

test: $(VENV)/.jaxdeform $(VENV)/.group-test
	$(PYTEST) $(ARGS)

docs: $(VENV)/.jaxdeform $(VENV)/.group-docs
	$(BIN)/python -m sphinx -q --fail-on-warning --fresh-env -c docs -d build/doctrees . build/docs

bench: $(VENV)/.jaxdeform $(VENV)/.group-examples
	$(BIN)/python -m benchmarks $(ARGS)

# Uses $(PYTHON) as it is, and installs nothing.
gpu-check:
	PATH="$(OUTER_PATH)" $(PYTHON) tools/gpu_check.py $(ARGS)

wheel:
	tools/wheel.sh

# --- For CI and maintenance ---

# For a JAX so new that Flax may not import under it.
test-without-flax: $(VENV)/.jaxdeform $(VENV)/.group-test
	$(PYTEST) tests/ops tests/transformations/test_trace_order.py \
	  tests/transformations/test_transformations.py tests/sharding/test_data_parallel.py $(ARGS)

test-peers: $(VENV)/.jaxdeform $(VENV)/.group-test $(VENV)/.group-peers $(VENV)/jax2onnx
	PYTHONPATH=$(abspath $(VENV))/jax2onnx $(PYTEST) tests/peers $(ALL_UNLESS_SAMPLED) $(ARGS)

test-notebooks notebooks: $(VENV)/.jaxdeform $(VENV)/.group-notebooks $(VENV)/.group-peers $(VENV)/jax2onnx
	PYTHONPATH=$(abspath $(VENV))/jax2onnx \
	  $(BIN)/python tools/notebooks.py $(if $(filter notebooks,$@),--save) $(ARGS)

test-gpu-sim: $(VENV)/.group-test $(TESTING)/build.ninja
	cmake --build $(TESTING) --target simulator_plain
	$(PYTEST) $(KERNEL_TESTS) --module $(TESTING)/plain/_simulator $(ARGS)

test-gpu-sim-sanitized: $(VENV)/.group-test $(TESTING)/build.ninja
	cmake --build $(TESTING) --target simulator_sanitized
	$(SANITIZED) $(PYTEST) $(KERNEL_TESTS) --module $(TESTING)/sanitized/_simulator $(ARGS)

# The CPU kernels read whole vectors past a row's end by design, but never past a buffer's.
test-asan: $(VENV)/.group-test $(TESTING)/build.ninja
	cmake --build $(TESTING) --target cpu_asan
	$(SANITIZED) $(PYTEST) $(KERNEL_TESTS) --module $(TESTING)/asan/_cpu $(ARGS)

test-sanitized: $(VENV)/.group-test $(TESTING)/build.ninja
	cmake --build $(TESTING) --target cpu_sanitized
	$(SANITIZED) $(PYTEST) $(KERNEL_TESTS) --module $(TESTING)/sanitized/_cpu $(ARGS)

test-slow: $(VENV)/.jaxdeform $(VENV)/.group-test
	$(BIN)/python -m pytest -q tests/slow $(ALL_UNLESS_SAMPLED) $(ARGS)

lint: $(VENV)/.group-lint $(VENV)/.group-test
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(shell find cpp kernels tests tools -name '*.h' -o -name '*.cc' -o -name '*.cu')

lint-workflows: build/actionlint/bin/actionlint
	PATH="$(abspath $(<D)):$$PATH" actionlint
	$(<D)/shellcheck tools/*.sh

# That Python only drives the tests, which make environments of their own. It has no JAX.
test-wheel: wheel
	build/wheel/python3.12/bin/python -m pytest -q --confcutdir tests/wheel tests/wheel $(ARGS)

build-macos: $(VENV)/.group-macos
	$(CMAKE) -B $(MACOS_BUILD) --toolchain tools/macos.cmake
	cmake --build $(MACOS_BUILD)

build-gpu: build-cuda build-rocm

build-cuda: cuda-module
	$(BIN)/python tools/machine_code.py $(CUDA_BUILD)/_cuda.*so

cuda-module: $(VENV)/.group-build $(VENV)/.group-cuda
	$(CMAKE) -B $(CUDA_BUILD) -DJAXDEFORM_CPU=OFF -DJAXDEFORM_GPU=cuda -DJAXDEFORM_GPU_ARCHS=$(CUDA_ARCHS)
	cmake --build $(CUDA_BUILD)

gpu-count: cuda-module $(VENV)/.group-test
	JAX_PLATFORMS=cpu $(BIN)/python -m tools.gpu_count $(CUDA_BUILD) $(ARGS)

test-machine-code: cuda-module $(VENV)/.group-test
	JAX_PLATFORMS=cpu $(PYTEST) tests/gpu_count --module $(CUDA_BUILD)/_interpreted $(ARGS)

test-interpreted: cuda-module $(VENV)/.group-test
	JAX_PLATFORMS=cpu $(PYTEST) $(KERNEL_TESTS) --module $(CUDA_BUILD)/_interpreted $(ARGS)

build-rocm: $(VENV)/.group-build $(VENV)/.group-rocm
	rocm=$$(tools/rocm_path.sh $(HIP_COMPILER) $(CLANG)) && ROCM_PATH=$$rocm \
	  $(CMAKE) -B $(ROCM_BUILD) -DJAXDEFORM_CPU=OFF -DJAXDEFORM_GPU=rocm -DJAXDEFORM_GPU_ARCHS=$(ROCM_ARCHS)
	cmake --build $(ROCM_BUILD)
	$(BIN)/python -m tools.amd_code $(HIP_COMPILER) $(ROCM_BUILD)/_rocm.*so

test-gpu-compile: test-cuda-compile test-rocm-compile

# Each plugin has an environment of its own, since every other test would have it look for a card.
test-cuda-compile test-rocm-compile: test-%-compile: $(VENV)-%/.plugin
	$(MAKE) VENV=$(VENV)-$* JAX=jax==$$(cat $<) compile-with-$*

compile-with-cuda: build-cuda $(VENV)/.group-test
	JAX_PLATFORMS=cpu $(PYTEST_COMPILING) --module $(CUDA_BUILD)/_cuda $(ARGS)

compile-with-rocm: build-rocm $(VENV)/.group-test
	JAX_PLATFORMS=cpu ROCM_PATH=$(abspath $(HIP_COMPILER)) \
	  $(PYTEST_COMPILING) --module $(ROCM_BUILD)/_rocm $(ARGS)

# The GPU kernels' counts are also CI's budget, so they must meet it before they replace it.
measure: $(VENV)/.jaxdeform $(VENV)/.group-examples bench-peers
	$(BIN)/python -m benchmarks --write
	$(MAKE) CUDA_ARCHS=sm_90 gpu-count ARGS=
	$(MAKE) CUDA_ARCHS=sm_90 gpu-count ARGS=--write

# It compiles against the installed torch.
bench-peers: $(VENV)/.group-bench
	$(BIN)/python -m pip install -q --no-build-isolation torch-ms-deform-attn==0.1.1

# --- Everything, in parts that each stand alone ---

test-all: $(PARTS)

test-all-lint: lint lint-workflows docs build-macos

test-all-cpu:
	$(MAKE) test ARGS=--all

# Where an optimisation, such as a fused multiply-add, could move a sample to another pixel.
test-all-optimized:
	$(MAKE) OPTIMIZE=1 test ARGS="--all tests/ops tests/api"

test-all-sanitized:
	$(MAKE) test-sanitized ARGS=--all

test-all-simulator:
	$(MAKE) test-gpu-sim ARGS=--all
	$(MAKE) test-gpu-sim-sanitized ARGS=--sample

# One architecture of each vendor, since the wheel's part compiles and checks all of them.
test-all-gpu-code:
	$(MAKE) CUDA_ARCHS=sm_90 CLANG=21 ROCM_ARCHS=gfx942 test-gpu-compile ARGS=--all
	$(MAKE) CUDA_ARCHS=sm_90 VENV=$(VENV)-cuda test-machine-code ARGS=--all
	$(MAKE) CUDA_ARCHS=sm_90 VENV=$(VENV)-cuda test-interpreted ARGS=--sample
	$(MAKE) CUDA_ARCHS=sm_90 VENV=$(VENV)-cuda gpu-count ARGS=

# RoIAlign must count its samples as torchvision does, even where XLA fuses its arithmetic.
test-all-peers:
	$(MAKE) test-peers test-notebooks ARGS=
	$(MAKE) OPTIMIZE=1 test-peers ARGS="-k test_roi_align.py"

test-all-slow: test-slow

test-all-wheel: test-wheel

# --- Environments and build folders ---

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1" "$(JAX)"

.PRECIOUS: $(VENV)/.group-%
$(VENV)/.group-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q "$(JAX)" --group $*
	@touch $@

$(VENV)/jax2onnx: | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q --no-deps --target $@ --group jax2onnx

# Holds the plugin's version. That can lag behind JAX's, so it chooses the JAX.
$(VENV)-cuda/.plugin: PLUGIN = jax-cuda13-plugin
$(VENV)-rocm/.plugin: PLUGIN = jax-rocm7-plugin
$(VENV)-cuda/.plugin $(VENV)-rocm/.plugin:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q "pip>=25.1" "$(subst jax,$(PLUGIN),$(JAX))"
	$(@D)/bin/python -c "import importlib.metadata as m; print(m.version('$(PLUGIN)').split('.post')[0])" >$@

# In a folder of the checkout, where an edit rebuilds little and ccache knows the paths.
$(VENV)/.jaxdeform: pyproject.toml $(NATIVE) | $(VENV)/pyvenv.cfg
	@echo "Compiling the kernels, which takes a few minutes the first time."
	$(BIN)/python -m pip install -q . -Cbuild-dir=build/install$(notdir $(VENV)) \
	  -Ccmake.define.JAXDEFORM_WERROR=$(if $(CI),ON,OFF)
	@touch $@

build/actionlint/bin/actionlint:
	micromamba create -q -y -p $(abspath build/actionlint) -c conda-forge actionlint shellcheck

$(TESTING)/build.ninja: | $(VENV)/.group-build
	$(CMAKE) -B $(TESTING) -DJAXDEFORM_GPU=none -DJAXDEFORM_CPU=OFF -DJAXDEFORM_TESTS=ON
