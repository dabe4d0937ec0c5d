import pytest

from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Region, Value
from kbuild.compiler.ir.types import BOOL, FLOAT, INT, tensor


@pytest.fixture
def builder():
    """Of an empty function whose parameters are `i`, `j`, `x`, `flag` and `t`."""
    types = {"i": INT, "j": INT, "x": FLOAT, "flag": BOOL, "t": tensor(FLOAT)}
    return Builder(Function("f", Region(*(Value(type, name) for name, type in types.items()))))
