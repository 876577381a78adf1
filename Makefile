# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# mjlab pins MuJoCo, so its tests get a virtual environment of their own.
SIMULATORS_VENV ?= .venv-simulators
# The torch release, as pip takes it: make test TORCH=torch==2.13.0
TORCH ?= torch
# More arguments for the target's program: make demo ARGS="--reuse none"
ARGS ?=
# A command that the tests run under.
UNDER ?=

BIN := $(VENV)/bin
RELEASE := $(shell printf %s '$(TORCH)' | tr -c 'A-Za-z0-9.' -)
installed = $(VENV)/.installed-$(1)-$(RELEASE)

.PHONY: demo test test-slow test-simulators lint docs bench gpu
demo: $(call installed,examples)
	$(BIN)/python examples/ppo_reuse.py --reuse topk $(ARGS)

test: $(call installed,dev)
	$(UNDER) $(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

# The first line fetches the pretrained model of a test, since the tests may have no network.
test-slow: $(call installed,dev)
	$(BIN)/python -c 'from examples.grpo_language import load_model; load_model()'
	$(UNDER) $(BIN)/python -m pytest -n 2 -m slow $(ARGS)

test-simulators:
	$(MAKE) VENV=$(SIMULATORS_VENV) $(patsubst $(VENV)/%,$(SIMULATORS_VENV)/%,$(call installed,simulator-tests))
	$(UNDER) $(SIMULATORS_VENV)/bin/python -m pytest tests/simulators $(ARGS)

lint: $(call installed,dev)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site is then in build/html. A warning or a broken link fails the build.
docs: $(call installed,dev)
	$(BIN)/python -m sphinx --fail-on-warning --fresh-env --quiet docs build/html

bench: $(call installed,dev)
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu: $(call installed,dev)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

$(call installed,%): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install '$(TORCH)'
	$(BIN)/python -m pip install '$(TORCH)' -e '.[$*]'
	rm -f $(VENV)/.installed-$*-*
	touch $@
