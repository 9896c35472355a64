# Each target builds .venv first if it is missing or older than pyproject.toml.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
READY_FOR_ALL := $(VENV)/.ready-for-all
AUDIT := build/audit
NEWEST := build/newest
NEWEST_PYTHON := 3.15
# The budgets hold for both. JAX 0.11 needs Python 3.12.
AUDIT_JAX = $(shell $(PYTHON) -c 'import sys; print("0.11.2" if sys.version_info >= (3, 12) else "0.10.2")')
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4

# The torch release that CI tests. Without a GPU we take its much smaller CPU build if pip can
# find one: on Linux, set PIP_EXTRA_INDEX_URL to PyTorch's CPU index.
TORCH := torch==2.13.0
JAX := jax
HAS_CARD := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
EXTRAS := dev,examples
ifneq ($(HAS_CARD),0)
EXTRAS := $(EXTRAS),cuda
endif

.PHONY: demo test test-all test-newest test-mock-card lint bench gpu-audit card torch

demo: $(READY)
	$(BIN)/python examples/spherical_mnist.py $(ARGS)

test: $(READY)
	$(PYTEST) --quick $(ARGS)

test-all: $(READY_FOR_ALL)
	$(PYTEST) $(ARGS)

test-newest: $(NEWEST)/.ready
	$(NEWEST)/bin/pytest --numprocesses auto --maxprocesses 4 --quick $(ARGS)

test-mock-card: $(READY)
	$(PYTEST) -p mock_card --device cuda --card-forms --quick $(ARGS)

gpu-audit: $(AUDIT)/.ready
	$(AUDIT)/bin/python -m gpu.audit $(ARGS)

# This one builds nothing, so that it runs on a borrowed machine with no network.
card:
	sh gpu/card.sh $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) $(ARGS)

bench: $(READY)
	$(BIN)/loopgrad bench $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(MAKE) --silent torch
	$(BIN)/pip install --quiet '$(JAX)' --editable '.[$(EXTRAS)]'
	touch $@

$(READY_FOR_ALL): $(READY)
	$(BIN)/pip install --quiet '$(JAX)' --editable '.[$(EXTRAS),tensorflow]'
	touch $@

# Where that Python is not installed, micromamba takes it from conda-forge.
$(NEWEST)/.ready: pyproject.toml requirements-newest.txt
	export PATH="$$PATH:$(CURDIR)/build/python/bin"; \
	command -v python$(NEWEST_PYTHON) || micromamba create --quiet --yes \
		--prefix "$(CURDIR)/build/python" --channel conda-forge python=$(NEWEST_PYTHON); \
	test -x $(NEWEST)/bin/pip || python$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --requirement requirements-newest.txt --editable '.[dev,examples]'
	touch $@

# XLA's compiler for CUDA, without the libraries that running on a GPU needs.
$(AUDIT)/.ready: pyproject.toml
	test -x $(AUDIT)/bin/pip || $(PYTHON) -m venv $(AUDIT)
	$(MAKE) --silent torch VENV=$(AUDIT) HAS_CARD=0
	$(AUDIT)/bin/pip install --quiet --editable . nvidia-cuda-nvcc $(addsuffix ==$(AUDIT_JAX),jax jax-cuda13-plugin jax-cuda13-pjrt)
	touch $@

torch:
ifeq ($(HAS_CARD),0)
	$(BIN)/pip install --quiet '$(TORCH)+cpu' 2>/dev/null || $(BIN)/pip install '$(TORCH)'
else
	$(BIN)/pip install '$(TORCH)'
endif
