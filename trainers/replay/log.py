"""A finite log as a replay needs it: whole, and with the arrival of every item."""

import dataclasses
from typing import Self

import numpy as np

from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.serving.id_rules import UNKNOWN_USER
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data import sizing
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.reader import Dataset, Reader
from jmemlayer.trainers.data.schema import Capacities
from jmemlayer.trainers.data.times import ALWAYS, NEVER
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.replay.delays import SECOND


@dataclasses.dataclass(frozen=True)
class ReplayLog:
    """The first half of the events is the warm-up. Columns' kinds and bins are fitted to it."""

    dataset: Dataset
    events: Events
    # Every item, listed or not. One that has not arrived by its first event arrives with it.
    keys: np.ndarray  # Sorted.
    arrival: np.ndarray
    retirement: np.ndarray
    rows: np.ndarray  # In the catalogue, or -1.
    event_items: np.ndarray  # Each event's item, as a position in `keys`.
    repeated: np.ndarray  # bool[events]: on a log with no labels, the user had met the item before.
    evaluated: np.ndarray  # The positions of the second half's events that are not repeated.
    item_ages: np.ndarray  # float[events], seconds; NaN where unknown
    age_since: str
    warm_up_capacities: Capacities  # For tables in which a size affects the predictions.

    @classmethod
    def read(cls, reader: Reader, dataset: Dataset, data: Data, settings: Settings) -> Self:
        """`dataset` is what `reader` fitted to the warm-up."""
        log, items = reader.log, dataset.items
        events, half = log.read(0, len(log)), len(log) // 2
        seen, firsts = np.unique(events.item, return_index=True)
        keys = np.union1d(items.keys, seen)
        first_events = np.full(len(keys), NEVER)
        first_events[np.searchsorted(keys, seen)] = events.time[firsts]
        rows, event_items = items.rows_of(keys), np.searchsorted(keys, events.item)
        arrival = np.minimum(np.append(items.arrival, NEVER)[rows], first_events)
        retirement = np.append(items.retirement, NEVER)[rows]
        born = (arrival if data.item_time else first_events)[event_items]
        ages = np.where(born == ALWAYS, np.nan, (events.time - born) / SECOND)
        since = "arrival" if data.item_time else "first event"

        until = log.time_at(max(half - 1, 0))
        counts = sizing.count(data, dataset.schema, log.first(half), items, dataset.users, until)
        early = sizing.capacities(counts, settings, user_tower=False, followed=False)
        early = dataclasses.replace(early, user_memory=dataset.schema.capacities.user_memory)

        repeated = _repeated(events) if not data.labels else np.zeros(len(events), bool)
        evaluated = half + np.flatnonzero(~repeated[half:])
        if not len(evaluated):
            raise InputError(
                "every event of the log's second half repeats an earlier one of the same user and"
                " item, so there is nothing new to recommend"
            )
        of_items, of_events = (keys, arrival, retirement, rows), (event_items, repeated, evaluated)
        return cls(dataset, events, *of_items, *of_events, ages, since, early)

    @property
    def warm_up(self) -> int:
        return len(self.events) // 2

    def item_news(self) -> np.ndarray:
        """The times, in order, at which an item arrives, changes or retires."""
        changes, _ = self.dataset.items.changes()
        return np.unique(np.concatenate([self.arrival, self.retirement, changes]))

    def item_tokens(self, items: np.ndarray, times: np.ndarray) -> Tokens:
        """The item tower's input, from the records that are in force at these `times`."""
        return self.dataset.items.tower_tokens(self.keys[items], self.rows[items], at=times)


def _repeated(events: Events) -> np.ndarray:
    """Logged-out users cannot be told apart, so none of their events counts as a repeat."""
    order = np.lexsort((events.item, events.user))  # It is stable, so a pair's first comes first.
    users, items, repeated = events.user[order], events.item[order], np.zeros(len(events), bool)
    repeated[order[1:]] = (users[1:] == users[:-1]) & (items[1:] == items[:-1])
    return repeated & (events.user != UNKNOWN_USER)
