# Each target first makes .venv and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The CUDA toolkit comes from pip unless the machine has one.
COMMA := ,
CUDA_EXTRA := $(if $(shell command -v nvcc),,$(COMMA)cuda)

.PHONY: demo test lint benchmark clean

demo: $(VENV)/installed-test
	$(MAKE) -C sample_project run PYTHON="$(abspath $(BIN))/python"

test: $(VENV)/installed-dev $(VENV)/tools
	$(BIN)/python -m pytest -n auto --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/installed-peers
	$(BIN)/python benchmarks/builds.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/operators.py

clean:
	rm -rf .venv sample_project/.kbuild sample_project/dist sample_project/pictures

# The tests that use these programs skip where they are absent.
$(VENV)/tools: | $(VENV)/installed-dev
	-command -v micromamba && micromamba create --yes --quiet --prefix "$(abspath $@)" --channel conda-forge actionlint ccache sccache

$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[$*$(CUDA_EXTRA)]"
	touch $@
