"""Runs the GPU tests, then times the table on the GPU, and writes both to a file.

    python benchmarks/gpu.py --out gpu.json

Each figure is written as soon as it is measured, and the tests' whole output goes to `gpu.log`.
It needs only what `pytest -m gpu` does. `--rehearse` runs the same code, tiny, on a CPU.

A time is the wall time of calls that are dispatched back to back, so it is the host's where that is
the slower. "On the GPU" is the profiler's sum over the launches.
"""

import argparse
import collections
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import jmemlayer as jml  # noqa: E402
from jmemlayer import deltas  # noqa: E402

jml.__path__.append(str(ROOT))  # The subpackages of a checkout that is not installed.

DIM, LOAD, CALLS, PROFILED = 128, 0.75, 8, 4
BATCHES = 1 + 5 * CALLS + PROFILED  # One compiles, most are timed, and the last are profiled.
_TEST_SECONDS, _SUMMARY_SECONDS = 330, 20
# A job in the background starts with SIGINT ignored, and `run_tests` stops pytest with it.
_PYTEST = """import os, signal, sys, pytest
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(pytest.main())"""


def seconds_a_call(call):
    """The median of five runs of `CALLS` calls, each on its own batch, dispatched back to back."""
    jax.block_until_ready(call(0))
    times = []
    for run in range(5):
        start = time.perf_counter()
        jax.block_until_ready([call(1 + run * CALLS + index) for index in range(CALLS)][-1])
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def launches_of(call, first=0):
    """For one call, the microseconds on the GPU of each kind of launch. It is empty on a CPU."""
    times = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for index in range(first, first + PROFILED):
                jax.block_until_ready(call(index))
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for plane in profile.planes:
            for line in plane.lines if "GPU" in plane.name else ():
                for event in line.events if "Stream" in line.name else ():
                    name = event.name.removesuffix("_mosaic_gpu_kernel")[:40]
                    times[name] += event.duration_ns / 1e3 / PROFILED
    return times


def timed(name, call, work=None):
    """Yields the figures of `call(index)`. `work` is a unit, and how much of it a call does."""
    seconds = seconds_a_call(call)
    figures = {"µs": round(1e6 * seconds, 1)}
    if work:
        figures[f"{work[0]} a second"] = round(work[1] / seconds, 2)
    if jax.default_backend() == "gpu":
        launches = launches_of(call, BATCHES - PROFILED)
        figures["µs on the GPU"] = round(launches.total(), 1)
        figures["of which"] = ", ".join(f"{k} {v:.0f}" for k, v in launches.most_common(9))
    yield name, figures


def copy_bandwidth(size):
    source, copy = jax.random.bits(jax.random.key(0), size), jax.jit(jnp.copy)
    return 2 * source.nbytes / seconds_a_call(lambda _: copy(source)) / 1e9


def as_ids(numbers):
    return jml.Int64.from_int32(numbers)


def values_of(numbers, dim=DIM):
    """Rows that tell their IDs apart, and that int8 holds exactly. float32 cannot hold the IDs."""
    values = (numbers[:, None] * 7 + jnp.arange(dim) * 13 & 2**31 - 1) % 251 - 125
    return values.at[:, 1:2].set(127).astype(jnp.float32)


@functools.partial(jax.jit, donate_argnums=0)
def write(table, numbers, rows):
    table, report = table.write(as_ids(numbers), rows)
    return table, report.written


def fill(table, count, scale, first=0):
    """Writes `count` multiples of `scale`, so that a rehearsal's IDs are as large as real ones."""
    batch, rows_of = 2**20 // scale, jax.jit(values_of, static_argnums=1)
    for start in range(0, count, batch):
        numbers = first + jnp.minimum(start + jnp.arange(batch), count - 1) * scale
        table, _ = write(table, numbers, rows_of(numbers, table.dim))
    return table


def filled(capacity, dim, scale, **options):
    """A table at 75% load, and a function that draws batches of its IDs."""
    count, rng = int(capacity // scale * LOAD), np.random.default_rng(0)
    table = fill(jml.Table.create(capacity // scale, dim, **options), count, scale)
    return table, lambda batch: rng.integers(count, size=(BATCHES, batch), dtype=np.int32) * scale


def time_lookups(scale, **options):
    batch = 2**20 // scale
    table, draw = filled(2**27, 1, scale, **options)
    ids, locate = [as_ids(each) for each in jnp.asarray(draw(batch))], jax.jit(jml.Table.locate)
    assert (locate(table, ids[0]) >= 0).mean() > 0.999
    yield from timed("locate", lambda i: locate(table, ids[i]), ("billion IDs", batch / 1e9))

    for dtype in "float32", "int8":
        table, draw = filled(2**25, DIM, scale, dtype=dtype, **options)
        numbers, read = jnp.asarray(draw(batch)), jax.jit(jml.Table.read)
        ids = [as_ids(each) for each in numbers]
        assert (read(table, ids[0]).rows == values_of(numbers[0])).mean() > 0.999
        work = "GB", batch * DIM * (4 + table.dtype.itemsize) / 1e9
        yield from timed(f"read {dtype}", functools.partial(on_batch, read, table, ids), work)


def on_batch(function, state, batches, index):
    return function(state, batches[index % len(batches)])


def time_writes(scale, **options):
    """A fifth of each batch is new. In the full table, each of those evicts another."""
    rng, unused = np.random.default_rng(1), itertools.count(2**30, 2**20)

    def cases(name, sizes):
        for size in sizes:
            batch = max(16, size // scale)
            new = np.stack(
                [next(unused) + np.arange(batch, dtype=np.int32) for _ in range(BATCHES)]
            )
            known = rng.integers(2**23 // scale, size=new.shape, dtype=np.int32) * scale
            numbers = list(jnp.asarray(np.where(rng.random(new.shape) < 0.2, new, known)))
            rows = jax.random.normal(jax.random.key(0), (batch, DIM))

            def step(index, numbers=numbers, rows=rows):
                nonlocal table
                table, written = write(table, numbers[index], rows)
                return written

            yield from timed(f"write {size:,} rows, {name}", step)
            assert step(0).mean() > 0.999
            keys, places = np.unique(np.asarray(numbers[0])[::-1], return_index=True)
            same = table.read(as_ids(jnp.asarray(keys))).rows == rows[batch - 1 - places]
            assert same.mean() > 0.999

    # These calls take the table from 50% to 78% full.
    table = fill(jml.Table.create(2**25 // scale, DIM, **options), 2**24 // scale, scale)
    yield from cases("with room", [2**20, 4096])
    table = fill(fill(table, 2**24 // scale, scale, first=2**29), 2**23 // scale, scale)
    assert table.size > 0.999 * table.capacity
    yield from cases("full", [4096, 2**20])


def time_searches(scale, **options):
    search = jax.jit(lambda table, queries: table.search(queries, 100))
    for dtype in "float32", "int8":
        table, _ = filled(2**22, DIM, scale, dtype=dtype, **options)
        for count in 1, 32:
            queries = np.random.default_rng(0).integers(-9, 10, (count, DIM)).astype(np.float32)
            stored = table.arrays["rows"].astype(jnp.float32)
            scores = jnp.dot(stored, queries[-1], precision="highest")
            expected = jnp.sort(jnp.where(table.arrays["tags"] > 1, scores, -jnp.inf))[::-1][:100]
            assert (search(table, queries).scores[-1] == expected).all()
            call = functools.partial(on_batch, search, table, [jnp.asarray(queries)])
            work = "GB", table.arrays["rows"].nbytes / 1e9
            yield from timed(f"search {dtype}, {count} queries", call, work)


def time_embedding(scale, **options):
    """Lists of 32 IDs, a few of which are very popular."""
    layer = jml.HashEmbedding(2**24 // scale, DIM, optimizer=jml.rowwise_adagrad(0.001), **options)
    graph, state = nnx.split(layer)
    numbers = np.random.default_rng(0).zipf(1.1, (4, 2**15 // scale, 32)) % (2**23 // scale) * scale
    ids = [as_ids(jnp.asarray(each, jnp.int32)) for each in numbers]

    @functools.partial(jax.jit, donate_argnums=0)
    def train(state, ids):
        layer = nnx.merge(graph, state)
        loss, _ = jml.value_and_grad(lambda layer: (layer(ids, pooling="sum") ** 2).sum())(layer)
        return nnx.state(layer), loss

    def step(index):
        nonlocal state
        state, loss = on_batch(train, state, ids, index)
        return loss

    before = step(0)
    yield from timed("embedding step", step)
    assert step(0) < before
    pool = jax.jit(lambda state, ids: nnx.merge(graph, state)(ids, pooling="sum"))
    rows = nnx.merge(graph, state).read(ids[0]).rows
    assert jnp.allclose(pool(state, ids[0]), rows.sum(axis=1), atol=1e-5)
    yield from timed("pooled lookup", functools.partial(on_batch, pool, state, ids))


def time_streaming(scale, **options):
    """A step of about a millisecond that writes 4,096 rows, with each way of handing them over."""
    batch, width = max(16, 4096 // scale), 4096 // min(scale, 64)
    numbers = list(jnp.arange(BATCHES * batch, dtype=jnp.int32).reshape(BATCHES, batch) * scale)
    weights = jax.random.normal(jax.random.key(0), (width, width), jnp.bfloat16) / width**0.5
    for way in "not streamed", "callback", "collect":
        layer = jml.MemoryLayer(2**20 // min(scale, 64), DIM, **options)
        capture = None if way == "not streamed" else deltas.Capture(layer)
        graph, state = nnx.split(layer)

        @functools.partial(jax.jit, donate_argnums=0)
        def train(state, numbers, weights, graph=graph, way=way):
            layer, hidden = nnx.merge(graph, state), weights
            for _ in range(5):
                hidden = jnp.tanh(hidden @ weights)
            with deltas.collect(layer) if way == "collect" else contextlib.nullcontext([]) as made:
                jml.committing(jml.MemoryLayer.write)(layer, as_ids(numbers), values_of(numbers))
            return nnx.state(layer), made, hidden.sum()

        def step(index, capture=capture, train=train):
            nonlocal state
            state, changes, total = train(state, numbers[index], weights)
            if capture:
                capture.add(changes)
            return total

        yield f"step, {way}", {"µs": round(1e6 * seconds_a_call(step), 1)}
        if capture:
            capture.coalesce()
            assert capture.pending_rows == (BATCHES - PROFILED) * batch
            capture.close()


SUITES = {
    "lookups": time_lookups,
    "writes": time_writes,
    "searches": time_searches,
    "embedding": time_embedding,
    "streaming": time_streaming,
}


def run_tests(arguments, log, seconds):
    """Whether pytest passed in time, and its last lines. All of them go to `log` as they come."""
    command = [sys.executable, "-u", "-c", _PYTEST, "-v", *arguments]
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT) as tests,
    ):
        try:
            passed, note = tests.wait(seconds) == 0, []
        except subprocess.TimeoutExpired:
            passed, note = False, [f"unfinished after {seconds} s"]
            tests.send_signal(signal.SIGINT)  # pytest then explains the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                tests.wait(_SUMMARY_SECONDS)
        finally:
            tests.kill()
    return passed, log.read_text(errors="replace").splitlines()[-30:] + note


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--implementations", nargs="+")
    options, results, passed = parser.parse_args(arguments), {"jax": jax.__version__}, True

    def record(name, value):
        results[name] = value
        print(name, json.dumps(value, ensure_ascii=False), flush=True)
        options.out.write_text(json.dumps(results, indent=2) + "\n")

    if not (options.rehearse or options.no_tests):  # Before this process takes the GPU's memory.
        workers = ["-n", str(os.cpu_count())] if importlib.util.find_spec("xdist") else []
        log = options.out.with_suffix(".log")
        passed, report = run_tests(["-m", "gpu", *workers], log, _TEST_SECONDS)
        record("tests", report)
    if not options.rehearse and jax.default_backend() != "gpu":
        raise SystemExit("JAX finds no GPU")

    scale = 1024 if options.rehearse else 1
    record("device", jax.devices()[0].device_kind)
    record("copy: GB a second", copy_bandwidth(2**28 // scale))
    implementations = options.implementations or ["numba" if options.rehearse else "pallas", "xla"]
    for implementation, suite in itertools.product(implementations, options.suites):
        try:
            for name, value in SUITES[suite](scale, implementation=implementation):
                record(f"{implementation} {name}", value)
        except Exception:  # The others may still work.
            record(f"{implementation} {suite} failed", traceback.format_exc().splitlines())
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
