"""Notices what is odd about a log as a whole, though each of its events is sound."""

import numpy as np

from jmemlayer.serving.id_rules import UNKNOWN_USER
from jmemlayer.trainers.config import Data
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.errors import InputError

_TELLING_EVENTS = 100  # A followed label may be true for fewer events than these by chance.


class Watchdog:
    """Counts the events that have no user, and finds a label that is never false."""

    def __init__(self, data: Data) -> None:
        self._user, self._labels = data.user, [label.name for label in data.labels]
        self._always_true = np.ones(len(self._labels), bool)
        self._events = self._logged_out = self._reported = 0

    def note(self, events: Events) -> None:
        self._events += len(events)
        self._logged_out += int(np.count_nonzero(events.user == UNKNOWN_USER))
        if self._always_true.any():
            self._always_true &= events.labels.all(axis=0)

    def notes(self, place: object) -> list[str]:
        """Returns what to tell the user about a finite log."""
        return [f"{place}: {self._about_users()}."] if self._logged_out else []

    def check_labels(self, place: object) -> None:
        """Refuses a finite log from which the model would learn to say yes to everything."""
        if self._events and self._always_true.any():
            raise InputError(f"{place}: {self._about_labels()}")

    def take_warnings(self) -> list[str]:
        """Returns what is new to tell about a followed log. A count is told as it grows tenfold."""
        warnings = []
        if self._events >= _TELLING_EVENTS and self._always_true.any():
            warnings.append(self._about_labels())
            self._always_true[:] = False
        if self._logged_out >= max(10 * self._reported, 1):
            warnings.append(self._about_users())
            self._reported = self._logged_out
        return warnings

    def _about_users(self) -> str:
        return (
            f"column {self._user!r} is empty in {self._logged_out:,} of {self._events:,} events,"
            " which are trained on as those of one unknown user"
        )

    def _about_labels(self) -> str:
        name = self._labels[self._always_true.argmax()]
        advice = (
            "Leave out that --label"
            if len(self._labels) > 1
            else "If the log has only positives, leave out --label, and negatives will be sampled"
        )
        cause = f"label {name!r} is true for all {self._events:,} events, so it teaches nothing"
        return f"{cause}. {advice}"
