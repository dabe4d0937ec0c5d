"""Every index here is on loopback, and every run has a home and a keyring of its own."""

import http.client
import http.server
import json
import os
import shutil
import ssl
import subprocess
import sys
from contextlib import closing

import pytest
from project.indexes import PASSWORD, USER, free_port, pypiserver, relay, serving
from project.scratch import OPS, TWINE_VARIABLES, Scratch, clean_venv, environment, kernel, pip

pytest.importorskip("twine")
pytest.importorskip("pypiserver")

PYPROJECT = '[project]\nname = "my-kernels"\nversion = "1.0"\nclassifiers = ["Private :: Do Not Upload"]\n'


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = Scratch(tmp_path_factory.mktemp("index") / "packages").root
    with pypiserver(folder) as port:
        yield folder, port


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return Scratch(tmp_path_factory.mktemp("publish") / "project")


class Publisher:
    def __init__(self, project, home, packages, port):
        self.project, self.home, self.packages, self.port = project, home, packages, port
        self.url = f"http://127.0.0.1:{port}/"
        self.variables = dict.fromkeys(TWINE_VARIABLES) | {
            "HOME": home.root,
            "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring",
            "no_proxy": "*",
        }

    def __call__(self, *arguments, url=None, status=0, **variables):
        """What it said, which never has the password."""
        where = [] if url is False else ["--repository-url", url or self.url]
        variables = self.variables | {"TWINE_USERNAME": USER, "TWINE_PASSWORD": PASSWORD} | variables
        done = self.project.run("publish", *where, *arguments, status=status, **variables)
        assert PASSWORD not in done.stdout + done.stderr
        return done.stdout + done.stderr

    @property
    def stored(self):
        return {path.name: path.read_bytes() for path in self.packages.iterdir()}

    @property
    def built(self):
        return {self.project.wheel.name: self.project.wheel.read_bytes()}


@pytest.fixture
def publish(kernels, running, tools):
    for path in running[0].iterdir():
        path.unlink()
    shutil.rmtree(kernels.root / "dist", ignore_errors=True)
    manifest = '[build]\nbackends = ["cpu"]\n' + OPS
    kernels.write({"kbuild.toml": manifest, "pyproject.toml": PYPROJECT, "kernels/fill.slang": kernel(value="7.0")})
    return Publisher(kernels, tools, *running)


def test_a_colleague_installs_what_was_published(publish, tmp_path):
    assert "would publish my_kernels-1.0-cp310-abi3-" in publish("--dry-run")
    assert publish.stored == {}
    said = publish("--tag", "v1.0")
    assert ("published my_kernels-1.0-" in said, "warning" in said) == (True, False)
    assert publish.stored == publish.built

    python = clean_venv(tmp_path / "venv")
    publish.home.write({".netrc": f"machine 127.0.0.1 login {USER} password {PASSWORD}\n"})
    pip(python, "install", "--no-deps", "--index-url", f"{publish.url}simple/", "my-kernels", **publish.variables)
    script = """if True:
        import torch
        from my_kernels import ops
        y = torch.zeros(1)
        ops.fill(y=y).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
        assert y.item() == 7
    """
    subprocess.run([python, "-I", "-c", script], check=True)


def test_the_same_file_again_succeeds_and_other_bytes_do_not(publish):
    publish("--sdist")
    first = publish.stored
    assert "my_kernels-1.0.tar.gz" in first
    assert publish("--sdist").count("already has") == 2
    publish.project.write({"kernels/fill.slang": kernel(value="8.0")})
    said = publish(status=1)
    assert ("with other contents" in said, "Uploading" in said) == (True, False)  # some indexes would overwrite
    assert publish.stored == first


def test_only_the_current_sources_are_sent(publish):
    publish.project.build()
    publish.project.write({"kernels/fill.slang": kernel(value="nope")})
    assert "`nope`" in publish(status=1)
    publish.project.write({"kernels/fill.slang": kernel()}).build()
    publish.project.write({"pyproject.toml": PYPROJECT.replace("1.0", "1.1"), "dist/other-1-py3-none-any.whl": ""})
    assert "the tag is v1.0, but the version is 1.1" in publish("--tag", "v1.0", status=1)
    publish()
    assert len(publish.project.wheels) == 3
    assert [name.split("-")[:2] for name in publish.stored] == [["my_kernels", "1.1"]]


def test_each_failure_is_clear_and_a_retry_works(publish):
    said = publish(TWINE_PASSWORD="mistaken", status=1)
    assert ("check the user name and password" in said, "mistaken" in said) == (True, False)
    assert "no credentials were found" in publish(TWINE_USERNAME=None, TWINE_PASSWORD=None, status=1)
    assert "failed: Connection refused" in publish(url=f"http://127.0.0.1:{free_port()}/", status=1)
    with relay(publish.port, cut_after=8000) as port:
        assert "it is safe to publish again" in publish(url=f"http://127.0.0.1:{port}/", status=1)
    assert publish.stored != publish.built
    publish()
    assert publish.stored == publish.built


def test_mending_a_cut_upload_never_costs_another_file(publish):
    publish("--sdist")
    os.truncate(publish.packages / publish.project.wheel.name, 100)
    before = publish.stored
    assert "has only the start of" in publish(status=1)
    assert publish.stored == before


def test_credentials_come_from_a_pypirc_or_a_keyring(publish):
    without = {"TWINE_USERNAME": None, "TWINE_PASSWORD": None}
    section = f"[distutils]\nindex-servers = ours\n[ours]\nrepository = {publish.url}\nusername = {USER}\n"
    publish.home.write({".pypirc": f"{section}password = {PASSWORD}\n"})
    assert "published" in publish("--repository", "ours", url=False, **without)
    assert "already has" in publish(**without)

    ring = f"""
        from keyring.backends import null
        class Keyring(null.Keyring):
            def get_password(self, service, username):
                return {{({publish.url!r}, {USER!r}): {PASSWORD!r}}}[service, username]
    """
    publish.home.write({".pypirc": section, "ring.py": ring})
    path = f"{publish.home.root}:{environment()['PYTHONPATH']}"
    assert "already has" in publish(PYTHON_KEYRING_BACKEND="ring.Keyring", PYTHONPATH=path, **without)

    publish.home.write({".pypirc": f"password = {PASSWORD}\n"})
    assert "not a valid .pypirc" in publish(status=1)


def test_a_password_stays_out_of_command_lines_and_compilers(publish):
    assert "TWINE_PASSWORD" in publish(url=publish.url.replace("//", f"//{USER}:{PASSWORD}@"), status=2)
    launcher = publish.home.script("launch", f'env >>"{publish.home.root}/seen"; exec "$@"')
    publish.project.write({"kbuild.toml": f'[build]\nbackends = ["cpu"]\nlauncher = "{launcher}"\n' + OPS})
    publish.project.write({"kernels/fill.slang": kernel(value="9.0")})
    publish()
    assert PASSWORD not in (publish.home.root / "seen").read_text()


def test_nothing_private_leaves_unasked(publish):
    by_another_name = f"http://127.1:{publish.port}/"  # the same server, which kbuild takes for a remote one
    assert "is not encrypted" in publish(url=by_another_name, status=1)
    assert "would publish" in publish("--allow-http", "--dry-run", url=by_another_name)
    publish.project.write({"kbuild.toml": "[build]\nline-info = true\n" + OPS})
    assert "holds this machine's paths" in publish(status=1)
    assert publish.stored == {}


def test_a_private_certificate(publish):
    certificate, key = publish.home.root / "ca.pem", publish.home.root / "key.pem"
    subject = ["-subj", "/CN=index", "-addext", "subjectAltName=IP:127.0.0.1"]
    keys = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key]
    subprocess.run(["openssl", "req", "-x509", *keys, *subject, "-out", certificate], check=True, capture_output=True)
    both = publish.home.write({"both.pem": certificate.read_text() + key.read_text()}).root / "both.pem"
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(both)
    tls.verify_mode = ssl.CERT_REQUIRED
    with relay(publish.port, tls=tls) as port:
        assert "--cert" in publish(url=f"https://127.0.0.1:{port}/", status=1)
        other = pytest.importorskip("certifi").where()
        publish("--cert", certificate, "--client-cert", both, url=f"https://127.0.0.1:{port}", REQUESTS_CA_BUNDLE=other)
    assert publish.stored == publish.built


def test_an_index_without_hashes_that_redirects_and_echoes(publish):
    publish.project.build()
    ((name, data),) = publish.built.items()
    asked, pages = [], {}

    class Odd(http.server.BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for header in {"Content-Length": len(body), **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            asked.append(self.path)
            if self.path in pages:
                return self.answer(200, pages[self.path])
            return self.answer(303, Location=f"http://127.0.0.1:{elsewhere}/public{self.path}")

        def do_HEAD(self):
            self.answer(404)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(400, f"<p>Bad {PASSWORD} in {self.headers['Authorization']}</p>".encode())

        def log_message(self, *arguments):
            pass

    with serving(Odd) as port, serving(Odd) as elsewhere:
        url = f"http://127.0.0.1:{port}/"
        assert "which an upload might overwrite" in publish(url=url, status=1)
        assert "400 Bad Request: Bad **** in Basic ****" in publish("--allow-unlisted", url=url, status=1)
        pages |= {"/+simple/my-kernels/": f'<base href="/files/"><a href="{name}">'.encode(), f"/files/{name}": data}
        assert "already has" in publish(url=url)
    assert not any("public" in path for path in asked)


def test_an_index_with_no_root_page(publish):
    """As CodeArtifact's: it has pages for its packages, and says 404 to all else."""
    listing = "/simple/my-kernels/"

    class Rootless(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command != "POST" and not self.path.startswith((listing, "/packages/")):
                return self.send_error(404)
            with closing(http.client.HTTPConnection("127.0.0.1", publish.port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                self.send_response(answer.status)
                self.end_headers()
                return self.wfile.write(answer.read())

        do_GET = do_HEAD = do_POST = forward

        def log_message(self, *arguments):
            pass

    with serving(Rootless) as port:
        url = f"http://127.0.0.1:{port}/"
        said = publish(url=url)
        assert ("published my_kernels-1.0-" in said, "warning" in said) == (True, False)
        assert publish.stored == publish.built
        assert "already has" in publish(url=url)

        listing = "/elsewhere/"
        (publish.packages / publish.project.wheel.name).unlink()
        assert "shows no page for it" in publish(url=url, status=1)


def test_there_is_no_default_index_and_a_private_package_stays_private(publish):
    """With a hook that ends the process before it could use any socket."""
    script = """if True:
        import json, os, sys
        from click.testing import CliRunner
        from kbuild.cli import main
        sys.addaudithook(lambda event, _: event.startswith(("socket.get", "socket.connect")) and os._exit(99))
        from twine.utils import DEFAULT_REPOSITORY, TEST_REPOSITORY
        cases = [[], ["-r", "pypi"], ["--repository-url", DEFAULT_REPOSITORY], ["--repository-url", TEST_REPOSITORY]]
        results = [CliRunner().invoke(main, ["publish", *case]) for case in cases]
        print(json.dumps([(result.exit_code, result.output) for result in results]))
    """
    variables = environment(**publish.variables)
    said = subprocess.check_output([sys.executable, "-c", script], cwd=publish.project.root, env=variables)
    (status, text), *public = json.loads(said)
    assert (status, "there is no default index" in text) == (2, True)
    assert [(status, "my-kernels is private" in text) for status, text in public] == [(1, True)] * 3
    assert not (publish.project.root / "dist").exists()
