PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find cpp -type f)

.PHONY: demo test lint docs install

demo: install
	$(BIN)/mlx-lattice demo

test: .venv/group-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/group-docs
	$(BIN)/mkdocs build --strict

install: .venv/installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mlx-lattice needs Python 3.11 or later; name one, as in: make PYTHON=python3.12 demo")'
	$(PYTHON) -m venv .venv

# Python edits take effect at once; a change to the C++ builds it again.
.venv/installed: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable ".[all]"
	@touch $@

.venv/group-%: .venv/installed
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
