"""From a path to declarations."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from kbuild.compiler.budget import STEPS_PER_TOKEN, current_budget
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.declarations import DeclarationParser
from kbuild.compiler.syntax.preprocessor import Preprocessor
from kbuild.diagnostics import Diagnostic, Source, Span


class ParsedFile(NamedTuple):
    declarations: list[tree.Declaration]
    diagnostics: list[Diagnostic]
    paths: dict[Source, Path]  # of the file and those that it `#include`s
    complete: bool  # False if text is missing, so that checking it would only mislead


def parse_file(path: Path, options: Options, files: Files, named_at: Span | None = None) -> ParsedFile:
    preprocessor = Preprocessor(options, files)
    tokens = preprocessor.run(path, named_at)
    complete = all(diagnostic.severity != "error" for diagnostic in preprocessor.diagnostics)
    source = files.source(path)
    end = Span(source, len(source.text), len(source.text))
    current_budget().grant(STEPS_PER_TOKEN * len(tokens))
    parser = DeclarationParser(tokens if complete else [], end, preprocessor.language)
    declarations = parser.declarations()
    return ParsedFile(declarations, preprocessor.diagnostics + parser.errors, preprocessor.paths, complete)
