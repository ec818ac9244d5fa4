PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALLED := .venv/.installed

# Without bytecode files Ray takes four times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow soak simulate lint docs

serve: $(INSTALLED)
	$(BIN)/xpuray serve $(MODEL) $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

soak: $(INSTALLED)
	$(BIN)/pytest -s tests/end_to_end/test_soak.py

simulate: $(INSTALLED)
	$(BIN)/pytest -s -m slow tests/orchestrator/test_simulation.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python scripts/settings_page.py > docs/settings.md

$(INSTALLED): pyproject.toml scripts/create-environment
	scripts/create-environment $(PYTHON)
	touch $@
