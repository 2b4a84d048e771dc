# Each target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
DATA ?= data
BIN := $(VENV)/bin

.PHONY: demo test test-without-torch lint notebooks bench bench-quality
.SECONDARY:

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 4

test-without-torch: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# NOTEBOOK_FLAGS= runs them without rewriting their outputs.
NOTEBOOK_FLAGS ?= --inplace
notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute $(NOTEBOOK_FLAGS) --timeout 900 notebooks/*.ipynb

bench: $(VENV)/.notebooks $(VENV)/.peers
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m benchmarks $(SUITES)

bench-quality: $(VENV)/.notebooks
	$(BIN)/python -m benchmarks.forecasts $(DATA)
	$(BIN)/python -m benchmarks.learning_curves $(DATA)
	$(BIN)/python -m benchmarks.trees
	$(BIN)/python -m benchmarks.scale

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.peers: PIP_FLAGS := --no-deps
$(VENV)/.%: requirements/%.txt pyproject.toml $(wildcard requirements/*.txt) | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) -r $<
	@touch $@
