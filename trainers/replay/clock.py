"""The clock of a replay: the trainer of `train --follow`, with the waiting taken out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.clocks import Arrivals, Backlog
from jmemlayer.trainers.replay.delays import Delays, microseconds, next_multiple
from jmemlayer.trainers.replay.log import ReplayLog


class Schedule(NamedTuple):
    """When the trainer wakes. All systems share it."""

    start: int
    times: np.ndarray
    ends: np.ndarray  # The number of events that it has taken by each of those times.
    offline: int  # This many wakes come first, and take full batches as `train` does from a file.

    @property
    def step_times(self) -> np.ndarray:
        """The times of the steps that have events."""
        return self.times[np.diff(self.ends, prepend=0) > 0]

    def trained_at(self, events: np.ndarray) -> np.ndarray:
        """When the events at these positions are trained on."""
        return self.times[np.searchsorted(self.ends, events, side="right")]


def plan(log: ReplayLog, batch_size: int, delays: Delays) -> Schedule:
    """Decides when the trainer steps.

    It takes full batches until the oldest checkpoint that any request will be served from. After
    that it is live: it wakes for a full batch, at the timeout, and when the catalogue changes.
    """
    times, timeout = log.events.time, microseconds(delays.pool_interval)
    cutoffs = times - microseconds(delays.serving_delay)
    live_from = cutoffs[log.warm_up] - microseconds(delays.oldest_checkpoint)
    taken = int(np.searchsorted(times, live_from, side="right")) // batch_size * batch_size
    wakes = [(int(times[end - 1]), end) for end in range(batch_size, taken + 1, batch_size)]
    now, offline, news = wakes[-1][0] if wakes else int(cutoffs[0]), len(wakes), log.item_news()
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
    wake_times, ends = np.array(wakes).T.copy()
    return Schedule(int(cutoffs[0]), wake_times, ends, offline)


class EventClock:
    """Jumps from step to step through one part of a schedule: the offline part, or the `live` one.

    `before` is called with each new time, before the trainer acts. New items that one step cannot
    hold get more steps at once. Rows that are merely stale get none: they wait for the next event.
    """

    steps_per_call = 1

    def __init__(
        self,
        events: Events,
        schedule: Schedule,
        delays: Delays,
        before: Callable[[int], None],
        live: bool,
    ) -> None:
        self._events, self._schedule, self._before, self.live = events, schedule, before, live
        self.timeout = microseconds(delays.pool_interval)
        self._wake = schedule.offline if live else 0
        self._last = len(schedule.times) if live else schedule.offline
        self.now = int(schedule.times[self._wake - 1]) if self._wake else schedule.start
        self._taken = int(schedule.ends[self._wake - 1]) if self._wake else 0
        self.ended = self._wake == self._last

    def take(self, backlog: Backlog) -> Arrivals:
        start = self._taken
        if not self.ended:
            due = int(self._schedule.times[self._wake])
            if not (self.live and backlog == Backlog.URGENT):
                self.now = due
            if self.now == due:
                self._taken, self._wake = int(self._schedule.ends[self._wake]), self._wake + 1
            self.ended = self._wake == self._last
            self._before(self.now)
        return Arrivals(self._events[start : self._taken], {})
