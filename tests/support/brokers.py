"""A real Redis or Valkey server on a free loopback port."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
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


@contextlib.contextmanager
def broker_for(log):
    """A broker if `log` is "redis"; for "folder", None."""
    with Broker() if log == "redis" else contextlib.nullcontext() as broker:
        yield broker
