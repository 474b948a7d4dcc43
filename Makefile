# Each target sets up what it needs in .venv, with CuPy if the machine has an NVIDIA driver.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --editable
COMMA := ,
PYTEST := $(BIN)/pytest -n auto --maxprocesses 6 --dist worksteal

# CUDA 13 needs driver 580, and every GPU to be sm_75 or later. An old driver cannot answer the query.
ifeq ($(origin CUDA),undefined)
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && \
	nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '{ sub(/\..*/, "", $$1); sub(/\./, "", $$2) } $$1 + 0 >= 580 && $$2 + 0 >= 75 { new++ } \
		END { print (NR && new == NR ? "cuda13" : "cuda12") }')
endif

# pip would leave the other CUDA's CuPy and NVRTC in place, where they hide the right ones.
OTHER_SETUPS := $(if $(CUDA),$(filter-out %$(CUDA) %library,$(wildcard .venv/has-*)))
REFUSE_MIXING = $(if $(OTHER_SETUPS),$(error .venv was not set up for $(CUDA): delete it, or set CUDA as it was))

# PyPI's PyTorch is built for CUDA 13, and would bring that one's libraries. A PyTorch that is named is always installed.
ifeq ($(origin TORCH),undefined)
TORCH := $(if $(filter cuda12,$(CUDA)),,torch==2.13.0)
else
.PHONY: .venv/has-torch$(CUDA)
endif
INSTALL_TORCH = $(if $(TORCH),$(INSTALL) '.[dev-torch$(if $(CUDA),$(COMMA)$(CUDA))]' '$(TORCH)' && touch $@,false)

.PHONY: demo test test-torch lint bench report

demo: .venv/has-library$(CUDA)
	$(BIN)/qdequant verify

test: .venv/has-torch$(CUDA)
	$(PYTEST) -m 'not slow'

test-torch: .venv/has-torch$(CUDA)
	$(PYTEST) tests/pytorch tests/ops/test_torch.py

lint: .venv/has-dev$(CUDA)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# By itself, it times the card into results/card.json. With ARGS, it renews the manual's figures.
bench: .venv/has-dev$(CUDA)
	$(BIN)/python -m benchmarks $(if $(ARGS),--out benchmarks/results $(ARGS),card)

report: .venv/has-dev$(CUDA)
	$(BIN)/python -m benchmarks.publish

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-library$(CUDA): pyproject.toml | $(BIN)/pip
	$(REFUSE_MIXING)
	$(INSTALL) '.$(if $(CUDA),[$(CUDA)])'
	touch $@

.venv/has-dev$(CUDA): pyproject.toml | $(BIN)/pip
	$(REFUSE_MIXING)
	$(INSTALL) '.[dev$(if $(CUDA),$(COMMA)$(CUDA))]'
	touch $@

# Not every system and Python has a PyTorch. Only in CI is that a failure.
.venv/has-torch$(CUDA): .venv/has-dev$(CUDA)
	$(INSTALL_TORCH) || { echo 'PyTorch was not installed. Without it, its tests are skipped: see docs/pytorch.md'; [ -z "$$CI" ]; }
