# Each target makes its own environment, one for each Airflow and Python: make test AIRFLOW=3.4.1 PYTHON=python3.13
# AIRFLOW=latest is the newest release in the package registry.
AIRFLOW ?= 3.3.2
PYTHON ?= python3
# More arguments for the target's command: make test ARGS="-k retry"
ARGS ?=

UV := .venv-uv/bin/uv

ifeq ($(AIRFLOW),latest)
override AIRFLOW := $(shell $(MAKE) --silent $(UV) AIRFLOW=none PYTHON=$(PYTHON) >&2 && echo apache-airflow-core \
	| $(UV) pip compile --quiet --refresh --no-deps --no-header --no-annotate --python $(PYTHON) - | sed 's/.*==//')
$(if $(AIRFLOW),$(info The newest Airflow is $(AIRFLOW).),$(error The newest Airflow could not be looked up))
endif

VENV := .venv-$(AIRFLOW)-$(shell $(PYTHON) -c 'import sys; print("py%d.%d" % sys.version_info[:2])')
BIN := $(VENV)/bin
READY := $(VENV)/installed
TOOLS := -r requirements-dev.txt --compile-bytecode
MORE :=
IN_TWO := --numprocesses 2 --dist loadfile
# What a user's type checker would see. test-providers checks the one that needs the Amazon provider. The README's has no types.
TYPED_DAGS := $(filter-out %/bucket_files.py %/index_a_bucket.py,$(wildcard examples/recipes/*.py tests/typing/*.py))
LEAN := $(CURDIR)/$(VENV)-providers/lean
OF_LEAN := tests/providers/test_process_state.py
MYSQL := .venv-mysql-server
# The apache-airflow package only pins its parts. Where it lags behind them, an earlier one of that minor stands in.
METAPACKAGE := apache-airflow>=$(basename $(AIRFLOW)).0a0,<=$(AIRFLOW)

# Without cached bytecode, every task process would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install providers demo smoke bench lint clean
.PHONY: test test-e2e test-conformance test-chaos test-install test-distributed test-providers test-ui test-mysql

install: $(READY)

test: $(READY)
	$(BIN)/python -m pytest $(IN_TWO) -m "not e2e" $(ARGS)

test-e2e: $(READY)
	$(BIN)/python -m pytest $(IN_TWO) -m e2e $(ARGS)

test-conformance: $(READY)
	$(BIN)/python -m pytest $(IN_TWO) tests/conformance --ignore tests/conformance/chaos $(ARGS)

test-chaos: $(READY)
	$(BIN)/python -m pytest tests/conformance/chaos $(ARGS)

test-install: $(READY)
	$(BIN)/python -m pytest $(IN_TWO) tests/release $(ARGS)

# Celery has an environment of its own, since it would slow the start of every other stack.
test-distributed:
	$(MAKE) install VENV=$(VENV)-celery MORE="-r tests/distributed/requirements.txt"
	$(VENV)-celery/bin/python -m pytest tests/distributed $(ARGS)

# So have the Amazon provider and its mock server, which the benchmarks use too.
providers:
	$(MAKE) install VENV=$(VENV)-providers MORE="-r tests/providers/requirements.txt"

# The providers in the lean folder stay out of the other tests' sight: each task would import them all.
test-providers: providers
	$(VENV)-providers/bin/python -m pytest tests/providers --ignore $(OF_LEAN) $(ARGS)
	$(UV) pip install --quiet --python $(VENV)-providers --target $(LEAN) --no-deps -r tests/providers/requirements-lean.txt
	PYTHONPATH=$(LEAN) $(VENV)-providers/bin/python -m pytest $(OF_LEAN) $(ARGS)

# And so has the FAB auth manager.
test-ui:
	$(MAKE) install VENV=$(VENV)-ui MORE="-r tests/runner/ui/requirements.txt"
	$(VENV)-ui/bin/python -m pytest tests/runner/ui $(ARGS)

# Airflow's MySQL driver is compiled as it is installed, so only this target asks for it.
test-mysql: $(READY) $(MYSQL)/bin/mysqld
	$(UV) pip install --quiet --python $(VENV) -r tests/runner/storage/databases/requirements-mysql.txt
	PATH="$(CURDIR)/$(MYSQL)/bin:$$PATH" $(BIN)/python -m pytest --database mysql \
		tests/runner/storage/databases tests/runner/items/hooks/test_mysql.py $(ARGS)

# Whether a release works at all, in a small environment that is quick to make.
smoke:
	$(MAKE) install VENV=$(VENV)-smoke TOOLS="--constraint requirements-dev.txt pytest pytest-timeout"
	$(VENV)-smoke/bin/taskiter doctor | sed -n '/^Of the/,$$p' | tee $(VENV)-smoke/doctor.txt
	grep --quiet --line-regexp 'Iteration works in this environment\.' $(VENV)-smoke/doctor.txt
	$(VENV)-smoke/bin/python -m pytest tests/runner/patches/test_clear_on_success.py $(ARGS)

demo: $(READY)
	$(BIN)/taskiter demo $(ARGS)

bench: providers
	$(VENV)-providers/bin/python -m benchmarks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy $(TYPED_DAGS)
	$(BIN)/pyright --pythonpath $(BIN)/python $(TYPED_DAGS)
	$(BIN)/lint-imports --no-logo

clean:
	rm -rf .venv-* dist

$(UV):
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet --constraint requirements-dev.txt uv

$(MYSQL)/bin/mysqld:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(MYSQL) --channel conda-forge mysql-server=8.4.2

$(READY): pyproject.toml requirements-dev.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(VENV)
	printf '%s\n' '$(METAPACKAGE)' apache-airflow-core==$(AIRFLOW) \
		apache-airflow-task-sdk==$(AIRFLOW:3.%=1.%) > $(VENV)/airflow.txt
	$(UV) pip install --quiet --python $(VENV) --editable ".[conformance]" --override $(VENV)/airflow.txt $(TOOLS) $(MORE)
	touch $@
