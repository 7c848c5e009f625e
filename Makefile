# Needs only Python and make. Every target builds .venv from the pinned versions first.
PYTHON ?= python3
UV := $(shell command -v uv 2>/dev/null || echo .tools/bin/uv)
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --no-deps
COMPILE := $(UV) pip compile --quiet --python-version 3.12 --no-annotate --no-header pyproject.toml \
	--excludes requirements/excludes.txt
ENGINES := --extra vllm --extra maxtext --extra wandb --override requirements/overrides.txt \
	--python-platform x86_64-manylinux_2_35
# With huge pages, the tests' processes spend less time in page faults.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder

# Without .pyc files the libraries import several times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train install tpu vllm test test-full test-all test-slow test-compiler lint pins
.NOTPARALLEL:

train: install  ## the quickstart; pass ARGS="CONFIG key=value" for another run
	$(BIN)/python -m tpu_grpo.train $(ARGS)

install: .venv/.base  ## on a host with TPU chips, this includes `make tpu`
	@if [ "$$($(BIN)/python -c 'from tpu_grpo.system import devices; print(devices.lacks_libtpu())')" = True ]; \
		then $(MAKE) tpu; fi

tpu: .venv/.base  ## adds libtpu, the TPU's runtime and compiler: x86-64 Linux only
	$(INSTALL) -r requirements/tpu.txt

vllm: install .venv/.vllm  ## adds the vllm and maxtext extras: Linux only, 10 GB

test: .venv/.base
	$(PYTEST) -m "not full and not slow and not compiler" $(ARGS)

test-full: .venv/.test  ## the second tier alone: Transformers with torch, the vLLM engine, lowering for a TPU
	.ci/install-kubernetes
	$(PYTEST) -m "full and not slow or compiler" $(ARGS)

test-all: test test-full

test-slow: .venv/.test  ## what CI has no time for: more kills, signals, hosts, agents and sizes, and all of SmolLM2
	$(PYTEST) -m slow $(ARGS)

test-compiler: tpu  ## the tests that need the TPU's compiler, which CI lists as skipped
	$(PYTEST) -m compiler $(ARGS)

lint: .venv/.base
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# test.txt has every package but libtpu. The other two take their versions from it.
pins: | $(UV)  ## resolves the pin files again after a change to pyproject.toml
	$(COMPILE) $(ENGINES) --group dev --group dev-full -o requirements/test.txt
	$(COMPILE) $(ENGINES) --constraint requirements/test.txt -o requirements/vllm.txt
	$(COMPILE) --group dev --universal --constraint requirements/test.txt -o requirements/base.txt

.venv/.base: requirements/base.txt pyproject.toml | $(UV)
	test -x $(BIN)/python || $(UV) venv --quiet --python 3.12 .venv
	$(INSTALL) -r requirements/base.txt -e .
	touch $@

.venv/.vllm .venv/.test: .venv/.%: requirements/%.txt .venv/.base
	$(INSTALL) -r $<
	touch $@

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv==0.13.15 2>/dev/null \
		|| ($(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv==0.13.15)
