"""A short, seeded round of each fuzzing target, without atheris; and inputs that once broke the compiler."""

import random

import pytest
from fuzz.compilers import complaints
from fuzz.targets import TARGETS, check_error, compiler
from language.cases import read_cases

from kbuild.diagnostics import UserError

RUNS = {"front-end": 100, "compiler": 40, "function": 20, "manifest": 200, "expression": 100}
FOUND = read_cases("../fuzz")


@pytest.mark.parametrize("name", TARGETS)
def test_a_mutant_gives_a_result_or_a_located_error(name, tmp_path):
    target, rejected = TARGETS[name], 0
    for generator in map(random.Random, range(RUNS[name])):
        try:
            target.run(target.mutate(generator.choice(target.seeds()), generator), tmp_path)
        except UserError as problem:
            check_error(problem)
            rejected += 1
    assert 0 < rejected < RUNS[name]


@pytest.mark.parametrize("name", FOUND)
def test_what_the_fuzzer_found_compiles(name, tmp_path):
    for suffix, text in compiler(FOUND[name], tmp_path).items():
        if suffix.endswith(".cpp"):
            (path := tmp_path / f"generated.{suffix}").write_text(text)
            assert not complaints(path)
