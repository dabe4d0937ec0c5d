import shutil
from pathlib import Path

import pytest
import torch
from project.scratch import Scratch


@pytest.fixture(scope="session")
def arch():
    """Arguments for a build of one architecture: this machine's, if it has a GPU."""
    return "--arch", "{}.{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "9.0"


@pytest.fixture
def empty(tmp_path):
    return Scratch(tmp_path / "project")


@pytest.fixture(scope="module")
def built(tmp_path_factory, arch):
    root = shutil.copytree(Path(__file__).with_name("project"), tmp_path_factory.mktemp("bare") / "project")
    scratch = Scratch(root)
    scratch.build(*arch)
    return scratch
