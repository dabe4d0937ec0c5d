"""Follows the README and the tutorial as a reader would, block by block, in a fresh environment."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from docs.pages import README, examples
from project.indexes import PASSWORD, USER, pypiserver
from project.scratch import CHECKOUT, TWINE_VARIABLES, Scratch, clean_venv, offline

ARCH = "native" if torch.cuda.is_available() else "9.0"


class Reader:
    """A shell that remembers its folder. Its pip can reach no index but one that a command names."""

    def __init__(self, home, has_kbuild=True, **variables):
        self.folder = home
        programs = clean_venv(Scratch(home).root / ".venv").parent
        for name in ("pip", "kbuild"):
            Scratch(programs).script(name, f'exec python -m {name} "$@"')
        (programs.parent / "pip.conf").write_text("[global]\nindex-url = file:///absent\n")
        self.variables = offline(
            PATH=f"{programs}:{os.environ['PATH']}",
            PYTHONPATH=CHECKOUT if has_kbuild else None,
            PIP_CONFIG_FILE=programs.parent / "pip.conf",
            PIP_DISABLE_PIP_VERSION_CHECK=1,
            TORCH_CUDA_ARCH_LIST=ARCH,
            PYTHON_KEYRING_BACKEND="keyring.backends.null.Keyring",
            no_proxy="*",
            HOME=home,
            **dict.fromkeys(TWINE_VARIABLES) | variables,
        )

    def run(self, *command, status=0):
        """Gives the standard output and the standard error."""
        done = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout, done.stderr

    def type(self, lines):
        *said, folder = self.run("bash", "-ec", f"{lines.replace(' && ', '; ')}\npwd")[0].splitlines()
        self.folder = Path(folder)
        return "\n".join(said)


def test_the_readme(tmp_path):
    reader = Reader(tmp_path)
    _, start = examples(README, language="sh")  # the first makes .venv, and runs these tests
    assert " passed" in reader.type(start.text)
    (script,) = examples(README, language="python")
    reader.run("python", "-I", "-c", f"{script.text}\nassert y.shape == (10, 100)")
    (function,) = examples(README, language="slang")
    assert function.text in (reader.folder / "kernels/gelu.slang").read_text()
    (excerpt,) = examples(README, language="toml")
    written = [line.partition("  #")[0] for line in (reader.folder / "kbuild.toml").read_text().splitlines()]
    assert set(excerpt.text.splitlines()) <= set(written)


def test_the_tutorial(tmp_path):
    pytest.importorskip("twine")
    pytest.importorskip("pypiserver")
    reader = Reader(tmp_path / "author", TWINE_USERNAME=USER, TWINE_PASSWORD=PASSWORD)
    *steps, install = examples(CHECKOUT / "docs/tutorial.md")
    with pypiserver(Scratch(tmp_path / "index").root) as port:
        url, said = f"http://127.0.0.1:{port}/", ""
        for step in steps:
            if step.file:
                step.save(reader.folder)
            elif step.language == "sh":
                said += reader.type(step.text.replace("https://index.example/", url))
            elif step.language == "python":
                reader.run("python", "-c", step.text)
            else:
                assert typo_report(reader) == step.text.strip()
        assert all(words in said for words in ("1 passed", "ops.correlate  backward", "published filters-0.1.0-cp310"))

        colleague = Reader(tmp_path / "colleague", has_kbuild=False)
        netrc = Scratch(colleague.folder).write({".netrc": f"machine 127.0.0.1 login {USER} password {PASSWORD}"})
        (netrc.root / ".netrc").chmod(0o600)
        assert "installed filters-0.1.0" in colleague.type(install.text.replace("https://index.example/", url))


def typo_report(reader):
    kernel = reader.folder / "kernels/correlate.slang"
    right = kernel.read_text()
    kernel.write_text(right.replace("taps[k]", "tap[k]"))
    report = reader.run("kbuild", "check", status=1)[1]
    kernel.write_text(right)
    return report.strip()
