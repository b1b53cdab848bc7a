# The release in .python-version, if it is installed.
NEWEST_PYTHON := $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# Huge pages. Faulting in a large image 4 KiB at a time takes up to half of its decoding.
export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1

.PHONY: run install test test-slow lint reference bench sweep robustness package update-pins image-check gpu-gather gpu-check

run: install
	$(BIN)/mixserve serve $(ARGS)

install: .venv/.has-base

# torch's threads would otherwise spin while the other process needs their core.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile
# test-slow runs these again, with the models in an engine process.
SERVER_TESTS := $(addprefix tests/,api pipeline processes serving telemetry transport)

test: .venv/.has-test
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/.has-test
	$(PYTEST) -m slow $(ARGS)
	TEST_ENGINE=remote $(PYTEST) -m 'not local_engine' $(SERVER_TESTS) $(ARGS)

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/.has-base
	$(BIN)/python docs/generate_reference.py > docs/reference.md

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks.side_by_side $(ARGS)

sweep: .venv/.has-test
	$(BIN)/python -m benchmarks.architectures $(ARGS)

robustness: .venv/.has-test
	$(BIN)/python -m benchmarks.robustness $(ARGS)

package: .venv/.has-test
	$(BIN)/python -m build --no-isolation

update-pins: | $(BIN)/python
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/python deploy/update_pins.py
	$(MAKE) test test-slow

image-check:
	deploy/check-image.sh $(ARGS)

gpu-gather:
	$(or $(PYTHON),python3) -m benchmarks.gpu_kit gather $(ARGS)

# Uses the machine's own torch, and no network.
gpu-check:
	$(or $(PYTHON),python3) -m benchmarks.gpu_kit check $(ARGS)

$(BIN)/python:
	$(or $(PYTHON),$(NEWEST_PYTHON)) -m venv .venv

.venv/.has-%: pyproject.toml deploy/constraints.txt | $(BIN)/python
	deploy/install.sh $(BIN)/python --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@
