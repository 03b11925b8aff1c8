PYTHON_VERSION := $(shell cat .python-version 2>/dev/null)
PYTHON ?= python$(PYTHON_VERSION)
DATA ?= digits
BIN := .venv/bin
READY := .venv/.installed-$(PYTHON_VERSION)

define MISSING_PYTHON
fsaug needs Python $(PYTHON_VERSION), and `$(PYTHON)` is missing or is another version.
Install it with `uv python install $(PYTHON_VERSION)`, `pyenv install $(PYTHON_VERSION)` or your system's package manager,
or give its path: make PYTHON=/path/to/python$(PYTHON_VERSION) $(MAKECMDGOALS)
endef
FOUND_VERSION = $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)

.PHONY: setup demo test lint chaos bench scale gpu

setup: $(READY)

# An environment of another Python version is replaced.
$(READY): pyproject.toml
	$(if $(filter $(PYTHON_VERSION),$(FOUND_VERSION)),,$(error $(MISSING_PYTHON)))
	test -x $(BIN)/python$(PYTHON_VERSION) || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/fsaug run quickstart

# More workers than cores, since the cluster tests mostly wait.
test: setup
	$(BIN)/pytest -n 4 --dist worksteal

chaos: setup
	$(BIN)/pytest -n 4 --dist worksteal -m chaos

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.speed --data $(DATA)

# Installs nothing: without .venv, it uses the python3 on PATH.
gpu: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu:
	$(PYTHON) -m pytest -n 6 --dist worksteal -m cuda tests/method/test_cuda.py
	$(PYTHON) -m benchmarks.speed --device cuda --data $(DATA)

scale: setup
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.scale --on slurm
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.report_scale
	$(BIN)/python -m benchmarks.commands
