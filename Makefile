# Every target installs what it needs, at the versions in requirements.lock and tests/lab/tools.py.
PYTHON ?= /usr/bin/python3
BIN := .venv/bin
CNI ?= kube-router
export CNI
LAB := $(BIN)/python -m tests.lab

.PHONY: install demo test first-lane second-lane build-cilium test-cilium unit lint bench

install: .venv/installed

demo: install
	@$(LAB) --cluster-only python -m tests.lab.demo

test: lint
ifeq ($(shell id -u),0)
	CNI=kube-router $(LAB) true
	$(MAKE) --jobs --keep-going --output-sync=line CNI=kube-router first-lane second-lane build-cilium
else
	$(BIN)/pytest tests/unit
	@echo "Left out: tests/integration and tests/egress, which need root to make their network and cluster."
endif

# A cluster keeps one core busy, so two labs run side by side, and Cilium is built in the time that they leave.
UPDATES := $(addprefix tests/egress/test_,upgrade.py updates.py failed_updates.py ownership.py adoption.py)

first-lane:
	$(LAB) pytest $(UPDATES)
	$(MAKE) CNI=cilium test-cilium

second-lane:
	$(LAB) pytest tests/unit tests/integration
	$(LAB) pytest tests/egress $(addprefix --ignore=,$(UPDATES))

build-cilium:
	CNI=cilium nice --adjustment=19 $(LAB) true

test-cilium: install
	CNI=cilium $(LAB) pytest $(addprefix tests/egress/test_,deployment.py broken_layers.py::test_one_layer_fails cilium.py)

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
