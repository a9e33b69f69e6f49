"""Tests the paper's claim of 30% less compute to train and publish, on a heavy tower and 1M items.

    python benchmarks/compute.py [ITEMS]

It measures the CPU seconds of a full training step and its delta, with the memory layer's pool and
index and without them; and of a conventional rebuild, which runs the tower over every item. It then
adds them up for an hour with one rebuild, at several rates of events.
"""

from __future__ import annotations

import dataclasses
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from flax import nnx

from jmemlayer.jax_internals import program_cache
from jmemlayer.kernels.quantization import round_trip
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.online.batches import Batcher, sweep
from jmemlayer.trainers.online.clocks import Arrivals
from jmemlayer.trainers.ranker.model import Ranker
from jmemlayer.trainers.replay import compare
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.replay.learner import Learner, Unindexed
from jmemlayer.trainers.replay.systems import Training
from jmemlayer.trainers.synthetic import Feed

WIDTH, BATCH, STEPS, WARM_STEPS, BULK = 512, 256, 60, 10, 4096
EVENTS_PER_HOUR = (10**4, 10**5, 3 * 10**5, 10**6, 10**7)


class HeavyRanker(Ranker):
    """The reference ranker, with 560,000 more weights in its item tower."""

    def __init__(self, setup, rngs):
        super().__init__(setup, rngs)
        dim = setup.settings.dim
        sizes = itertools.pairwise([dim, WIDTH, WIDTH, WIDTH])
        hidden = [part for m, n in sizes for part in (nnx.Linear(m, n, rngs=rngs), nnx.relu)]
        last = nnx.Linear(WIDTH, dim, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.heavy = nnx.Sequential(*hidden, last)

    def embed_items(self, features):
        rows = super().embed_items(features)
        return rows + self.heavy(rows)


class FullBatches:
    """A live clock on which a full batch is always ready."""

    live, ended, steps_per_call, timeout = True, False, 1, 10**9

    def __init__(self, events):
        self.events, self.now = events, int(events.time[0])

    def take(self, backlog):
        batch, self.events = self.events[:BATCH], self.events[BATCH:]
        self.now += 1  # So little time passes that the pool is owed no steps of its own.
        return Arrivals(batch, {})


def seconds_per_step(learner, batcher):
    """To train, and to cut the delta."""
    turns = learner.turns(FullBatches(learner.experiment.log.events), batcher, lambda _: None)
    seconds = []
    for _ in range(WARM_STEPS + STEPS):
        started = time.process_time()
        next(turns)
        trained = time.process_time()
        learner.stream.cut()
        seconds.append([trained - started, time.process_time() - trained])
    return np.median(seconds[WARM_STEPS:], axis=0)


def seconds_per_rebuild(learner):
    items, embed = learner.experiment.log.dataset.items, learner.harness.embed
    tower = learner.trainer.compiled(lambda model, tokens: round_trip(embed(model, "item", tokens)))
    tower(next(sweep(items, np.arange(BULK), BULK)).tokens)
    started = time.process_time()
    for batch in sweep(items, np.arange(len(items)), BULK):
        tower(batch.tokens)
    return time.process_time() - started


def main(items):
    with tempfile.TemporaryDirectory() as folder:
        data = Feed(events=(WARM_STEPS + STEPS) * BATCH, items=items).write(Path(folder))
        data = dataclasses.replace(data, item_time=None)  # So every item exists from the start.
        settings = Settings(batch_size=BATCH, columns={"published_ms": "ignore"})
        experiment = compare.prepare(data, settings, HeavyRanker, Delays(), Path(folder))
    learner = Learner(experiment, Training(), streaming=True)
    ours = seconds_per_step(learner, learner.batcher(Batcher, pooled=True))
    plain = seconds_per_step(learner, learner.batcher(Unindexed, pooled=False))
    rebuild = seconds_per_rebuild(learner)
    for name, (train, delta) in (("memory layer", ours), ("conventional", plain)):
        print(f"{name}: {1000 * train:.1f} ms a step, and {1000 * delta:.1f} ms for its delta")
    print(f"A rebuild of {items:,} items: {rebuild:.1f} s\n")
    print("events an hour  memory layer, s  conventional, s  difference  pool's lap, h")
    for events in EVENTS_PER_HOUR:
        new, old = events / BATCH * ours.sum(), events / BATCH * plain.sum() + rebuild
        print(f"{events:14,} {new:16.1f} {old:16.1f} {new / old - 1:+11.0%} {items / events:14.1f}")
    for name, ratio in (("30% less", 0.7), ("the same", 1)):
        excess = ours.sum() - ratio * plain.sum()
        print(f"It takes {name} at {ratio * rebuild / excess * BATCH:,.0f} events an hour.")


if __name__ == "__main__":
    with program_cache.enabled():
        main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
