PYTHON ?= python3
VENV ?= .venv
# What whynan is developed against. A torch that the environment already has is left as it is.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.whynan
	$(BIN)/whynan demo

test: $(VENV)/.tools
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(TESTS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.tools
	$(BIN)/python -m pip install -q sherlorch
	$(BIN)/python benchmarks/run.py $(if $(CASES),--cases $(CASES))

$(VENV)/.whynan: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.tools: $(VENV)/.whynan
	$(BIN)/python -m pip install -q -e ".[test,lint]"
	touch $@
