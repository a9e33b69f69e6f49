"""What decides when records reach the training loop, and the clocks of finite and followed logs."""

import dataclasses
import enum
from typing import NamedTuple, Protocol

import grain
import numpy as np

from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.event_log import EventLog
from jmemlayer.trainers.data.events import Events

# Python's share of the time falls with the number of steps that one call to the device runs.
EVENTS_PER_CALL = 8192

_READ_AHEAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)


class Backlog(enum.IntEnum):
    """The work that the pool has, which decides how long the loop may wait for events."""

    NONE = 0
    STALE = 1  # Some cached rows are older than the weights.
    URGENT = 2  # Some items are not cached yet, or are retired and still cached.


class Arrivals(NamedTuple):
    events: Events
    items: Arrays  # As `Catalogue.update` takes them.


class Clock(Protocol):
    """Hands the loop its records. Every process makes the same calls, and gets the same ones."""

    live: bool  # Whether the loop waits for events, and so has time to refresh the pool alone.
    steps_per_call: int  # The steps that are compiled into one call to the device.
    now: int  # In microseconds since 1970: the time of the last arrivals, or of the start.
    timeout: int  # In microseconds: the longest that it waits.
    ended: bool  # Whether the last event has been taken.

    def take(self, backlog: Backlog) -> Arrivals:
        """The next records. A live clock may wait first, and may give none."""


class LogClock:
    """A finite log, as fast as it can be trained on. The time is that of the events."""

    live, timeout, rejected = False, 0, 0

    def __init__(self, log: EventLog, batch_size: int, state: Arrays) -> None:
        self.steps_per_call = max(1, min(EVENTS_PER_CALL, len(log)) // batch_size)
        self._position, self._length = int(state.get("position", 0)), len(log)
        self._horizon, self.ended = log.horizon, self._position >= len(log)
        self.now = min(log.time_at(max(self._position - 1, 0)), self._horizon)
        size = self.steps_per_call * batch_size
        starts = grain.MapDataset.source(range(self._position, len(log), size))
        blocks = starts.map(lambda start: log.read(start, start + size))
        self._blocks = iter(blocks.to_iter_dataset(_READ_AHEAD))

    def take(self, backlog: Backlog) -> Arrivals:
        events = next(self._blocks)
        events = dataclasses.replace(events, time=np.minimum(events.time, self._horizon))
        self._position += len(events)
        self.now, self.ended = int(events.time[-1]), self._position >= self._length
        return Arrivals(events, {})

    def get_state(self) -> Arrays:
        return {"position": np.array(self._position)}

    def close(self) -> None:
        self._blocks.close()
