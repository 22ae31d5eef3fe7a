VENV := .venv
PYTHON ?= python3
OLDEST := .venv-oldest
NEWEST := .triton-newest
LIBRARIES := .libraries
PYTEST := $(VENV)/bin/python -m pytest -q -n auto
# The GPU checks and the main job need no network: they take .venv if there is one, and the rest from WHEELS.
AT_HAND := $(if $(wildcard $(VENV)/.installed),$(VENV)/bin/python,$(PYTHON))
FROM_CHECKOUT := $(AT_HAND) -m tools.checkout $(if $(WHEELS),--wheels "$(WHEELS)")
GPU_CHECK := $(FROM_CHECKOUT) tools.gpu_check

# Runs the tests that the marks $(2) select with the pytest $(1): first on the CPU, then those of cuda tensors.
define tests
$(1) -m "($(2)) and not cuda"
$(1) -m "($(2)) and cuda" --device cudasim -rfEs
endef

.PHONY: run test test-long test-ptx test-slow test-oldest test-newest test-upstream lint budgets main-job gpu-check gpu-check-all

run: $(VENV)/.installed
	$(VENV)/bin/tconv tune

test: $(VENV)/.installed
	$(call tests,$(PYTEST),not (long or ptx or slow))

test-long: $(VENV)/.installed
	$(call tests,$(PYTEST),long and not (ptx or slow))

test-ptx: $(VENV)/.installed
	$(PYTEST) -m "ptx and not slow"
	$(PYTEST) -m "not slow" --device sm_90 tests/kernels/test_contract.py -k "non_finite and not plane"

test-slow: $(VENV)/.installed
	$(call tests,$(PYTEST),slow)

test-oldest: $(OLDEST)/.installed
	$(call tests,$(OLDEST)/bin/python -m pytest -q -n auto,oldest)

# torch pins one Triton, so the newest lies in a folder of its own, ahead of that one.
# The two folders that are left out test tconv against torch, which is the same here as in `make test`.
test-newest: $(VENV)/.installed
	rm -rf $(NEWEST)
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $(NEWEST) triton
	$(call tests,PYTHONPATH="$(abspath $(NEWEST))" $(PYTEST) --ignore tests/dispatch --ignore tests/models,oldest and (cuda or not long))

test-upstream: $(LIBRARIES)/.installed
	PYTHONPATH="$(abspath $(LIBRARIES))" $(PYTEST) --device cudasim -rfEs tests/user_kernel/upstream

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

budgets: $(VENV)/.installed
	$(VENV)/bin/python kernels/check_budgets.py $(addprefix --suite ,$(SUITE))

main-job:
	$(FROM_CHECKOUT) tools.main_job

# Each of these two runs one piece. Repeat it until it says that the folder is complete.
gpu-check:
	$(GPU_CHECK) "$(or $(OUT),$@)"

gpu-check-all:
	$(GPU_CHECK) --all "$(or $(OUT),$@)"

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@

# mamba_ssm is built without its extension. In fla-core 0.6 the gated delta rule no longer calls triton.autotune.
$(LIBRARIES)/.installed: Makefile | $(VENV)/.installed
	rm -rf $(LIBRARIES)
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE $(VENV)/bin/python -m pip install --quiet --no-deps \
		--no-build-isolation --target $(LIBRARIES) \
		einops==0.8.2 fla-core==0.4.2 liger-kernel==0.8.7 mamba-ssm==2.3.2.post1
	touch $@

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet torch==2.11.0 optuna==4.0.0 --editable . \
		pytest pytest-xdist hypothesis expecttest
	touch $@
