PYTHON ?= python3
CORES ?= all
BIN := .venv/bin

.PHONY: tables test test-quick lint install

# More Snakemake options: make tables ARGS="--config experiment=laptop"
tables: install
	$(BIN)/snakemake --cores $(CORES) $(ARGS)

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(ARGS)

# Without the workflow, Slurm and the tests that train or download a model.
test-quick: .venv/dev-installed
	$(MAKE) test ARGS='-m "not workflow and not slurm and not slow" $(ARGS)'

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python .ci/check_names.py
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	PATH="$(CURDIR)/$(BIN):$$PATH" snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint --config experiment=paper

install: .venv/installed

.venv/installed: pyproject.toml envs/requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cfdebias needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement envs/requirements.txt --editable .
	touch $@

.venv/dev-installed: .venv/installed envs/requirements-dev.txt
	$(BIN)/pip install --quiet --requirement envs/requirements-dev.txt
	touch $@
