"""Cuts deltas at an interval and appends them to a log, on threads of its own."""

import collections
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterable

from jmemlayer.deltas.capture import Capture
from jmemlayer.deltas.errors import ErrorCount
from jmemlayer.deltas.logs import Log
from jmemlayer.deltas.message import Position, encode

_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.1, 1.0
_CHECK_SECONDS = 0.2


@dataclasses.dataclass
class Totals:
    """What has been appended."""

    messages: int = 0
    rows: int = 0
    bytes: int = 0


class Sender:
    """One epoch's writer. One thread coalesces and cuts, and the other alone waits for the log.

    Nothing is cut while a message is unsent, so changes coalesce for as long as the log is away.
    """

    def __init__(
        self,
        capture: Capture,
        open_log: Callable[[int], Log],
        epoch: int,
        interval: float,
        totals: Totals,
        errors: ErrorCount,
    ) -> None:
        self.epoch, self.capture, self._interval = epoch, capture, interval
        self._open_log, self._log = open_log, open_log(epoch)
        self.totals, self._errors = totals, errors
        self.sequence = 0  # Of the last message cut.
        self.appended = 0
        self.lost = 0  # Messages that the log had accepted are lost or damaged, up to this one.
        self.failure: str | None = None  # Why this epoch cannot go on.
        self._holding = False  # Whether it has reported the parameters that are not finite.
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._outbox: collections.deque[tuple[bytes, int]] = collections.deque()
        self._chores: dict[object, Callable[[], None]] = {}
        self._cutting, self._changed = threading.Lock(), threading.Condition()
        self._stopped, self._hurried = threading.Event(), threading.Event()
        self._cutter = threading.Thread(target=self._cut_loop, name="jmemlayer-cut", daemon=True)
        self._appender = threading.Thread(target=self._send_loop, name="jmemlayer-log", daemon=True)
        self._cutter.start()
        self._appender.start()

    def mark(self) -> tuple[Position, bool]:
        """Where a snapshot of the last observed state belongs in the log.

        Returns the position of the last message, and whether that state has changes that are not
        yet cut. Messages up to that position are no newer than the state, and later ones no older.
        """
        with self._cutting:
            self.capture.coalesce()
            self.failure = self.failure or self.capture.broken
            return Position(self.epoch, self.sequence), self.capture.has_changes

    def cut_soon(self) -> None:
        """Has the next cut made at once, on its own thread."""
        self._hurried.set()

    def cut_now(self) -> None:
        """Cuts on this thread, unless a message is unsent. It does not wait for the log."""
        self._cut(wait=True)

    def flush(self, timeout: float) -> bool:
        """Whether the log had everything within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            complete = self._cut(wait=True)
            target = self.sequence
            if not self._wait(lambda: self.appended >= target, deadline - time.monotonic()):  # noqa: B023
                return False
            if complete or self.failure or self.capture.held:
                return not (self.failure or self.capture.held)

    def prune(self, before: int, epochs: Iterable[int]) -> None:
        """Asks for early messages, and the logs of other `epochs`, to be removed."""
        with self._changed:
            # The last message stays, to show how far the log got.
            self._chores["trim"] = lambda: self._log.trim(min(before, self.appended))
            self._chores |= {epoch: functools.partial(self._destroy, epoch) for epoch in epochs}
            self._changed.notify_all()

    def stop(self, timeout: float = 0) -> None:
        """Gives the log `timeout` seconds for its pruning. What is unsent is dropped."""
        self._stopped.set()
        self._hurried.set()
        with self._changed:
            self._changed.notify_all()
        self._cutter.join()
        self._appender.join(timeout)

    def _cut_loop(self) -> None:
        while True:
            self._hurried.wait(self._interval)
            self._hurried.clear()
            if self._stopped.is_set():
                return
            self._cut(wait=False)

    def _cut(self, wait: bool) -> bool:
        with self._cutting:
            try:
                self.capture.coalesce(wait)
                held = bool(self._outbox or self.failure)
                deltas = [] if held else self.capture.cut(wait)
                self.failure = self.failure or self.capture.broken
                self._report_non_finite()
                if held or self.failure:
                    return False
                for delta in deltas:
                    message = encode(Position(self.epoch, self.sequence + 1), delta)
                    self.sequence += 1
                    self._outbox.append((message, delta.num_rows))
            except Exception as error:  # Changes may be lost, which a new epoch makes good.
                self.failure = f"{type(error).__name__}: {error}"
                return False
        if deltas:
            with self._changed:
                self._changed.notify_all()
        return True

    def _report_non_finite(self) -> None:
        names = self.capture.non_finite
        if names and not self._holding:
            self._errors.note(
                f"the parameters {list(names)} are not finite: predictors keep the last good state"
                " until they are",
                urgent=True,
            )
        self._holding = bool(names)

    def _send_loop(self) -> None:
        def has_work() -> bool:
            return bool(self._outbox or self._chores) or self._stopped.is_set()

        stopping, listen_at = False, 0.0
        while not stopping:
            busy = self._wait(has_work, _CHECK_SECONDS)
            stopping = self._stopped.is_set()
            try:
                if not busy:
                    self._found(self._log.head())
                self._do_chores()  # First, since they may be what makes room.
                if time.monotonic() >= listen_at:
                    listen_at = time.monotonic() + _CHECK_SECONDS
                    self._reported(self._log.reported())
            except Exception as error:
                self._failed(error)
            try:
                while self._outbox and not self._stopped.is_set():
                    self._append()
            except Exception as error:
                self._failed(error)
        self._log.close()

    def _append(self) -> None:
        message, rows = self._outbox[0]
        self._found(self._log.append(self.appended + 1, message))
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.totals.messages += 1
        self.totals.rows += rows
        self.totals.bytes += len(message)
        with self._changed:
            self._outbox.popleft()
            self.appended += 1
            self._changed.notify_all()

    def _found(self, head: int) -> None:
        if head < self.appended and self.lost < self.appended:
            self.lost = self.appended
            self._errors.note(f"the log has lost messages {head + 1} to {self.appended}")

    def _reported(self, sequence: int) -> None:
        if self.lost < sequence <= self.appended:
            self.lost = sequence
            self._errors.note(f"a predictor found message {sequence} missing or damaged")

    def _do_chores(self) -> None:
        with self._changed:
            chores = dict(self._chores)
        for key, chore in chores.items():
            chore()
            with self._changed:
                if self._chores[key] is chore:
                    del self._chores[key]

    def _destroy(self, epoch: int) -> None:
        with contextlib.closing(self._open_log(epoch)) as log:
            log.destroy()

    def _failed(self, error: Exception) -> None:
        self._errors.note(error)
        self._stopped.wait(self._retry_seconds)
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout)
