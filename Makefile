PYTHON ?= python3
BIN := .venv/bin
# pip is the default because it reads the user's pip.conf. INSTALLER=uv is several times faster.
INSTALLER ?= pip
INSTALL_pip := $(BIN)/pip install
INSTALL_uv := $(BIN)/uv pip install --python .venv
INSTALL := $(INSTALL_$(INSTALLER)) --quiet --constraint constraints.txt
PACKAGES := deployments flows recmodels schemas tasks

.PHONY: demo test drills check bench lowest

demo: .venv/.run
	$(BIN)/nightrec demo

# Three workers keep two cores busy, since many tests wait for a server. tests/conftest.py sets
# the order of the tests.
test: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder -m "not drill"

# Each worker imports every file that it collects, so it gets only the files that have a drill.
drills: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m drill \
		$$(grep -rlw --include="test_*.py" drill tests | sort)

# mypy and import-linter follow directories, so they get the layout that an install has.
check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/check && mkdir -p build/check/nightrec
	cp -R $(PACKAGES) build/check/nightrec && touch build/check/nightrec/__init__.py
	cd build/check && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache nightrec
	cd build/check && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

# The peer implicit is built from source, and is only timed on the CPU.
bench: .venv/.dev
	IMPLICIT_DISABLE_CUDA=1 $(INSTALL) --editable ".[bench]"

# Installs the lowest version of each direct dependency, imports every module and runs the demo.
lowest:
	rm -rf build/lowest && $(PYTHON) -m venv build/lowest
	build/lowest/bin/pip install --quiet uv
	build/lowest/bin/uv pip install --python build/lowest --resolution lowest-direct \
		--only-binary :all: --requirements pyproject.toml --extra all
	build/lowest/bin/pip install --quiet --no-deps --editable .
	build/lowest/bin/python -m harness.import_modules
	cd build/lowest && bin/nightrec demo

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/$(INSTALLER)
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/$(INSTALLER)
	$(INSTALL) --editable ".[dev,all]"
	touch $@ .venv/.run
