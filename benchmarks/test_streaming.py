"""Time to serve and the cost to training, with default settings and a 1M x 64 table.

    pytest benchmarks/test_streaming.py -s --benchmark-json=streaming.json   # figures: extra_info

A step takes 10 ms without streaming, and its batch sets the rate; "flat_out" instead runs the
lightest step as fast as it goes. Each figure is given for the callback and for `collect`.

- Overhead is the share of throughput lost, over alternating runs with and without streaming and
  with no predictor on the machine. `snapshot_percent` comes on top: one snapshot a minute, counted
  as if training stood still for it.
- Time to serve runs from a step's dispatch until a predictor in another process has applied that
  step's rows. A snapshot is written meanwhile.
"""

import functools
import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import deltas, serving
from support.brokers import broker_for

CAPACITY = int(os.environ.get("JMEMLAYER_CAPACITY", "1000000"))
SECONDS = float(os.environ.get("JMEMLAYER_SECONDS", "5"))  # Of each measurement.
DIM, STEP_SECONDS, ROUNDS = 64, 0.01, 4

# Each step also writes a new negative ID, by which the predictor knows it.
PREDICTOR = """
import json, sys, time
import numpy as np
import jmemlayer as jml
from jmemlayer import serving

served = {}
def note(delta, _):
    if rows := delta.tables.get("memory"):
        ids = np.asarray(jml.Int64(rows.entries["keys"]))
        served.update(dict.fromkeys(ids[ids < 0].tolist(), time.time()))

with serving.Predictor.follow(sys.argv[1], on_delta=note) as live:
    print(flush=True)
    last = int(input())
    while not live.predict({"item": jml.int64([last])})["found"][0]:
        time.sleep(0.01)
print(json.dumps(list(served.items())))
"""


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tower = nnx.Sequential(
            nnx.Linear(32, 128, rngs=rngs), nnx.relu, nnx.Linear(128, DIM, rngs=rngs)
        )
        self.memory = jml.MemoryLayer(CAPACITY, DIM)
        self.head = nnx.Sequential(
            nnx.Linear(DIM, 256, rngs=rngs), nnx.relu, nnx.Linear(256, 1, rngs=rngs)
        )


def score(model, inputs):
    item = model.memory.read(inputs["item"])
    return {"scores": model.head(item.rows), "found": item.found}


def loss_fn(model, ids, x):
    return ((model.head(model.memory(ids, model.tower(x))) - x[:, :1]) ** 2).mean()


def step(graph, returned, state, ids, x, work):
    model, optimizer = nnx.merge(graph, state)
    if returned:
        with deltas.collect() as changes:
            loss, grads = jml.value_and_grad(loss_fn)(model, ids, x)
    else:
        (loss, grads), changes = jml.value_and_grad(loss_fn)(model, ids, x), []
    optimizer.update(model, grads)
    # Stands for the rest of a larger model.
    rest = jax.lax.fori_loop(
        0, work, lambda _, a: jax.numpy.tanh(a @ a), loss + np.eye(128, dtype="f")
    )
    return nnx.state((model, optimizer)), changes, rest.sum()


class Trainer:
    def __init__(self, batch_size, run=None, **options):
        model, rng = Model(), np.random.default_rng(0)
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        example = {"item": jml.int64([1, 2])}
        self.streamer = run and serving.Streamer(run, model, score, example, **options)
        graph, self.state = nnx.split((model, optimizer))
        self._steps = {
            returned: jax.jit(functools.partial(step, graph, returned), donate_argnums=0)
            for returned in (False, True)
        }
        self._ids = rng.permutation(CAPACITY // 2)[: CAPACITY // 2 // batch_size * batch_size]
        self._ids = self._ids.reshape(-1, batch_size)
        self._x = rng.normal(size=(batch_size, 32)).astype(np.float32)
        self.dispatched = {}  # By the step's own ID.

    def train(self, seconds, work, returned=False):
        """Steps a second. One step is dispatched while the one before it runs."""
        start, first, previous = time.perf_counter(), len(self.dispatched), None
        while previous is None or time.perf_counter() < start + seconds:
            ids = self._ids[len(self.dispatched) % len(self._ids)].copy()
            ids[0] = own = -1 - len(self.dispatched)
            self.dispatched[own] = time.time()
            self.state, changes, loss = self._steps[returned](
                self.state, jml.int64(ids), self._x, work
            )
            if self.streamer:
                self.streamer.update(self.state[0], changes)
            jax.block_until_ready(previous)
            previous = loss
        previous.block_until_ready()
        if self.streamer:  # What is left to send counts too.
            assert self.streamer.flush(self.state[0])
        return (len(self.dispatched) - first) / (time.perf_counter() - start)


def work_for(trainer, seconds):
    light, heavy = (1 / trainer.train(0.3, work) for work in (0, 100))
    return max(0, round(100 * (seconds - light) / (heavy - light)))


def times_to_serve(trainer, run, work):
    """By whether the changes are returned."""
    command, steps = [sys.executable, "-c", PREDICTOR, run], {}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline(), "the predictor did not start"
            for returned in False, True:
                first = len(trainer.dispatched)
                trainer.streamer._schedule._snapshot_at = time.monotonic() + SECONDS / 2
                trainer.train(SECONDS, work, returned)
                steps[returned] = list(trainer.dispatched)[first:]
            served = dict(json.loads(process.communicate(f"{steps[True][-1]}\n", timeout=60)[0]))
        finally:
            process.kill()
    return {k: [served[own] - trainer.dispatched[own] for own in ids] for k, ids in steps.items()}


@pytest.mark.parametrize(
    ("log", "rate"),
    [(log, rate) for log in ("folder", "redis") for rate in (10_000, 100_000)]
    + [("folder", "flat_out")],
)
def test_streaming(benchmark, tmp_path, log, rate):
    batch_size = 1000 if rate == "flat_out" else round(rate * STEP_SECONDS)
    figures, names = benchmark.extra_info, {False: "callback", True: "collect"}
    with broker_for(log) as broker:
        bare, trainer = (
            Trainer(batch_size),
            Trainer(batch_size, tmp_path, stream=broker and broker.url),
        )
        runs = {"bare": bare.train} | {
            name: functools.partial(trainer.train, returned=key) for key, name in names.items()
        }
        with trainer.streamer as streamer:
            for run in runs.values():
                run(0, 0)  # Compiles.
            work = 0 if rate == "flat_out" else work_for(bare, STEP_SECONDS)
            rounds = [
                {name: run(SECONDS / 2 / ROUNDS, work) for name, run in runs.items()}
                for _ in range(ROUNDS)
            ]
            start = time.perf_counter()
            streamer.snapshot(trainer.state[0])
            figures["snapshot_percent"] = 100 * (time.perf_counter() - start) / 60
            times = benchmark.pedantic(times_to_serve, (trainer, tmp_path, work), rounds=1)
            assert streamer.stats().errors == 0
    figures["bare_step_ms"] = 1000 / np.median([each["bare"] for each in rounds])
    for key, name in names.items():
        figures[f"{name}_rows_per_second"] = batch_size * np.median([r[name] for r in rounds])
        kept = np.median([each[name] / each["bare"] for each in rounds])
        figures[f"{name}_overhead_percent"] = 100 * (1 - kept)
        for percentile in 50, 99:
            figures[f"{name}_p{percentile}_ms"] = 1000 * np.percentile(times[key], percentile)
    print(f"\n{log}, {rate}:", *(f"{name}={value:,.1f}" for name, value in figures.items()))
