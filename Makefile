PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
OLDEST_ONNXRUNTIME = $(shell sed -n 's/.*"onnxruntime>=\([0-9.]*\)".*/\1/p' pyproject.toml)

.PHONY: demo test speed gpu

demo: .venv/.installed
	$(BIN)/dts demo

test: .venv/.installed-dev .venv/oldest-onnxruntime
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest

speed: .venv/.installed-peers
	$(BIN)/python benchmarks/speed.py

gpu: .venv/.installed-peers
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU.")'
	$(BIN)/pytest tests/test_gpu.py tests/device tests/ops/test_backends.py
	$(BIN)/python benchmarks/speed.py --device cuda --jobs short long

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one with PYTHON=python3.11.")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.installed

# Exports are tested on it too. It has no wheel for the newest Pythons, and there those tests skip.
.venv/oldest-onnxruntime: pyproject.toml | $(BIN)/pip
	rm -rf $@
	-$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ onnxruntime==$(OLDEST_ONNXRUNTIME)

.venv/.installed-peers: benchmarks/requirements.txt .venv/.installed-dev
	$(INSTALL) --no-deps --requirement benchmarks/requirements.txt
	touch $@
