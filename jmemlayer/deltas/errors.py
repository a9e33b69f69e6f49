"""Errors that background work survives, kept for its statistics."""

import logging
import time

_LOGGER = logging.getLogger("jmemlayer")
_QUIET_SECONDS = 30


class ErrorCount:
    """Counts errors, keeps the last, and logs a warning at most every half minute."""

    def __init__(self, activity: str) -> None:
        self.count, self._activity, self._quiet_until = 0, activity, 0.0
        self.last: str | None = None

    def note(self, error: BaseException | str, urgent: bool = False) -> None:
        """An `urgent` error is logged however recent the last warning is."""
        self.last = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
        self.count += 1
        if urgent or time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            _LOGGER.warning("%s: %s", self._activity, self.last)
