PYTHON ?= python3
PINS ?= --constraint constraints.txt
BIN := .venv/bin
CHECK := .ci/check_machine.py $(PINS)

.PHONY: setup lab test lint bench pictures

# $(1) is an extra of pyproject.toml. A .venv whose Python is too old or too new is made anew.
define install
	@if ! $(BIN)/python $(CHECK) 2>/dev/null; then \
		$(PYTHON) $(CHECK) && echo "Making a new .venv with $(PYTHON)" && $(PYTHON) -m venv --clear .venv; \
	fi
	@test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip
	$(BIN)/pip install $(PIP_OPTIONS) $(PINS) --editable '.[$(1)]'
endef

.venv/installed-for-lab: pyproject.toml constraints.txt
	$(call install,transformers)
	@touch $@

.venv/installed: pyproject.toml constraints.txt
	$(call install,dev)
	@touch $@ .venv/installed-for-lab

setup: .venv/installed

lab: .venv/installed-for-lab
	$(BIN)/hp-explore lab $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m 'not slow' $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python benchmarks/run.py $(ARGS)

pictures: setup
	$(BIN)/python docs/make_pictures.py
