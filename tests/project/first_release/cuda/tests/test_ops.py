import pytest
import torch
from kbuild.testing import check

from first_cuda import ops


@pytest.mark.parametrize("shape", [(0,), (1000,), (3, 5)])
def test_scale_matches_torch(shape):
    """Values, gradients and opcheck, on each device that is here."""
    check(ops.scale, torch.mul, torch.randn(shape), 2.5)
