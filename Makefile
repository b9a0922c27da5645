PYTHON ?= python3
BIN := .venv/bin
# The tests' tensors are too small for a second thread to help, and a second process does.
IN_TWO := --numprocesses 2 --dist loadfile
# They also start hundreds of processes, each of which would compile the source again without its bytecode.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest $(IN_TWO)
# The tests drive `halation serve` with this client. It asks for NumPy 1, but works with 2.
OPENPI := --no-deps openpi-client==0.1.2

.PHONY: demo test test-slow test-gpu test-versions gpu-report lint

demo: .venv/.demo
	$(BIN)/halation demo
	$(BIN)/halation demo --video

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu

# The oldest PyTorch runs with the oldest releases of the libraries that pyproject.toml allows for the models.
test-versions: test test-torch2.11 test-torch2.14

.venv-torch2.11/.dev: PYTHON = python3.12
.venv-torch2.11/.dev: FLOORS = 'diffusers==0.43.*' 'transformers==5.3.*' 'peft==0.18.*'

test-torch%: .venv-torch%/.dev
	OMP_NUM_THREADS=1 .venv-torch$*/bin/pytest $(IN_TWO) -m "not slow"

.PRECIOUS: .venv-torch%/.dev
.venv-torch%/.dev: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'torch==$*.*' $(FLOORS) --editable '.[dev]'
	$(@D)/bin/pip install --quiet $(OPENPI)
	touch $@

# It installs nothing, so that it works with no network and with the PyTorch that a machine came with.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_report.py $(PARTS)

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
	$(if $(filter dev,$*),$(BIN)/pip install --quiet $(OPENPI))
	touch $@
