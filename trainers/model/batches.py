"""The arrays that training steps take: events, beside their turn of the pools."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Encoding, Tokens
from jmemlayer.trainers.cluster import Share
from jmemlayer.trainers.model.pool import Pool
from jmemlayer.trainers.reading.catalogue import Catalogue
from jmemlayer.trainers.reading.events import Events

# Python's share of the time falls with the number of steps that one dispatch runs.
EVENTS_PER_DISPATCH = 8192
# A new item counts as used, so that it can enter a full cache, and may evict an item that is. To
# keep a flood of them from emptying it, each spends a credit that this many events earn.
_EVENTS_PER_CREDIT = 4
_SLOTS_PER_CREDIT = 4  # Bounds the credit that can be saved up.


class TowerBatch(NamedTuple):
    """Items or users for a tower to compute and cache."""

    ids: jml.Int64  # [n]
    tokens: Tokens  # [n, width]
    mask: Any  # bool[n]
    pool: Any  # bool[n]. A row of the pool's cycle never evicts one that events use.


class StepBatch(NamedTuple):
    """One training step. In `items` and `users`, the events' rows come first, then the pool's."""

    inputs: dict[str, Any]  # As `Encoding.encode` returns them.
    labels: Any  # bool[batch, labels]
    mask: Any  # bool[batch], false for padding
    items: TowerBatch
    users: TowerBatch | None  # None where users have no features.


class Steps(NamedTuple):
    batches: StepBatch  # Stacked; only this process's share.
    retired: np.ndarray  # The keys of items to delete afterwards.
    events: int
    pool_rows: np.ndarray  # For each step that is not padding, the items that the pool gave.


class Batcher:
    """Lays events out over steps, each with its turn of the pools. The time is the events' own."""

    def __init__(
        self,
        encoding: Encoding,
        items: Catalogue,
        users: Catalogue,
        batch_size: int,
        start: int,
        capacity: int,
        share: Share = Share(),  # noqa: B008 - it is immutable
    ) -> None:
        """`start` is the time of the first step, and `capacity` that of the item cache."""
        self._encoding, self._items, self._users = encoding, items, users
        self._batch_size, self._share = batch_size, share
        self.pool = Pool(items.arrival, items.retirement, start)
        self._user_pool = Pool(users.arrival)
        self._credit = self._max_credit = _EVENTS_PER_CREDIT * (capacity // _SLOTS_PER_CREDIT)

    def stack(self, events: Events, steps: int, until: int | None = None) -> Steps:
        """A step that is left with no events is all padding, its pool too, unless it is the first.

        A step's time is that of its first event, so no item is cached before it exists. Items
        that retire by the time `until` are retired as well.
        """
        places = np.arange(steps * self._batch_size).reshape(steps, -1)
        places[places >= len(events)] = -1
        item_rows, background, user_rows, retired = self._turns(events, places)
        if until is not None:
            retired = np.append(retired, self.pool.turn(until, 0).retired)
        pool_rows = (item_rows >= 0).sum(axis=1)[: max(1, -(-len(events) // self._batch_size))]
        batches = self._lay_out(events, places, item_rows, background, user_rows)
        return Steps(batches, self._retired_keys(retired, events), len(events), pool_rows)

    def dummy(self) -> StepBatch:
        """One step of padding, which changes no parameter, optimizer state or row."""
        served = (*self._items.served, *self._users.served)
        names = [f.name for f in self._encoding.features if f.name not in served]
        events = Events.empty(len(self._encoding.labels), names)
        return self._lay_out(events, np.full((1, self._batch_size), -1), *self._no_turns(1))

    def _lay_out(
        self,
        events: Events,
        places: np.ndarray,
        item_rows: np.ndarray,
        background: np.ndarray,
        user_rows: np.ndarray,
    ) -> StepBatch:
        background = self._share.of(background) >= 0
        places, item_rows, user_rows = map(self._share.of, (places, item_rows, user_rows))
        mask = places >= 0
        mine = events.take(places[mask])

        def stacked(array: np.ndarray) -> np.ndarray:
            if len(array) == mask.size:
                return array.reshape(*mask.shape, *array.shape[1:])
            padded = np.zeros((*mask.shape, *array.shape[1:]), array.dtype)
            padded[mask] = array
            return padded

        encoding = self._encoding
        columns = {encoding.user: mine.user, encoding.item: mine.item, **mine.features}
        inputs = jax.tree.map(stacked, encoding.encode(columns))

        def tower(
            catalogue: Catalogue, keys: np.ndarray, pool: np.ndarray, background: np.ndarray
        ) -> TowerBatch:
            rows = stacked(catalogue.rows_of(keys))
            for name in catalogue.served:
                inputs[name] = catalogue.feature_tokens(name, rows)
            halves = (
                (stacked(keys), catalogue.keys[pool]),
                (rows, pool),
                (mask, pool >= 0),
                (np.zeros_like(mask), background),
            )
            return _tower_batch(catalogue, *(np.concatenate(pair, axis=1) for pair in halves))

        items = tower(self._items, mine.item, item_rows, background)
        users = None
        if self._users.features:
            users = tower(self._users, mine.user, user_rows, user_rows >= 0)
        return StepBatch(inputs, stacked(mine.labels), mask, items, users)

    def get_state(self) -> dict[str, np.ndarray]:
        pools = {"items": self.pool, "users": self._user_pool}
        state = {f"{p}.{k}": v for p, pool in pools.items() for k, v in pool.get_state().items()}
        return state | {"credit": np.array(self._credit)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, pool in (("items", self.pool), ("users", self._user_pool)):
            pool.set_state({key: state[f"{name}.{key}"] for key in pool.get_state()})
        self._credit = int(state["credit"])

    def _no_turns(self, steps: int) -> list[np.ndarray]:
        catalogues = (self._items, self._items, self._users)
        return [np.full((steps, c.turn_size(self._batch_size)), -1) for c in catalogues]

    def _turns(self, events: Events, places: np.ndarray) -> tuple[np.ndarray, ...]:
        """By step, the items' rows, those of them in the background, and the users' rows."""
        items, background, users = self._no_turns(len(places))
        retired = []
        for step, count in enumerate((places >= 0).sum(axis=1).tolist()):
            if step and not count:
                break
            now = int(events.time[places[step, 0]]) if count else self.pool.now
            turn = self.pool.turn(now, items.shape[1])
            self._credit = min(self._credit + count, self._max_credit)
            used = min(turn.new, self._credit // _EVENTS_PER_CREDIT)
            self._credit -= used * _EVENTS_PER_CREDIT
            items[step, : len(turn.rows)] = turn.rows
            background[step, used:] = items[step, used:]
            retired.append(turn.retired)
            if self._users.features:
                users[step] = self._user_pool.turn(now, users.shape[1]).rows
        return items, background, users, np.concatenate(retired)

    def _retired_keys(self, rows: np.ndarray, events: Events) -> np.ndarray:
        """A late event caches its item again, so that one is deleted again."""
        if self.pool.first_retirement <= self.pool.now:
            rows = np.append(rows, self._items.rows_of(events.item))
        rows = rows[rows >= 0]
        return np.unique(self._items.keys[rows[self._items.retirement[rows] <= self.pool.now]])


def steps_per_dispatch(events: int, batch_size: int) -> int:
    return max(1, min(EVENTS_PER_DISPATCH, events) // batch_size)


def sweep(
    catalogue: Catalogue, batch_size: int, only: np.ndarray | None = None
) -> Iterator[TowerBatch]:
    """The whole catalogue once, or `only` these rows, in batches of one shape."""
    wanted = np.arange(len(catalogue)) if only is None else only
    for start in range(0, len(wanted), batch_size):
        rows = wanted[start : start + batch_size]
        mask = np.arange(batch_size) < len(rows)
        rows = np.pad(rows, (0, batch_size - len(rows)))
        yield _tower_batch(catalogue, catalogue.keys[rows], rows, mask, pool=np.ones_like(mask))


def _tower_batch(
    catalogue: Catalogue, keys: np.ndarray, rows: np.ndarray, mask: np.ndarray, pool: np.ndarray
) -> TowerBatch:
    return TowerBatch(jml.int64(keys), catalogue.tower_tokens(keys, rows), mask, pool)
