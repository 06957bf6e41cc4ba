PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test simulate bench bench-mesh lint install

demo: install
	$(BIN)/tidelog demo

# A test of a promise about time must not compete with other tests for the processor.
test: install
	$(BIN)/pytest -n 4 -m 'not alone'
	$(BIN)/pytest -m alone

SEEDS ?= 10000
simulate: install
	cd tests && ../$(BIN)/python -m simulation $(SEEDS)
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 50)) --scenario mesh

bench: install
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(BIN)/python benchmarks/run.py --chart build/performance.svg

bench-mesh: install
	$(BIN)/python benchmarks/mesh.py

# The repository's root is the package, so mypy needs to see it under the package's name.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typecheck && ln -sfn ../.. build/typecheck/tidelog
	$(BIN)/mypy --strict -p tidelog

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
