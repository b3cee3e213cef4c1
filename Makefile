PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test clients node-client lint benchmark

demo: .venv/demo-installed
	$(BIN)/esfusion demo $(ARGS)

quick: .venv/dev-installed
	$(BIN)/pytest --quick --numprocesses 2 -rfE $(ARGS)

# Three processes keep two cores busy, since tests often wait for a timer or for an engine.
test: .venv/dev-installed clients
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The oldest and newest official clients that pyproject.toml allows, and the Django libraries, each set in a folder of its own.
clients: .venv/clients/oldest .venv/clients/newest .venv/clients/django

.venv/clients/oldest: CLIENTS = "elasticsearch==8.12.0" "elastic-transport==8.12.0" "opensearch-py==2.4.0"
.venv/clients/newest: CLIENTS = "elasticsearch<10" "opensearch-py<4"
.venv/clients/django: CLIENTS = -r tests/applications/requirements.txt
.venv/clients/%: pyproject.toml | $(BIN)/pip
	@echo "Installing the $* clients into $@"
	@rm -rf $@
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-warn-conflicts --target $@ $(CLIENTS)

# For the example in docs/proxy.md. `make test` does not ask for it, since it needs npm.
node-client:
	npm install --silent --no-audit --no-fund --prefix .venv/clients/node @elastic/elasticsearch@8

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev-installed
	$(BIN)/python -m benchmarks.storefront $(ARGS)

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
