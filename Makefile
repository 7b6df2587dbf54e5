# Each target creates .venv and installs everything when it needs to.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint bench gpu-check install

demo: $(INSTALLED)
	rm -rf runs/demo runs/demo-scenes
	$(BIN)/ccl scenes --out runs/demo-scenes
	$(BIN)/ccl train --recipe demo --data runs/demo-scenes --out runs/demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.report

# Installs nothing and needs no network: it uses the Python that is there, and skips what that lacks.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels:$(CURDIR)/tune:$(PYTHONPATH)
gpu-check:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check needs a CUDA device")'
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 12 -m 'not cpu and not download' --ignore tests/tune; \
	tests=$$?; $(PYTHON) -m benchmarks && exit $$tests

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@
