"""The writer's view of a run's snapshots: its lock, their numbers and epochs, and their pruning."""

import contextlib
import fcntl
import shutil
import time
from pathlib import Path

from jmemlayer.deltas.message import Position
from jmemlayer.serving.artifacts import artifact
from jmemlayer.storage.folders import FormatError


class RunInUseError(RuntimeError):
    """Another trainer is streaming to this folder."""


class Snapshots:
    """Holds the run's lock until it is closed, or its process dies."""

    def __init__(self, run: Path, keep: int) -> None:
        self._run, self._keep, self._folder = run, keep, run / artifact.SNAPSHOTS
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = (self._folder / ".lock").open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise RunInUseError(f"another trainer is streaming to {run}") from None
        self._positions: dict[Path, Position | None] = {
            path: _position(path) for path in artifact.snapshots(run)
        }
        self._epoch = max((p.epoch for p in self._positions.values() if p), default=0)
        self._sweep()

    def new_epoch(self) -> int:
        """Later than any before it; the time keeps it so even if the folder was emptied."""
        self._epoch = max(self._epoch + 1, time.time_ns() // 1000)
        return self._epoch

    def next_number(self) -> int:
        return max((int(path.name) for path in artifact.snapshots(self._run)), default=-1) + 1

    def added(self, path: Path, position: Position) -> tuple[int, set[int]]:
        """Prunes. Returns the sequence that the oldest snapshot left has, and the epochs past."""
        self._positions[path] = position
        past = {p.epoch for p in self._positions.values() if p} - {position.epoch}
        for old in list(self._positions)[: -self._keep]:
            with contextlib.suppress(FileNotFoundError):
                old.rename(old.with_name(f".{old.name}.old"))  # A reader sees all of it or none.
            del self._positions[old]
        self._sweep()
        kept = (p.sequence for p in self._positions.values() if p and p.epoch == position.epoch)
        return min(kept), past

    def close(self) -> None:
        self._lock.close()

    def _sweep(self) -> None:
        for path in [*self._folder.glob(".*.old"), *self._folder.glob(".*.partial")]:
            shutil.rmtree(path, ignore_errors=True)


def _position(path: Path) -> Position | None:
    try:
        stream = artifact.Artifact(path).stream
    except FormatError:
        return None
    return stream.position if stream else None
