PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast lint

demo: .venv/installed
	$(BIN)/grpo-plugins train abc_grpo

test: lint
	$(BIN)/pytest

test-fast: .venv/installed
	$(BIN)/pytest -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
