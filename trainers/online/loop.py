"""The one training loop. Finite, followed and replayed logs differ only in its clock."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.batches import Batcher, Steps, sweep
from jmemlayer.trainers.online.clocks import EVENTS_PER_CALL, Backlog, Clock
from jmemlayer.trainers.online.harness import Role
from jmemlayer.trainers.online.metrics import Predictions, Tally, refuse_divergence
from jmemlayer.trainers.online.steps import StepOutput, Trainer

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
    """

    def __init__(
        self,
        clock: Clock,
        batcher: Batcher,
        trainer: Trainer,
        tally: Tally,
        publish: Callable[[list[Any]], None],
        on_events: Callable[[Predictions], None],
        witness: Callable[[Events, Predictions], None] | None = None,
    ) -> None:
        self.clock, self.batcher, self.trainer, self.tally = clock, batcher, trainer, tally
        self._publish, self._on_events = publish, on_events
        self._witness, self._unwitnessed = witness, collections.deque[Events]()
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
        outputs = [] if self.clock.live else self._wait()  # A live turn ends by settling.
        if steps:
            size = self.clock.steps_per_call
            for start in range(0, len(steps.batches.mask), size):
                part = jax.tree.map(lambda x, start=start: x[start : start + size], steps.batches)
                self._running.append(self.trainer.train(part))
            self.trainer.index(steps.indexed)
            self.trainer.retire(steps.retired)
        self._count(outputs)
        self.tally.add_steps(steps)
        if self.clock.live or self.ended:
            self.settle()  # The next turn may wait, and predictors must not.
        return steps

    def settle(self) -> None:
        """Waits for the steps under way, then publishes and counts them."""
        self._count(self._wait())

    def cache_everything(self) -> None:
        """Writes the whole catalogues, with the towers as they are."""
        items, now = self.batcher.items, self.clock.now
        self.trainer.retire(self.batcher.retired_by(now))
        # A finite log's artifact is for the time after it, so it has the items yet to arrive.
        wanted = (items.retirement > now) & ((items.arrival <= now) | (not self.clock.live))
        self._cache("item", items, np.flatnonzero(wanted))
        if self.batcher.schema.user_features:
            self._cache("user", self.batcher.users, np.arange(len(self.batcher.users)))
        self._unwritten = 0
        self.settle()

    def refresh_soon(self) -> None:
        """Has the pools go round once more, since every cached row is out of date."""
        self._stale = self.batcher.steps_per_lap()

    def _cache(self, role: Role, catalogue: Catalogue, rows: np.ndarray) -> None:
        for batch in sweep(catalogue, rows, _SWEEP_ROWS):
            self.tally.add_lost(self.trainer.refresh(role, batch))
            if role == "item":
                self.trainer.index(self.batcher.to_index(batch))
            self.settle()

    def _next_steps(self) -> Steps | None:
        clock, batcher, pool = self.clock, self.batcher, self.batcher.pool
        urgent, before = pool.urgent or self._unwritten > 0, clock.now
        events, items = clock.take(Backlog.URGENT if urgent else Backlog(self._stale > 0))
        if self._witness and len(events):
            self._unwitnessed.append(events)
        if not clock.live:
            self.ended = clock.ended
            return batcher.stack(events, clock.steps_per_call)
        self.behind = len(events) > max(EVENTS_PER_CALL // 2, batcher.batch_size)
        pool.advance(clock.now)
        rows = batcher.items.update(items)
        pool.schedule(rows, batcher.items.arrival[rows], batcher.items.retirement[rows])
        # The items get one more turn after the events end, for as long as they bring news.
        self.ended = bool(clock.ended and not (len(events) or len(rows) or urgent))
        if not (len(events) or pool.urgent or self._stale > 0):
            return None
        if len(events):
            self.lag = (clock.now - float(np.median(events.time))) / 1e6
        waited = min(clock.now - before, clock.timeout) / (_LAP_TIMEOUTS * clock.timeout)
        owed = min(self._owed + waited * batcher.steps_per_lap(), _MOST_POOL_STEPS)
        count = max(1, -(-len(events) // batcher.batch_size), int(owed))
        self._owed, self._unwritten = max(owed - count, -_MOST_POOL_STEPS), self._unwritten - count
        self._stale = batcher.steps_per_lap() if len(events) else self._stale - count
        events = dataclasses.replace(events, time=np.full(len(events), clock.now))
        return batcher.stack(events, count, pooled=count)

    def _wait(self) -> list[StepOutput]:
        """Predictors get nothing from a step that diverged."""
        outputs, self._running = jax.device_get(self._running), []
        for output in outputs:
            refuse_divergence(output.predictions.train_logits[output.mask])
        if self._witness and any(output.mask.any() for output in outputs):
            predicted = zip(*map(_of_events, outputs), strict=True)
            self._witness(self._unwitnessed.popleft(), Predictions(*map(np.concatenate, predicted)))
        self._publish(self.trainer.take_changes())
        return outputs

    def _count(self, outputs: list[StepOutput]) -> None:
        for output in outputs:
            predictions = _of_events(output)
            self.tally.scorecard.add(output.labels[output.mask], predictions)
            self.tally.window.add(output.labels[output.mask], predictions)
            self.tally.add_lost(output.lost)
            self.tally.sizes = {path: int(sizes[-1]) for path, sizes in output.sizes.items()}
            self._on_events(predictions)


def _of_events(output: StepOutput) -> Predictions:
    """Without the padding."""
    return Predictions(*(array[output.mask] for array in output.predictions))
