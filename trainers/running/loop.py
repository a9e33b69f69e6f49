"""The training loop, which is the same for finite logs, followed logs and Python sources."""

import collections
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jmemlayer import serving
from jmemlayer.storage import processes
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.metrics import Scorecard, refuse_divergence
from jmemlayer.trainers.model.batches import Steps, sweep
from jmemlayer.trainers.model.steps import StepOutput, Trainer
from jmemlayer.trainers.running import checkpoints
from jmemlayer.trainers.running.run_folder import RunFolder
from jmemlayer.trainers.running.state import prefixed
from jmemlayer.trainers.running.supply import Supply

_SWEEP_ROWS = 4096
_METRICS_SECONDS = 2.0
_CHECKPOINT_REST = 10  # Checkpoints are this many times their duration apart, at least.


@dataclasses.dataclass
class Tally:
    """All that a run has counted so far."""

    scorecard: Scorecard
    steps: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    lost: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add_steps(self, steps: Steps | None) -> None:
        """A step of two dummy batches would change nothing, so it is counted and never run."""
        pool_rows = steps.pool_rows if steps else np.zeros(1)
        self.steps.update(
            all=len(pool_rows),
            dummy=int(not (steps and steps.events)),
            pool_dummy=int((pool_rows == 0).sum()),
        )

    def add_lost(self, lost: Mapping[str, Any]) -> None:
        self.lost.update({table: int(np.asarray(count).sum()) for table, count in lost.items()})

    def get_state(self) -> Arrays:
        return self.scorecard.get_state() | {
            "counts": np.array(json.dumps([self.steps, self.lost]))
        }

    def set_state(self, state: Arrays) -> None:
        self.scorecard.set_state(state)
        self.steps, self.lost = map(collections.Counter, json.loads(str(state["counts"])))


@dataclasses.dataclass
class Loop:
    supply: Supply
    trainer: Trainer
    streamer: serving.Streamer
    tally: Tally
    folder: RunFolder
    checkpoint_interval: float
    has_pool: bool
    on_events: Callable[[int], None]
    _running: list[StepOutput] = dataclasses.field(default_factory=list)

    def run(self, stopping: Callable[[], bool]) -> bool:
        """Trains until the supply ends, and returns True; or until `stopping`, and saves."""
        save_at, report_at = time.monotonic() + self.checkpoint_interval, 0.0
        unsaved = False
        while not self.supply.ended:
            steps = self.supply.take()  # Meanwhile, the device runs the last ones.
            outputs = self._wait()
            if steps:
                self._launch(steps)
                unsaved = True
            self._count(outputs)
            self.tally.add_steps(steps)
            if self.supply.total is None:
                self._settle()  # The next take may wait, and predictors must not.
                if processes.is_first() and time.monotonic() >= report_at:
                    self.folder.write_metrics(self.metrics(finished=False))
                    report_at = time.monotonic() + _METRICS_SECONDS
            stop, due = processes.anywhere(stopping(), unsaved and time.monotonic() >= save_at)
            if stop or due:
                self._settle()
                started = time.monotonic()
                self._save()
                now, unsaved = time.monotonic(), False
                save_at = now + max(self.checkpoint_interval, _CHECKPOINT_REST * (now - started))
            if stop:
                return False
        self._settle()
        return True

    def cache_everything(self) -> None:
        """Writes the catalogues once more, with the final towers."""
        items, users, now = self.supply.items, self.supply.users, self.supply.batcher.pool.now
        wanted = items.retirement > now
        if self.supply.total is None:  # Its clock is the real one, so the rest are yet to come.
            wanted &= items.arrival <= now
        for batch in sweep(items, _SWEEP_ROWS, np.flatnonzero(wanted)):
            self.tally.add_lost(self.trainer.refresh(batch, None))
            self._publish()
        for batch in sweep(users, _SWEEP_ROWS) if users.features else ():
            self.tally.add_lost(self.trainer.refresh(None, batch))
            self._publish()

    def metrics(self, finished: bool) -> dict[str, Any]:
        steps = self.tally.steps
        return self.tally.scorecard.to_json() | {
            "finished": finished,
            "steps": steps["all"],
            "dummy_rate": steps["dummy"] / max(steps["all"], 1),
            "pool_dummy_rate": steps["pool_dummy"] / max(steps["all"], 1)
            if self.has_pool
            else None,
            "rejected_records": self.supply.rejected,
        }

    def _launch(self, steps: Steps) -> None:
        for batches in _divided(steps.batches, self.supply.dispatch_steps):
            self._running.append(self.trainer.train(batches))
        self.trainer.retire(steps.retired)

    def _settle(self) -> None:
        self._count(self._wait())

    def _wait(self) -> list[StepOutput]:
        """For the steps under way. Predictors get nothing from one that diverged."""
        outputs, self._running = jax.device_get(self._running), []
        for output in outputs:
            refuse_divergence(output.predictions.train_logits[output.mask])
        self._publish()
        return outputs

    def _count(self, outputs: list[StepOutput]) -> None:
        for output in outputs:
            predictions = jax.tree.map(lambda x, mask=output.mask: x[mask], output.predictions)
            self.tally.scorecard.add(output.labels[output.mask], predictions)
            self.tally.add_lost(output.lost)
            self.on_events(len(predictions.found))

    def _publish(self) -> None:
        self.streamer.update(lambda: self.trainer.state.model, self.trainer.take_changes())

    def _save(self) -> None:
        progress = (
            prefixed("supply", self.supply.get_state())
            | prefixed("batcher", self.supply.batcher.get_state())
            | prefixed("tally", self.tally.get_state())
        )
        checkpoints.save(self.folder, self.trainer, self.supply.template, progress)


def _divided(batches: Any, size: int) -> Iterator[Any]:
    for start in range(0, len(batches.mask), size):
        yield jax.tree.map(lambda x, start=start: x[start : start + size], batches)
