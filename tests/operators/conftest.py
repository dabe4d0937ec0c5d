import importlib
import os
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from project.scratch import CHECKOUT, Scratch

from kbuild.engine.atomic_files import write_if_changed


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The wheel of project/ and the workloads, unpacked and importable. All workers share one build of it."""
    base = tmp_path_factory.getbasetemp()
    project = Scratch((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "operated")
    for path in Path(__file__).with_name("project").iterdir():
        write_if_changed(project.root / path.name, path.read_bytes())
    for path in (CHECKOUT / "benchmarks/workloads").glob("*.slang"):
        write_if_changed(project.root / "workloads" / path.name, path.read_bytes())
    on_gpu = torch.cuda.is_available()
    project.build(
        *(["--arch", "{}.{}".format(*torch.cuda.get_device_capability())] if on_gpu else ["--backend", "cpu"]),
    )
    folder = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(project.wheel) as wheel:
        wheel.extractall(folder)
    sys.path.append(str(folder))
    return folder


@pytest.fixture(scope="session")
def ops(site):
    return importlib.import_module("operated.ops")


@pytest.fixture
def x(device):
    return torch.linspace(-2, 3, 5, device=device)
