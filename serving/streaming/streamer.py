"""The trainer's side of a run: deltas at a short interval, and snapshots at a long one."""

from __future__ import annotations

import atexit
import contextlib
import functools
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
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.artifacts.publishing import Frozen, NonFiniteError, Publisher
from jmemlayer.serving.encoding.features import Encoding
from jmemlayer.serving.streaming.schedule import Due, Schedule
from jmemlayer.serving.streaming.snapshots import Snapshots, lock
from jmemlayer.storage import paths, processes
from jmemlayer.table.geometry import check_count

LOG = "log"
MAX_PARAMETER_BYTES = message.MAX_MESSAGE_BYTES - 2 * message.MAX_INDEX_BYTES

_CLOSING_SECONDS = 2.0


class StreamerStats(NamedTuple):
    position: Position  # Of the last message that the log accepted.
    pending_rows: int  # Coalesced, and waiting for the next message.
    unsent_messages: int
    messages: int
    rows: int
    bytes: int
    snapshots: int
    snapshot_age: float  # In seconds.
    errors: int
    last_error: str | None
    non_finite: tuple[str, ...]  # Dense parameters for which all is being held back.


class Streamer:
    """Keeps the predictors that follow `run` up to date with a model that is being trained.

    It opens a new epoch with a snapshot; call `update` after each step from then on. A step on a
    model that was split earlier must return its changes, with `deltas.collect(model)`. Under
    `jax.distributed`, every process makes the same calls at the same steps, and the first appends.

    Args:
        run: A folder that trainer and predictors share. A second streamer on it is refused.
        model, score_fn, example_inputs, per_request, encoding: Those of `publish`.
        stream: A `redis://` URL or a folder. By default, `run/log`.
        interval: Seconds between deltas.
        parameter_interval: Seconds between copies of the dense parameters.
        snapshot_interval: Seconds between snapshots.
        keep: The number of snapshots kept. The log goes back to the oldest.
    """

    def __init__(
        self,
        run: str | Path,
        model: Any,
        score_fn: Callable[[Any, Any], Any],
        example_inputs: Mapping[str, Any],
        *,
        per_request: Sequence[str] = (),
        encoding: Encoding | None = None,
        stream: str | Path | None = None,
        interval: float = 0.1,
        parameter_interval: float = 0.25,
        snapshot_interval: float = 60.0,
        keep: int = 2,
    ) -> None:
        for name, seconds in [
            ("interval", interval),
            ("parameter_interval", parameter_interval),
            ("snapshot_interval", snapshot_interval),
        ]:
            if not 0 < seconds <= 2**31:
                raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")
        check_count("keep", keep, 2**31)
        self.run = paths.local(run).resolve()
        location, self._log_name = _locate(self.run, stream)
        self._open_log = functools.partial(logs.open_log, location)
        self._open_log(0).close()  # A bad URL is refused before anything is written.
        self._trace = lambda model: Publisher(
            model, score_fn, example_inputs, per_request=per_request, encoding=encoding
        )
        self._publisher = self._trace(model)
        manifest = self._publisher.manifest
        if manifest.parameter_bytes > MAX_PARAMETER_BYTES:
            raise ValueError(
                f"serving needs {manifest.parameter_bytes:,} bytes of dense parameters, and at most"
                f" {MAX_PARAMETER_BYTES:,} can be streamed. Keep embeddings in a jml.HashEmbedding."
            )
        self._interval = interval
        self._schedule = Schedule(manifest, parameter_interval, snapshot_interval)
        self._totals, self._errors = Totals(), ErrorCount(f"streaming to {self.run}")
        self._sender: Sender | None = None  # Only the first process has one.
        self._writer: threading.Thread | None = None
        self._model, self._closed = model, False
        self._module = model  # The last that was given, whose graph a State is merged with.
        with contextlib.ExitStack() as undo:
            undo.enter_context(lock(self.run))
            self._snapshots = Snapshots(self.run, keep) if processes.is_first() else None
            self._capture = Capture(model, manifest.tables, self._publisher.parameters(model))
            undo.callback(self._capture.close)
            undo.callback(self._stop_threads)
            self._capture.warm_up()
            self._graph = nnx.graphdef(model)
            self._open_epoch()
            self.snapshot(model)
            self._release = undo.pop_all().close
        atexit.register(self._release)  # A thread that is inside JAX at exit aborts the process.

    @property
    def tables(self) -> tuple[str, ...]:
        """The paths of the layers that the scores depend on. Only these are streamed."""
        return tuple(self._publisher.manifest.tables)

    def update(self, model: Any, changes: Iterable[Record] = ()) -> None:
        """Call it after each step, and now and then while idle. It never waits for the log.

        Args:
            model: The model as it is now; or its `nnx.State`; or a function that returns either,
                which is called only when dense parameters or a snapshot are due.
            changes: What the step gathered with `deltas.collect`, if it did.
        """
        self._check_open()
        self._model = model
        self._capture.add(changes)
        due = self._schedule.due(self._sender, bool(self._writer and self._writer.is_alive()))
        if due == Due.SNAPSHOT:
            self._start_snapshot(model)
        elif due:
            self._observe(model, audit=due == Due.AUDIT)

    def flush(self, model: Any, timeout: float = 10.0) -> bool:
        """Sends all changes now. Returns whether the log had them within `timeout` seconds.

        It is false at once if they need a snapshot, which `update` or `snapshot` then writes, or
        while dense parameters are not finite.
        """
        self._check_open()
        self._observe(model, audit=self._schedule.may_audit())
        return self._sender is None or self._sender.flush(timeout)

    def snapshot(self, model: Any) -> Path:
        """Writes a snapshot now, and returns its folder. Raises if it cannot."""
        self._check_open()
        if self._writer:
            self._writer.join()
        return self._freeze(model)()

    def close(self, model: Any = None) -> None:
        """Publishes the final state, by default that of the last call, and releases the run.

        Like `snapshot`, it raises `NonFiniteError` if that state is not finite.
        """
        if self._closed:
            return
        try:
            model = self._model if model is None else model
            self.flush(model, _CLOSING_SECONDS)
            self.snapshot(model)
        finally:
            self.abort()

    def abort(self) -> None:
        """Releases the run, and publishes nothing more. Leaving `with` by an error does this."""
        self._closed, self._model = True, None
        atexit.unregister(self._release)
        self._release()

    def stats(self) -> StreamerStats:
        """With several processes, the first has the figures."""
        sender, totals, schedule = self._sender, self._totals, self._schedule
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
        )

    def __enter__(self) -> Streamer:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def _open_epoch(self) -> None:
        if self._snapshots:
            epoch = self._snapshots.new_epoch()
            self._sender = Sender(
                self._capture, self._open_log, epoch, self._interval, self._totals, self._errors
            )

    def _observe(self, model: Any, audit: bool) -> Any:
        """Shows the capture the model as it is now, and returns that as a module."""
        self._model = model
        if callable(model) and not isinstance(model, nnx.Module):
            model = model()
        if not isinstance(model, nnx.State):
            self._module = model
        if self._capture.broken:  # A table that was loaded may have changed the graph.
            self._graph = nnx.graphdef(self._module)
        if isinstance(model, nnx.State):
            model = nnx.merge(self._graph, model)
        started = time.monotonic()
        # The capture is then broken, which brings a snapshot.
        with contextlib.suppress(TableChangedError):
            self._capture.observe(model, self._publisher.parameters(model))
        if audit:
            self._capture.audit(model)
            self._schedule.audited(started)
        self._schedule.observed(self._capture.num_records)
        return model

    def _start_snapshot(self, model: Any) -> None:
        try:
            write = self._freeze(model)
        except NonFiniteError as error:
            self._errors.note(error, urgent=True)
            return
        if jax.process_count() > 1:
            write()  # It has collectives, which only this thread may run.
        else:
            self._writer = threading.Thread(
                target=self._survive, args=[write], name="jmemlayer-snapshot"
            )
            self._writer.start()

    def _freeze(self, model: Any) -> Callable[[], Path]:
        """Takes a snapshot's contents and position. What it returns writes them."""
        started, model = time.monotonic(), self._observe(model, audit=True)
        if not self._publisher.fits(model):
            self._publisher = self._trace(model)
            self._schedule.manifest = self._publisher.manifest
        try:
            frozen = self._publisher.freeze(model)
        except NonFiniteError:
            self._schedule.snapshot_failed(started)
            raise
        position, ahead = self._mark()
        failed, number = processes.numbers_of_first(
            bool(self._sender and self._sender.failure),
            self._snapshots.next_number() if self._snapshots else 0,
        )
        if failed:
            if self._sender:
                self._errors.note(f"{self._sender.failure}: starting a new epoch")
                self._sender.stop()
            self._capture.reset(model, self._publisher.parameters(model))
            self._open_epoch()
            position, ahead = self._mark()
        stream = artifact.Stream(position, ahead, self._log_name, time.time())
        path = artifact.snapshot_path(self.run, number)
        return functools.partial(self._write, path, frozen, stream, started, self._totals.bytes)

    def _mark(self) -> tuple[Position, bool]:
        return self._sender.mark() if self._sender else (self._schedule.published, False)

    def _write(
        self, path: Path, frozen: Frozen, stream: artifact.Stream, started: float, log_bytes: int
    ) -> Path:
        try:
            self._publisher.write(path, frozen, stream)
        except Exception:
            self._schedule.snapshot_failed(started)
            raise
        self._schedule.snapshot_written(started, stream.position, log_bytes)
        if self._snapshots and self._sender:
            self._sender.prune(*self._snapshots.added(path, stream.position))
        return path

    def _survive(self, write: Callable[[], Path]) -> None:
        try:
            write()
        except Exception as error:  # Such as a full disk. It stays due, and so is tried again.
            self._errors.note(error)

    def _stop_threads(self) -> None:
        if self._writer:
            self._writer.join()
        if self._sender:
            self._sender.stop(_CLOSING_SECONDS)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this Streamer is closed")


def _locate(run: Path, stream: str | Path | None) -> tuple[str | Path, str]:
    """Where the log is, and how snapshots name that place."""
    if stream is None:
        return run / LOG, LOG
    if logs.is_url(stream):
        return stream, logs.without_password(str(stream))
    folder = paths.local(stream).resolve()
    return folder, str(folder)
