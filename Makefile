# Needs only Python and make. Every target builds .venv from the pinned versions first.
PYTHON ?= python3
UV := $(shell command -v uv 2>/dev/null || echo .tools/bin/uv)
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --no-deps
COMPILE := $(UV) pip compile --quiet --python-version 3.12 --no-annotate --no-header pyproject.toml --group dev --extra tpu

# Without .pyc files the libraries import several times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train install vllm test test-full test-all test-slow lint pins
.NOTPARALLEL:

train: install  ## the quickstart; pass ARGS="CONFIG key=value" for another run
	$(BIN)/python -m tpu_grpo.train $(ARGS)

install: .venv/.base

vllm: .venv/.vllm  ## adds the vllm and maxtext extras: Linux only, 10 GB

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not full and not slow" $(ARGS)

test-full: vllm  ## the second tier alone: Transformers with torch, the vLLM engine, the TPU compiler
	.ci/install-kubernetes
	$(BIN)/python -m pytest -n 2 --dist loadfile -m full $(ARGS)

test-all: test test-full

test-slow: install  ## what CI has no time for: more kills, signals, hosts and agents
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

pins: | $(UV)  ## resolves the pin files again after a change to pyproject.toml
	$(COMPILE) --group dev-full --extra vllm --extra maxtext --override requirements/overrides.txt --python-platform x86_64-manylinux_2_35 -o requirements/vllm.txt
	$(COMPILE) --universal --constraint requirements/vllm.txt -o requirements/base.txt

.venv/.base: requirements/base.txt pyproject.toml | $(UV)
	test -x $(BIN)/python || $(UV) venv --quiet --python 3.12 .venv
	$(INSTALL) -r requirements/base.txt -e .
	touch $@

.venv/.vllm: requirements/vllm.txt .venv/.base
	$(INSTALL) -r requirements/vllm.txt
	touch $@

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv==0.13.15 2>/dev/null \
		|| ($(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv==0.13.15)
