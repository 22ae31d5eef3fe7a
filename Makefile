VENV := .venv
PYTHON ?= python3
OUT ?= gpu-check
PYTEST := $(VENV)/bin/python -m pytest -q -n auto

.PHONY: run test test-slow lint budgets gpu-check

run: $(VENV)/.installed
	$(VENV)/bin/tconv tune

test: $(VENV)/.installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed
	$(PYTEST) -m slow

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

budgets: $(VENV)/.installed
	$(VENV)/bin/python kernels/check_budgets.py

# Installs nothing, so that it needs no network: it takes .venv if there is one, and else PYTHON.
gpu-check:
	$(if $(wildcard $(VENV)/.installed),$(VENV)/bin/python,$(PYTHON)) -m tests.gpu_check "$(OUT)"

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
