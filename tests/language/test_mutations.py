"""A damaged source gives a located error or a result, never a traceback."""

import random
import re

import pytest
from language.cases import read_cases, value_files, write_files

from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import compile_source
from kbuild.diagnostics import UserError

CASES = read_cases("values")
PIECE = re.compile(r"\s*(?:\w+|\S)")
WORDS = [word for case in CASES.values() for word in PIECE.findall(re.sub("//.*", "", case))]


def mutated(text, generator):
    pieces = PIECE.findall(re.sub("//.*", "", text))
    for _ in range(generator.choice([1, 1, 2, 4])):
        at = generator.randrange(len(pieces))
        # Mostly like for like, so that it often parses and reaches the checker.
        source = generator.choice([pieces, WORDS])
        alike = [each for each in generator.choices(source, k=30) if each[-1].isalnum() == pieces[at][-1].isalnum()]
        other = " " + generator.choice(alike or source).strip()
        pieces[at : at + 1] = generator.choice([[], [pieces[at], other], [other], [other], [other]])
    return "".join(pieces)


def compile_mutant(seed, folder):
    generator = random.Random(seed)
    name = generator.choice(sorted(CASES))
    files = value_files(name, CASES[name])
    damaged = generator.choice(sorted(files))
    write_files(folder, files | {damaged: mutated(files[damaged], generator)})
    try:
        return compile_source(folder / f"{name}.slang", Options(), Files(folder), "kb")
    except UserError as problem:
        return problem


@pytest.mark.parametrize("start", range(0, 400, 100))
def test_mutants(start, tmp_path):
    outcomes = [compile_mutant(seed, tmp_path) for seed in range(start, start + 100)]
    refusals = [each.diagnostics[0] for each in outcomes if isinstance(each, UserError)]
    assert 0 < len(refusals) < len(outcomes)
    assert all(each.span and not each.span.source.name.startswith("<") for each in refusals)
