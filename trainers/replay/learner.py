"""One training run, which the replay steps by hand, and the deltas that it gives."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jmemlayer import deltas, serving
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.metrics import refuse_divergence
from jmemlayer.trainers.model.batches import Batcher, Steps
from jmemlayer.trainers.model.ranker import Capacities, Ranker, score
from jmemlayer.trainers.model.steps import Trainer
from jmemlayer.trainers.model.template import fit_capacities, fit_rates
from jmemlayer.trainers.reading.times import NEVER
from jmemlayer.trainers.replay.history import History
from jmemlayer.trainers.replay.systems import Training


class Stopwatch:
    """Seconds on the wall clock, by activity."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - start


class Learner:
    """Publishes a new model at `artifact`, then caches the items that exist at the time `start`."""

    def __init__(
        self, history: History, settings: Settings, training: Training, artifact: Path, start: int
    ) -> None:
        self.history, self.artifact, self.batch_size = history, artifact, settings.batch_size
        self.start, self.encoding = start, history.encoding
        if not training.always_on:
            self.encoding = dataclasses.replace(self.encoding, always_on=())
        events, items = history.events, history.items
        if not training.pool:
            items = dataclasses.replace(items, arrival=np.full(len(items), NEVER))
        self.arrivals = np.sort(items.arrival)
        self.step_times = history.step_times(self.batch_size)
        self.steps = 0
        self.train_logits = np.zeros(events.labels.shape, np.float32)
        self.written = np.full((len(items), 2), np.nan)  # When, and after how many steps.
        self.stopwatch = Stopwatch()
        self.subscribers: list[Callable[[deltas.Delta], None]] = []

        capacities = _capacities(history, settings, training)
        rates = np.array(fit_rates(events.labels[: min(history.warm_up, self.batch_size)]))
        ranker = Ranker(self.encoding, capacities, settings, rates, variant=training.variant)
        self._publisher = serving.Publisher(
            ranker, score, self.encoding.example(), per_request=self.encoding.per_request
        )
        self._publisher.write(artifact, self._publisher.freeze(ranker))
        self._capture = deltas.Capture(ranker, self._publisher.manifest.tables)
        self._graph = nnx.graphdef(ranker)
        self._trainer = Trainer(ranker, settings)
        self._observed_steps, self._changed = 0, False

        self._batcher = Batcher(
            history.encoding, items, history.users, self.batch_size, start, capacities.item_memory
        )
        self._no_events = events[:0]
        self._owe_a_cycle(start)
        while self.stale_rows > 0:
            self.pool_step(start)

    def train_step(self) -> int:
        """Learns from the next batch of events, beside a turn of the pool. Returns its size."""
        rows = slice(self.steps * self.batch_size, (self.steps + 1) * self.batch_size)
        events, now = self.history.events[rows], int(self.step_times[self.steps])
        with self.stopwatch("train"):
            self._batcher.pool.advance(now)
            step = self._batcher.stack(events, 1)
            logits = np.asarray(self._trainer.train(step.batches).predictions.train_logits)
        self.train_logits[rows] = logits[0, : len(events)]
        refuse_divergence(self.train_logits[rows])
        self._finish(step, now)
        self._capture.coalesce(wait=False)  # Or the warm-up's changes would pile up.
        self.steps += 1
        self._owe_a_cycle(now)
        if self._batcher.pool.urgent:
            self.pool_step(now)
        return len(events)

    def pool_step(self, now: int) -> None:
        """Gives the pool a turn with no events; and more, until it has cached all that is new."""
        self._batcher.pool.advance(now)
        while True:
            with self.stopwatch("train"):
                step = self._batcher.stack(self._no_events, 1)
                towers = jax.tree.map(lambda x: x[0], (step.batches.items, step.batches.users))
                jax.block_until_ready(self._trainer.refresh(*towers))
            self._finish(step, now)
            self.stale_rows -= self.batch_size
            if not self._batcher.pool.urgent:
                return

    def send(self) -> None:
        """Hands the subscribers all that has changed."""
        if not self._changed:
            return
        with self.stopwatch("publish"):
            if self._observed_steps < self.steps:
                ranker = self._trainer.ranker
                self._capture.observe(ranker, self._publisher.parameters(ranker))
            cut = self._capture.cut()
        if self._capture.broken:
            raise RuntimeError(f"the replay lost track of the model: {self._capture.broken}")
        self._observed_steps, self._changed = self.steps, False
        for subscriber in self.subscribers:
            for delta in cut:
                subscriber(delta)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(ranker, ...)` as a function of the rest, on the ranker as it is when called."""
        run = jax.jit(lambda model, *rest: function(nnx.merge(self._graph, model), *rest))
        return lambda *rest: jax.device_get(run(self._trainer.state.model, *rest))

    def _owe_a_cycle(self, now: int) -> None:
        """New weights leave every row stale. Once none is, a pool step would change nothing."""
        users = self.history.users
        items = int(np.searchsorted(self.arrivals, now, side="right"))
        self.stale_rows = max(items, len(users) if users.features else 0)

    def _finish(self, step: Steps, now: int) -> None:
        self._trainer.retire(step.retired)
        self._capture.add(self._trainer.take_changes())
        keys = np.asarray(step.batches.items.ids)[step.batches.items.mask]
        self.written[self.history.items.rows_of(keys)] = now, self.steps
        self._changed = True


def _capacities(history: History, settings: Settings, training: Training) -> Capacities:
    """Where no IDs collide, a size that holds them all has no effect on any prediction.

    With the hashing trick it has, so the warm-up sets it.
    """

    def fitting(events: int) -> Capacities:
        return fit_capacities(history.counts(events), settings, bool(history.users.features))

    whole = fitting(len(history.events))
    if not training.variant.hashed:
        return whole
    return dataclasses.replace(fitting(history.warm_up), user_memory=whole.user_memory)
