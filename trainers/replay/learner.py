"""One training run of a replay: the training loop, and what it costs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.batches import Batcher, Steps
from jmemlayer.trainers.online.clocks import Clock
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
from jmemlayer.trainers.replay.stream import Stream
from jmemlayer.trainers.replay.systems import Training

_REHEARSED_STEPS = 50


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
        streaming: Whether it has a `stream` of deltas, without which it is not timed either.
    """

    def __init__(self, experiment: Experiment, training: Training, streaming: bool) -> None:
        self.experiment, log = experiment, experiment.log
        schema = log.dataset.schema
        if not training.always_on:
            encoding = dataclasses.replace(schema.encoding, always_on=())
            schema = dataclasses.replace(schema, encoding=encoding)
        if training.variant.hashed:  # Where no IDs collide, a table's size affects no prediction.
            schema = dataclasses.replace(schema, capacities=log.warm_up_capacities)
        harness = Harness(experiment.model, schema, experiment.settings, None, training.variant)
        self.harness, self.trainer = harness, Trainer(harness, live=True)
        self.stream = Stream(self.trainer) if streaming else None
        self._pooled = training.pool
        self.steps = 0  # Those with events.
        self.train_logits = np.zeros(log.events.labels.shape, np.float32)
        self.written = np.full((len(log.keys), 2), np.nan)  # When, and after how many steps.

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
            if self.stream and now >= half and meter.picks_turn():
                settle()
                self.stream.send()
                meter.start()

        def keep(predicted: Predictions) -> None:
            nonlocal trained
            count = len(predicted.found)
            self.train_logits[trained : trained + count] = predicted.train_logits
            trained += count
            on_events(count)

        with meter.noticing_compilation():
            batcher = self.batcher(Batcher, self._pooled)
            for live in (False, True):
                clock = EventClock(log.events, schedule, self.experiment.delays, pause, live)
                for steps in self.turns(clock, batcher, keep):
                    keys, earlier_steps = steps.written, self.steps - steps.with_events
                    self.written[log.keys.searchsorted(keys)] = clock.now, earlier_steps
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

        assert self.stream
        self.stream.subscribers.clear()
        self.stream.send()
        clock = EventClock(events, again, self.experiment.delays, pause, live=True)
        with meter.noticing_compilation():
            for _ in self.turns(clock, self.batcher(Unindexed, pooled=False), lambda _: None):
                pass
            self._stop_timing(meter)
        return Cost(*meter.seconds(len(wakes)), int((schedule.ends - starts)[wakes].sum()), 0)

    def batcher(self, kind: type[Batcher], pooled: bool) -> Batcher:
        """A new batcher for this model and log."""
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

    def turns(
        self, clock: Clock, batcher: Batcher, on_events: Callable[[Predictions], None]
    ) -> Iterator[Steps]:
        """Runs the training loop, and yields after each turn that took a step."""
        tally = Tally(self.harness.schema.encoding.labels)
        # With sampled negatives, a full-sized step is too slow to take for each event.
        brief = self.harness.schema.positives_only
        publish = self.stream.add if self.stream else lambda changes: None
        loop = Loop(clock, batcher, self.trainer, tally, publish, on_events, brief=brief)
        while not loop.ended:
            if steps := loop.turn():
                self.steps += steps.with_events
                yield steps

    def _stop_timing(self, meter: Meter) -> None:
        if self.stream and meter.running:
            meter.split()
            cut = self.stream.cut()
            meter.stop()
            self.stream.deliver(cut)


class Unindexed(Batcher):
    """Gives the trainer nothing to index."""

    def stack(self, *arguments: Any, **options: Any) -> Steps:
        nothing = IndexBatch.empty(Layout.of(self.schema))
        return super().stack(*arguments, **options)._replace(indexed=nothing)
