PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without a GPU the tested version of PyTorch is pinned. With one, any CUDA 13 build will do.
PINS := $(shell command -v nvidia-smi >/dev/null || echo -c constraints.txt)

.PHONY: demo test test-all lint benchmark

demo: $(VENV)/.installed
	$(BIN)/fusewright demo

# The tests make and drop many large tensors, and keeping that memory saves a sixth of their time.
test: lint
	MALLOC_TOP_PAD_=268435456 MALLOC_MMAP_THRESHOLD_=1073741824 $(BIN)/pytest -n auto

test-all: lint
	$(BIN)/pytest -n auto -m ''

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed
	$(BIN)/pip install --quiet quack-kernels==0.6.5 sgl-deep-gemm==0.1.3
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks --tune
	$(BIN)/python -m benchmarks.report

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable '.[cute,cpp,triton,dev]'
	touch $@
