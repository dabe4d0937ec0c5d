"""A real pypiserver on loopback, and a relay in front of it that can misbehave."""

import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from selectors import EVENT_READ, DefaultSelector

USER, PASSWORD = "team", "s3cr:t/p@ss"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def pypiserver(folder):
    """Gives its port."""
    from passlib.apache import HtpasswdFile

    passwords = HtpasswdFile(str(folder.parent / "htpasswd"), new=True, default_scheme="apr_md5_crypt")
    passwords.set_password(USER, PASSWORD)
    passwords.save()
    port = free_port()
    options = ["-i", "127.0.0.1", "-p", str(port), "-P", passwords.path, "-a", "update,download,list"]
    command = [sys.executable, "-m", "pypiserver", "run", *options, "--disable-fallback", folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _answers(port):
                assert server.poll() is None
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(handler, server_type=socketserver.ThreadingTCPServer):
    """Gives its port."""
    with server_type(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def relay(port, cut_after=float("inf"), tls=None):
    """Passes connections on to `port`, but drops one whose client has sent `cut_after` bytes."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server, DefaultSelector() as ready:
                client, sent = tls.wrap_socket(self.request, server_side=True) if tls else self.request, 0
                ready.register(client, EVENT_READ, server)
                ready.register(server, EVENT_READ, client)
                with client:
                    while True:
                        (key, _), *_ = ready.select()
                        data = key.fileobj.recv(1 << 16 if tls else 1024)
                        sent += len(data) * (key.fileobj is client)
                        if not data or sent > cut_after:
                            return
                        key.data.sendall(data)

    return serving(Relay)
