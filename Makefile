# Each target builds .venv first if it is missing or older than pyproject.toml.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
READY_FOR_ALL := $(VENV)/.ready-for-all
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4

# The torch release that CI tests. Without a card we take its much smaller CPU build if pip can
# find one: on Linux, set PIP_EXTRA_INDEX_URL to PyTorch's CPU index.
TORCH := torch==2.13.0
JAX := jax
HAS_CARD := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
EXTRAS := dev,examples
ifneq ($(HAS_CARD),0)
EXTRAS := $(EXTRAS),cuda
endif

.PHONY: demo test test-all lint bench torch

demo: $(READY)
	$(BIN)/python examples/spherical_mnist.py $(ARGS)

test: $(READY)
	$(PYTEST) --quick $(ARGS)

test-all: $(READY_FOR_ALL)
	$(PYTEST) $(ARGS)

bench: $(READY)
	$(BIN)/loopgrad bench $(ARGS)

# mypy and import-linter cannot follow pyproject.toml's package-dir, so they read a copy that is
# laid out as the installed package is.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -R loopgrad examples build/lint && cp -R ops interop compiler build/lint/loopgrad
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache loopgrad examples
	cd build/lint && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(MAKE) --silent torch
	$(BIN)/pip install --quiet '$(JAX)' --editable '.[$(EXTRAS)]'
	touch $@

$(READY_FOR_ALL): $(READY)
	$(BIN)/pip install --quiet '$(JAX)' --editable '.[$(EXTRAS),tensorflow]'
	touch $@

torch:
ifeq ($(HAS_CARD),0)
	$(BIN)/pip install --quiet '$(TORCH)+cpu' 2>/dev/null || $(BIN)/pip install '$(TORCH)'
else
	$(BIN)/pip install '$(TORCH)'
endif
