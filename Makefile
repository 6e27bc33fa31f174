PYTHON ?= python3
VENV ?= .venv
# What whynan is developed against. A torch that the environment already has is left as it is.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

PYTEST := $(BIN)/python -m pytest -q
# One more worker than there are cores, since many tests wait for a rank or a time-out.
ON_TWO_CORES := -n 3 --dist worksteal
# These look for a device in their own process, so they run a second time with the stand-in for CUDA loaded.
ACCELERATOR := tests/end_to_end/test_accelerator.py

.PHONY: demo test test-all test-real test-stacks sweep lint bench gpu-check gpu-wheels

demo: $(VENV)/.whynan
	$(BIN)/whynan demo

test: $(VENV)/.tools
	$(PYTEST) $(ON_TWO_CORES) -m "not slow" $(TESTS)

test-all: $(VENV)/.engines
	$(PYTEST) $(ON_TWO_CORES)
	@stand_in=$$($(BIN)/python tests/cuda_stand_in/build.py); case $$? in \
	0) echo "On the stand-in for CUDA: $(ACCELERATOR)"; \
	   PYTHONPATH="$$stand_in$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTEST) $(ACCELERATOR) ;; \
	2) echo "So the tests that need a device ran only if this machine has a real card." ;; \
	*) exit 1 ;; \
	esac

# Cases that download a published model.
test-real: $(VENV)/.tools
	$(PYTEST) tests/grading -k test_a_case --cases tests/real

# Cases that train through other people's libraries, each set in an environment of its own.
STACKS ?= $(notdir $(patsubst %/requirements.txt,%,$(wildcard tests/stacks/*/requirements.txt)))
test-stacks: $(addprefix test-stack-,$(STACKS))

test-stack-%: tests/stacks/%/requirements.txt
	$(PYTHON) -m venv $(VENV)/stacks/$*
	$(VENV)/stacks/$*/bin/python -m pip install -q pytest -r $< -e .
	$(VENV)/stacks/$*/bin/python -m pytest -q tests/grading -k test_a_case --cases $(<D)

# Programs that nobody has run before. SWEEP takes options, such as --count 60 or a list of seeds.
sweep: $(VENV)/.tools
	cd tests && $(abspath $(BIN))/python -m generated.sweep $(SWEEP)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.tools
	$(BIN)/python -m pip install -q sherlorch
	$(BIN)/python benchmarks/run.py $(if $(CASES),--cases $(CASES))

# No prerequisites: a machine with a card may have no network. PART is tests, busy, cases or overhead.
PART ?= tests
RESULTS ?= build/gpu-check
gpu-check:
	@PYTHON="$(PYTHON)" VENV="$(VENV)" scripts/gpu-check --only $(PART) --results "$(RESULTS)" $(GPU_CHECK_FLAGS)

# For that machine: GPU images have everything that whynan needs but msgspec.
GPU_PYTHON ?= 3.12
gpu-wheels:
	$(PYTHON) -m pip download -q --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
	  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -d build/wheels msgspec

$(VENV)/.whynan: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.tools: $(VENV)/.whynan
	$(BIN)/python -m pip install -q -e ".[test,lint]"
	touch $@

$(VENV)/.engines: $(VENV)/.tools
	$(BIN)/python -m pip install -q -e ".[engines,trackers]"
	touch $@
