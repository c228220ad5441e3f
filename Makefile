PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint ci/constraints.txt

.PHONY: train docs tutorials test test-all test-oldest benchmarks install-check

train: .venv/installed
	$(BIN)/rllib train --run MBMPO -f tuned_examples/pendulum-mbmpo.yaml --local-dir runs

docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# Runs the tutorials, and writes their output and plots into docs/.
tutorials: .venv/installed-dev
	$(BIN)/python -m ci.pages

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --disable-warnings -m "not thorough"

test-all: test
	$(BIN)/pytest --numprocesses 2 --dist loadfile --disable-warnings -m thorough

# The quick tests, with each dependency at the lower bound of pyproject.toml.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) ci/oldest.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet --no-compile --constraint .venv-oldest/constraints.txt --editable '.[dev,export,minari,mujoco,video]'
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile --disable-warnings -m "not slow and not thorough"

benchmarks: .venv/installed-dev
	$(INSTALL) stable-baselines3 sbx-rl dm_control shimmy box2d highway-env gymnasium-robotics gym-electric-motor
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/mujoco-3 mujoco==3.3.0  # For the Fetch envs.
	PATH="$(CURDIR)/$(BIN):$$PATH" benchmarks/run-all

install-check: .venv/installed-dev
	ci/install-check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml ci/constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

# Compiling every module ahead would take most of the install's time, and the tests import few.
.venv/installed-dev: pyproject.toml ci/constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile --editable '.[dev,export,minari,mujoco,video]'
	touch $@ .venv/installed
