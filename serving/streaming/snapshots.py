"""The writer's view of a run's snapshots: its lock, their epochs, and their pruning."""

import contextlib
import time
from pathlib import Path

from jmemlayer.deltas.message import Position
from jmemlayer.serving.artifacts import artifact
from jmemlayer.storage import locking, numbered
from jmemlayer.storage.folders import FormatError


class RunInUseError(RuntimeError):
    """Another trainer is streaming to this folder."""


def lock(run: Path) -> contextlib.AbstractContextManager[None]:
    taken = RunInUseError(f"another trainer is streaming to {run}")
    return locking.hold(run / artifact.SNAPSHOTS / ".lock", taken)


class Snapshots:
    """For the process that holds the run's `lock`."""

    def __init__(self, run: Path, keep: int) -> None:
        self._keep, self._folder = keep, run / artifact.SNAPSHOTS
        self._positions = {path: _position(path) for path in numbered.folders(self._folder)}
        self._epoch = max((p.epoch for p in self._positions.values() if p), default=0)
        numbered.keep_newest(self._folder, len(self._positions))  # Frees what a crash left.

    def new_epoch(self) -> int:
        """Later than any before it; the time keeps it so even if the folder was emptied."""
        self._epoch = max(self._epoch + 1, time.time_ns() // 1000)
        return self._epoch

    def next_number(self) -> int:
        return numbered.next_number(self._folder)

    def added(self, path: Path, position: Position) -> tuple[int, set[int]]:
        """Prunes. Returns the sequence that the oldest snapshot left has, and the epochs past."""
        self._positions[path] = position
        past = {p.epoch for p in self._positions.values() if p} - {position.epoch}
        numbered.keep_newest(self._folder, self._keep)
        self._positions = {kept: p for kept, p in self._positions.items() if kept.exists()}
        kept = (p.sequence for p in self._positions.values() if p and p.epoch == position.epoch)
        return min(kept), past


def _position(path: Path) -> Position | None:
    try:
        stream = artifact.Artifact(path).stream
    except FormatError:
        return None
    return stream.position if stream else None
