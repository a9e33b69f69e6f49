"""A real Redis or Valkey server on a free loopback port."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import threading
import time

import pytest

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


class Broker:
    """It keeps nothing on disk, so a restart forgets everything."""

    def __init__(self, password=None):
        if PROGRAM is None:
            pytest.skip("needs redis-server or valkey-server on the PATH")
        self._redis = pytest.importorskip("redis", reason="needs jmemlayer[redis]")
        self.port, self._password = free_port(), password
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = self._redis.Redis.from_url(self.url, protocol=2)
        self._folder = tempfile.TemporaryDirectory()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        options += ["--repl-diskless-sync-delay", "0"]
        options += ["--requirepass", self._password] if self._password else []
        self.process = subprocess.Popen(
            [PROGRAM, *options], cwd=self._folder.name, stdout=subprocess.DEVNULL
        )
        eventually(self._answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "the broker exited"
        with contextlib.suppress(self._redis.ConnectionError):
            return self.client.ping()

    __enter__ = start

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        self._folder.cleanup()


class Proxy:
    """A stable address in front of `target`, a broker. Open connections stay where they are."""

    def __init__(self, target, bytes_per_second=None):
        self.target, self._rate = target, bytes_per_second
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = f"redis://127.0.0.1:{self._sockets[0].getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._sockets[0].accept()[0]
                server = socket.create_connection(("127.0.0.1", self.target.port))
                self._sockets += [client, server]
                for ends in (client, server), (server, client):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
                time.sleep(len(data) / self._rate if self._rate else 0)
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def broker_for(log):
    """A broker if `log` is "redis"; for "folder", None."""
    with Broker() if log == "redis" else contextlib.nullcontext() as broker:
        yield broker
