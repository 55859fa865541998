PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint format gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/draftgate demo

# The tests' models are too small to gain from threads, so two processes share the work.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Installs nothing, so that it runs with no network. GPU_PYTHON names a ready environment.
GPU_PYTHON ?= $(BIN)/python
gpu-check:
	GPU_PYTHON=$(GPU_PYTHON) bash benchmarks/gpu-check.sh
