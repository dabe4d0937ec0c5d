"""What a build that runs inside the user's program says to them."""

from __future__ import annotations

import sys

from kbuild.diagnostics import Diagnostic
from kbuild.engine.steps import Observer, Ran


class Messages(Observer):
    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self.warnings: list[Diagnostic] = []

    def waiting(self, folder: str) -> None:
        sys.stderr.write(f"kbuild: waiting for another build in {folder}\n")  # whole, since ranks share the stream

    def installing(self, what: str) -> None:
        sys.stderr.write(f"kbuild: installing {what}\n")

    def finished(self, ran: Ran) -> None:
        if self.verbose:
            print(f"kbuild: {ran.name} ({'from the cache' if ran.cached else ran.reason})", file=sys.stderr)

    def warning(self, diagnostic: Diagnostic) -> None:
        self.warnings.append(diagnostic)
