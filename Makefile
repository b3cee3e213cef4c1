PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint benchmark

demo: .venv/demo-installed
	$(BIN)/esfusion demo $(ARGS)

quick: .venv/dev-installed
	$(BIN)/pytest --quick --numprocesses 2 -rfE $(ARGS)

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev-installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("esfusion needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/pip
	@echo "Installing esfusion into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[demo]"
	@touch $@

.venv/dev-installed: pyproject.toml tests/frameworks/requirements.txt | $(BIN)/pip
	@echo "Installing esfusion and its test tools into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]" -r tests/frameworks/requirements.txt
	@touch $@
