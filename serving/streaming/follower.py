"""Keeps a replica up to date with a run: from its snapshots, and then from its log."""

from __future__ import annotations

import atexit
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from jmemlayer.deltas import logs, message
from jmemlayer.deltas.errors import ErrorCount
from jmemlayer.deltas.message import Delta, Position
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import status
from jmemlayer.storage import paths, watching
from jmemlayer.storage.folders import FormatError
from jmemlayer.storage.paths import Location
from jmemlayer.storage.watching import Stamp

_LOG = logging.getLogger("jmemlayer")

_POLL_SECONDS = 0.1
_STUCK_SECONDS = 0.15  # Between readings of messages that cannot be applied yet.
_REJECTION_SECONDS = 30  # A snapshot that failed is tried again, in case the fault was elsewhere.


class Replica(Protocol):
    """A copy of a run's model, in any form, that a `Follower` keeps up to date.

    Both methods are called from one thread. A call that raises must change nothing.
    """

    def load(self, snapshot: artifact.Artifact) -> None:
        """Replaces all that the replica holds with `snapshot`. Raise to reject the snapshot."""

    def apply(self, delta: Delta) -> None:
        """Applies the changes in `delta`. Deltas come in order, each once."""


class FollowerStats(NamedTuple):
    """How fresh a follower's replica is, what faults it has survived, and how the trainer is."""

    snapshot: Location | None = None  # The snapshot that was loaded last.
    position: Position | None = None  # The epoch and number of the last delta applied.
    lag: int = 0  # Deltas in the log that are not yet applied.
    caught_up: bool = False  # The last look at the log succeeded, and left nothing to apply.
    time_to_serve: float | None = None  # Seconds from the last delta's oldest change until applied.
    snapshot_age: float | None = None  # Seconds since the run's newest good snapshot was taken.
    deltas: int = 0  # Deltas applied so far.
    rows: int = 0  # The rows in those deltas.
    loads: int = 0  # Snapshots loaded so far.
    rejected_messages: int = 0  # Damaged deltas.
    rejected_snapshots: int = 0  # Snapshots that could not be loaded.
    errors: int = 0  # All faults survived.
    last_error: str | None = None
    version: str | None = None  # `position` as text, which `rollback` takes.
    gaps: int = 0  # Deltas that were missing or damaged, so that a snapshot was asked for.
    rolled_back: bool = False  # The replica is held on an earlier snapshot.
    trainer: str | None = None  # "running", or "stopped" once it has closed its streamer.
    gate: str | None = None  # The trainer's gate: "open", "closed" or "paused".
    gate_reason: str | None = None  # Why it is not open.
    heartbeat_age: float | None = None  # Seconds since the trainer's process gave a sign of life.
    update_age: float | None = None  # Seconds since it called `update`. This grows if it hangs.


class Follower:
    """Keeps a `Replica` of your own up to date with a run.

    Call `poll` yourself, or `start` a thread that does. `RowFeed` has an example.

    It applies deltas in sequence, and loads a snapshot only when the log cannot take it as far,
    so a snapshot never replaces a fresher row. Only a `rollback` takes it back.

    Args:
        run: A run's folder or URL, which need not exist yet; or one artifact.
        replica: The object that is given each snapshot and delta.
        stream: Where the log is, if not where the snapshots say. Use it to give a password.
        on_delta: Called after each delta is applied, with it and its time to serve in seconds.
    """

    def __init__(
        self,
        run: str | Location,
        replica: Replica,
        *,
        stream: str | Path | None = None,
        on_delta: Callable[[Delta, float], None] | None = None,
    ) -> None:
        if stream is not None:
            logs.open_log(stream, 0).close()  # Refuses a bad URL now.
        self.run, self._replica = paths.locate(run), replica
        self.holding = False  # Whether the snapshot being loaded, or last loaded, is a rollback's.
        folder = self.run / artifact.SNAPSHOTS
        self._snapshots = watching.numbered_folders(folder, itself=self.run)
        self._hold_file = watching.file(folder / artifact.HOLD)
        self._status_file = watching.file(status.path_in(self.run))
        self._hold: Location | None = None  # The snapshot that the run is rolled back to.
        self._marker: bytes | None = None  # The hold file, as it was last read.
        self._hold_is_known = False
        self._status: status.Status | None = None
        self._gap: Position | None = None  # The last message that was reported to the trainer.
        self._stream, self._on_delta = stream, on_delta
        self._log: logs.Log | None = None
        self._stats, self._errors = FollowerStats(), ErrorCount(f"following {self.run}")
        self._newest_at: float | None = None
        self._loaded: Stamp | None = None
        self._streams: dict[Stamp, Future[artifact.Stream | None]] = {}
        self._rejected: dict[Stamp, float] = {}
        self._reported: set[tuple[Position | None, str]] = set()
        self._look_at, self._stuck = 0.0, False
        self._ready, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="jmemlayer-follow", daemon=True)

    @property
    def version(self) -> str | None:
        """Names the state that the replica holds. Replicas with the same state agree on it."""
        return self._stats.version

    def poll(self, timeout: float = 0) -> bool:
        """Applies the next deltas, or else loads a newer snapshot if there is one.

        Args:
            timeout: The most seconds to wait for a delta.

        Returns:
            Whether the replica changed. Errors are not raised, but counted in `stats`.
        """
        self._listen()
        if not self._hold_is_known:
            return False
        if self._hold:
            return self._roll_back(self._hold)
        advanced, reachable = False, True
        try:
            advanced = self._read_log(timeout)
        except Exception as error:
            reachable = False
            self._errors.note(error)
            self._stats = self._stats._replace(caught_up=False)
        if not advanced or time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + 10 * _POLL_SECONDS
            try:
                if self._look_at_snapshots(may_load=not advanced):
                    return True
            except OSError as error:
                self._errors.note(error)
        # With the log out of reach, the newest snapshot is the best there is to serve.
        if self._loaded and (self._stats.caught_up or not reachable or not advanced):
            self._ready.set()
        return advanced

    def start(self) -> Self:
        """Starts a thread that polls until `close`. Returns this follower."""
        self._thread.start()
        atexit.register(self.close)  # A thread that is inside JAX at exit aborts the process.
        return self

    def wait_until_ready(self, timeout: float | None = None) -> bool:
        """Waits until the replica is loaded and has first caught up. Returns whether it has.

        Once true, it stays true. If the log is out of reach, the newest snapshot is enough.

        Args:
            timeout: The most seconds to wait. By default there is no limit.
        """
        return self._ready.wait(timeout)

    def wait_for(self, position: Position, timeout: float) -> bool:
        """Waits until the replica has applied a certain delta. Returns whether it has.

        Args:
            position: The delta's place in the log, such as `streamer.stats().position`.
            timeout: The most seconds to wait.
        """
        deadline = time.monotonic() + timeout
        while (reached := self._stats.position) is None or reached < position:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.002)
        return True

    def stats(self) -> FollowerStats:
        """Returns how fresh the replica is, and how the trainer is doing."""
        age = None if self._newest_at is None else max(0.0, time.time() - self._newest_at)
        errors, trainer = self._errors, self._status.report() if self._status else {}
        return self._stats._replace(
            snapshot_age=age, errors=errors.count, last_error=errors.last, **trainer
        )

    def close(self) -> None:
        """Stops following. The replica keeps what it has."""
        atexit.unregister(self.close)
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._log:
            self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _follow(self) -> None:
        while not self._stopped.is_set():
            until = time.monotonic() + _POLL_SECONDS
            if not self.poll(_POLL_SECONDS):
                self._stopped.wait(_STUCK_SECONDS if self._stuck else until - time.monotonic())

    def _listen(self) -> None:
        """Reads any rollback and the trainer's status. If that fails, the last reading stands."""
        before = self._status.gate if self._status else "open"
        try:
            if (marker := self._hold_file()) != self._marker:
                self._hold, self._marker = artifact.held(self.run), marker
            self._hold_is_known = True
            self._status = status.parse(self._status_file())
        except (OSError, FormatError) as error:
            self._errors.note(error)
        if (now := self._status) and now.gate != before:
            if now.gate == "open":
                _LOG.info("The trainer's gate is open again.")
            else:
                _LOG.warning("Staying on version %s, since %s.", self.version, now.gate_reason)

    def _roll_back(self, path: Location) -> bool:
        """Loads the snapshot at `path`, once. Until that succeeds, the replica stays as it is."""
        try:
            if not (self._stats.rolled_back and self._stats.snapshot == path):
                if (stamp := watching.stamp(path)) is None:
                    raise FileNotFoundError(f"the run is rolled back to {path}, which is gone")
                if stamp not in self._rejected:
                    with self._rejecting_snapshot(stamp):
                        self._load(stamp, holding=True)
                        self._ready.set()
                        return True
            self._look_at_snapshots(may_load=False)  # Only to update `snapshot_age`.
        except OSError as error:
            self._errors.note(error)
        return False

    def _read_log(self, timeout: float) -> bool:
        start = position = self._stats.position
        if self._log is None or position is None:
            return False
        deltas, read = {}, self._log.read(position.sequence, timeout if self._ready.is_set() else 0)
        for data in read:
            with self._rejecting():
                at, deltas[at] = message.decode(data)
        # Whatever is repeated, early or of another epoch is passed over.
        with self._rejecting():
            while (position := Position(position.epoch, position.sequence + 1)) in deltas:
                self._apply(position, deltas[position])
        assert self._stats.position is not None
        self._stuck = bool(read) and self._stats.position == start
        # If the log was already ahead and this reading brought no progress, a delta is lost.
        missed = self._stuck or (self._stats.lag > 0 and self._stats.position == start)
        lag = max(0, self._log.head() - self._stats.position.sequence)
        self._stats = self._stats._replace(lag=lag, caught_up=lag == 0)
        if missed and lag and position != self._gap:
            self._report_gap(self._log, position)
        return self._stats.position != start

    def _report_gap(self, log: logs.Log, position: Position) -> None:
        self._gap, self._stats = position, self._stats._replace(gaps=self._stats.gaps + 1)
        _LOG.warning("Delta %s is missing or damaged: asking for a snapshot.", position.version)
        try:
            log.report(position.sequence)
        except Exception as error:  # As on a read-only mount. Each kind of log has its own errors.
            self._errors.note(f"the next snapshot must do, since asking failed: {error}", True)

    def _apply(self, position: Position, delta: Delta) -> None:
        self._replica.apply(delta)
        seconds, stats = max(0.0, time.time() - delta.changed_at), self._stats
        rows = stats.rows + delta.num_rows
        self._stats = self._stats._replace(
            position=position,
            version=position.version,
            time_to_serve=seconds,
            deltas=stats.deltas + 1,
            rows=rows,
        )
        if self._on_delta:
            self._on_delta(delta, seconds)

    @contextlib.contextmanager
    def _rejecting(self) -> Iterator[None]:
        """Counts a damaged delta once, though it is read again until a snapshot replaces it."""
        try:
            yield
        except FormatError as error:
            position = self._stats.position
            if (position, str(error)) not in self._reported:
                self._reported = {r for r in self._reported if r[0] == position}
                self._reported.add((position, str(error)))
                self._stats = self._stats._replace(
                    rejected_messages=self._stats.rejected_messages + 1
                )
                self._errors.note(error)

    def _look_at_snapshots(self, may_load: bool) -> bool:
        """Loads the newest sound snapshot, if it is ahead of the replica."""
        stamps = self._snapshots()[::-1]
        self._streams = {s: self._streams[s] for s in stamps if s in self._streams}
        self._rejected = {s: at for s, at in self._rejected.items() if at > time.monotonic()}
        for stamp in (stamp for stamp in stamps if stamp not in self._rejected):
            with self._rejecting_snapshot(stamp):
                if stamp not in self._streams:
                    self._streams[stamp] = watching.fetch(stamp.path, _read_stream)
                if self._loaded and not self._streams[stamp].done():
                    return False  # A slow store must not hold up deltas.
                fetched = self._streams.pop(stamp)  # One that failed is fetched again.
                stream, self._streams[stamp] = fetched.result(), fetched
                loading = may_load and self._is_ahead(stamp, stream)
                if loading:
                    self._load(stamp, holding=False)
                self._newest_at = stream.created_at if stream else stamp.modified
                return loading
        return False

    @contextlib.contextmanager
    def _rejecting_snapshot(self, stamp: Stamp) -> Iterator[None]:
        try:
            yield
        except paths.StoreError:
            raise
        except Exception as error:
            if watching.stamp(stamp.path):  # Or it was pruned meanwhile, which is no fault.
                self._rejected[stamp] = time.monotonic() + _REJECTION_SECONDS
                self._stats = self._stats._replace(
                    rejected_snapshots=self._stats.rejected_snapshots + 1
                )
                self._errors.note(error)

    def _is_ahead(self, stamp: Stamp, stream: artifact.Stream | None) -> bool:
        position, loaded = self._stats.position, self._loaded
        if loaded is None or self._stats.rolled_back:
            return True
        if stamp == loaded:
            return False
        later = (stamp.modified, stamp.path) > (loaded.modified, loaded.path)
        if stream is None or position is None:
            return later
        return stream.position > position or (
            stream.position == position and stream.ahead and later
        )

    def _load(self, stamp: Stamp, holding: bool) -> None:
        source, log, before = artifact.Artifact(stamp.path), None, self._stats
        position = source.stream.position if source.stream else None
        # An artifact that is followed by its own path stays as it is.
        if source.stream and stamp.path != self.run and not holding:
            location = self._stream or source.stream.location(self.run)
            log = logs.open_log(location, source.stream.position.epoch) if location else None
        self.holding = holding
        self._replica.load(source)
        if self._log:
            self._log.close()
        self._log, self._loaded, self._stuck = log, stamp, False
        self._stats = before._replace(
            snapshot=stamp.path,
            position=position,
            version=source.version,
            rolled_back=holding,
            lag=0,
            caught_up=log is None,
            loads=before.loads + 1,
        )
        cause = _cause(before, self._stats)
        _LOG.info("Serving version %s, from %s (%s).", source.version, stamp.path, cause)


def _read_stream(path: Location) -> artifact.Stream | None:
    return artifact.Artifact(path).stream


def _cause(before: FollowerStats, after: FollowerStats) -> str:
    """Why a snapshot was loaded."""
    if after.rolled_back or before.rolled_back:
        return "rolled back" if after.rolled_back else "released"
    if not before.loads:
        return "the first"
    if before.position and after.position and before.position.epoch == after.position.epoch:
        return "in place of deltas that did not come"
    return "a new epoch"
