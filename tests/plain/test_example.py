"""`examples/transformer`, through its own tests."""

import shutil

import pytest
from project.scratch import CHECKOUT, Scratch

# Checking every operator's derivatives on every device takes too long for a small machine.
QUICK = ("--backend", "cpu", "--", "-k", "eager or autocast or parallelism or quantise or adamw")


@pytest.mark.parametrize("arguments", [QUICK, pytest.param((), marks=pytest.mark.cuda)], ids=["quick", "whole"])
def test_the_transformer_trains_as_torchs_does(tmp_path, arguments):
    left_out = shutil.ignore_patterns(".kbuild", "dist")
    project = Scratch(shutil.copytree(CHECKOUT / "examples/transformer", tmp_path / "project", ignore=left_out))
    assert " passed" in project.run("test", *arguments, TORCH_CUDA_ARCH_LIST="native" if not arguments else None).stdout
