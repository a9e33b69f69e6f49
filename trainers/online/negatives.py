"""Samples the items that an event did not choose, for a log that has only positives.

Items drawn evenly from a large catalogue are too easy to teach a model much. So most draws go to
the items that have lately arrived or been engaged with, and the loss corrects for their chances.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numba
import numpy as np

from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.times import ALWAYS

_RECENT_ITEMS = 512
_RECENT_SHARE = 0.8  # Of the draws. The rest are uniform over all the items that exist.
_FLATNESS = 4.0  # The item at a rank of recency is drawn in proportion to 1 / (rank + this).


class Draws(NamedTuple):
    """For each of `n` events, its own item and then the sampled ones."""

    keys: np.ndarray  # int64[n, 1 + negatives]
    log_chances: np.ndarray  # float32, of one draw giving that item
    exists: np.ndarray  # bool: whether the item had arrived by the event's time
    asks_own: np.ndarray  # bool[n]: whether the metrics score the own item, or the first sampled


class NegativeSampler:
    """Keeps track of which items exist, as the events' time goes by.

    An item exists from its arrival in the catalogue, or else from its first event.

    Args:
        items: The catalogue. Pass any rows that it gains later to `expect`.
        negatives: The draws for each event.
        seed: With the number of events so far, it decides the draws.
    """

    def __init__(self, items: Catalogue, negatives: int, seed: int) -> None:
        self._items, self.negatives, self._seed = items, negatives, seed
        self._known, self._events = Catalogue(), 0
        self._tidied_at, self._tidy_size = ALWAYS, 0  # When retired items were last dropped.
        self._recent = np.full(_RECENT_ITEMS, -1, np.int32)  # Rows of `_known`, the latest first.
        self._coming = self._due = np.zeros(0, np.int64)  # Keys, and the times that order them.
        self.expect(np.arange(len(items)))

    def expect(self, rows: np.ndarray) -> None:
        """Notes when these rows of the catalogue arrive."""
        rows = rows[self._known.rows_of(self._items.keys[rows]) < 0]
        if len(rows):
            rows = rows[np.argsort(self._items.arrival[rows], kind="stable")]
            places = np.searchsorted(self._due, self._items.arrival[rows], side="right")
            self._coming = np.insert(self._coming, places, self._items.keys[rows])
            self._due = np.insert(self._due, places, self._items.arrival[rows])

    def draw(self, events: Events) -> Draws:
        """Samples for the next events. An item that has retired may be among the draws."""
        count, shape = len(events), (len(events), 1 + self.negatives)
        arrived = int(np.searchsorted(self._due, events.time.max(), "right")) if count else 0
        # Arrivals come first, so that an item exists for an event at the same time.
        keys = np.append(self._coming[:arrived], events.item)
        order = np.argsort(np.append(self._due[:arrived], events.time), kind="stable")
        self._coming, self._due = self._coming[arrived:], self._due[arrived:]
        existing = len(self._known)
        self._known.update({"keys": keys[order]})
        luck = np.random.default_rng([self._seed, self._events]).random((count, shape[1] + 1))
        rows, chances = np.zeros(shape, np.int32), np.ones(shape, np.float32)
        touched, exists = self._known.rows_of(keys[order]), np.ones(shape, bool)
        _draw_in_order(
            touched, order - arrived, existing, self._recent, luck, rows, chances, exists
        )
        draws = Draws(self._known.keys[rows], np.log(chances), exists, luck[:, -1] < 0.5)
        self._events += count
        if count and len(self._known) > 2 * self._tidy_size + _RECENT_ITEMS:
            self._forget_retired(int(events.time.min()))
        return draws

    def get_state(self) -> dict[str, np.ndarray]:
        counts = np.array([self._events, self._tidied_at, self._tidy_size])
        return {"known": self._known.keys, "recent": self._recent.copy(), "counts": counts}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._known, self._recent = Catalogue((), {"keys": state["known"]}), state["recent"].copy()
        self._events, self._tidied_at, self._tidy_size = state["counts"].tolist()
        dropped = self._items.has_retired(self._items.rows_of(self._coming), self._tidied_at)
        kept = ~(np.isin(self._coming, state["known"]) | dropped)
        self._coming, self._due = self._coming[kept], self._due[kept]

    def _forget_retired(self, now: int) -> None:
        """Otherwise, where items are short-lived, most uniform draws would hit a retired one."""
        keys = self._known.keys
        kept = ~self._items.has_retired(self._items.rows_of(keys), now)
        if not kept.all():
            recent = keys[self._recent[self._recent >= 0]]
            self._known = Catalogue((), {"keys": keys[kept]})
            rows = self._known.rows_of(recent)
            self._recent[:] = -1
            self._recent[: (rows >= 0).sum()] = rows[rows >= 0]
        self._tidied_at, self._tidy_size = now, len(self._known)


@numba.njit(nogil=True)
def _draw_in_order(
    touched: np.ndarray,
    events: np.ndarray,
    existing: int,
    recent: np.ndarray,
    luck: np.ndarray,
    rows: np.ndarray,
    chances: np.ndarray,
    exists: np.ndarray,
) -> None:
    """Each of `touched` is an event's row, or an arrival's where `events` is negative."""
    listed, negatives = 0, rows.shape[1] - 1
    while listed < len(recent) and recent[listed] >= 0:
        listed += 1
    for turn in range(len(touched)):
        own, event, own_rank = touched[turn], events[turn], listed
        span = math.log(1 + listed / _FLATNESS)
        share = _RECENT_SHARE if listed else 0.0
        for column in range(1 + negatives * (event >= 0)):
            row, rank = own, 0
            if column and existing:
                # Evenly spaced from one random start, which lessens the loss's noise.
                quantile = (luck[event, 0] + column / negatives) % 1
                if quantile < share:
                    rank = int(_FLATNESS * math.expm1(span * quantile / share))
                    row = recent[rank]
                else:
                    row = int(luck[event, column] * existing)
            if row >= existing:
                rank = listed
            while rank < listed and recent[rank] != row:
                rank += 1
            own_rank = own_rank if column else rank
            if event >= 0:
                chance = (1 - share) / max(existing, 1)
                if rank < listed:
                    chance += share * math.log1p(1 / (rank + _FLATNESS)) / span
                rows[event, column], chances[event, column] = row, chance
                exists[event, column] = row < existing
        listed = min(listed + (own_rank == listed), len(recent))
        for rank in range(min(own_rank, listed - 1), 0, -1):
            recent[rank] = recent[rank - 1]
        recent[0], existing = own, max(existing, own + 1)
