"""What `train` does between the loop's turns: it streams, grows tables, reports and saves."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jmemlayer import serving
from jmemlayer.jax_internals import trace_cache
from jmemlayer.storage import paths, processes
from jmemlayer.trainers.config import Data
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online import checkpoints, growth, transfer
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.clocks import LogClock
from jmemlayer.trainers.online.following import WallClock
from jmemlayer.trainers.online.gating import SampleScorer
from jmemlayer.trainers.online.judge import Judge
from jmemlayer.trainers.online.loop import Loop
from jmemlayer.trainers.online.metrics import Tally
from jmemlayer.trainers.online.monitor import Monitor
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.online.state import prefixed
from jmemlayer.trainers.online.steps import Trainer

# A finite log is read flat out, and then rewrites the same rows many times between deltas.
_FINITE_LOG_PACING = {"interval": 0.4, "parameter_interval": 0.4}
_METRICS_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_CHECKPOINT_REST = 10  # Checkpoints are this many times their duration apart, at least.

_LOG = logging.getLogger("jmemlayer")


class Run:
    """A loop at work in a run's folder. Every process makes the same calls.

    With no `judge`, there is no gate.
    """

    def __init__(
        self,
        data: Data,
        folder: RunFolder,
        stream: str | Path | None,
        clock: LogClock | WallClock,
        batcher: Batcher,
        trainer: Trainer,
        tally: Tally,
        judge: Judge | None,
        on_events: Callable[[int], None],
    ) -> None:
        self._data, self._folder, self._stream = data, folder, stream
        self._clock, self._judge = clock, judge
        self._streamer: serving.Streamer | None = None
        self.loop = Loop(
            clock,
            batcher,
            trainer,
            tally,
            self._publish,
            lambda predictions: on_events(len(predictions.found)),
            judge.add if judge else None,
        )
        self._monitor = (
            Monitor(self.loop, folder.curves, self._held_back) if processes.is_first() else None
        )
        self._saver = ThreadPoolExecutor(1, "jmemlayer-checkpoint")
        self._saving: Future[None] | None = None
        self._interval = trainer.harness.settings.checkpoint_interval
        self._save_at = time.monotonic() + self._interval
        # When a live run met its first event. It then saves at doubling intervals, so that a crash
        # never takes predictors back by much more than half of what the model has learned.
        self._first_event_at = None if clock.live and not tally.scorecard.events else -math.inf

    def start(self, resumed: bool) -> None:
        """Writes the first snapshot, so that predictors can follow."""
        if self._clock.live and not resumed:  # They must not start with an empty cache.
            self.loop.cache_everything()
        self._start_streaming()

    def train(self, stopping: Callable[[], bool]) -> bool:
        """Trains until the events end, and returns True; or until `stopping`."""
        loop, unsaved, report_at = self.loop, False, 0.0
        while not loop.ended:
            rejected = self._clock.rejected  # Only a checkpoint lets the journal drop bad records.
            unsaved |= loop.turn() is not None or self._clock.rejected != rejected
            if self._monitor:
                self._monitor.look()
                if self._clock.live and time.monotonic() >= report_at:
                    self._folder.write_metrics(self.metrics(finished=False))
                    report_at = time.monotonic() + _METRICS_SECONDS
            if isinstance(self._clock, WallClock):  # A finite log was known whole from the start.
                self._adapt(self._clock.revise(), stopping)
            if self._first_event_at is None and loop.tally.scorecard.events:
                self._first_event_at = self._save_at = time.monotonic()
            idle = self._saving is None or self._saving.done()
            due = unsaved and idle and time.monotonic() >= self._save_at
            stop, due = processes.anywhere(stopping(), due)
            if stop:
                return False
            if due:
                self._save_and_go_on()
                unsaved = False
        return True

    def end(self, finished: bool) -> None:
        """Saves and publishes the last state."""
        assert self._streamer
        if finished:
            self.loop.cache_everything()
        self._saver.shutdown()
        self._checkpoint(copy=False)()
        self._streamer.close(self._trainer.state.model)
        if finished or self._clock.live:
            processes.from_first(lambda: self._folder.write_metrics(self.metrics(finished)))

    def metrics(self, finished: bool) -> dict[str, Any]:
        figures = self.loop.tally.to_json(has_pool=self._data.items is not None)
        figures |= {"finished": finished, "rejected_records": self._clock.rejected}
        if judge := self._judge:
            figures["gate"] = {
                "state": "closed" if judge.objection else "open",
                "reason": judge.objection,
                "events_held_back": judge.events_held_back,
                "closures": judge.closures,
            }
        return figures | (
            {"recent": self._monitor.recent()} if self._monitor and self._clock.live else {}
        )

    def streaming_errors(self) -> tuple[int, str | None]:
        """How many there were, and the last."""
        assert self._streamer
        return (stats := self._streamer.stats()).errors, stats.last_error

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._saver.shutdown)
            if self._streamer:
                stack.callback(self._streamer.abort)
            if self._monitor:
                stack.callback(self._monitor.close)

    @property
    def _trainer(self) -> Trainer:
        return self.loop.trainer

    def _start_streaming(self) -> None:
        trainer, encoding = self._trainer, self._trainer.harness.schema.encoding
        pacing: dict[str, Any] = {} if self._clock.live else _FINITE_LOG_PACING
        judge, scorer = self._judge, SampleScorer(trainer, self.loop.batcher)
        self._streamer = serving.Streamer(
            self._folder.root,
            trainer.model,
            trace_cache.Identified(trainer.harness.published, trainer.harness.identity),
            encoding.example(),
            per_request=encoding.per_request,
            encoding=encoding,
            retrieval=trainer.harness.retrieval,
            stream=self._stream,
            keep=trainer.harness.settings.keep,
            check=(lambda _: judge.verdict(scorer)) if judge else None,
            metrics=self._snapshot_metrics,
            **pacing,
        )
        trainer.streamed = self._streamer.tables
        if self._clock.live:  # Nothing that arrives should wait for the compiler.
            self.loop.compile(retiring=bool(self._data.retire_time))
            if judge:
                scorer.compile()

    def _held_back(self) -> int:
        return self._judge.events_held_back if self._judge else 0

    def _snapshot_metrics(self) -> dict[str, Any]:
        events = self.loop.tally.scorecard.events
        if held_back := self._held_back():  # The snapshot is then of the last model that passed.
            return {"events": max(0, events - held_back)}
        steps = int(self._trainer.step)  # With those of any run that this one went on from.
        return self.loop.tally.window.to_json() | {"events": events, "steps": steps}

    def _publish(self, changes: list[Any]) -> None:
        if self._streamer:
            self._streamer.update(lambda: self._trainer.state.model, changes, busy=self.loop.behind)

    def _adapt(self, schema: Schema | None, stopping: Callable[[], bool]) -> None:
        """Grows the tables that need it, and rebuilds the model if there is a new `schema`.

        Predictors keep what they have until the next snapshot is there.
        """
        capacities = growth.larger_capacities(self._trainer, self.loop.tally.sizes)
        if not (capacities or schema):
            return
        assert self._streamer
        self._streamer.flush(self._trainer.state.model, timeout=1)
        self._streamer.abort()
        self._streamer = None
        self._trainer.resize(capacities)
        for path in capacities:
            _LOG.info("The table %s grew to %s rows.", path, f"{self._trainer.capacities[path]:,}")
        if schema:
            settings, origin = self._trainer.harness.settings, transfer.origin_of(self._trainer)
            schema = schema.with_capacities(settings.capacity, settings.embedding_capacity)
            self.loop.trainer = Trainer(self._trainer.harness.with_schema(schema), live=True)
            self.loop.batcher.schema = self._trainer.harness.schema
            for note in transfer.hand_down(self._trainer, origin):
                _LOG.warning("%s", note)
            self.loop.refresh_soon()
        while not self._streamer:
            try:
                self._start_streaming()
            except paths.StoreError as error:
                if stopping() or jax.process_count() > 1:
                    raise
                _LOG.error("Training waits until a snapshot can be written: %s", error)
                time.sleep(_RETRY_SECONDS)

    def _checkpoint(self, copy: bool) -> Callable[[], None]:
        self.loop.settle()
        progress = (
            prefixed("supply", self._clock.get_state())
            | prefixed("batcher", self.loop.batcher.get_state())
            | prefixed("tally", self.loop.tally.get_state())
            | prefixed("gate", self._judge.get_state() if self._judge else {})
        )
        label = {
            "events": self.loop.tally.scorecard.events,
            "gate": "closed" if self._judge and self._judge.objection else "open",
        }
        return checkpoints.prepare(self._folder, self._trainer, progress, label, copy)

    def _save_and_go_on(self) -> None:
        """In the background, unless there is no room for a copy or other processes take part."""
        started, alone = time.monotonic(), jax.process_count() == 1
        background = alone and growth.share_of_memory(self._trainer) <= growth.MEMORY_SHARE
        self.loop.settle()

        def attempt(part: Callable[[], Any]) -> Any:
            try:
                return part()
            except Exception as error:  # Such as a full disk, which may have room next time.
                if not alone:
                    raise
                _LOG.error("A checkpoint was not saved: %s", error)

        write = attempt(lambda: self._checkpoint(copy=background))

        def save() -> None:
            if write:
                attempt(write)
            now = time.monotonic()
            wait = min(self._interval, now - (self._first_event_at or -math.inf))
            self._save_at = now + max(wait, _CHECKPOINT_REST * (now - started))

        if background:
            self._saving = self._saver.submit(save)
        else:
            save()
