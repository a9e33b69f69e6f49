"""The clock of a replay: the trainer of `train --follow`, with the waiting taken out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.online.clocks import Arrivals, Backlog
from jmemlayer.trainers.replay.delays import Delays, microseconds, next_multiple
from jmemlayer.trainers.replay.log import ReplayLog


class Schedule(NamedTuple):
    """When the trainer wakes, other than to refresh stale rows. All systems share it."""

    start: int
    times: np.ndarray
    ends: np.ndarray  # The events that it has taken by then.

    @property
    def step_times(self) -> np.ndarray:
        """Of the steps that have events."""
        return self.times[np.diff(self.ends, prepend=0) > 0]

    def trained_at(self, events: np.ndarray) -> np.ndarray:
        """When the events at these positions are trained on."""
        return self.times[np.searchsorted(self.ends, events, side="right")]


def plan(log: ReplayLog, batch_size: int, delays: Delays) -> Schedule:
    """The trainer wakes for a full batch, at the timeout, and when an item arrives or retires."""
    times, timeout = log.events.time, microseconds(delays.pool_interval)
    cutoffs = times - microseconds(delays.serving_delay)
    news = np.unique(np.append(log.arrival, log.retirement))
    now, taken, wakes = int(cutoffs[0]), 0, []
    while taken < len(times):
        last = min(taken + batch_size, len(times)) - 1
        due = min(int(times[last]), next_multiple(max(now, int(times[taken])), timeout))
        first = np.searchsorted(news, now, side="right")
        if first < len(news) and news[first] <= cutoffs[-1]:
            # Changes that no request or snapshot comes between share a step.
            request = max(log.warm_up, np.searchsorted(cutoffs, news[first]))
            snapshot = next_multiple(int(news[first]), microseconds(delays.rebuild_interval))
            if (seen := min(cutoffs[request] + 1, snapshot)) <= due:
                due = int(news[np.searchsorted(news, seen) - 1])
        now = max(now, due)
        taken = min(int(np.searchsorted(times, now, side="right")), last + 1)
        wakes.append((now, taken))
    return Schedule(int(cutoffs[0]), *np.array(wakes).T)


class EventClock:
    """Jumps from step to step. `before` is called with each new time, before the trainer acts."""

    live, steps_per_call = True, 1

    def __init__(
        self, log: ReplayLog, schedule: Schedule, delays: Delays, before: Callable[[int], None]
    ) -> None:
        self._events, self._schedule, self._before = log.events, schedule, before
        self.timeout = microseconds(delays.pool_interval)
        self._wakes = self.taken = 0
        self.now, self.ended = schedule.start, False

    def take(self, backlog: Backlog) -> Arrivals:
        start = self.taken
        if not self.ended:
            waits = {
                Backlog.URGENT: self.now,
                Backlog.STALE: next_multiple(self.now, self.timeout),
            }
            due = int(self._schedule.times[self._wakes])
            self.now = min(due, waits.get(backlog, NEVER))
            if self.now == due:
                self.taken, self._wakes = int(self._schedule.ends[self._wakes]), self._wakes + 1
            self.ended = self.taken == len(self._events)
            self._before(self.now)
        return Arrivals(self._events[start : self.taken], {})
