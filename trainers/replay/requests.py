"""Turns a log's events into the requests that would have come just before them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jmemlayer.serving.artifacts.recommending import MAX_EXCLUDED
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.serving.id_rules import UNKNOWN_USER
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.replay.log import ReplayLog

PAGE = 256


class Pairs(NamedTuple):
    """Users and items to score. The user's side has one row, or a row for each item."""

    inputs: dict[str, Any]  # As a predictor takes them.
    items: np.ndarray  # int[n]: positions in the log's `keys`.
    times: np.ndarray  # int64[n] or [1]: when they are requested.
    item_tokens: Tokens  # What the item tower takes, from the records in force at those times.
    user_tokens: Tokens | None  # What the user tower takes, if there is one.


class Request(NamedTuple):
    """A user's request for recommendations."""

    inputs: dict[str, Any]  # The per-request inputs, with one row each.
    time: int
    user_tokens: Tokens | None
    excluded: np.ndarray  # The keys of the items that the user has engaged with before.
    wanted: int  # The item that they engage with next. No system uses it to make its list.


class Requests:
    """Reads the evaluated events in order, a page at a time, so that each function compiles once.

    An event is known here by its position among the evaluated ones.
    """

    def __init__(self, log: ReplayLog, schema: Schema) -> None:
        self._log, self._schema = log, schema
        self._batcher = Batcher(schema, log.dataset.items, log.dataset.users, PAGE, start=0)
        self._page: tuple[int, Pairs] | None = None
        self._engagements = _Engagements(log) if schema.positives_only else None

    def pages(self, start: int, stop: int) -> Iterator[tuple[Pairs, slice]]:
        """The pages that hold these events, each with the part of it that they are."""
        for first in range(start - start % PAGE, stop, PAGE):
            yield self._read(first), slice(max(start - first, 0), min(stop - first, PAGE))

    def before(self, event: int) -> Request:
        """The request for recommendations that comes just before an event."""
        assert self._engagements
        row = event % PAGE
        page = self._read(event - row)
        inputs = {name: page.inputs[name] for name in self._schema.encoding.per_request}
        inputs, user_tokens = jax.tree.map(lambda x: x[row : row + 1], (inputs, page.user_tokens))
        excluded = self._engagements.before(self._log.evaluated[event])
        return Request(inputs, int(page.times[row]), user_tokens, excluded, page.items[row])

    def _read(self, first: int) -> Pairs:
        """The last event is repeated as padding."""
        if self._page is None or self._page[0] != first:
            log, users, user_tokens = self._log, self._log.dataset.users, None
            rows = log.evaluated.take(np.arange(first, first + PAGE), mode="clip")
            events = log.events[rows]
            if self._schema.user_features:
                user_tokens = users.tower_tokens(events.user, users.rows_of(events.user))
            inputs, items = self._batcher.requests(events), log.event_items[rows]
            item_tokens = log.item_tokens(items, events.time)
            self._page = first, Pairs(inputs, items, events.time, item_tokens, user_tokens)
        return self._page[1]


class _Engagements:
    """Which items each user has engaged with. Logged-out users have no past."""

    def __init__(self, log: ReplayLog) -> None:
        events = self._events = log.events
        firsts = np.flatnonzero(~log.repeated & (events.user != UNKNOWN_USER))
        order = firsts[np.argsort(events.user[firsts], kind="stable")]
        self._users, self._times, self._items = (
            column[order] for column in (events.user, events.time, events.item)
        )

    def before(self, event: int) -> np.ndarray:
        """The items of this user's strictly earlier events: the latest that a request can hold."""
        user, time = self._events.user[event], self._events.time[event]
        start, end = (self._users.searchsorted(user, side) for side in ("left", "right"))
        end = start + self._times[start:end].searchsorted(time)
        return self._items[max(start, end - MAX_EXCLUDED) : end]
