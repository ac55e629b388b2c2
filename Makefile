PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin
# JAX's CUDA build is several gigabytes, so it is taken only where there is a driver for it.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo lint test test-all test-slow test-cuda test-newest

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.$(if $(GPU),[cuda12])'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/jspec demo

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/installed-dev
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: .venv/installed-dev
	$(BIN)/python $(PYTEST) -m slow

# The kernels as machine code, and Mosaic GPU in its interpreter. This needs no GPU, but a newer JAX than 3.11 gets.
test-cuda: .cuda_cache/installed
	JAX_PLATFORMS=cpu .cuda_cache/bin/python $(PYTEST) --dist load tests/cuda tests/kernels -k 'cuda or mosaic or lowering'

.cuda_cache/installed: pyproject.toml
	$(PYTHON312) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . jax==0.11.2 pytest pytest-xdist
	$(@D)/bin/pip install --quiet --no-deps jax-cuda13-plugin==0.11.2 jax-cuda13-pjrt==0.11.2 \
		nvidia-cuda-nvcc==13.5.37 nvidia-nvvm==13.5.79
	touch $@

# Kernels, verifiers, and decoding and training from the release's files. These need no PyTorch, which is 5 GB.
WITHOUT_TORCH := $(addprefix tests/,kernels verifiers release)

test-newest: .newest_cache/installed
	.newest_cache/bin/python $(PYTEST) -m 'not slow' $(WITHOUT_TORCH)

.newest_cache/installed: pyproject.toml
	$(PYTHON312) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . 'jax>=0.12' pytest pytest-xdist
	touch $@

test-all: test test-slow test-cuda test-newest
