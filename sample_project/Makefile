.PHONY: build test clean

KBUILD ?= kbuild

build:
	$(KBUILD) build

test:
	$(KBUILD) test

clean:
	$(KBUILD) clean
