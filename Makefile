# JAX's CUDA build is several gigabytes, so it is taken only where there is a driver for it.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# The first Python on the PATH whose version is from 3.$(1) to 3.13.
python_from = $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(not (3, $(1)) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null \
	&& echo $$python && break; done)
# Mosaic GPU, the fastest back end, needs a JAX that Python 3.11 does not get.
PYTHON ?= $(or $(if $(GPU),$(call python_from,12)),$(call python_from,11),python3)
PYTHON312 ?= $(or $(call python_from,12),python3.12)

VENV ?= .venv
BIN := $(VENV)/bin
# The tests' other environments outlive a checkout. Each is named by a checksum of what it installs.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/jspec-ci
KEY := $(firstword $(shell sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | cat - tests/requirements/*.txt | cksum))
NEWEST := $(CACHE)/newest-$(KEY)
GPU_MACHINE := $(CACHE)/gpu-machine-$(KEY)

# Compiling makes millions of small allocations. Where tcmalloc is installed, it saves a tenth of the tests' time.
ALLOCATOR := $(addprefix LD_PRELOAD=,$(firstword $(wildcard /usr/lib/*/libtcmalloc_minimal.so.4)))
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
MARKS ?= not slow
NATIVE := $(wildcard pallas_kernels/native/*.cc pallas_kernels/native/*.h)

.PHONY: install demo lint test test-slow test-newest test-cuda test-engines install-openvino test-all budget cache-key

install: $(VENV)/installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)

$(VENV)/installed: pyproject.toml setup.py pallas_kernels/native/build.py $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(GPU),[cuda12])'
	touch $@

$(VENV)/installed-dev: $(VENV)/installed tests/requirements/data-only.txt
	$(BIN)/pip install --quiet --editable '.[dev]' $(ALSO)
	$(BIN)/pip install --quiet --no-deps --requirement tests/requirements/data-only.txt
	touch $@

demo: $(VENV)/installed
	$(BIN)/jspec demo

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/folder_circles.py
	clang-format --dry-run --Werror $(NATIVE) $(wildcard tests/kernels/*.cc)
	cppcheck --quiet --error-exitcode=1 --enable=warning,performance,portability --language=c++ --std=c++17 \
		--inline-suppr -DRUN=run -D__x86_64__ $(filter %.cc,$(NATIVE))

test: $(VENV)/installed-dev
	$(ALLOCATOR) $(BIN)/python $(PYTEST) -m '$(MARKS)'

test-slow:
	$(MAKE) test MARKS=slow

# It uses the PyTorch of $(PYTHON312), if that has one. The install is repeated, as it may point to another checkout.
test-newest:
	$(MAKE) test --what-if=pyproject.toml VENV=$(NEWEST) PYTHON=$(PYTHON312) VENV_FLAGS=--system-site-packages \
		ALSO="'jax>=0.12'" MARKS='not slow and (numerical or every_jax)'

# With only a GPU machine's packages: the GPU script's rehearsal, machine code, and Mosaic GPU in its interpreter.
test-cuda: $(GPU_MACHINE)/installed
	JAX_PLATFORMS=cpu $(ALLOCATOR) $(GPU_MACHINE)/bin/python $(PYTEST) \
		tests/test_gpu_script.py tests/cuda tests/kernels -k 'gpu_script or cuda or mosaic or lowering'

budget: $(GPU_MACHINE)/installed
	JAX_PLATFORMS=cpu $(GPU_MACHINE)/bin/python -m experiments.gpu.budget $(FLAGS)

$(GPU_MACHINE)/installed:
	$(PYTHON312) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement tests/requirements/gpu-machine.txt
	$(@D)/bin/pip install --quiet --no-deps --requirement tests/requirements/cuda-compiler.txt
	touch $@

# The real engines. The first run builds llama-server, which takes about 12 core-minutes.
test-engines: $(VENV)/installed-dev
	$(BIN)/python -m tests.engines.install llama.cpp
	JSPEC_ALL_ENGINES=1 $(BIN)/python -m pytest tests/engines

# With this, the slow tests include one export that OpenVINO converts and serves.
install-openvino: $(VENV)/installed-dev
	$(BIN)/python -m tests.engines.install openvino

test-all: test test-slow test-cuda test-newest

cache-key:
	@echo $(KEY)
