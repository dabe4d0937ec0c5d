"""nvcc takes the code for tiles, and the example learns its picture."""

import re
import subprocess
import sys
from pathlib import Path

from PIL import Image
from tiles.test_matrices import BENCHMARKS

import kbuild

EXAMPLE = Path(__file__).parents[2] / "examples" / "neural_field"


def test_tiles_compile_for_the_oldest_and_a_recent_gpu():
    source = "".join((BENCHMARKS / f"{name}.slang").read_text() for name in ("network", "matmul"))
    source = source.replace("COLUMNS = 128, DEPTH = 64", "COLUMNS = 16, DEPTH = 16")
    options = {"defines": {"IN": 3, "WIDTH": 8, "OUT": 1}, "backends": ["cuda"], "cuda_archs": ["7.5", "9.0"]}
    assert kbuild.load(source=source, entry_points={"network": {}}, **options).network


def test_the_neural_field_fits_its_picture(tmp_path):
    command = [sys.executable, EXAMPLE / "fit.py", "--size", "32", "--steps", "100", "--batch", "512"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert float(re.findall(r"([\d.]+) dB", said)[-1]) > 25
    assert Image.open(tmp_path / "pictures" / "step-100.png").size == (32, 32)
