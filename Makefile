PYTHON ?= python3
BIN := .venv/bin
# The tests' tensors are too small for a second thread to help, and a second process does.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-gpu lint

demo: .venv/.demo
	$(BIN)/halation demo

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the extra that the file is named after. Torch goes first, so that the tested release is the one chosen.
.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
