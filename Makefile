PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALLED := .venv/.installed
TEST_TOOLS := .venv/.test-tools
IPEX_INSTALLED := .venv-ipex/.installed
CLIENTS_INSTALLED := .venv-clients/.installed
AGENTS_INSTALLED := .venv-agents/.installed

# A file runs whole and in order, since its tests share a server. tests/conftest.py says how many processes `auto` is.
PARALLEL := -n auto --dist loadfile --no-loadscope-reorder

# Without bytecode files Ray takes four times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-servers test-slow test-ipex test-clients test-agents test-hosts soak simulate arc arc-spirv arc-run lint docs

serve: $(INSTALLED)
	$(BIN)/xpuray serve $(MODEL) $(ARGS)

test: $(TEST_TOOLS)
	$(BIN)/pytest $(PARALLEL) -m "not slow and not own_server" $(ARGS)

test-servers: $(TEST_TOOLS)
	$(BIN)/pytest $(PARALLEL) -m "own_server and not slow" $(ARGS)

test-slow: $(TEST_TOOLS)
	$(BIN)/pytest -m slow $(ARGS)

test-ipex: $(IPEX_INSTALLED)
	.venv-ipex/bin/pytest -m "not slow and not gpu" -k "ipex and not stand-in" \
		tests/ipex tests/kernels/ops/test_attention.py tests/kernels/ops/test_elementwise.py \
		tests/kernels/ops/test_wide_decodes.py \
		tests/kernels/ops/test_lora.py tests/kernels/backends/test_punica_calls.py $(ARGS)

test-clients: $(INSTALLED) $(CLIENTS_INSTALLED) $(AGENTS_INSTALLED)
	$(BIN)/pytest -s tests/clients $(ARGS)

test-agents: $(INSTALLED) $(AGENTS_INSTALLED)
	$(BIN)/pytest tests/clients/agents $(ARGS)

test-hosts: $(TEST_TOOLS)
	$(BIN)/pytest tests/hosts $(ARGS)

arc: $(INSTALLED)
	scripts/arc/check $(ARGS)

arc-spirv: $(INSTALLED)
	scripts/arc/check --spirv $(ARGS)

arc-run: $(INSTALLED)
	scripts/arc_run/check $(ARGS)

soak: $(INSTALLED)
	$(BIN)/pytest -s tests/end_to_end/test_soak.py

simulate: $(INSTALLED)
	$(BIN)/pytest -s -m slow tests/orchestrator/supervision/test_simulation.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python scripts/settings_page.py > docs/settings.md

$(INSTALLED): pyproject.toml scripts/create-environment scripts/install-for-intel orchestrator/xpuray/hardware/doctor/pins.py
	scripts/create-environment $(PYTHON)
	touch $@

# oneCCL for CPU ranks is 1.9 GB, so serving does without it. An XPU build of torch has a oneCCL of its own.
$(TEST_TOOLS): $(INSTALLED) scripts/fetch-level-zero scripts/fetch-promtool
	$(BIN)/pip show torch | grep -q '^Version.*xpu' || $(BIN)/pip install --compile --editable '.[oneccl]'
	scripts/fetch-level-zero
	scripts/fetch-promtool
	touch $@

$(IPEX_INSTALLED): pyproject.toml scripts/create-ipex-environment
	scripts/create-ipex-environment
	touch $@

$(CLIENTS_INSTALLED): scripts/create-clients-environment
	scripts/create-clients-environment benchmarks $(PYTHON)
	touch $@

$(AGENTS_INSTALLED): scripts/create-clients-environment
	scripts/create-clients-environment agents
	touch $@
