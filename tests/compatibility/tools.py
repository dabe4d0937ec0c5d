"""Installs tools from conda-forge and PyPI, and runs them."""

import subprocess
import sys

from project.scratch import CHECKOUT, environment
from uv import find_uv_bin

from kbuild.toolchain.conda import find_installer


def run(*command, cwd=None, **variables):
    """Gives what it printed, and shows that if it fails."""
    variables = environment(**{"PYTHONPATH": None, "VIRTUAL_ENV": None} | variables)
    done = subprocess.run([*map(str, command)], cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout + done.stderr


class Installer:
    def __init__(self, folder):
        self.folder = folder

    def conda(self, name, *packages, **variables):
        program = find_installer()
        assert program, "these tests need micromamba, mamba or conda on PATH"
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(program, "create", "--yes", "--quiet", "--prefix", self.folder / name, *channel, *packages, **variables)
        return self.folder / name

    def venv(self, name, python, *requirements):
        run(find_uv_bin(), "venv", "--python", python, self.folder / name)
        run(find_uv_bin(), "pip", "install", "--python", self.folder / name, *requirements)
        return self.folder / name


def own_tests(*arguments, python=sys.executable, **variables):
    """Runs some of kbuild's usual tests."""
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, cwd=CHECKOUT, **variables)
