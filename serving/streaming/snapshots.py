"""The writer's view of a run's snapshots: its lock, their epochs, and their pruning."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming.thinning import DAY, HOUR, MINUTE, first_of_periods
from jmemlayer.storage import locking, numbered
from jmemlayer.storage.folders import FormatError
from jmemlayer.storage.paths import Location

_NEWEST = 2
_HISTORY = [(MINUTE, 3), (10 * MINUTE, 3), (HOUR, 4), (6 * HOUR, 4), (DAY, 8)]


class RunInUseError(RuntimeError):
    """Another trainer is streaming to this folder."""


def lock(run: Location) -> contextlib.AbstractContextManager[Callable[[], None]]:
    taken = RunInUseError(f"another trainer is streaming to {run}")
    return locking.hold(run / artifact.SNAPSHOTS / ".lock", taken)


class Snapshots:
    """Numbers a run's snapshots and prunes old ones. Only the holder of its `lock` may use it."""

    def __init__(self, run: Location, keep: int | None) -> None:
        self._run, self._folder = run, run / artifact.SNAPSHOTS
        self._newest, self._history = keep or _NEWEST, [] if keep else _HISTORY
        self._streams = {path: stream_of(path) for path in numbered.tidy(self._folder)}
        self._epochs = {stream.position.epoch for stream in self._streams.values() if stream}

    def new_epoch(self) -> int:
        """Returns an epoch above all earlier ones. Using the time covers an emptied folder too."""
        epoch = max(max(self._epochs, default=0) + 1, time.time_ns() // 1000)
        self._epochs.add(epoch)
        return epoch

    def next_number(self) -> int:
        return numbered.next_number(self._folder)

    def added(self, path: Location, stream: artifact.Stream) -> tuple[int, set[int]]:
        """Records a new snapshot, and deletes those that are no longer kept.

        Returns the sequence number from which the log is still needed, and the finished epochs.
        """
        known = self._streams | {path: stream}
        streams = {each: known.get(each) for each in numbered.tidy(self._folder)}
        newest = list(streams)[-self._newest :]
        times = {each: found.created_at for each, found in streams.items() if found}
        kept = {*newest, *first_of_periods(times, self._history), artifact.held(self._run)}
        for each in streams.keys() - kept:
            numbered.discard(each)
        self._streams = {each: found for each, found in streams.items() if each in kept}
        epoch = stream.position.epoch
        past, self._epochs = self._epochs - {epoch}, {epoch}
        positions = (found.position for found in (stream, *map(streams.get, newest)) if found)
        return min(each.sequence for each in positions if each.epoch == epoch), past


def stream_of(path: Location) -> artifact.Stream | None:
    """Returns a snapshot's place in the log, or None if it is damaged or gone."""
    try:
        return artifact.Artifact(path).stream
    except (FormatError, FileNotFoundError):
        return None
