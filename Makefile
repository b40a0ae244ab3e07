PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)

.PHONY: demo test test-slow test-all lint format bench

# A 2.67 GB model in 300 MB of memory.
demo: .venv/installed
	$(BIN)/tightfit run ibm-granite/granite-3.1-1b-a400m-instruct "Why is the sky blue?" --memory 300MB --max-tokens 100

# The quick tier, which needs no download.
test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

test-all: test test-slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/native/*.cpp

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE) tests/native/*.cpp

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Each of these installs the package, with the extra that its name ends in, and rebuilds it when the C++ changes.
.venv/installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ .venv/installed
