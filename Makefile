# Every target installs what it needs, at the versions in requirements.lock and tests/lab/tools.py.
PYTHON ?= /usr/bin/python3
BIN := .venv/bin
LAB := $(BIN)/python -m tests.lab

.PHONY: install quickstart demo test test-all unit lint bench

install: .venv/installed

quickstart: install
	@$(LAB) --host-only python -m tests.lab.quickstart

demo: install
	@$(LAB) --cluster-only python -m tests.lab.demo

# A cluster keeps one core busy, so two labs run side by side.
LANES := $(MAKE) --jobs=2 --keep-going --output-sync=line
egress = $(patsubst %,tests/egress/test_%.py,$(1))
UPDATES := $(call egress,upgrade updates failed_updates ownership)
SANDBOXES := $(call egress,root trial without_a_firewall)

test: lint
ifeq ($(shell id -u),0)
	$(LAB) true
	$(LANES) lane-controls lane-parts lane-lived-in
else
	$(BIN)/pytest tests/unit
	@echo "Left out: tests/integration and tests/egress, which need root to make their network and cluster."
endif

test-all: test
	CNI=cilium KUBERNETES=1.37 $(LAB) true
	$(BIN)/python -c 'from tests.lab import sandboxes; sandboxes.install()'
	$(LANES) lane-updates lane-scenarios lane-sandboxes lane-1.37 lane-cilium

lane-controls:
	$(LAB) pytest tests/egress -m "not long" --ignore=$(call egress,lived_in)

lane-parts:
	$(LAB) pytest tests/unit tests/integration

lane-lived-in:
	$(LAB) pytest $(call egress,lived_in)

lane-updates:
	$(LAB) pytest $(UPDATES)

lane-scenarios:
	$(LAB) pytest tests/egress -m long $(addprefix --ignore=,$(UPDATES) $(SANDBOXES))

lane-sandboxes:
	$(LAB) pytest $(SANDBOXES) -m long

lane-1.37:
	KUBERNETES=1.37 $(LAB) pytest tests/integration/cluster
	KUBERNETES=1.37 $(LAB) pytest $(call egress,admission lived_in)
	$(LAB) pytest $(call egress,kubernetes_upgrade)

lane-cilium:
	CNI=cilium $(LAB) pytest $(call egress,deployment) $(call egress,broken_layers)::test_one_layer_fails $(call egress,cilium)
	CNI=cilium $(LAB) pytest $(call egress,without_a_firewall)

unit: install
	$(BIN)/pytest --quiet --numprocesses=auto --dist=worksteal tests/unit

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	@$(LAB) python -m benchmarks

.venv/installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { apt-get update && apt-get install --yes python3-venv; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@
