"""A trainer's heartbeat: a small file beside its snapshots, which also tells of its gate."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from jmemlayer.deltas.errors import ErrorCount
from jmemlayer.deltas.message import Position
from jmemlayer.serving.artifacts import artifact
from jmemlayer.storage import files, folders, paths

FORMAT_VERSION = 1

_BEAT_SECONDS = 1.0
_STORE_BEAT_SECONDS = 2.0  # Google Cloud Storage takes one write a second to an object.
_LOG = logging.getLogger("jmemlayer")


class Status(msgspec.Struct, frozen=True):
    trainer: str  # "running", or "stopped" once it has closed its streamer.
    gate: str  # "open", "closed" or "paused".
    gate_reason: str | None
    position: Position  # Of the last message that the log accepted.
    updated_at: float  # The Unix time of the last `Streamer.update`.
    written_at: float
    format_version: int = FORMAT_VERSION

    def report(self) -> dict[str, Any]:
        """Returns this status as fields of `FollowerStats`."""
        now = time.time()
        return {
            "trainer": self.trainer,
            "gate": self.gate,
            "gate_reason": self.gate_reason,
            "heartbeat_age": max(0.0, now - self.written_at),
            "update_age": max(0.0, now - self.updated_at),
        }


def path_in(run: paths.Location) -> paths.Location:
    return run / artifact.SNAPSHOTS / "status.json"


def parse(data: bytes | None) -> Status | None:
    with folders.reporting_damage("the run's status.json"):
        return None if data is None else msgspec.json.decode(data, type=Status)


def read(run: paths.Location) -> Status | None:
    return parse(files.read(path_in(run)))


class Heartbeat:
    """Writes what `status` returns every second or two, on a thread of its own."""

    def __init__(
        self, run: paths.Location, status: Callable[[], Status], errors: ErrorCount
    ) -> None:
        self._run, self._status, self._errors = run, status, errors
        self.rolled_back = False
        self._stopping, self._hurried = False, threading.Event()
        self._thread = threading.Thread(target=self._beat, name="jmemlayer-heartbeat", daemon=True)
        self._hurried.set()
        self._thread.start()

    def beat_soon(self) -> None:
        self._hurried.set()

    def stop(self) -> None:
        """Writes one last beat, and ends the thread."""
        self._stopping = True
        self._hurried.set()
        self._thread.join()

    def _beat(self) -> None:
        last = False
        while not last:
            self._hurried.wait(_STORE_BEAT_SECONDS if paths.is_remote(self._run) else _BEAT_SECONDS)
            self._hurried.clear()
            last = self._stopping
            try:
                files.write(path_in(self._run), msgspec.json.encode(self._status()))
                self._note_rollback()
            except (OSError, folders.FormatError) as error:
                self._errors.note(error)

    def _note_rollback(self) -> None:
        held = artifact.held(self._run)
        if held and not self.rolled_back:
            _LOG.warning("Predictors are rolled back to %s until the run is released.", held)
        elif self.rolled_back and not held:
            _LOG.info("The run is released, and predictors follow it again.")
        self.rolled_back = held is not None
