PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without a GPU the tested version of PyTorch is pinned. With one, any CUDA 13 build will do.
PINS := $(shell command -v nvidia-smi >/dev/null || echo -c constraints.txt)

.PHONY: demo test test-all pytest lint benchmark

demo: $(VENV)/.installed
	$(BIN)/fusewright demo

# mypy takes one core, so it runs beside the tests.
test: $(VENV)/.installed
	$(MAKE) --no-print-directory --jobs=2 lint pytest

# The tests start many processes, and where Python may not write bytecode each would compile the
# package again. They also make and drop many large tensors, and keeping that memory saves a sixth
# of their time.
pytest: $(VENV)/.installed
	$(BIN)/python -m compileall -q fusewright
	MALLOC_TOP_PAD_=268435456 MALLOC_MMAP_THRESHOLD_=1073741824 $(BIN)/pytest -n auto

test-all: lint
	$(BIN)/pytest -n auto -m ''

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed
	$(BIN)/pip install --quiet quack-kernels==0.6.5 sgl-deep-gemm==0.1.3 flash-attn-4==4.0.0b43 \
		humming-kernels==0.1.21.post1 liger-kernel==0.8.7
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks --tune
	$(BIN)/python -m benchmarks.report

# pip would compile bytecode on one core, and for much that we never import. A few of PyTorch's
# files are for newer Pythons and fail to compile, which does no harm.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable '.[cute,cpp,triton,dev]'
	$(BIN)/python -m compileall -qq -j0 -x '/(tests|scipy|transformers/models)/' $(VENV)/lib || true
	touch $@
