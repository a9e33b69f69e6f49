"""Works out how some events change activity records, and how each record stood at each event."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jmemlayer.trainers.online.activity import COUNTS, FIRST, LAST, TIME_OFFSET, RecordLayout
from jmemlayer.trainers.online.model import HALF_LIVES

_DECAY_RATES = np.array([math.log(2) / (1e6 * seconds) for seconds in HALF_LIVES], np.float32)


class Timeline:
    """Applies events to one table's records, and answers for each event what it would have read.

    An event sees only those of a strictly earlier time, so that the impressions of one page do not
    see each other's clicks. Nor does it see those that would still have been waiting for a step.

    Args:
        layout: Of the records.
        records: As they stood before the events. `add_counts` and `add_entries` change them.
        times: Of the events, in any order.
        places: For each event, the records that it reads, `[n, reads]`. It changes the first.
        timeout: The microseconds between steps, or 0 if events never wait.

    Attributes:
        seen: What was read at `places`, `[n, reads, width]`, once both methods have been called.
    """

    def __init__(
        self,
        layout: RecordLayout,
        records: np.ndarray,
        times: np.ndarray,
        places: np.ndarray,
        timeout: int,
    ) -> None:
        self._layout, self._records, self._times, self._places = layout, records, times, places
        # One number orders the events, and the reads, by record and then by time.
        in_order, starts = np.sort(times), places * np.int64(len(times))
        self._happens = starts[:, 0] + np.searchsorted(in_order, times)
        self._reads = starts + np.searchsorted(in_order, times - times % max(timeout, 1))[:, None]
        self._order = np.argsort(self._happens, kind="stable")
        self.seen = records.take(places, axis=0)

    def add_counts(self, amounts: np.ndarray, chosen: np.ndarray) -> None:
        """Adds each `chosen` event's `amounts` to counts that fade at each half-life."""
        if not (head := self._layout.head):
            return
        events, starts, sizes, before = self._sorted(chosen)
        rows, times = self._places[events, 0], self._times[events] + TIME_OFFSET
        counts = amounts[events, None].repeat(len(HALF_LIVES), axis=1)
        # Each round doubles the number of earlier events that a running sum includes.
        depth, reach = np.arange(len(events)) - starts[rows], 1
        while len(later := np.flatnonzero(depth >= reach)):
            counts[later] += counts[later - reach] * _decay(times[later] - times[later - reach])
            reach *= 2

        after = self._records[rows, :head]
        stored = after[:, COUNTS:].view(np.float32)[:, : len(HALF_LIVES) * self._layout.channels]
        last = np.maximum(after[:, LAST], times)  # A followed log may bring an event late.
        counts *= _decay(last - times)
        counts += stored.reshape(counts.shape) * _decay(last - after[:, LAST])
        stored[:], after[:, LAST] = counts.reshape(stored.shape), last
        after[:, FIRST] = np.where(after[:, FIRST] == 0, times[starts[rows]], after[:, FIRST])

        states = np.concatenate([after, self._records[:, :head]])
        latest = np.where(before > 0, starts[self._places] + before - 1, len(after) + self._places)
        self.seen[..., :head] = states[latest]
        self._records[sizes > 0, :head] = after[(starts + sizes - 1)[sizes > 0]]

    def add_entries(self, entries: np.ndarray, chosen: np.ndarray) -> None:
        """Puts each `chosen` event's entry at the front of its record's list."""
        head, depth, size = self._layout.head, self._layout.depth, len(self._layout.columns)
        if not (depth and size and chosen.any()):
            return
        events, starts, sizes, before = self._sorted(chosen)
        # Each record that changes has a stretch of `tape` with its new entries, newest first, and
        # then its old ones. Its list at any moment is a window on that.
        changed, rows = np.flatnonzero(sizes), self._places[events, 0]
        tape = np.empty((len(changed) * depth + len(events), size), np.int64)
        windows = sliding_window_view(tape.reshape(-1), depth * size, writeable=True)[::size]
        old = (np.cumsum(sizes > 0) - 1) * depth + starts + sizes
        windows[old[changed]] = self._records[changed, head:]
        tape[old[rows] - 1 - (np.arange(len(events)) - starts[rows])] = entries[events]
        later = before > 0
        self.seen[later, head:] = windows[old[self._places[later]] - before[later]]
        self._records[changed, head:] = windows[(old - sizes)[changed]]

    def _sorted(self, chosen: np.ndarray) -> tuple[np.ndarray, ...]:
        """The events by record and time; each record's start and count among them; and for each
        read, how many of its record's events came before it.
        """
        events = self._order[chosen[self._order]]
        sizes = np.bincount(self._places[events, 0], minlength=len(self._records))
        starts, before = np.cumsum(sizes) - sizes, np.empty_like(self._reads)
        # In order, the searches hit the cache.
        before[self._order] = np.searchsorted(self._happens[events], self._reads[self._order])
        return events, starts, sizes, before - starts[self._places]


def _decay(microseconds: np.ndarray) -> np.ndarray:
    return np.exp(-microseconds.astype(np.float32)[:, None] * _DECAY_RATES)[..., None]
