"""The one training loop. Finite, followed and replayed logs differ only in its clock."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.online.activity import Role
from jmemlayer.trainers.online.batches import BRIEF_EVENTS, BRIEF_TURN, Batcher, Steps, sweep
from jmemlayer.trainers.online.clocks import EVENTS_PER_CALL, Backlog, Clock
from jmemlayer.trainers.online.metrics import Predictions, Tally, refuse_divergence
from jmemlayer.trainers.online.remembering import Written
from jmemlayer.trainers.online.steps import StepOutput, Trainer
from jmemlayer.trainers.online.track_record import Circumstances

_SWEEP_ROWS = 4096
_LAP_TIMEOUTS = 300  # A live pool goes round in this many timeouts, however few events come,
_MOST_POOL_STEPS = 16  # as far as this many steps in a turn allow. More would hold up the events.


class Loop:
    """Turns what a clock gives into training steps, each beside its turn of the pool.

    Args:
        clock: Gives the events and the items.
        batcher, trainer, tally: They may have been restored from a checkpoint.
        publish: Takes the changes of the steps that have ended.
        on_events: Takes what was predicted for the events of those steps, in order.
        witness: Takes the same, a turn at a time, with the events, before they are published.
        brief: Gives a live step with only a few events a small shape, and a small turn of the
            pool. That suits a replay, in which steps come as fast as they can be run.
    """

    def __init__(
        self,
        clock: Clock,
        batcher: Batcher,
        trainer: Trainer,
        tally: Tally,
        publish: Callable[[list[Any]], None],
        on_events: Callable[[Predictions], None],
        witness: Callable[[Events, Predictions, Circumstances], None] | None = None,
        brief: bool = False,
    ) -> None:
        self.clock, self.batcher, self.trainer, self.tally = clock, batcher, trainer, tally
        self._publish, self._on_events = publish, on_events
        self._witness = witness
        self._under_way = collections.deque[tuple[Events, Circumstances]]()
        trainer.brief = brief
        self.ended = clock.ended
        self.lag: float | None = None  # On a live clock: how many seconds old the last events were.
        self.behind = not clock.live  # Whether events are waiting for the loop.
        self._owed = 0.0  # The steps by which the pool is behind its lap.
        self._running: list[StepOutput] = []
        # The steps until the pools have been round once: since the start, and since the last event.
        self._unwritten = self._stale = batcher.steps_per_lap()

    def turn(self) -> Steps | None:
        """Takes the next arrivals, and starts the steps that they call for, if any."""
        steps = self._next_steps()  # Meanwhile, the device runs the last ones.
        ready = steps and self._with_records(steps)
        outputs = None if self.clock.live else self._wait()  # A live run waits below instead.
        if ready:
            self._start(*ready)
        self._count(outputs)
        # A step with neither events nor pool rows would change nothing, so it is only counted.
        self.tally.add_steps(*((steps.pool_rows, steps.with_events) if steps else (np.zeros(1), 0)))
        if self.clock.live or self.ended:
            self.settle()  # The next turn may wait, and predictors must not.
        return steps

    def compile(self, retiring: bool) -> None:
        """Compiles every call of a live turn, by making it with nothing but padding."""
        self._start(*self._with_records(self.batcher.dummy()), padding=True)
        if retiring:
            self.trainer.retire(np.zeros(0, np.int64))
        self._running = []

    def settle(self) -> None:
        """Waits for the steps under way, then publishes and counts them."""
        self._count(self._wait())

    def cache_everything(self) -> None:
        """Writes the whole catalogues, with the towers as they are."""
        items, now = self.batcher.items, self.clock.now
        if len(retired := self.batcher.retired_by(now)):
            self.trainer.retire(retired)
        # A finite log's artifact is for the time after it, so it has the items yet to arrive.
        wanted = (items.retirement > now) & ((items.arrival <= now) | (not self.clock.live))
        self._cache("item", items, np.flatnonzero(wanted), now if self.clock.live else NEVER)
        if self.batcher.schema.user_features:
            self._cache("user", self.batcher.users, np.arange(len(self.batcher.users)), NEVER)
        self._unwritten = 0
        self.settle()

    def refresh_soon(self) -> None:
        """Has the pools go round once more, since every cached row is out of date."""
        self._stale = self.batcher.steps_per_lap()

    def _cache(self, role: Role, catalogue: Catalogue, rows: np.ndarray, at: int) -> None:
        for batch in sweep(catalogue, rows, _SWEEP_ROWS, at):
            self._add_lost(np.asarray(self.trainer.refresh(role, batch)))
            if role == "item":
                happenings, indexed = self.batcher.after_sweep(batch, at)
                self.trainer.remember(happenings.apply(self.trainer.recall)[1])
                self.trainer.index(indexed, self.clock.now)
            self.settle()

    def _with_records(self, steps: Steps) -> tuple[Steps, dict[Role, Written]]:
        """The steps with the activity that their events saw, and the records that have changed."""
        seen, written = steps.happenings.apply(self.trainer.recall, self.clock.timeout)
        batches, circumstances = steps.completed(seen)
        if len(steps.scored):
            self._under_way.append((steps.scored, circumstances))
        return steps._replace(batches=batches), written

    def _start(self, steps: Steps, written: dict[Role, Written], padding: bool = False) -> None:
        trainer, size, batches = self.trainer, self.clock.steps_per_call, steps.batches
        # The records go first, so that the next turn can recall them while these steps run.
        if padding or any(len(each.ids) for each in written.values()):
            trainer.remember(written)
        for start in range(0, len(batches.mask), size):
            whole = size == len(batches.mask)
            part = batches if whole else jax.tree.map(lambda x, i=start: x[i : i + size], batches)
            self._running.append(trainer.train(part))
        if padding or len(steps.indexed.ids):
            trainer.index(steps.indexed, self.clock.now)
        if len(steps.retired):
            trainer.retire(steps.retired)

    def _next_steps(self) -> Steps | None:
        clock, batcher, pool = self.clock, self.batcher, self.batcher.pool
        urgent, before = pool.urgent or self._unwritten > 0, clock.now
        events, items = clock.take(Backlog.URGENT if urgent else Backlog(self._stale > 0))
        if not clock.live:
            self.ended = clock.ended
            return batcher.stack(events, clock.steps_per_call)
        self.behind = len(events) > max(EVENTS_PER_CALL // 2, batcher.batch_size)
        rows = batcher.advance(clock.now, items)
        # The items get one more turn after the events end, for as long as they bring news.
        self.ended = bool(clock.ended and not (len(events) or len(rows) or urgent))
        if not (len(events) or pool.urgent or self._stale > 0):
            return None
        if len(events):
            self.lag = (clock.now - float(np.median(events.time))) / 1e6
        # An event that is dated in the future would make all that follow it look simultaneous.
        events = dataclasses.replace(events, time=np.minimum(events.time, clock.now))
        few = len(events) <= BRIEF_EVENTS and pool.waiting <= BRIEF_TURN // 2
        if self.trainer.brief and few and self._unwritten <= 0:
            self._stale = batcher.steps_per_lap() if len(events) else self._stale - 1
            return batcher.stack(events, 1, live=True, brief=True)
        waited = min(clock.now - before, clock.timeout) / (_LAP_TIMEOUTS * clock.timeout)
        owed = min(self._owed + waited * batcher.steps_per_lap(), _MOST_POOL_STEPS)
        count = max(1, -(-len(events) // batcher.batch_size), int(owed))
        self._owed, self._unwritten = max(owed - count, -_MOST_POOL_STEPS), self._unwritten - count
        self._stale = batcher.steps_per_lap() if len(events) else self._stale - count
        return batcher.stack(events, count, pooled=count, live=True)

    def _wait(self) -> _Finished | None:
        """Predictors get nothing from a step that diverged."""
        outputs, self._running = jax.device_get(self._running), []
        finished = None
        if outputs:
            labels, *predicted = map(np.concatenate, zip(*map(_of_events, outputs), strict=True))
            predictions = Predictions(*predicted)
            refuse_divergence(predictions.train_logits)
            if len(labels):
                events, circumstances = self._under_way.popleft()
                predictions = predictions.less(circumstances.offsets)
                if self._witness:
                    self._witness(events, predictions, circumstances)
            finished = _Finished(labels, predictions, outputs)
        self._publish(self.trainer.take_changes())
        return finished

    def _add_lost(self, lost: Any) -> None:
        self.tally.lost.update(dict(zip(self.trainer.capacities, lost.tolist(), strict=True)))

    def _count(self, finished: _Finished | None) -> None:
        if finished:
            labels, predictions, outputs = finished
            self.tally.scorecard.add(labels, predictions)
            self.tally.window.add(labels, predictions)
            self._add_lost(sum(output.lost.sum(axis=0) for output in outputs))
            sizes = outputs[-1].sizes[-1].tolist()
            self.tally.sizes = dict(zip(self.trainer.capacities, sizes, strict=True))
            self._on_events(predictions)


class _Finished(NamedTuple):
    """The steps of a turn, and their events without the padding."""

    labels: np.ndarray
    predictions: Predictions
    outputs: list[StepOutput]


def _of_events(output: StepOutput) -> list[np.ndarray]:
    return [array[output.mask] for array in (output.labels, *output.predictions)]
