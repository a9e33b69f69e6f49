"""Sends a model that is being trained to predictors, as frequent deltas and rare snapshots."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from flax import nnx

from jmemlayer.deltas import logs, message
from jmemlayer.deltas.capture import Capture, TableChangedError
from jmemlayer.deltas.errors import ErrorCount
from jmemlayer.deltas.message import Position
from jmemlayer.deltas.sender import Sender, Totals
from jmemlayer.deltas.taps import Record
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.artifacts.publishing import Frozen, NonFiniteError, Publisher
from jmemlayer.serving.artifacts.retrieval import Retrieval
from jmemlayer.serving.encoding.features import Encoding
from jmemlayer.serving.streaming.folding import fold
from jmemlayer.serving.streaming.gate import Check, Gate, HeldBackError
from jmemlayer.serving.streaming.schedule import Due, Schedule
from jmemlayer.serving.streaming.snapshots import Snapshots, lock, stream_of
from jmemlayer.serving.streaming.status import Heartbeat, Status
from jmemlayer.storage import paths, processes
from jmemlayer.storage.paths import Location
from jmemlayer.table.geometry import check_count

LOG = "log"
MAX_PARAMETER_BYTES = message.MAX_MESSAGE_BYTES - 2 * message.MAX_INDEX_BYTES

_CLOSING_SECONDS = 2.0


class StreamerStats(NamedTuple):
    """What a `Streamer` has sent so far, and what state it is in."""

    position: Position  # The epoch and number of the last delta that the log accepted.
    pending_rows: int  # Changed rows that wait for the next delta.
    unsent_messages: int  # Deltas that the log has yet to accept.
    messages: int  # Deltas sent so far.
    rows: int  # The rows in those deltas.
    bytes: int  # Their total size.
    snapshots: int  # Snapshots written so far.
    snapshot_age: float  # Seconds since the last one was taken.
    errors: int  # Faults survived.
    last_error: str | None
    non_finite: tuple[str, ...]  # Dense parameters with NaN or infinity. They hold everything back.
    gate: str  # "open", "closed" or "paused".
    gate_reason: str | None  # Why it is not open.
    rolled_back: bool  # Predictors are held on an earlier snapshot, whatever is sent.


class Streamer:
    """Keeps the predictors that follow `run` up to date with a model that is being trained.

    It writes a snapshot of the model at once. From then on, call `update` after each step, and it
    sends the changes as deltas. If the model was split before the streamer was created, the step
    must return its changes with `deltas.collect(model)`. Under `jax.distributed`, every process
    makes the same calls at the same steps.

    Args:
        run: A folder or URL that trainer and predictors share. A second streamer on it is refused.
        model: The NNX module, or the Linen variables, that are being trained.
        score_fn: `score_fn(model, inputs)` scores one request. Only what it needs is streamed.
        example_inputs: An example of a request's inputs, as for `publish`.
        per_request: The names of the inputs that have one row, and not one for each candidate.
        encoding: How raw columns become inputs, as for `publish`.
        defaults: Values for the inputs that a request may leave out, as for `publish`.
        retrieval: Lets predictors recommend, as for `publish`.
        stream: Where deltas go: a `redis://` or `rediss://` URL, or a folder. By default,
            `run/log`.
        interval: Seconds between deltas.
        parameter_interval: Seconds between copies of the dense parameters. It is stretched if
            they would take over 16 MiB a second.
        snapshot_interval: Seconds between snapshots, if anything has changed. It is stretched to
            20 times as long as one takes.
        keep: Keeps only this many snapshots, in place of a history that reaches back a week.
        check: Is given the model before its changes go out, and returns True to let them. After
            False, or a sentence that says why not, predictors keep the last model that passed.
        metrics: Returns figures to store with a snapshot, which `inspect` then lists.

    Example:
        >>> import numpy as np
        >>> import jmemlayer as jml
        >>> from jmemlayer import serving
        >>> cache, request = jml.MemoryLayer(capacity=64, dim=2), {"item": jml.int64([7, 8])}
        >>> def score(cache, inputs):
        ...     return cache.read(inputs["item"]).found
        >>> step = jml.committing(lambda cache: cache.write(jml.int64([7]), np.ones((1, 2))))
        >>> with serving.Streamer("run", cache, score, request) as streamer:
        ...     _ = step(cache)
        ...     streamer.update(cache)
        >>> with serving.Predictor.follow("run", warm_up=False) as live:  # In any process.
        ...     live.predict(request).tolist()
        [True, False]
        >>> _ = serving.rollback("run")
        >>> serving.Predictor.load("run").predict(request).tolist()
        [False, False]
        >>> serving.release("run")
        True
    """

    def __init__(
        self,
        run: str | Location,
        model: Any,
        score_fn: Callable[[Any, Any], Any],
        example_inputs: Mapping[str, Any],
        *,
        per_request: Sequence[str] = (),
        encoding: Encoding | None = None,
        defaults: Mapping[str, Any] | None = None,
        retrieval: Retrieval | None = None,
        stream: str | Path | None = None,
        interval: float = 0.1,
        parameter_interval: float = 0.25,
        snapshot_interval: float = 60.0,
        keep: int | None = None,
        check: Check | None = None,
        metrics: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        for name, seconds in [
            ("interval", interval),
            ("parameter_interval", parameter_interval),
            ("snapshot_interval", snapshot_interval),
        ]:
            if not 0 < seconds <= 2**31:
                raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")
        if keep is not None:
            check_count("keep", keep, 2**31)
        self.run = paths.locate(run)
        location, self._log_name = locate_log(self.run, stream)
        self._open_log = functools.partial(logs.open_log, location)
        self._open_log(0).close()  # A bad URL is refused before anything is written.
        self._trace = lambda model: Publisher(
            model,
            score_fn,
            example_inputs,
            per_request=per_request,
            encoding=encoding,
            defaults=defaults,
            retrieval=retrieval,
        )
        self._publisher = self._trace(model)
        manifest = self._publisher.manifest
        if manifest.parameter_bytes > MAX_PARAMETER_BYTES:
            raise ValueError(
                f"serving needs {manifest.parameter_bytes:,} bytes of dense parameters, and at most"
                f" {MAX_PARAMETER_BYTES:,} can be streamed. Keep embeddings in a jml.HashEmbedding."
            )
        self._interval, self._gate, self._metrics = interval, Gate(check), metrics
        check_interval = min(interval, parameter_interval) if check else None
        # A state that passes its check is sent at once, unless `interval` asks for rarer deltas.
        self._cuts_at_checks = check_interval == interval
        self._schedule = Schedule(manifest, check_interval, parameter_interval, snapshot_interval)
        self._totals, self._errors = Totals(), ErrorCount(f"streaming to {self.run}")
        self._sender: Sender | None = None  # Only the first process has one.
        self._heartbeat: Heartbeat | None = None
        self._updated_at, self._finished = time.time(), False
        self._writer: threading.Thread | None = None
        self._model, self._closed = model, False
        self._module = model  # The last module given. A bare State is merged with its graph.
        with contextlib.ExitStack() as undo:
            self._check_lock = undo.enter_context(lock(self.run))
            self._snapshots = Snapshots(self.run, keep) if processes.is_first() else None
            parameters = self._publisher.parameters(model)
            self._capture = Capture(model, manifest.tables, parameters, gated=check is not None)
            undo.callback(self._capture.close)
            undo.callback(self._stop_threads)
            self._capture.warm_up()
            self._graph = nnx.graphdef(model)
            self._open_epoch()
            with contextlib.suppress(HeldBackError):  # If so, it is written once one passes.
                self.snapshot(model)
            if processes.is_first():
                self._heartbeat = Heartbeat(self.run, self._status, self._errors)
            self._release = undo.pop_all().close
        atexit.register(self._release)  # A thread that is inside JAX at exit aborts the process.

    @property
    def tables(self) -> tuple[str, ...]:
        """The paths of the layers that the scores depend on. Only these are streamed."""
        return tuple(self._publisher.manifest.tables)

    def update(self, model: Any, changes: Iterable[Record] = (), *, busy: bool = True) -> None:
        """Shows the streamer the model. Call it after each step, and now and then while idle.

        It runs the check and copies dense parameters or a snapshot when those are due, since the
        next step will donate their arrays. It never waits for the log.

        Args:
            model: The model as it is now; or its `nnx.State`; or a function that returns either,
                which is called only when a check, dense parameters or a snapshot are due.
            changes: What the step gathered with `deltas.collect`, if it did.
            busy: If false, the trainer has time to spare, so a slow check is not spaced out.
        """
        self._check_open()
        self._model, self._updated_at = model, time.time()
        self._capture.add(changes)
        writing = self._writer and self._writer.is_alive()
        due = self._schedule.due(self._sender, self._gate.is_open and not writing, busy)
        if due == Due.SNAPSHOT:
            self._start_snapshot(model)
        elif due:
            self._observe(model, audit=due == Due.AUDIT, dense=due > Due.CHECK)

    def pause(self) -> None:
        """Sends nothing more until `resume`. Training and `update` go on."""
        self._set_paused(True)

    def resume(self) -> None:
        """Sends what has changed since `pause`, provided that the model passes its check."""
        self._set_paused(False)

    def flush(self, model: Any, timeout: float = 10.0) -> bool:
        """Sends all changes now, and waits for the log to accept them.

        Args:
            model: The model as it is now, in any form that `update` takes.
            timeout: The most seconds to wait.

        Returns:
            Whether the log has them. It is false at once while they are held back, or if they need
            a snapshot, which `update` or `snapshot` then writes.
        """
        self._check_open()
        self._observe(model, audit=self._schedule.may_audit())
        return self._sender.flush(timeout) if self._sender else self._gate.is_open

    def snapshot(self, model: Any) -> Location:
        """Writes a snapshot now, and returns its folder.

        Args:
            model: The model as it is now, in any form that `update` takes.

        Raises:
            HeldBackError: The model fails its check, or streaming is paused.
            NonFiniteError: A dense parameter holds NaN or an infinity.
        """
        self._check_open()
        if self._writer:
            self._writer.join()
        return self._freeze(model)()

    def close(self, model: Any = None) -> None:
        """Writes a last snapshot and releases the run. Leaving a `with` block does this.

        If the model is being held back, that snapshot is of the one that predictors have. Like
        `snapshot`, it raises if the model is not finite or cannot be written.

        Args:
            model: The final model. By default, the one that was last given.
        """
        if self._closed:
            return
        try:
            model = self._model if model is None else model
            self.flush(model, _CLOSING_SECONDS)
            try:
                self.snapshot(model)
            except HeldBackError:
                self._snapshot_what_is_served()
            self._finished = True
        finally:
            self.abort()

    def abort(self) -> None:
        """Releases the run, and publishes nothing more. Leaving `with` by an error does this."""
        self._closed, self._model = True, None
        atexit.unregister(self._release)
        self._release()

    def stats(self) -> StreamerStats:
        """Returns what has been sent so far. With several processes, ask the first."""
        sender, totals, schedule = self._sender, self._totals, self._schedule
        gate, reason = self._gate.state(self._capture.non_finite)
        return StreamerStats(
            position=Position(sender.epoch, sender.appended) if sender else schedule.published,
            pending_rows=self._capture.pending_rows,
            unsent_messages=sender.sequence - sender.appended if sender else 0,
            messages=totals.messages,
            rows=totals.rows,
            bytes=totals.bytes,
            snapshots=schedule.num_snapshots,
            snapshot_age=time.monotonic() - schedule.published_at,
            errors=self._errors.count,
            last_error=self._errors.last,
            non_finite=self._capture.non_finite,
            gate=gate,
            gate_reason=reason,
            rolled_back=bool(self._heartbeat and self._heartbeat.rolled_back),
        )

    def __enter__(self) -> Streamer:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def _status(self) -> Status:
        stats, trainer = self.stats(), "stopped" if self._finished else "running"
        return Status(
            trainer, stats.gate, stats.gate_reason, stats.position, self._updated_at, time.time()
        )

    def _announce(self) -> None:
        if self._heartbeat:
            self._heartbeat.beat_soon()

    def _set_paused(self, paused: bool) -> None:
        self._check_open()
        self._gate.paused = self._capture.paused = paused
        self._announce()

    def _open_epoch(self) -> None:
        if self._snapshots:
            epoch = self._snapshots.new_epoch()
            self._sender = Sender(
                self._capture, self._open_log, epoch, self._interval, self._totals, self._errors
            )

    def _observe(self, model: Any, audit: bool, dense: bool = True) -> Any:
        """Checks the model and records its present state. Returns it as a module."""
        self._model, began = model, time.monotonic()
        if callable(model) and not isinstance(model, nnx.Module):
            model = model()
        if not isinstance(model, nnx.State):
            self._module = model
        if self._capture.broken:  # A table that was loaded may have changed the graph.
            self._graph = nnx.graphdef(self._module)
        if isinstance(model, nnx.State):
            model = nnx.merge(self._graph, model)
        passed_before, passed = not self._gate.objection, self._gate.passes(model)
        if passed != passed_before:
            self._announce()
            if self._sender and passed_before:
                self._sender.cut_now()  # Send the last good state before this bad one joins it.
        dense |= not passed_before  # The captured parameters may be of a state that failed.
        # A table that changed behind our back marks the capture broken, so a snapshot falls due.
        with contextlib.suppress(TableChangedError):
            self._capture.observe(model, self._publisher.parameters(model) if dense else {}, passed)
        if self._sender and self._cuts_at_checks:
            self._sender.cut_soon()
        self._schedule.observed(began, self._capture.num_records, dense)
        if audit:
            started = time.monotonic()
            self._capture.audit(model)
            self._schedule.audited(started)
        return model

    def _start_snapshot(self, model: Any) -> None:
        try:
            write = self._freeze(model)
        except NonFiniteError as error:
            self._errors.note(error, urgent=True)
            return
        except HeldBackError:
            return
        if jax.process_count() > 1:
            write()  # It has collectives, which only this thread may run.
        else:
            self._writer = threading.Thread(
                target=self._survive, args=[write], name="jmemlayer-snapshot"
            )
            self._writer.start()

    def _freeze(self, model: Any) -> Callable[[], Location]:
        """Copies what a snapshot needs, and returns a function that writes it."""
        started, model = time.monotonic(), self._observe(model, audit=True)
        if not self._gate.is_open:
            raise HeldBackError(f"no snapshot was written: {self._gate.state()[1]}")
        if not self._publisher.fits(model):
            self._publisher = self._trace(model)
            self._schedule.manifest = self._publisher.manifest
        try:
            frozen = self._publisher.freeze(model)
        except NonFiniteError:
            self._schedule.snapshot_failed(started)
            raise
        position, ahead = self._mark()
        (failed,) = processes.numbers_of_first(bool(self._sender and self._sender.failure))
        if failed:
            if self._sender:
                self._errors.note(f"{self._sender.failure}: starting a new epoch")
                self._sender.stop()
            self._capture.reset(model, self._publisher.parameters(model))
            self._open_epoch()
            position, ahead = self._mark()
        stream = artifact.Stream(position, ahead, self._log_name, time.time(), self._figures())
        return functools.partial(self._write, frozen, stream, started, self._totals.bytes)

    def _figures(self) -> dict[str, Any]:
        return json.loads(json.dumps(dict(self._metrics()), default=float))

    def _next_path(self) -> Location:
        (number,) = processes.numbers_of_first(
            self._snapshots.next_number() if self._snapshots else 0
        )
        return artifact.snapshot_path(self.run, number)

    def _mark(self) -> tuple[Position, bool]:
        return self._sender.mark() if self._sender else (self._schedule.published, False)

    def _write(
        self, frozen: Frozen, stream: artifact.Stream, started: float, log_bytes: int
    ) -> Location:
        try:
            self._publisher.write(path := self._next_path(), frozen, stream)
        except Exception:
            self._schedule.snapshot_failed(started)
            raise
        self._schedule.snapshot_written(started, stream.position, log_bytes)
        if (snapshots := self._snapshots) and (sender := self._sender):
            self._survive(lambda: sender.prune(*snapshots.added(path, stream)))
        return path

    def _snapshot_what_is_served(self) -> None:
        """Saves the state that predictors have: the newest snapshot plus the deltas after it."""
        target = self._next_path()  # Here the other processes also wait for the first one's flush.
        for path in artifact.snapshots(self.run)[::-1]:
            if stream := stream_of(path):
                break
        else:
            return
        elsewhere = stream.log != self._log_name and stream.location(self.run)
        open_log = functools.partial(logs.open_log, elsewhere) if elsewhere else self._open_log
        placements = (layer.spec.placement for layer in table_layers(self._module).values())
        mesh = next((placement.mesh for placement in placements if placement), None)
        with contextlib.closing(open_log(stream.position.epoch)) as log:
            fold(artifact.Artifact(path), log, target, self._figures(), mesh)

    def _survive(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # Such as a full disk. It stays due, and so is tried again.
            self._errors.note(error)

    def _stop_threads(self) -> None:
        if self._writer:
            self._writer.join()
        if self._sender:
            self._sender.stop(_CLOSING_SECONDS)
        if self._heartbeat:
            self._heartbeat.stop()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this Streamer is closed")
        self._check_lock()


def locate_log(run: Location, stream: str | Path | None) -> tuple[str | Path, str]:
    """Returns where the log is, and the name for that place that snapshots may store."""
    if stream is None:
        if not isinstance(run, Path):
            raise ValueError(
                "a run in an object store sends its deltas over Redis: pass stream='redis://...'"
                " (--stream)"
            )
        return run / LOG, LOG
    if logs.is_url(stream):
        return stream, logs.without_password(str(stream))
    folder = paths.local(stream).resolve()
    return folder, str(folder)
