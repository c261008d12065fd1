PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow contract lint notebooks bench bench-device

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(PYTEST) -m "not slow"

test-slow: .venv/ready
	$(PYTEST) -m slow

contract: .venv/ready
	$(PYTEST) tests/contract -k "$(ONLY)"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter execute --timeout 120 notebooks/*.ipynb

# The two variables would tie the peers' BLAS to an older processor.
bench: .venv-peers/ready
	for script in fits inference batches; do \
		env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(PEERS)/python benchmarks/$$script.py || exit; \
	done

bench-device: .venv/ready
	$(BIN)/python benchmarks/device.py

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

.venv-peers/ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/python -m pip install -q -e . -r benchmarks/peers.txt
	touch $@
