"""A real S3 server, SeaweedFS, on free loopback ports."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from jmemlayer.storage import objects
from support.brokers import eventually

PROGRAM = shutil.which("weed")
BUCKET, KEY, SECRET = "models", "tester", "a-secret-of-the-tests"
_PARTS = ("master", "volume", "filer", "s3")


class S3Server:
    def __init__(self):
        if PROGRAM is None:
            pytest.skip("needs SeaweedFS's weed on the PATH")
        self._obstore = pytest.importorskip("obstore", reason="needs jmemlayer[remote]")
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            self._ports = {n: p.getsockname()[1] for n, p in zip(names, probes, strict=True)}
        self.port = self._ports["s3.port"]
        self._folder = tempfile.TemporaryDirectory()

    def environment(self, port=None):
        """With all of these set, no client looks for credentials or a region anywhere else."""
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
        }

    @contextlib.contextmanager
    def replaced_by(self, listener):
        """Inside the block, this process sends its requests to that socket."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.environment(listener.getsockname()[1]).items():
                patch.setenv(name, value)
            yield

    @contextlib.contextmanager
    def away(self):
        """Inside the block, this process's connections are refused. It yields their port."""
        with socket.socket() as deaf, pytest.MonkeyPatch.context() as patch:
            deaf.bind(("127.0.0.1", 0))
            patch.setitem(objects._RETRIES, "max_retries", 1)
            with self.replaced_by(deaf):
                yield deaf.getsockname()[1]

    @functools.cached_property
    def client(self):
        """For looking at the bucket without going through jmemlayer."""
        return self._obstore.store.S3Store(
            BUCKET,
            aws_endpoint_url_s3=self.environment()["AWS_ENDPOINT_URL"],
            access_key_id=KEY,
            secret_access_key=SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def new_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    def objects(self, url):
        """The size of each object under `url`, by its key."""
        found = self.client.list(str(url).removeprefix(f"s3://{BUCKET}/")).collect()
        return {each["path"]: each["size"] for each in found}

    def start(self):
        folder = Path(self._folder.name)
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        options = self._ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [
                    PROGRAM,
                    f"-logdir={folder}",
                    "server",
                    *(f"-{k}={v}" for k, v in options.items()),
                ],
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        # A test worker that is killed runs no exit handlers, but its end of this pipe closes.
        script = 'read -r line || { kill -KILL "$0"; rm -rf "$1"; }'
        self._guard = subprocess.Popen(
            ["sh", "-c", script, str(self.process.pid), folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            eventually(self._answers)
            eventually(self._answers)  # Its first write gets through, and then it idles for 13 s.
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        if self._guard.returncode is None:
            self._guard.communicate(b"\n")
        self.process.kill()
        self.process.wait()
        for part in _PARTS:  # No option moves these sockets.
            port = self._ports[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def _answers(self):
        assert self.process.poll() is None, Path(self._folder.name, "log").read_text()[-2000:]
        with contextlib.suppress(self._obstore.exceptions.BaseError, FileNotFoundError):
            return self.client.put("ready", b"yes")  # The first write makes the bucket.

    __enter__ = start

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()


@functools.cache
def _shared():
    server = S3Server().start()
    atexit.register(server.__exit__)
    return server


@contextlib.contextmanager
def shared_server():
    """One server for all the tests of a process. It and its children use it inside the block."""
    server = _shared()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment().items():
            patch.setenv(name, value)
        yield server
