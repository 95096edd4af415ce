PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Pinned, so that pip takes a CPU build where one is on offer. For PyTorch's own index, add
# PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu to the environment.
TORCH ?= torch==2.13.0

.PHONY: help demo test test-slow lint soak bench bench-reading

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

demo: $(VENV)/.installed ## Install, then map over the standard library's source
	$(BIN)/mapper demo

test: $(VENV)/.installed-dev ## Install, then run the tests
	$(BIN)/pytest -n auto

test-slow: $(VENV)/.installed-dev ## The tests that need minutes or gigabytes
	$(BIN)/pytest -m slow

lint: $(VENV)/.installed-dev ## ruff on all code, mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: $(VENV)/.installed-dev ## Kill workers and callers at random, and check every row
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: $(VENV)/.installed-dev ## Time and memory beside the floor and `datasets`
	$(BIN)/python -m benchmarks.run $(ARGS)
	$(BIN)/python -m benchmarks.remap

bench-reading: $(VENV)/.installed-dev ## Opening, scanning and random rows beside `datasets`
	$(BIN)/python -m benchmarks.reading $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@ $(VENV)/.installed
