"""Chooses the rows of a catalogue that each step refreshes. It reads no file and no clock."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jmemlayer.trainers.data.times import ALWAYS, NEVER

_NO_ROWS = np.zeros(0, np.int64)


class Turn(NamedTuple):
    """What one step should do for the pool."""

    rows: np.ndarray  # Distinct rows to write, all of which exist.
    new: int  # The first `new` of them have just arrived or changed.
    retired: np.ndarray  # The rows that have left since the last turn, to delete from the cache.


class Pool:
    """Chooses which items each training step caches, beside those of its events.

    It deals in row numbers of a catalogue that you keep. It cycles through the rows that exist, so
    that every cached row follows the tower. Rows that arrive after `start` go first, in order of
    arrival. They take at most three quarters of a turn, so the cycle never stops.

    Args:
        arrival: For each row, the time from which it exists. Times are integers in any one unit.
        retirement: For each row, the time at which it ceases to exist. By default, never.
        start: The present time. Rows that exist by then are not new.

    >>> pool = Pool([0, 0, 0, 7], start=0)
    >>> pool.turn(now=0, size=2).rows.tolist(), pool.turn(now=7, size=2).rows.tolist()
    ([0, 1], [3, 2])
    """

    def __init__(
        self, arrival: ArrayLike, retirement: ArrayLike = NEVER, start: int = ALWAYS
    ) -> None:
        self.now = start
        self._arrival = np.array(arrival, np.int64)
        self._length = len(self._arrival)
        self._retirement = np.full(self._length, retirement, np.int64)
        self.first_retirement = int(self._retirement.min(initial=NEVER))  # Or earlier.
        self._next = 0
        self._counted: np.ndarray  # Which rows `size` includes.
        self._queue = self._retired = self._times = self._planned = _NO_ROWS
        self._plan_all()

    @property
    def urgent(self) -> bool:
        """Whether new or retired rows wait for a turn."""
        return bool(len(self._queue) or len(self._retired))

    @property
    def waiting(self) -> int:
        """The number of new or changed rows that wait for a turn."""
        return len(self._queue)

    def exists(self, rows: np.ndarray) -> np.ndarray:
        """Returns whether each of `rows` has arrived, and has not retired."""
        return (self._arrival[rows] <= self.now) & (self.now < self._retirement[rows])

    def schedule(self, rows: ArrayLike, arrival: ArrayLike, retirement: ArrayLike = NEVER) -> None:
        """Adds rows, or changes them. Those that exist by now go first, as new ones do.

        Args:
            rows: Distinct row numbers.
            arrival: For each, the time from which it exists.
            retirement: For each, the time at which it ceases to exist.
        """
        rows = np.asarray(rows, np.int64)
        if rows.min(initial=0) < 0:
            raise ValueError("rows are numbered from 0")
        self._length = max(self._length, int(rows.max(initial=-1)) + 1)
        if self._length > len(self._arrival):
            spare = np.full(2 * self._length - len(self._arrival), NEVER)
            self._arrival = np.append(self._arrival, spare)
            self._retirement = np.append(self._retirement, spare)
            self._counted = np.append(self._counted, np.zeros(len(spare), bool))
        self._arrival[rows], self._retirement[rows] = arrival, retirement
        self.first_retirement = int(self._retirement[rows].min(initial=self.first_retirement))
        self._sort_out(rows)
        self._plan(rows)

    def advance(self, now: int) -> None:
        """Lets rows arrive and retire, up to the time `now`. Time never goes back."""
        self.now = max(self.now, now)
        due = np.searchsorted(self._times, self.now, side="right")
        if due:
            self._sort_out(self._planned[:due])
            self._times, self._planned = self._times[due:], self._planned[due:]

    def turn(self, now: int, size: int) -> Turn:
        """Returns up to `size` rows, for a step at the time `now`."""
        self.advance(now)
        most = size - size // 4
        new, self._queue = self._queue[:most], self._queue[most:]
        new = _distinct(new[self.exists(new)])
        cycle = self._cycle(size - len(new))
        rows = np.concatenate([new, cycle[~np.isin(cycle, new)]]) if len(new) else cycle
        retired, self._retired = self._retired[~self.exists(self._retired)], _NO_ROWS
        return Turn(rows, len(new), _distinct(retired))

    def get_state(self) -> dict[str, np.ndarray]:
        """What to checkpoint. With the rows' times, it decides all later turns."""
        cursor = np.array([self.now, self._next])
        return {"cursor": cursor, "queue": self._queue, "retired": self._retired}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Goes on from the `state` that `get_state` returned."""
        self.now, self._next = state["cursor"].tolist()
        self._queue, self._retired = state["queue"], state["retired"]
        self._plan_all()

    def _sort_out(self, rows: np.ndarray) -> None:
        distinct = np.unique(rows)
        self.size += int(self.exists(distinct).sum() - self._counted[distinct].sum())
        self._counted[distinct] = self.exists(distinct)
        self._queue = np.append(self._queue, rows[self.exists(rows)])
        self._retired = np.append(self._retired, rows[self._retirement[rows] <= self.now])

    def _plan_all(self) -> None:
        self._counted = self.exists(np.arange(len(self._arrival)))
        self.size = int(self._counted.sum())  # The number of rows that exist.
        self._times = self._planned = _NO_ROWS
        self._plan(np.arange(self._length))

    def _plan(self, rows: np.ndarray) -> None:
        """Notes, in time order, when each of `rows` will next need a look."""
        times = np.append(self._arrival[rows], self._retirement[rows])
        ahead = np.flatnonzero((self.now < times) & (times < NEVER))
        if len(ahead):
            ahead = ahead[np.argsort(times[ahead], kind="stable")]
            places = np.searchsorted(self._times, times[ahead], side="right")
            self._times = np.insert(self._times, places, times[ahead])
            self._planned = np.insert(self._planned, places, np.tile(rows, 2)[ahead])

    def _cycle(self, size: int) -> np.ndarray:
        found, span = _NO_ROWS, 0
        while len(found) < size and span < self._length:
            span = min(max(4 * span, size), self._length)
            rows = (self._next + np.arange(span)) % self._length
            found = rows[self.exists(rows)][:size]
        if len(found):
            self._next = int(found[-1]) + 1
        return found


def _distinct(rows: np.ndarray) -> np.ndarray:
    return rows[np.sort(np.unique(rows, return_index=True)[1])] if len(rows) > 1 else rows
