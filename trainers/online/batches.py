"""The arrays that training steps take: events, beside their turn of the pools."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.online.cluster import Share
from jmemlayer.trainers.online.index import IndexBatch
from jmemlayer.trainers.online.index_batches import index_batch
from jmemlayer.trainers.online.pool import Pool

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
    indexed: IndexBatch  # The items that they cache, to index afterwards.
    retired: np.ndarray  # The keys of items to delete afterwards.
    with_events: int  # The steps that have any.
    pool_rows: np.ndarray  # For each step that is not padding, the items that the pool gave.


class Batcher:
    """Lays events out over steps, each with its turn of the pools. The time is the events' own.

    Args:
        schema, items, users: Of the data.
        batch_size: The events of a step.
        start: The time of the first step.
        growing: Gives the items' turn the size of a batch, however few items there are yet.
        pooled: If false, only an event caches its item.
        share: The part of each step that this process loads.
    """

    def __init__(
        self,
        schema: Schema,
        items: Catalogue,
        users: Catalogue,
        batch_size: int,
        start: int,
        *,
        growing: bool = False,
        pooled: bool = True,
        share: Share = Share(),  # noqa: B008 - it is immutable
    ) -> None:
        self.schema, self.items, self.users = schema, items, users
        self.batch_size, self._share = batch_size, share
        arrival = items.arrival if pooled else np.full(len(items), NEVER)
        self.pool = Pool(arrival, items.retirement, start)
        self._user_pool = Pool(users.arrival if schema.user_features else ())
        turn = batch_size if growing else min(len(items), batch_size)
        self._turn_sizes = turn, turn, min(self._user_pool.size, batch_size)
        self.met_listed_item: bool | None = None  # Among the events; None until there is one.
        credits = schema.capacities.item_memory // _SLOTS_PER_CREDIT
        self._credit = self._max_credit = _EVENTS_PER_CREDIT * credits

    def stack(self, events: Events, steps: int, pooled: int = 1) -> Steps:
        """A step with no events is all padding, unless it is among the first `pooled` ones.

        A step's time is that of its first event, so no item is cached before it exists.
        """
        places = np.arange(steps * self.batch_size).reshape(steps, -1)
        places[places >= len(events)] = -1
        if len(events) and not self.met_listed_item:
            self.met_listed_item = bool(
                len(self.items) and (self.items.rows_of(events.item) >= 0).any()
            )
        with_events = -(-len(events) // self.batch_size)
        pooled = max(pooled, with_events)
        item_rows, background, user_rows, retired = self._turns(events, places, pooled)
        pool_rows = (item_rows >= 0).sum(axis=1)[:pooled]
        batches = self._lay_out(events, places, item_rows, background, user_rows)
        rows, refreshed = item_rows[item_rows >= 0], background[item_rows >= 0] >= 0
        indexed = index_batch(self.schema, self.items, rows, refreshed, events, self.pool.now)
        return Steps(batches, indexed, self._retired_keys(retired, events), with_events, pool_rows)

    def to_index(self, swept: TowerBatch) -> IndexBatch:
        """The items of a batch that `sweep` gave."""
        rows = self.items.rows_of(np.asarray(swept.ids)[swept.mask])
        pool, events = np.ones(len(rows), bool), self._no_events()
        return index_batch(self.schema, self.items, rows, pool, events, self.pool.now)

    def requests(self, events: Events) -> dict[str, Any]:
        """The inputs with which `events` would be served, a row for each."""
        schema, encoding = self.schema, self.schema.encoding
        columns = {feature.name: events.features[feature.name] for feature in schema.event_features}
        inputs = encoding.encode(columns | {encoding.user: events.user, encoding.item: events.item})
        for catalogue, served, keys in (
            (self.items, schema.item_served, events.item),
            (self.users, schema.user_served, events.user),
        ):
            if features := [feature for feature in encoding.features if feature.name in served]:
                rows = catalogue.rows_of(keys)
                for feature in features:
                    ids, weights = catalogue.tokens(feature, rows)
                    inputs[feature.name] = {"ids": jml.int64(ids), "weights": weights}
        return inputs

    def without_pools(self, events: Events | None = None) -> StepBatch:
        """One step in which the pools are padding. With no events either, it changes nothing."""
        events = events or self._no_events()
        places = np.where(np.arange(self.batch_size) < len(events), np.arange(self.batch_size), -1)
        return self._lay_out(events, places[None], *self._no_turns(1))

    def steps_per_lap(self) -> int:
        """The steps in which the pools go once through the rows that exist."""
        return -(-max(self.pool.size, self._user_pool.size) // self.batch_size)

    def retired_by(self, now: int) -> np.ndarray:
        """The keys of the items that have retired since the last step."""
        return self.items.keys[self.pool.turn(now, 0).retired]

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
        mine = events[places[mask]]

        def stacked(array: np.ndarray) -> np.ndarray:
            if len(array) == mask.size:
                return array.reshape(*mask.shape, *array.shape[1:])
            padded = np.zeros((*mask.shape, *array.shape[1:]), array.dtype)
            padded[mask] = array
            return padded

        def tower(
            catalogue: Catalogue, keys: np.ndarray, pool: np.ndarray, background: np.ndarray
        ) -> TowerBatch:
            rows = stacked(catalogue.rows_of(keys))
            halves = (
                (stacked(keys), catalogue.keys_at(pool)),
                (rows, pool),
                (mask, pool >= 0),
                (np.zeros_like(mask), background),
            )
            return _tower_batch(catalogue, *(np.concatenate(pair, axis=1) for pair in halves))

        items, users = tower(self.items, mine.item, item_rows, background), None
        if self.schema.user_features:
            users = tower(self.users, mine.user, user_rows, user_rows >= 0)
        inputs = jax.tree.map(stacked, self.requests(mine))
        return StepBatch(inputs, stacked(mine.labels), mask, items, users)

    def get_state(self) -> dict[str, np.ndarray]:
        pools = {"items": self.pool, "users": self._user_pool}
        state = {f"{p}.{k}": v for p, pool in pools.items() for k, v in pool.get_state().items()}
        return state | {"credit": np.array(self._credit)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, pool in (("items", self.pool), ("users", self._user_pool)):
            pool.set_state({key: state[f"{name}.{key}"] for key in pool.get_state()})
        self._credit = int(state["credit"])

    def _no_events(self) -> Events:
        names = [feature.name for feature in self.schema.event_features]
        return Events.empty(len(self.schema.encoding.labels), names)

    def _no_turns(self, steps: int) -> list[np.ndarray]:
        return [np.full((steps, size), -1) for size in self._turn_sizes]

    def _turns(self, events: Events, places: np.ndarray, pooled: int) -> tuple[np.ndarray, ...]:
        """By step, the items' rows, those of them in the background, and the users' rows."""
        items, background, users = self._no_turns(len(places))
        retired = []
        for step, count in enumerate((places[:pooled] >= 0).sum(axis=1).tolist()):
            now = int(events.time[places[step, 0]]) if count else self.pool.now
            turn = self.pool.turn(now, items.shape[1])
            self._credit = min(self._credit + count, self._max_credit)
            used = min(turn.new, self._credit // _EVENTS_PER_CREDIT)
            self._credit -= used * _EVENTS_PER_CREDIT
            items[step, : len(turn.rows)] = turn.rows
            background[step, used:] = items[step, used:]
            retired.append(turn.retired)
            if self.schema.user_features:
                users[step] = self._user_pool.turn(now, users.shape[1]).rows
        return items, background, users, np.concatenate(retired)

    def _retired_keys(self, rows: np.ndarray, events: Events) -> np.ndarray:
        """A late event caches its item again, so that one is deleted again."""
        if self.pool.first_retirement <= self.pool.now:
            rows = np.append(rows, self.items.rows_of(events.item))
        rows = rows[rows >= 0]
        return np.unique(self.items.keys[rows[self.items.retirement[rows] <= self.pool.now]])


def sweep(catalogue: Catalogue, wanted: np.ndarray, batch_size: int) -> Iterator[TowerBatch]:
    """The `wanted` rows of a catalogue, in batches of one shape."""
    for start in range(0, len(wanted), batch_size):
        rows = wanted[start : start + batch_size]
        mask = np.arange(batch_size) < len(rows)
        rows = np.pad(rows, (0, batch_size - len(rows)))
        yield _tower_batch(catalogue, catalogue.keys[rows], rows, mask, pool=np.ones_like(mask))


def _tower_batch(
    catalogue: Catalogue, keys: np.ndarray, rows: np.ndarray, mask: np.ndarray, pool: np.ndarray
) -> TowerBatch:
    return TowerBatch(jml.int64(keys), catalogue.tower_tokens(keys, rows), mask, pool)
