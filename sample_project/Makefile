.PHONY: build install run test clean

PYTHON ?= python3
KBUILD := "$(PYTHON)" -m kbuild

build:
	$(KBUILD) build

# The first line replaces an earlier build of the same version; the second adds what it depends on.
install: build
	"$(PYTHON)" -m pip install --quiet --force-reinstall --no-deps dist/splatter-0.1.0-*.whl
	"$(PYTHON)" -m pip install --quiet dist/splatter-0.1.0-*.whl

# For a picture of your own: make run ARGS="photo.jpg --splats 5000"
run: install
	"$(PYTHON)" -m splatter $(ARGS)

test: install
	$(KBUILD) test

clean:
	$(KBUILD) clean
