# Each target sets up what it needs in .venv, with CuPy if the machine has an NVIDIA driver.
PYTHON ?= python3
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda12)
BIN := .venv/bin
COMMA := ,

.PHONY: demo test lint bench

demo: .venv/has-library$(CUDA)
	$(BIN)/qdequant verify

test: .venv/has-dev$(CUDA)
	$(BIN)/pytest -n auto --maxprocesses 6

lint: .venv/has-dev$(CUDA)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev$(CUDA)
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-library$(CUDA): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	touch $@

.venv/has-dev$(CUDA): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev$(if $(CUDA),$(COMMA)$(CUDA))]'
	touch $@
