PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow gpu-check format

run: .venv/installed
	@$(BIN)/fl-lightning run digits

# Tests start many processes, which then find the source compiled. mypy runs while tests wait.
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m compileall -q fl_lightning clients strategies
	$(BIN)/mypy & $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"; \
		tests=$$?; wait $$! && exit $$tests

test-slow: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# Installs nothing, since a GPU machine may be offline. Without .venv it uses $(PYTHON).
gpu-check:
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	@touch $@
