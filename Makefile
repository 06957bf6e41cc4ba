PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
SEEDS ?= 10000
CUTS ?= 300

# Tests and benchmarks start thousands of processes, which would each compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint simulate soak soak-tests bench bench-link

demo: .venv/core
	$(BIN)/tidelog demo

# Many tests wait, so there are more workers than cores. But a test of a promise about time must
# not compete with others for the processor.
test: .venv/dev
	$(BIN)/pytest -n 4 --dist worksteal -m 'not soak and not alone'
	$(BIN)/pytest -m 'not soak and alone'

# The repository's root is the package, so mypy needs to see it under the package's name.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typecheck && ln -sfn ../.. build/typecheck/tidelog
	trap 'rm build/typecheck/tidelog' EXIT; $(BIN)/mypy --strict -p tidelog

simulate: .venv/core
	cd tests && ../$(BIN)/python -m simulation $(SEEDS)
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 50)) --scenario mesh
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 5)) --scenario policy_node
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 50)) --scenario policy_mesh
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 50)) --scenario upgrade
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 100)) --scenario copies
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 5000 + 1)) --scenario crash_points
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 5000 + 2)) --scenario large_mesh
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 500)) --scenario short_year
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 5000 + 1)) --scenario calm_fleet
	cd tests && ../$(BIN)/python -m simulation $$(($(SEEDS) / 10000 + 1)) --scenario fleet

# The long tests, and then real power cuts. Those mount file systems, so they need root.
soak: soak-tests
	cd tests && ../$(BIN)/python -m soak $(CUTS)

soak-tests: .venv/dev
	$(BIN)/pytest -n 3 --dist worksteal -m 'soak and not alone'
	$(BIN)/pytest -m 'soak and alone'

bench: .venv/bench
	$(BIN)/python benchmarks/run.py --chart build/performance.svg

bench-link: .venv/bench
	$(BIN)/python benchmarks/link.py

.venv/core: pyproject.toml model/version.py
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/core
	$(PIP) --editable '.[dev,carry,http,mqtt,nats]'
	touch $@

.venv/bench: .venv/core
	$(PIP) --editable '.[bench]'
	touch $@
