PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests start hundreds of processes, each of which would else compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo fleet test test-engines test-kernels lint references pins

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/trimtab demo

fleet: $(INSTALLED)
	$(BIN)/python -m shipping.local_fleet

# Most long tests wait for scripted engines, so three processes share two cores.
# The real engine has the cores to itself: its threads spin while they wait for each other.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist load --maxschedchunk 1 --ignore tests/e2e
	$(BIN)/pytest tests/e2e

# Real vLLM and SGLang on the CPU, and the Dynamo mocker: about 10 GB and 85 minutes.
test-engines: $(INSTALLED)
	$(BIN)/pytest -m heavy -rP

# Triton's interpreter and compiler, and the engines' loaders. It shares the environments of test-engines.
test-kernels: $(INSTALLED)
	$(BIN)/pytest -m kernels -rP

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

references: $(INSTALLED)
	$(BIN)/python -m shipping.references

# Adds new dependencies to constraints.txt. With UPGRADE=--upgrade it also moves the pinned ones.
pins: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 $(UPGRADE) \
		--quiet --no-header --no-annotate --output-file constraints.txt
