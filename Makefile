PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
RUN := runs/quickstart

.PHONY: quickstart test test-slow test-exhaustive lint keys

# --resume makes this safe to interrupt, and quick to run again.
quickstart: .venv/installed
	$(BIN)/headstart fit --recipe eagle3_smollm135m.yaml --output $(RUN) --resume
	$(BIN)/headstart bench --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--drafter $(RUN)/head --drafter $(RUN)/head+ngram --adaptive-draft --limit 8 --max-tokens 96 --dtype float32

test: .venv/installed
	$(PYTEST) -m 'not slow and not exhaustive'

# These tests start whole processes or full training runs.
test-slow: .venv/installed
	$(PYTEST) -m 'slow and not exhaustive'

# These repeat other tests at further sizes or at greater length, for which CI has no time.
test-exhaustive: .venv/installed
	$(PYTEST) -m exhaustive

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run this after a change to a recipe key or its docstring.
keys: .venv/installed
	$(BIN)/python -m trainer.cli.gen_help

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
