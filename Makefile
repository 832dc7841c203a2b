BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find cpp -type f)

# A stock Mac's python3 is 3.9, and MLX has no wheel for a Python that runs under Rosetta.
PYTHONS := python3 $(addprefix python3.,13 12 11 14 15) python /opt/homebrew/bin/python3
SUITS := import platform, sys; \
  sys.exit(sys.version_info < (3, 11) or (sys.platform, platform.machine()) == ("darwin", "x86_64"))

.PHONY: demo test lint docs install
.DELETE_ON_ERROR:

demo: .venv/installed-plot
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

install: .venv/installed-all

$(BIN)/python:
	@for python in $(or $(PYTHON),$(PYTHONS)); do \
	  if $$python -c '$(SUITS)' 2>/dev/null; then exec $$python -m venv .venv; fi; \
	done; \
	if [ -z "$(PYTHON)" ] && command -v uv >/dev/null; then exec uv venv --seed --python '>=3.11' .venv; fi; \
	echo "mlx-lattice needs Python 3.11 or later: install it from python.org or with 'brew install python', or name yours with 'make PYTHON=/path/to/python'." >&2; \
	exit 1

# Python edits take effect at once; a change to the C++ builds it again. Both extras have `plot`.
.venv/installed-plot .venv/installed-all: .venv/installed-%: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch .venv/installed-plot $@

.venv/group-%: .venv/installed-all
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
