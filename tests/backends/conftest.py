from pathlib import Path

import pytest

from kbuild.compiler.files import Files
from kbuild.compiler.options import Options


@pytest.fixture(scope="session")
def kernels():
    return Path(__file__).parent / "kernels"


@pytest.fixture
def emit(tmp_path):
    """One target's text for a Slang file or Slang text."""
    from kbuild.compiler.pipeline import emit_stage

    def emit(source, target="cuda", **options):
        if isinstance(source, str):
            (tmp_path / "source.slang").write_text(source, encoding="utf-8")
            source = tmp_path / "source.slang"
        return emit_stage(source, target, Options(backends=(target,), **options), Files(source.parent))

    return emit
