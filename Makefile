PYTHON ?= python3
VENV ?= .venv
# What whynan is developed against. A torch that the environment already has is left as it is.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

# These look for a device in their own process, so they run a second time with the stand-in for CUDA loaded.
ACCELERATOR := tests/end_to_end/test_accelerator.py
ON_STAND_IN := $(if $(filter tests tests/,$(or $(TESTS),tests)),$(ACCELERATOR),$(filter $(ACCELERATOR)%,$(TESTS)))

# The direct tests of each layer, without the slow ones that start whole programs.
FAST := $(addprefix tests/,arrays backend capture describe diagnose fixes incident kernels patch portable replay support \
	trace watcher session/test_policies.py end_to_end/test_unusual_faults.py)

.PHONY: demo test test-fast lint bench gpu-check

demo: $(VENV)/.whynan
	$(BIN)/whynan demo

test: $(VENV)/.tools
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(TESTS)
ifneq ($(ON_STAND_IN),)
	@stand_in=$$($(BIN)/python tests/cuda_stand_in/build.py); case $$? in \
	0) echo "On the stand-in for CUDA: $(ACCELERATOR)"; \
	   PYTHONPATH="$$stand_in$${PYTHONPATH:+:$$PYTHONPATH}" $(BIN)/python -m pytest -q $(ON_STAND_IN) ;; \
	2) echo "So the tests that need a device ran only if this machine has a real card." ;; \
	*) exit 1 ;; \
	esac
endif

test-fast: $(VENV)/.tools
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(FAST)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.tools
	$(BIN)/python -m pip install -q sherlorch
	$(BIN)/python benchmarks/run.py $(if $(CASES),--cases $(CASES))

# No prerequisites: a machine with a card may have no network.
gpu-check:
	@PYTHON="$(PYTHON)" VENV="$(VENV)" scripts/gpu-check $(GPU_CHECK_FLAGS)

$(VENV)/.whynan: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.tools: $(VENV)/.whynan
	$(BIN)/python -m pip install -q -e ".[test,lint]"
	touch $@
