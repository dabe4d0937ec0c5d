from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("functions.slang").read_text()
ENTRY_POINTS = """
blend = { dtypes = ["float32", "bfloat16"] }
polar = {}
transform = {}
scale_rows = { outputs = { y = "x.shape" }, require = ["weight is None or weight.shape == x.shape", "by > 0"] }
look_up = {}
look_up_shared = { outputs = { uses = "table.shape" } }
step = {}
noisy = {}
to_8_bits = {}
inner = {}
inner_of_start = { kernel = "inner", require = "b.shape[0] >= a.shape[0]" }
"""


@pytest.fixture(scope="module")
def ops(target):
    return target.build(SOURCE, ENTRY_POINTS)


@pytest.fixture(scope="module")
def emulated(emulator):
    return emulator.build(SOURCE, ENTRY_POINTS)


@pytest.fixture(scope="module")
def on_cpu(cpu):
    return cpu.build(SOURCE, ENTRY_POINTS)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def hardware(request):
    """For what goes through torch's own machinery, which the emulator's tensors cannot."""
    target = request.getfixturevalue(request.param)
    return target.build(SOURCE, ENTRY_POINTS), target.device
