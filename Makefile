PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
GPU_TESTS := tests/kernels tests/engine tests/gpu tests/models tests/rl tests/speculation \
	tests/scheduler/test_sharing.py

.PHONY: install demo test test-gpu lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/ramet generate HuggingFaceTB/SmolLM2-135M-Instruct \
		"What is the capital of France?" "Why is the sky blue? Answer in one sentence." \
		--temperature 0 --max-tokens 64

test: install
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python -m pytest \
		--numprocesses logical --maxprocesses 4 --dist loadfile

# One at a time, since some tests measure the whole card's memory.
test-gpu: install
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	$(BIN)/python -m pytest $(GPU_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m ramet.cli.reference > docs/options.md
