PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed-base
READY := .venv/.installed

.PHONY: setup demo test test-slow test-long test-gpu rehearse-gpu bench bench-gpu lint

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
	$(BIN)/pytest -m long

test-gpu: .venv/.installed-test
	$(BIN)/python tests/gpu/run.py

rehearse-gpu: .venv/.installed-test
	$(BIN)/python tests/gpu/run.py --rehearse

bench: .venv/.installed-benchmarks
	$(BIN)/python benchmarks/targets.py $(FLAGS)

bench-gpu: .venv/.installed-benchmarks
	$(BIN)/python benchmarks/gpu.py $(FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
