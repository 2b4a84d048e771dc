# Each target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
DATA ?= data
# A file of constraints for every install, such as requirements/oldest.txt.
PINS ?=
BIN := $(VENV)/bin

.PHONY: demo gpu h100 test test-all test-newest test-oldest-torch check-install lint docs notebooks bench bench-quality
.SECONDARY:

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

PYTEST := $(BIN)/pytest -n auto --maxprocesses 12 --dist worksteal

test: $(VENV)/.dev $(VENV)/.vision
	$(PYTEST) -m "not slow" $(TEST_FLAGS)

test-all: $(VENV)/.dev $(VENV)/.vision
	$(PYTEST) $(TEST_FLAGS)

# Each of these two needs a VENV of its own, and a PYTHON of 3.12 or later.
test-newest: $(VENV)/.newest
	$(PYTEST) -m "not slow" --optimized
	$(PYTEST) -m slow tests/pytorch tests/aten

test-oldest-torch: $(VENV)/.oldest-torch
	$(PYTEST) -m "not slow" tests/pytorch tests/aten

check-install:
	bash .ci/check-install

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

# NOTEBOOK_FLAGS= runs them without rewriting their outputs.
NOTEBOOK_FLAGS ?= --inplace
notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute $(NOTEBOOK_FLAGS) --timeout 900 notebooks/*.ipynb

# `python3 -m benchmarks` lists the suites.
BENCH := XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m benchmarks --data $(DATA)
bench: $(VENV)/.dev $(VENV)/.notebooks $(VENV)/.peers
	$(BENCH) $(or $(SUITES),speed)

bench-quality: $(VENV)/.dev $(VENV)/.quality $(VENV)/.vision $(VENV)/.peers
	$(BENCH) $(or $(SUITES),quality)

# For a GPU, install JAX's CUDA build into the environment first: see docs/devices.md.
gpu: $(VENV)/.dev $(VENV)/.vision $(VENV)/.notebooks $(VENV)/.peers
	bash benchmarks/gpu.sh $(BIN)/python

# XLA's CUDA plugin must have JAX's version. It gets a folder of its own, since where there is no
# card it prints a traceback in every process that finds it.
JAXLIB = $(shell $(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')
h100: $(VENV)/.dev
	test -d $(VENV)/cuda-$(JAXLIB) || $(BIN)/python -m pip install --quiet --no-deps \
		--target $(VENV)/cuda-$(JAXLIB) jax-cuda13-plugin==$(JAXLIB) jax-cuda13-pjrt==$(JAXLIB)
	JAX_PLATFORMS=cpu PYTHONPATH=$(VENV)/cuda-$(JAXLIB) $(BIN)/pytest tests/h100.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.peers $(VENV)/.vision: PIP_FLAGS := --no-deps
$(VENV)/.%: requirements/%.txt pyproject.toml $(wildcard requirements/*.txt) | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) $(if $(PINS),-c $(PINS)) -r $<
	@touch $@
