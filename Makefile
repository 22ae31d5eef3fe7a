VENV := .venv
PYTHON ?= python3
OLDEST := .venv-oldest
PYTEST := $(VENV)/bin/python -m pytest -q -n auto
# The GPU checks install nothing, so that they need no network: they take .venv if there is one.
AT_HAND := $(if $(wildcard $(VENV)/.installed),$(VENV)/bin/python,$(PYTHON))
GPU_CHECK := $(AT_HAND) -m tools.gpu_check

.PHONY: run test test-long test-ptx test-slow test-oldest lint budgets main-job gpu-check gpu-check-all

run: $(VENV)/.installed
	$(VENV)/bin/tconv tune

test: $(VENV)/.installed
	$(PYTEST) -m "not (long or ptx or slow)"

test-long: $(VENV)/.installed
	$(PYTEST) -m "long and not (ptx or slow)"

test-ptx: $(VENV)/.installed
	$(PYTEST) -m "ptx and not slow"
	$(PYTEST) -m "not slow" --device sm_90 tests/kernels/test_contract.py -k "non_finite and not plane"

test-slow: $(VENV)/.installed
	$(PYTEST) -m slow

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest -q -n auto -m oldest

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

budgets: $(VENV)/.installed
	$(VENV)/bin/python kernels/check_budgets.py $(addprefix --suite ,$(SUITE))

main-job:
	$(AT_HAND) -m tools.main_job

gpu-check:
	$(GPU_CHECK) "$(or $(OUT),$@)"

# One piece of the run over all real layers. Repeat it until it says that the folder is complete.
gpu-check-all:
	$(GPU_CHECK) --all "$(or $(OUT),$@)"

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet torch==2.11.0 optuna==4.0.0 --editable . \
		pytest pytest-xdist hypothesis expecttest
	touch $@
