# Each target first makes .venv and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The CUDA toolkit comes from pip unless the machine has one.
COMMA := ,
CUDA_EXTRA := $(if $(shell command -v nvcc),,$(COMMA)cuda)

.PHONY: demo test tools compatibility lint benchmark clean

demo: $(VENV)/installed-test
	$(MAKE) -C sample_project run PYTHON="$(abspath $(BIN))/python"

# Without micromamba, the tests that need its programs are skipped.
test: $(VENV)/installed-dev $(if $(shell command -v micromamba),tools)
	$(BIN)/python -m pytest -n auto --dist loadfile

tools: $(VENV)/tools/installed

# Installs other Pythons, torches and compilers with uv and from conda-forge.
compatibility: $(VENV)/installed-dev
	$(BIN)/python -m pytest --verbose tests/compatibility

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/installed-peers
	$(BIN)/python benchmarks/builds.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/functions.py

clean:
	rm -rf .venv sample_project/.kbuild sample_project/dist sample_project/pictures

$(VENV)/tools/installed:
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(abspath $(@D))" --channel conda-forge \
		actionlint ccache sccache gxx_impl_linux-aarch64
	touch $@

$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[$*$(CUDA_EXTRA)]"
	touch $@
