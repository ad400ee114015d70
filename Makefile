PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
ONLY ?= -m "not long and not slow"

.PHONY: demo web test test-web test-all lint

demo: .venv/installed
	$(BIN)/mmunfold demo

web: .venv/installed
	$(BIN)/python export/web/serve.py

test-web: .venv/installed-for-tests
	$(BIN)/pip install --quiet --editable ".[web]"
	command -v npm || { apt-get update && apt-get install --yes npm; }
	command -v chromium || { apt-get update && apt-get install --yes --no-install-recommends chromium; }
	$(BIN)/pytest tests/web $(ONLY)

test: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ONLY)

test-all:
	$(MAKE) test test-web ONLY=

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[test,lint,qat]"
	touch $@
