PYTHON ?= python3
BIN := .venv/bin
NEEDS_MORE := agents or postgres or browser or image or packaging
USUAL_AGENTS := pi mini-swe-agent claude-code codex opencode

.PHONY: demo test test-all test-agents lint bench

demo: .venv/.product
	@$(BIN)/foregone demo

test: .venv/.tools
	$(BIN)/pytest -n auto -m "not ($(NEEDS_MORE))"

# Needs PostgreSQL, Chromium, buildah, micromamba and the right to make network namespaces. .ci/run installs them on Debian.
test-all: test
	tests/agents/install $(USUAL_AGENTS)
	$(BIN)/pytest -n auto -m "$(NEEDS_MORE)"

test-agents: .venv/.tools
	tests/agents/install
	ALL_AGENTS=1 $(BIN)/pytest -n auto -m agents

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.product
	bench/overhead/install-peers
	$(BIN)/python -m bench.overhead

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.tools: .venv/.product
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	@touch $@
