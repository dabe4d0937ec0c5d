import pytest
import torch
from kbuild.testing import check

from first_slang import ops


def reference(x):
    return torch.nn.functional.gelu(x, approximate="tanh")


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_gelu_matches_torch(size):
    """Values, derivatives and opcheck, on each device that is here."""
    check(ops.gelu, reference, torch.linspace(-4, 4, size))
