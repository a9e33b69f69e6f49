"""Real `jmemlayer serve` processes on loopback, and a model whose rows follow from their IDs."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from flax import nnx
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

import jmemlayer as jml

PATIENCE = 240  # Seconds. Only a failure waits that long.
DIM = 8


def wait_until(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def keep_asking(ask):
    """Calls `ask` again and again on a thread, and raises at the end if it ever did."""

    def run():
        ask()
        while not stopped.wait(0.02):
            ask()

    stopped = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(run)
        try:
            yield
        finally:
            stopped.set()
            asking.result()


@contextlib.contextmanager
def reserved_port():
    """A port that a server can bind, and that nothing else gets while that server is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Server:
    """Starts at once. The first use waits until it listens."""

    def __init__(self, run, *flags, port=0, token=None, devices=1):
        self._token = token
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        env = {key: value for key, value in os.environ.items() if key != "JMEMLAYER_TOKEN"}
        env |= {"JAX_NUM_CPU_DEVICES": str(devices)} | ({"JMEMLAYER_TOKEN": token} if token else {})
        code = "from jmemlayer.cli.main import main; main()"
        command = [sys.executable, "-c", code, "serve", *map(str, (run, "--port", port, *flags))]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self._port = None

    @property
    def headers(self):
        """A new dict each time, since tritonclient adds to the one that it is given."""
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    @property
    def log(self):
        return self._log.read_text()

    @property
    def port(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"Listening on http://127.0.0.1:(\d+),", self.log)

        self._port = self._port or int(wait_until(listening, "the server to listen")[1])
        return self._port

    def ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log
            return self.call("GET", "/v2/health/ready")[0] == 200

        try:
            wait_until(is_ready, "the server to be ready")
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log}") from None
        return self

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def call(self, method, path, body=None, headers=None):
        """The status and the body, parsed if it is JSON."""
        with contextlib.closing(self.connect()) as connection:
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, text, self.headers if headers is None else headers)
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.load(response) if is_json else response.read()

    def client(self):
        url = f"127.0.0.1:{self.port}"
        return triton.InferenceServerClient(
            url, connection_timeout=PATIENCE, network_timeout=PATIENCE
        )

    def infer(self, inputs, **options):
        with self.client() as client:
            return infer(client, inputs, headers=self.headers, **options)

    def metric(self, name, **labels):
        """The sum of the samples of `name` that have these labels."""
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1].decode())
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()


@contextlib.contextmanager
def front_and_shards(run, *flags, count=2, token=None):
    """Starts them all at once, and yields the front and then the shards."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in range(count)]
        urls = [word for port in ports for word in ("--shard-url", f"http://127.0.0.1:{port}")]
        started = [stack.enter_context(Server(run, *flags, *urls, token=token))]
        for index, port in enumerate(ports):
            shard = Server(run, *flags, "--shard", f"{index}/{count}", port=port, token=token)
            started.append(stack.enter_context(shard))
        yield started


def triton_inputs(inputs, binary=True):
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    arrays = {name: a.astype(object) if a.dtype.kind == "U" else a for name, a in arrays.items()}
    return [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


def infer(client, inputs, binary=True, model="ranker", **options):
    result = client.infer(model, triton_inputs(inputs, binary), **options)
    return {out["name"]: result.as_numpy(out["name"]) for out in result.get_response()["outputs"]}


class Model(nnx.Module):
    """Its second cache is keyed by a feature of the first, so a front needs two rounds."""

    def __init__(self, capacity=512):
        self.memory = jml.MemoryLayer(capacity, DIM, num_features=1, max_probe=16, num_buckets=5)
        self.authors = jml.MemoryLayer(64, DIM, num_buckets=2)
        self.users = jml.HashEmbedding(32, DIM, init_scale=1.0)
        self.head = nnx.Linear(DIM, 2, rngs=nnx.Rngs(0))


def score(model, inputs):
    item = model.memory.read(inputs["item"])
    author = model.authors.read(item.features[:, 0]).rows * item.found[:, None]
    hidden = (item.rows + author) * model.users(inputs["user"]) + inputs["extra"]["boost"]
    return {"scores": model.head(hidden), "found": item.found, "rows": item.rows, "author": author}


USER = np.array([2**62 + 1])
EXAMPLE = {
    "item": jml.int64([1, 2]),
    "user": jml.int64(USER),
    "extra": {"boost": np.zeros((2, DIM), np.float32)},
}


def item_ids(numbers):
    """They differ only above bit 32, and include -1."""
    return np.asarray(numbers, np.int64) * 2**40 - 1


def author_of(items):
    return (items >> 40) % 7 + 2**53


def row_of(ids):
    """Integers that int8 holds exactly, and that no two IDs share."""
    digits = np.asarray(ids, np.int64)[:, None].view(np.uint8).astype(np.float32) % 125
    digits[:, 1] = np.asarray(ids) >> 40 & 127
    digits[:, 2] = np.asarray(ids) >> 47 & 127
    digits[:, 3] = 127
    return digits


def request(items):
    boost = np.linspace(0, 1, len(items) * DIM, dtype=np.float32).reshape(-1, DIM)
    return {"item": items, "user": USER, "extra/boost": boost}


def write(model, items):
    authors = author_of(items)
    _write(model, jml.int64(items), row_of(items), jml.int64(authors), row_of(authors))


@nnx.jit(donate_argnums=0)
def _write(model, items, rows, authors, author_rows):
    def loss(model):
        model.memory.write(items, rows, authors[:, None])
        model.authors.write(authors, author_rows)
        return model.users(jml.int64(USER)).sum() * 0

    jml.value_and_grad(loss)(model)


def assert_own_rows(items, outputs):
    """Each candidate has its own row and its own author's, or is a miss in both."""
    found = outputs["found"][:, None]
    np.testing.assert_allclose(outputs["rows"], row_of(items) * found, atol=1e-3)
    author = np.where(outputs["author"].any(axis=1, keepdims=True), row_of(author_of(items)), 0)
    np.testing.assert_allclose(outputs["author"], author * found, atol=1e-3)
