"""One training run of a replay: the training loop, its state, and the deltas that it gives."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jmemlayer import deltas, serving
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.batches import Batcher, Steps
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.index import IndexBatch, Layout
from jmemlayer.trainers.online.loop import Loop
from jmemlayer.trainers.online.metrics import Predictions, Tally
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.online.steps import Trainer
from jmemlayer.trainers.replay.clock import EventClock, Schedule
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.replay.log import ReplayLog
from jmemlayer.trainers.replay.meter import Meter
from jmemlayer.trainers.replay.outcomes import Cost
from jmemlayer.trainers.replay.systems import Training

_REHEARSED_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What all the systems of a comparison share."""

    log: ReplayLog
    model: type[Model]
    settings: Settings
    delays: Delays
    schedule: Schedule


class Learner:
    """Builds a model, and trains it as `train` and then `train --follow` would.

    Args:
        experiment: The log, the model and the schedule.
        training: How this run departs from the default one.
        folder: A new folder, for `first_artifact`.
    """

    def __init__(self, experiment: Experiment, training: Training, folder: Path) -> None:
        self.experiment, self._folder, log = experiment, folder, experiment.log
        schema = log.dataset.schema
        if not training.always_on:
            encoding = dataclasses.replace(schema.encoding, always_on=())
            schema = dataclasses.replace(schema, encoding=encoding)
        if training.variant.hashed:  # Where no IDs collide, a table's size affects no prediction.
            schema = dataclasses.replace(schema, capacities=log.warm_up_capacities)
        harness = Harness(experiment.model, schema, experiment.settings, None, training.variant)
        self.harness, self.trainer = harness, Trainer(harness, live=True)
        model, encoding = self.trainer.model, schema.encoding
        self._publisher = serving.Publisher(
            model,
            harness.published,
            encoding.example(),
            per_request=encoding.per_request,
            retrieval=harness.retrieval,
        )
        self.trainer.streamed = tuple(self._publisher.manifest.tables)
        self._capture = deltas.Capture(model, self.trainer.streamed)
        self._pooled = training.pool
        self.steps = 0  # Those with events.
        self.train_logits = np.zeros(log.events.labels.shape, np.float32)
        self.written = np.full((len(log.keys), 2), np.nan)  # When, and after how many steps.
        self.subscribers: list[Callable[[deltas.Delta], None]] = []
        self._observed_steps, self._changed = 0, False

    @functools.cached_property
    def first_artifact(self) -> Path:
        """The untrained model, published. It must be asked for before `run`."""
        self._publisher.write(self._folder, self._publisher.freeze(self.trainer.model))
        return self._folder

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(model, ...)` on the model as it is when called, without waiting for it."""
        return self.trainer.compiled(function, wait=False)

    def run(
        self,
        before: Callable[[int], None],
        settle: Callable[[], None],
        on_events: Callable[[int], None],
    ) -> Cost:
        """Trains to the end of the log, and returns what its second half cost.

        Args:
            before: Is told of each time at which the trainer will step.
            settle: Waits for any work that `before` has left running, so that a step can be timed.
            on_events: Is told how many events each step has trained on.
        """
        log, schedule, rows = self.experiment.log, self.experiment.schedule, 0
        half, trained = int(log.events.time[log.warm_up]), 0
        meter = Meter(expected=int((schedule.times >= half).sum()))

        def pause(now: int) -> None:
            self._stop_timing(meter)
            before(now)
            if now >= half and meter.picks_turn():
                settle()
                self.send()
                meter.start()

        def keep(predicted: Predictions) -> None:
            nonlocal trained
            count = len(predicted.found)
            self.train_logits[trained : trained + count] = predicted.train_logits
            trained += count
            on_events(count)

        with meter.noticing_compilation():
            batcher = self._batcher(Batcher, self._pooled)
            for live in (False, True):
                clock = EventClock(log.events, schedule, self.experiment.delays, pause, live)
                for steps in self._turns(clock, batcher, keep):
                    keys = steps.written
                    self.written[log.keys.searchsorted(keys)] = (
                        clock.now,
                        self.steps - steps.with_events,
                    )
                    rows += len(keys) * (clock.now >= half)
            self._stop_timing(meter)
        return Cost(*meter.seconds(), rows, 0)

    @functools.cached_property
    def cost_without_cache(self) -> Cost:
        """What the second half would cost a trainer that has no pool and keeps no index.

        It is timed by training again on a sample of those steps, so ask only after `run`.
        """
        log, schedule = self.experiment.log, self.experiment.schedule
        starts = np.append(0, schedule.ends[:-1])
        wakes = np.flatnonzero(
            (schedule.times >= log.events.time[log.warm_up]) & (schedule.ends > starts)
        )
        sample = wakes[:: -(-len(wakes) // _REHEARSED_STEPS)]
        events = Events.joined([log.events[starts[i] : schedule.ends[i]] for i in sample])
        ends = (schedule.ends - starts)[sample].cumsum()
        again = Schedule(schedule.start, schedule.times[sample], ends, offline=0)
        meter = Meter(expected=len(sample))

        def pause(now: int) -> None:
            self._stop_timing(meter)
            meter.start()

        self.subscribers.clear()
        self.send()
        clock = EventClock(events, again, self.experiment.delays, pause, live=True)
        with meter.noticing_compilation():
            for _ in self._turns(clock, self._batcher(_Unindexed, pooled=False), lambda _: None):
                pass
            self._stop_timing(meter)
        return Cost(*meter.seconds(len(wakes)), int((schedule.ends - starts)[wakes].sum()), 0)

    def send(self) -> None:
        """Hands the subscribers all that has changed."""
        self._deliver(self._cut())

    def _batcher(self, kind: type[Batcher], pooled: bool) -> Batcher:
        log, settings = self.experiment.log, self.experiment.settings
        items, start = log.dataset.items, self.experiment.schedule.start
        return kind(
            self.harness.schema,
            items,
            log.dataset.users,
            settings.batch_size,
            start,
            growing=len(items) > 0,  # Or the size of a turn would tell how many items are to come.
            pooled=pooled,
            settings=settings,
        )

    def _turns(
        self, clock: EventClock, batcher: Batcher, on_events: Callable[[Predictions], None]
    ) -> Iterator[Steps]:
        tally = Tally(self.harness.schema.encoding.labels)
        # With sampled negatives, a full-sized step is too slow to take for each event.
        brief = self.harness.schema.positives_only
        loop = Loop(clock, batcher, self.trainer, tally, self._capture.add, on_events, brief=brief)
        while not loop.ended:
            if steps := loop.turn():
                self.steps, self._changed = self.steps + steps.with_events, True
                yield steps

    def _stop_timing(self, meter: Meter) -> None:
        if meter.running:
            meter.split()
            cut = self._cut()
            meter.stop()
            self._deliver(cut)

    def _cut(self) -> list[deltas.Delta]:
        if not self._changed:
            return []
        if self._observed_steps < self.steps:
            model = self.trainer.model
            self._capture.observe(model, self._publisher.parameters(model))
        cut = self._capture.cut()
        if self._capture.broken:
            raise RuntimeError(f"the replay lost track of the model: {self._capture.broken}")
        self._observed_steps, self._changed = self.steps, False
        return cut

    def _deliver(self, cut: Sequence[deltas.Delta]) -> None:
        for subscriber in self.subscribers:
            for delta in cut:
                subscriber(delta)


class _Unindexed(Batcher):
    """Gives the trainer nothing to index."""

    def stack(self, *arguments: Any, **options: Any) -> Steps:
        nothing = IndexBatch.empty(Layout.of(self.schema))
        return super().stack(*arguments, **options)._replace(indexed=nothing)
