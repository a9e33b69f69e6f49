"""When a streamer checks the model, copies its parameters, audits it and writes a snapshot."""

import enum
import math
import time
from collections.abc import Callable

import jax
import numpy as np

from jmemlayer.deltas.message import Position
from jmemlayer.deltas.sender import Sender
from jmemlayer.serving.artifacts.manifest import Manifest
from jmemlayer.storage import processes

_PARAMETER_BYTES_PER_SECOND = 2**24  # Large dense parameters go out less often.
_AUDITED_BYTES_PER_SECOND = 2**26  # Large tables are audited less often.
_MIN_LOG_BYTES = 2**28  # A log longer than this and than a snapshot brings the next one forward.
_SNAPSHOT_REST = 20  # Periodic snapshots are this many times their duration apart, at least.
_REPAIR_SECONDS = 1.0  # Between snapshots that make up for a fault.
_MAX_STEPS_BETWEEN_AGREEMENTS = 32
_CHECK_REST = 40  # A busy trainer's checks are this many times their duration apart.
_MOST_CHECK_REST_SECONDS = 0.25  # But no further apart than this, since changes wait for a check.


class Due(enum.IntEnum):
    """The work that is due after a step. Each kind includes those before it."""

    NOTHING, CHECK, PARAMETERS, AUDIT, SNAPSHOT = range(5)


class Schedule:
    """Spaces out a streamer's work, so that it takes little of the trainer's time.

    With several processes, the first one's clock decides for all.
    `check_interval` is None for a streamer that has no check.
    """

    def __init__(
        self,
        manifest: Manifest,
        check_interval: float | None,
        parameter_interval: float,
        snapshot_interval: float,
    ) -> None:
        self.manifest, self._snapshot_interval = manifest, snapshot_interval
        sending = manifest.parameter_bytes / _PARAMETER_BYTES_PER_SECOND
        self._parameter_interval = max(parameter_interval, sending)
        self._check_interval = check_interval or math.inf
        # Rows and dense parameters of one moment go out together, unless those are too large.
        self._check = Due.PARAMETERS if sending <= self._check_interval else Due.CHECK
        self._check_at = self._rested_at = 0.0 if check_interval else math.inf
        self.published, self._published_bytes = Position(0, 0), 0
        self.num_snapshots, self.published_at = 0, time.monotonic()
        self._parameters_at = self._audit_at = self._snapshot_at = self._repair_at = 0.0
        self._steps_to_skip, self._last_agreement = 0, (time.monotonic(), 1)
        self._records_observed = 0

    def due(self, sender: Sender | None, may_snapshot: bool, busy: bool) -> Due:
        """What to do after this step. Only the first process has a `sender`."""

        def decide() -> Due:
            now = time.monotonic()
            if sender is None:
                return Due.NOTHING
            if may_snapshot and now >= self._repair_at and self._needs_snapshot(sender, now):
                return Due.SNAPSHOT
            idle = sender.capture.num_records == self._records_observed
            if now < self._parameters_at:
                check_at = self._rested_at if busy else self._check_at
                return Due.NOTHING if idle or now < check_at else self._check
            # An audit waits for the device, so a busy trainer's comes only with its snapshots.
            return Due.AUDIT if idle and now >= self._audit_at else Due.PARAMETERS

        return decide() if jax.process_count() == 1 else self._agreed(decide)

    def may_audit(self) -> bool:
        return bool(processes.numbers_of_first(time.monotonic() >= self._audit_at)[0])

    def observed(self, started: float, num_records: int, parameters: bool) -> None:
        now = time.monotonic()
        if parameters:
            self._parameters_at = now + self._parameter_interval
        if num_records != self._records_observed:  # The first change after a lull does not wait.
            rest = min(_CHECK_REST * (now - started), _MOST_CHECK_REST_SECONDS)
            self._check_at = started + self._check_interval
            self._rested_at = max(self._check_at, now + rest)
        self._records_observed = num_records

    def audited(self, started: float) -> None:
        self._audit_at = started + self.manifest.table_bytes / _AUDITED_BYTES_PER_SECOND

    def snapshot_failed(self, started: float) -> None:
        now = time.monotonic()
        self._repair_at = now + max(_REPAIR_SECONDS, now - started)

    def snapshot_written(self, started: float, position: Position, log_bytes: int) -> None:
        now = time.monotonic()
        rest = _SNAPSHOT_REST * (now - started) if self.num_snapshots else 0  # The first compiles.
        self._snapshot_at = now + max(self._snapshot_interval, rest)
        self._repair_at = min(now + max(_REPAIR_SECONDS, now - started), self._snapshot_at)
        self.published, self._published_bytes = position, log_bytes
        self.num_snapshots, self.published_at = self.num_snapshots + 1, started

    def _needs_snapshot(self, sender: Sender, now: float) -> bool:
        capture = sender.capture
        if capture.non_finite:
            return False
        if sender.failure or capture.broken or Position(sender.epoch, sender.lost) > self.published:
            return True
        if now >= self._snapshot_at:
            return sender.sequence > self.published.sequence or capture.has_changes
        log_bytes = sender.totals.bytes - self._published_bytes
        return log_bytes > _MIN_LOG_BYTES and log_bytes > self.manifest.table_bytes

    def _agreed(self, decide: Callable[[], Due]) -> Due:
        """Shares the first process's decision. That is a collective, so most steps skip it."""
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return Due.NOTHING
        now, (then, steps) = time.monotonic(), self._last_agreement
        interval = min(self._check_interval, self._parameter_interval)
        steps = int(steps * interval / 4 / max(now - then, 1e-6))
        due, steps = processes.numbers_of_first(
            decide(), np.clip(steps, 1, _MAX_STEPS_BETWEEN_AGREEMENTS)
        )
        self._steps_to_skip, self._last_agreement = steps - 1, (now, steps)
        return Due(due)
