PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed-base
READY := .venv/.installed

.PHONY: setup demo test test-slow test-long test-gpu test-sim bench bench-gpu bench-sim lint

setup: $(READY)

# The demo needs no extra. One of those needs a C compiler on most platforms.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $(INSTALLED) $@

.venv/.installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[$*]'
	touch $(INSTALLED) $@

demo: $(INSTALLED)
	$(BIN)/accelerate launch train.py --model uvae

test: $(READY)
	$(BIN)/pytest -m 'not slow and not long and not gpu' --numprocesses 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -m 'slow and not long and not gpu' --numprocesses 2 --dist loadfile

test-long: $(READY)
	$(BIN)/pytest -m 'long and not gpu'
	$(BIN)/python tests/gpu/run.py --simulated -m long

test-gpu: .venv/.installed-test
	$(BIN)/python tests/gpu/run.py

test-sim: $(READY)
	$(BIN)/python tests/gpu/run.py --simulated -m 'not long' $(FLAGS)

bench: .venv/.installed-benchmarks
	$(BIN)/python benchmarks/untuned.py $(FLAGS)
	$(BIN)/python benchmarks/targets.py $(FLAGS)

bench-gpu: .venv/.installed-benchmarks
	$(BIN)/python benchmarks/gpu.py $(FLAGS)

bench-sim: $(READY)
	PYTHONPATH=tests $(BIN)/python -m simulated_gpu $(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/waits.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
