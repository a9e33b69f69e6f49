"""The server's latency and throughput over loopback, with `tritonclient`, while deltas are applied.

    pytest benchmarks/test_server.py -s --benchmark-json=server.json   # figures: extra_info

A request has 1,000 candidates, drawn evenly from the 750,000 items of a 1M-row table, each with an
always-on author. The head is the reference ranker's. A thread of this process writes 10,000 rows a
second, and streams them. The server, the client and that trainer share the machine.

- Latency is the client's, one request at a time, with each request's serialisation.
- Throughput is that of four clients. "tower" has no cache: it reads each item's features from a
  table and runs a 128-1024-512-dim MLP on them, for every request.
- Recommending asks for the top 100 of 1M items at dim 64, less 100 that are excluded.
- With text, the model is what `train` makes of 50,000 items with an author and up to five tags.
  All four inputs are text. The clients are those of `pressure.py`, which cost little, and no deltas
  are applied. Throughput is that of one worker on one core, and then of two on two.
- Start-up is from the command to its being ready, for 32 `HashEmbedding`s of different sizes, with
  nothing compiled before, not even the kernels; then a second time; and then with only the kernels
  cached, as for a new model on a machine that has run another.
- Under pressure, the clients are those of `pressure.py`, and no deltas are applied.
"""

import contextlib
import gc
import itertools
import os
import shutil
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pressure
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.schema import Capacities, Schema
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.ranker.head import Embedded, Head
from jmemlayer.trainers.train import train
from support import shop
from support.servers import Server, front_and_shards, infer

CAPACITY = int(os.environ.get("JMEMLAYER_CAPACITY", "1000000"))
SECONDS = float(os.environ.get("JMEMLAYER_SECONDS", "10"))  # Of latency; half as long a throughput.
CANDIDATES, USERS, AUTHORS, FEATURES, CLIENTS = 1000, 10_000, 10_000, 128, 4
WRITTEN, WRITE_SECONDS = 1000, 0.1
ENCODING = Encoding("user", "item", always_on=(Feature("author"),), labels=("click", "like"))
SALT = np.array([ENCODING.always_on[0].salt]).view(np.uint32)
CATALOGUE = np.random.default_rng(0).integers(2**62, size=CAPACITY)  # What is recommended from.
ITEMS = CATALOGUE[: CAPACITY * 3 // 4]
LAYOUTS = pytest.mark.parametrize("sharded", [False, True], ids=["alone", "sharded"])


class Model(nnx.Module):
    def __init__(self, dim, cached, items=ITEMS):
        rngs, width = nnx.Rngs(0), len(ENCODING.labels) + dim
        self.memory = jml.MemoryLayer(
            len(items) * 4 // 3, dim if cached else FEATURES, dtype=jnp.bfloat16
        )
        self.embeddings = jml.HashEmbedding(2 * (USERS + AUTHORS), width)
        self.head = Head(dim, Schema(ENCODING, (), (), Capacities(0, 0, 0, 0), (0.3, 0.1)), rngs)
        sizes = [FEATURES, 1024, 512, dim] * (not cached)
        self.tower = nnx.List(nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(sizes))
        authors, _ = ENCODING.always_on[0].tokenize(np.arange(AUTHORS))
        fill(self.embeddings, np.append(np.arange(USERS), authors))
        fill(self.memory, items)


def fill(layer, ids):
    table, rows = layer.table, np.random.default_rng(0).normal(size=(10_000, layer.spec.dim))
    rows = jnp.asarray(rows / 10, table.dtype)
    for start in range(0, len(ids), len(rows)):
        table, _ = table.write(
            np.resize(ids[start : start + len(rows)], len(rows)), rows, donate=True
        )
    layer.load(table)


def score(model, inputs):
    item, author = model.memory.read(inputs["item"]), inputs["author"]
    rows = item.rows
    for layer in model.tower:
        rows = layer(nnx.relu(rows))
    user, features = model.embeddings(inputs["user"]), model.embeddings(author["ids"])
    known = jnp.column_stack([item.found, author["weights"] > 0])
    logits = model.head(
        Embedded(
            jnp.zeros_like(rows[:1]), user, jnp.zeros((1, 0, user.shape[1])), jnp.ones((1, 1), bool)
        ),
        Embedded(rows, jnp.zeros_like(features[:, 0]), features, known),
    )
    return {"scores": jax.nn.sigmoid(logits), "found": item.found}


def query(model, inputs):
    return model.embeddings(inputs["user"])[:, len(ENCODING.labels) :]


def candidates(ids, _):
    author = jml.Int64(ids.words[:, None] % np.uint32([AUTHORS, 1]) ^ SALT)
    return {"item": ids, "author": {"ids": author, "weights": jnp.ones(author.shape)}}


@contextlib.contextmanager
def started(run, sharded):
    with front_and_shards(run) if sharded else Server(run) as servers:
        yield servers[0] if sharded else servers


def make_request(rng, candidates=CANDIDATES):
    items = ITEMS[rng.integers(len(ITEMS), size=candidates)]
    return {"user": rng.integers(USERS, size=1), "item": items, "author": items % AUTHORS}


@nnx.jit(donate_argnums=0)
def step(layer, ids, rows):
    jml.committing(lambda layer: layer.write(ids, rows))(layer)


@contextlib.contextmanager
def served(run, dim, cached, recommends=False, sharded=False):
    """A server that is ready, and whose rows are being rewritten."""
    rng, stopped = np.random.default_rng(0), threading.Event()

    def write():
        step(model.memory, jml.int64(make_request(rng)["item"][:WRITTEN]), rows)
        streamer.update(model)

    def keep_writing():
        while not stopped.wait(WRITE_SECONDS - time.monotonic() % WRITE_SECONDS):
            write()

    with started(run, sharded) as server, ThreadPoolExecutor(1) as trainer:
        model = Model(dim, cached, CATALOGUE if recommends else ITEMS)
        rows = jnp.asarray(rng.normal(size=(WRITTEN, model.memory.spec.dim)) / 10, jnp.float32)
        streamer = serving.Streamer(
            run,
            model,
            score,
            ENCODING.encode(make_request(rng)),
            per_request=ENCODING.per_request,
            encoding=ENCODING,
            retrieval=serving.Retrieval("memory", query, candidates) if recommends else None,
            snapshot_interval=3600,
        )
        write()
        streamer.flush(model)
        server.ready()
        gc.collect()
        gc.freeze()  # Or the client's own pauses would be timed.
        writing = trainer.submit(keep_writing)
        try:
            yield server
        finally:
            stopped.set()
            writing.result()
            streamer.abort()
            gc.unfreeze()


def latencies(server, seconds, seed=0):
    rng, taken, end = np.random.default_rng(seed), [], time.perf_counter() + seconds
    with server.client() as client:
        while time.perf_counter() < end:
            request = make_request(rng)
            start = time.perf_counter()
            found = infer(client, request)["found"]
            taken.append(time.perf_counter() - start)
            assert found.mean() > 0.99
    return taken


def throughput(server):
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(lambda seed: latencies(server, SECONDS / 2, seed), range(CLIENTS))
    return sum(map(len, clients)) / (time.perf_counter() - start)


@pytest.mark.parametrize("dim", [64, 512])
def test_serve(benchmark, tmp_path, dim):
    figures = benchmark.extra_info
    with served(tmp_path / "cache", dim, cached=True) as server:
        latencies(server, SECONDS / 10)
        names = "jmemlayer_delta_rows_total", "process_cpu_seconds_total"
        before = np.array([*map(server.metric, names)])
        taken = benchmark.pedantic(latencies, (server, SECONDS), rounds=1)
        rows, cpu_seconds = np.array([*map(server.metric, names)]) - before
        assert rows > 0
        figures["p50_ms"], figures["p99_ms"] = np.percentile(taken, [50, 99]) * 1e3
        figures["server_cpu_ms_a_request"] = cpu_seconds / len(taken) * 1e3
        figures["delta_rows_a_second"] = rows / SECONDS
        figures["requests_a_second"] = throughput(server)
    with served(tmp_path / "tower", dim, cached=False) as server:
        figures["tower_requests_a_second"] = throughput(server)
    figures["times_the_tower"] = figures["requests_a_second"] / figures["tower_requests_a_second"]
    show(f"dim {dim}", figures)


def test_text(benchmark, tmp_path):
    def columns(items):
        tags = [",".join(f"tag{(i + 1) * k % 499}" for k in range(1, 2 + i % 5)) for i in items]
        authors = [f"author-{i % 5000}" for i in items]
        return {"item": [f"sku-{i:07}" for i in items], "author": authors, "tags": tags}

    def request():
        given = columns(rng.integers(50_000, size=CANDIDATES).tolist())
        given["user"] = [f"user-{rng.integers(2000)}"]
        return {name: np.array(cells, object) for name, cells in given.items()}

    def measure():
        cores = sorted(os.sched_getaffinity(0))
        for count in 1, 2:
            os.sched_setaffinity(0, cores[:count])  # The server inherits it.
            with Server(run, "--workers", count) as server:
                os.sched_setaffinity(0, cores)
                pressure.latencies(server.ready().port, requests, SECONDS / 10)
                taken = pressure.latencies(server.port, requests, SECONDS / 2, clients=16)
                figures[f"requests_a_second_on_{count}"] = len(taken) / (SECONDS / 2)
        with Server(run) as server:
            pressure.latencies(server.ready().port, requests, SECONDS / 10)
            taken = pressure.latencies(server.port, requests, SECONDS / 2)
            figures["p50_ms"], figures["p99_ms"] = np.percentile(taken, [50, 99]) * 1e3

    figures, rng, run = benchmark.extra_info, np.random.default_rng(0), tmp_path / "run"
    events = {
        "user": [f"user-{i}" for i in rng.integers(2000, size=20_000)],
        "item": columns(rng.integers(50_000, size=20_000).tolist())["item"],
        "time": np.arange(20_000),
        "click": rng.integers(2, size=20_000),
    }
    pq.write_table(pa.table(events), tmp_path / "events.parquet")
    pq.write_table(pa.table(columns(range(50_000))), tmp_path / "items.parquet")
    names = {"user": "user", "item": "item", "time": "time", "always_on": ("author", "tags")}
    names |= {"labels": parse_labels(["click"]), "items": tmp_path / "items.parquet"}
    train(Data(tmp_path / "events.parquet", **names), Settings(), run, devices=1)
    requests = [request() for _ in range(100)]
    benchmark.pedantic(measure, rounds=1)
    show("text", figures)


def test_start(benchmark, tmp_path, monkeypatch):
    def score(model, inputs):
        rows = [table(inputs[f"column{i}"]) for i, table in enumerate(model.tables)]
        return model.head(jnp.hstack(rows))

    def seconds_until_ready():
        start = time.perf_counter()
        with Server(tmp_path / "run") as server:
            server.ready()
            return time.perf_counter() - start

    tables = nnx.List(jml.HashEmbedding(4096 * (i + 1), 16) for i in range(32))
    head = nnx.Sequential(
        nnx.Linear(512, 64, rngs=(rngs := nnx.Rngs(0))), nnx.relu, nnx.Linear(64, 1, rngs=rngs)
    )
    example = {f"column{i}": jml.int64([1, 2]) for i in range(32)}
    serving.publish(tmp_path / "run", nnx.Dict(tables=tables, head=head), score, example)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    figures = benchmark.extra_info
    figures["cold_seconds"] = benchmark.pedantic(seconds_until_ready, rounds=1)
    figures["warm_seconds"] = seconds_until_ready()
    shutil.rmtree(*tmp_path.glob("cache/*/programs"))
    figures["new_model_seconds"] = seconds_until_ready()
    show("32 tables", figures)


@LAYOUTS
def test_recommend(benchmark, tmp_path, sharded):
    def latencies(seconds):
        taken, end = [], time.perf_counter() + seconds
        with server.client() as client:
            while time.perf_counter() < end:
                request = {"user": rng.integers(USERS, size=1), "k": [100]}
                request["exclude"] = make_request(rng, 100)["item"]
                start = time.perf_counter()
                found = infer(client, request, model="recommend")["found"]
                taken.append(time.perf_counter() - start)
                assert found.sum() == 100
        return taken

    figures, rng = benchmark.extra_info, np.random.default_rng(0)
    with served(tmp_path / "run", 64, cached=True, recommends=True, sharded=sharded) as server:
        latencies(SECONDS / 10)
        before = server.metric("jmemlayer_delta_rows_total")
        taken = benchmark.pedantic(latencies, (SECONDS,), rounds=1)
        rows = server.metric("jmemlayer_delta_rows_total") - before
    assert rows > 0
    figures["p50_ms"], figures["p99_ms"] = np.percentile(taken, [50, 99]) * 1e3
    figures["delta_rows_a_second"] = rows / SECONDS
    figures["bare_read_ms"] = bare_read(len(CATALOGUE) * 4 // 3 * (64 + 4)) * 1e3
    show("top 100", figures)


def bare_read(size):
    """The median seconds for all cores to read `size` bytes, which is what bounds a search."""
    parts = np.array_split(np.ones(size // 8, np.int64), os.cpu_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        return np.median(timeit.repeat(lambda: [*pool.map(np.sum, parts)], repeat=30, number=1))


@LAYOUTS
def test_a_new_item_is_recommended(benchmark, tmp_path, sharded):
    """From its line in the catalogue that `train` follows, until it is in a user's list."""

    def seconds_until_recommended(number):
        time.sleep(0.05 + number * 0.007)  # Out of step with the trainer's timers.
        name, start = f"new-{number}", time.perf_counter()
        shop.add_item(tmp_path, name, author=0)
        while name not in shop.recommended(server, 0, shop.ITEMS_EACH + number + 1):
            assert time.perf_counter() - start < 30
            time.sleep(0.005)
        return time.perf_counter() - start

    figures, run = benchmark.extra_info, tmp_path / "run"
    shop.write(tmp_path)
    with started(run, sharded) as server, shop.followed(tmp_path, run):
        server.ready()
        taken = benchmark.pedantic(lambda: [*map(seconds_until_recommended, range(20))], rounds=1)
    figures["median_seconds"], figures["most_seconds"] = np.median(taken), max(taken)
    show("a new item", figures)


@LAYOUTS
def test_pressure(benchmark, tmp_path, sharded):
    def measure(port):
        for count in 4_000, 20_000:
            figures[f"overload, {count} candidates"] = pressure.overload(
                port, make_request(rng, count), SECONDS * 0.3
            )
        small, large = make_request(rng, 10), make_request(rng, 100_000)
        figures["10 beside 100,000"] = pressure.small_beside_large(port, small, large, SECONDS / 2)

    figures, rng, path = benchmark.extra_info, np.random.default_rng(0), tmp_path / "model"
    with started(path, sharded) as server:
        options = {"per_request": ENCODING.per_request, "encoding": ENCODING}
        serving.publish(path, Model(64, cached=True), score, ENCODING.example(), **options)
        benchmark.pedantic(measure, (server.ready().port,), rounds=1)
    for name, each in figures.items():
        show(name, each)


def show(title, figures):
    print(f"\n{title}:", ", ".join(f"{name} {value:,.2f}" for name, value in figures.items()))
