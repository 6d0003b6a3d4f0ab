PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-cluster lint

demo: .venv/installed
	$(BIN)/voxelgram demo

test: .venv/installed
	$(BIN)/pytest -m "not cluster"

test-cluster: .venv/installed
	$(BIN)/pytest -m cluster

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
