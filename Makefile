PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test test-slow lint peers

train: $(VENV)/has-octavo
	$(BIN)/python train.py --config=configs/moe.py $(ARGS)

# OCTAVO_DTYPE=bfloat16 or OCTAVO_DTYPE=float32 runs the tests under the default precision of another processor.
test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m 'not slow' $(ARGS)

# The slowest tests: those that start several processes or a browser, and every block of code in the docs.
test-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch and transformers. With them, `make test` includes the parity tests.
peers: $(VENV)/has-peers

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit("Octavo needs Python 3.11 or newer: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-octavo: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Installs Octavo with one of the extras in pyproject.toml.
$(VENV)/has-%: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
