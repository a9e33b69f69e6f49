"""One training run of a replay: the training loop, and the deltas that it gives."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jmemlayer import deltas, serving
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.loop import Loop
from jmemlayer.trainers.online.metrics import Predictions, Tally
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.online.steps import Trainer
from jmemlayer.trainers.replay.clock import EventClock, Schedule
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.replay.log import ReplayLog
from jmemlayer.trainers.replay.systems import Training


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What all the systems of a comparison share."""

    log: ReplayLog
    model: type[Model]
    settings: Settings
    delays: Delays
    schedule: Schedule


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
    """Publishes a new model at `artifact`, and then trains it as `train --follow` would."""

    def __init__(self, experiment: Experiment, training: Training, artifact: Path) -> None:
        self.experiment, self.artifact, log = experiment, artifact, experiment.log
        schema, items = log.dataset.schema, log.dataset.items
        if not training.always_on:
            encoding = dataclasses.replace(schema.encoding, always_on=())
            schema = dataclasses.replace(schema, encoding=encoding)
        if training.variant.hashed:  # Where no IDs collide, a table's size affects no prediction.
            schema = dataclasses.replace(schema, capacities=log.warm_up_capacities)
        # The other systems share this run, and theirs would never round a row while training.
        variant = dataclasses.replace(training.variant, int8=False)
        self.harness = Harness(experiment.model, schema, experiment.settings, None, variant)
        self.trainer, encoding = Trainer(self.harness, live=True), schema.encoding
        model = self.trainer.model
        self._publisher = serving.Publisher(
            model, self.harness.published, encoding.example(), per_request=encoding.per_request
        )
        self._publisher.write(artifact, self._publisher.freeze(model))
        self.trainer.streamed = tuple(self._publisher.manifest.tables)
        self._capture = deltas.Capture(model, self.trainer.streamed)
        self._batcher = Batcher(
            self.harness.schema,
            items,
            log.dataset.users,
            experiment.settings.batch_size,
            experiment.schedule.start,
            growing=len(items) > 0,  # Or the size of a turn would tell how many items are to come.
            pooled=training.pool,
        )
        self.steps = 0  # Those with events.
        self.train_logits = np.zeros(log.events.labels.shape, np.float32)
        self.written = np.full((len(log.keys), 2), np.nan)  # When, and after how many steps.
        self.stopwatch = Stopwatch()
        self.subscribers: list[Callable[[deltas.Delta], None]] = []
        self._observed_steps, self._changed = 0, False

    def run(self, before: Callable[[int], None], on_events: Callable[[int], None]) -> None:
        """Trains to the end of the log. `before` is told of each time at which it will step."""
        log, seconds = self.experiment.log, self.stopwatch.seconds
        resumed = time.perf_counter()

        def pause(now: int) -> None:
            nonlocal resumed
            seconds["train"] += time.perf_counter() - resumed
            before(now)
            resumed = time.perf_counter()

        def keep(predicted: Predictions) -> None:
            count = len(predicted.found)
            self.train_logits[clock.taken - count : clock.taken] = predicted.train_logits
            on_events(count)

        clock = EventClock(log, self.experiment.schedule, self.experiment.delays, pause)
        tally = Tally(self.harness.schema.encoding.labels)
        loop = Loop(clock, self._batcher, self.trainer, tally, self._capture.add, keep)
        while not loop.ended:
            if steps := loop.turn():
                keys = np.asarray(steps.batches.items.ids)[steps.batches.items.mask]
                self.written[np.searchsorted(log.keys, keys)] = clock.now, self.steps
                self.steps, self._changed = self.steps + steps.with_events, True

    def send(self) -> None:
        """Hands the subscribers all that has changed."""
        if not self._changed:
            return
        with self.stopwatch("publish"):
            if self._observed_steps < self.steps:
                model = self.trainer.model
                self._capture.observe(model, self._publisher.parameters(model))
            cut = self._capture.cut()
        if self._capture.broken:
            raise RuntimeError(f"the replay lost track of the model: {self._capture.broken}")
        self._observed_steps, self._changed = self.steps, False
        for subscriber in self.subscribers:
            for delta in cut:
                subscriber(delta)
