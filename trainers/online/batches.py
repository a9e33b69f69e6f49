"""Lays events out over training steps, beside their turns of the pools."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Tokens, as_tokens
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.online.activity import Seen, as_int64
from jmemlayer.trainers.online.cluster import Share
from jmemlayer.trainers.online.index import IndexBatch
from jmemlayer.trainers.online.index_batches import index_batch
from jmemlayer.trainers.online.pool import Pool
from jmemlayer.trainers.online.remembering import Happenings
from jmemlayer.trainers.online.state import prefixed, under
from jmemlayer.trainers.online.step_arrays import Candidates, StepBatch, TowerBatch
from jmemlayer.trainers.online.track_record import Circumstances

if TYPE_CHECKING:
    from jmemlayer.trainers.online.negatives import Draws

BRIEF_EVENTS, BRIEF_TURN = 4, 32  # The small shape, for a step that has only a few events.
# A new item counts as used, so that it can enter a full cache, and may evict an item that is. To
# keep a flood of them from emptying it, each spends a credit that this many events earn.
_EVENTS_PER_CREDIT = 4
_SLOTS_PER_CREDIT = 4  # Bounds the credit that can be saved up.
_LAPS = 8  # A pool goes round this many times in a finite log, if a batch for each step allows.


class Steps(NamedTuple):
    """The steps of one call to the device, and the work that goes with them."""

    batches: StepBatch  # Stacked, and only this process's share. It lacks the activity records.
    places: np.ndarray  # The event in each place of `batches`, or -1.
    happenings: Happenings
    scored: Events  # The pairs that `batches.inputs` holds, with their labels.
    draws: Draws | None
    indexed: IndexBatch  # The items that they cache, to index afterwards.
    retired: np.ndarray  # The keys of items to delete afterwards.
    with_events: int  # The steps that have any.
    pool_rows: np.ndarray  # For each step that is not padding, the items that the pool gave.

    @property
    def written(self) -> np.ndarray:
        """The keys of the items whose rows are cached."""
        return np.asarray(self.batches.items.ids)[self.batches.items.mask]

    def completed(self, seen: Seen) -> tuple[StepBatch, Circumstances]:
        """`batches` with the records that `happenings` gave, and what the gate keeps of them."""
        of_items, offsets = seen.item[:, 0], np.zeros(len(self.scored), np.float32)
        candidates = self.batches.candidates
        if candidates and self.draws:
            asked = np.arange(len(self.scored)), 1 - self.scored.labels[:, 0]
            of_items, offsets = seen.item[asked], self.draws.log_chances[asked]
            records = as_int64(_flattened(_placed(seen.item, self.places)))
            candidates = candidates._replace(records=records)
        placed = Seen(*(as_int64(_placed(x, self.places)) for x in (of_items, seen.user)))
        batches = self.batches._replace(seen=placed, candidates=candidates)
        return batches, Circumstances(of_items, seen.user, offsets)


class _Turns(NamedTuple):
    """What the pools give to each step. Rows of -1 are padding."""

    items: np.ndarray
    background: np.ndarray  # Those of `items` that are only being refreshed.
    users: np.ndarray
    times: np.ndarray  # [steps, 1]

    @classmethod
    def empty(cls, steps: int, items: int, users: int) -> _Turns:
        rows = (np.full((steps, size), -1) for size in (items, items, users))
        return cls._make([*rows, np.zeros((steps, 1), np.int64)])


class Batcher:
    """Turns events into the arrays of training steps, each with its turn of the pools.

    Args:
        schema, items, users: Of the data.
        batch_size: The events of a step.
        start: The time of the first step.
        growing: Gives the items' turn the size of a batch, however few items there are yet.
        log_events: The length of a finite log. The pools then go round it no faster than it needs.
        pooled: If false, only an event caches its item.
        share: The part of each step that this process loads.
        settings: They say how negatives are sampled, for a log with positives only.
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
        log_events: int | None = None,
        pooled: bool = True,
        share: Share = Share(),  # noqa: B008 - it is immutable
        settings: Settings = Settings(),  # noqa: B008 - it is immutable
    ) -> None:
        self.schema, self.items, self.users = schema, items, users
        self.batch_size, self._share, self._pooled = batch_size, share, pooled
        arrival = items.arrival if pooled else np.full(len(items), NEVER)
        self.pool = Pool(arrival, items.retirement, start)
        self._user_pool = Pool(users.arrival if schema.user_features else ())
        turn = batch_size if growing else _turn_size(len(items), batch_size, log_events)
        self._turn_sizes = turn * pooled, _turn_size(self._user_pool.size, batch_size, log_events)
        self.met_listed_item: bool | None = None  # Among the events; None until there is one.
        credits = schema.capacities.item_memory // _SLOTS_PER_CREDIT
        self._credit = self._max_credit = _EVENTS_PER_CREDIT * credits
        self._sampler = None
        if schema.positives_only:
            from jmemlayer.trainers.online.negatives import NegativeSampler  # It loads Numba.

            self._sampler = NegativeSampler(items, settings.negatives, settings.seed)

    def advance(self, now: int, records: Mapping[str, np.ndarray] = {}) -> np.ndarray:
        """Lets time pass, and takes new records of items. Returns the rows that those change."""
        items, before = self.items, self.pool.now
        self.pool.advance(now)
        rows = items.update(dict(records))
        if self._sampler and len(rows):
            self._sampler.expect(rows)
        revised = items.changes(before, now)[1]  # Their cached rows are of an older record.
        if self._pooled and (len(rows) or len(revised)):
            due = np.concatenate([rows, np.setdiff1d(revised, rows)])
            self.pool.schedule(due, items.arrival[due], items.retirement[due])
        return rows

    def stack(
        self, events: Events, steps: int, pooled: int = 1, live: bool = False, brief: bool = False
    ) -> Steps:
        """Lays out `steps` steps.

        Args:
            events: They fill the first steps.
            steps: How many to make.
            pooled: A step with no events is all padding, unless it is among these first ones.
            live: Whether the steps happen at the time of the last `advance`. Otherwise each is at
                the time of its first event, so that no item is cached before it exists.
            brief: Gives the steps the small shape.
        """
        size = min(BRIEF_EVENTS, self.batch_size) if brief else self.batch_size
        places = np.arange(steps * size).reshape(steps, -1)
        places[places >= len(events)] = -1
        with_events = -(-len(events) // size)
        pooled = max(pooled, with_events)
        turns = _Turns.empty(steps, *(min(n, BRIEF_TURN) if brief else n for n in self._turn_sizes))
        retired = self._take_turns(turns, events, places[:pooled], live)
        draws = self._sampler.draw(events) if self._sampler else None
        keys = draws.keys if draws else events.item[:, None]
        rows = self.items.rows_of(keys.ravel()).reshape(keys.shape)
        if len(events) and not self.met_listed_item:
            self.met_listed_item = bool((rows[:, 0] >= 0).any())
        if draws:
            draws.exists[:, 1:] &= ~self.items.has_retired(rows, events.time[:, None])[:, 1:]

        scored = _contests(self.schema, events, draws) if draws else events
        places = self._share.of(places)
        batches = self._lay_out(events, scored, rows[:, 0], places, turns)
        if draws:
            batches = batches._replace(candidates=self._candidates(events, draws, rows, places))
        given, now = turns.items >= 0, self.pool.now
        pool = turns.items[given], turns.background[given] >= 0
        return Steps(
            batches,
            places,
            Happenings(self.schema, self.items, events, keys, rows, *pool, now),
            scored,
            draws,
            index_batch(self.schema, self.items, *pool, self._to_index(events, rows[:, 0]), now),
            self._retired_keys(retired, rows[:, 0]),
            with_events,
            given.sum(axis=1)[:pooled],
        )

    def dummy(self) -> Steps:
        """One step that is all padding. It changes nothing, and so serves to compile the step."""
        return self.stack(self._no_events(), 1, pooled=0)

    def after_sweep(self, swept: TowerBatch, at: int) -> tuple[Happenings, IndexBatch]:
        """What to record and to index for a batch of items that `sweep` gave `at` a time."""
        rows, events = self.items.rows_of(np.asarray(swept.ids)[swept.mask]), self._no_events()
        pool, nothing, now = (rows, np.ones(len(rows), bool)), np.zeros((0, 1), int), self.pool.now
        return (
            Happenings(self.schema, self.items, events, nothing, nothing, *pool, at),
            index_batch(self.schema, self.items, *pool, events, now, at),
        )

    def requests(self, events: Events, rows: np.ndarray | None = None) -> dict[str, Any]:
        """The inputs with which `events` would be served. `rows` are their items', if known."""
        schema, encoding = self.schema, self.schema.encoding
        inputs = {encoding.user: jml.int64(events.user), encoding.item: jml.int64(events.item)}
        if encoding.time:
            inputs[encoding.time] = jml.int64(events.time)
        columns = {
            f.name: as_tokens(f.arrays(events.features[f.name])) for f in schema.event_features
        }
        if schema.item_served:
            rows = self.items.rows_of(events.item) if rows is None else rows
            columns |= self._listed(self.items, schema.item_served, rows, events.time)
        if schema.user_served:
            rows = self.users.rows_of(events.user)
            columns |= self._listed(self.users, schema.user_served, rows, events.time)
        return inputs | columns

    def steps_per_lap(self) -> int:
        """The steps in which the pools go once through the rows that exist."""
        return -(-max(self.pool.size, self._user_pool.size) // self.batch_size)

    def retired_by(self, now: int) -> np.ndarray:
        """The keys of the items that have retired since the last step."""
        return self.items.keys[self.pool.turn(now, 0).retired]

    def get_state(self) -> dict[str, np.ndarray]:
        return (
            prefixed("items", self.pool.get_state(), ".")
            | prefixed("users", self._user_pool.get_state(), ".")
            | prefixed("negatives", self._sampler.get_state() if self._sampler else {}, ".")
            | {"credit": np.array(self._credit)}
        )

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.pool.set_state(under("items", state, "."))
        self._user_pool.set_state(under("users", state, "."))
        if self._sampler:
            self._sampler.set_state(under("negatives", state, "."))
        self._credit = int(state["credit"])

    def _lay_out(
        self, events: Events, scored: Events, rows: np.ndarray, places: np.ndarray, turns: _Turns
    ) -> StepBatch:
        mask = places >= 0

        def tower(
            catalogue: Catalogue, keys: Any, rows: Any, pool: np.ndarray, background: np.ndarray
        ) -> TowerBatch:
            pool = self._share.of(pool)
            halves = (
                (_placed(keys, places), catalogue.keys_at(pool)),
                (_placed(rows, places), pool),
                (_placed(events.time, places), np.broadcast_to(turns.times, pool.shape)),
                (mask, pool >= 0),
                (np.zeros_like(mask), self._share.of(background) >= 0),
            )
            return _tower_batch(catalogue, *(np.concatenate(pair, axis=1) for pair in halves))

        requests = self.requests(scored, rows if scored is events else None)
        items, users = tower(self.items, events.item, rows, turns.items, turns.background), None
        if self.schema.user_features:
            rows = self.users.rows_of(events.user)
            users = tower(self.users, events.user, rows, turns.users, turns.users)
        inputs, labels = jax.tree.map(
            lambda array: _placed(array, places), (requests, scored.labels)
        )
        return StepBatch(inputs, labels, mask, items, users)

    def _to_index(self, events: Events, rows: np.ndarray) -> Events:
        """The events whose items are indexed. In a long log, the pool sees to most of them."""
        schema = self.schema
        has_room = schema.capacities.item_memory >= 2 * len(self.items)
        is_listed = len(schema.encoding.always_on) == len(schema.item_served)
        is_long = 0 < self._turn_sizes[0] < min(len(self.items), self.batch_size)
        if not (is_long and has_room and is_listed and len(events)):
            return events
        return events[np.flatnonzero((rows < 0) | (self.items.arrival[rows] >= events.time[0]))]

    def _candidates(
        self, events: Events, draws: Draws, rows: np.ndarray, places: np.ndarray
    ) -> Candidates:
        times = np.broadcast_to(events.time[:, None], rows.shape)
        keys, rows, times, exists, log_chances = (
            _flattened(_placed(x, places))
            for x in (draws.keys, rows, times, draws.exists, draws.log_chances)
        )
        towers = _tower_batch(self.items, keys, rows, times, exists, np.zeros_like(exists))
        always_on = self._listed(self.items, self.schema.item_served, rows, times)
        return Candidates(towers, always_on, log_chances)

    def _listed(
        self, catalogue: Catalogue, names: tuple[str, ...], rows: np.ndarray, times: np.ndarray
    ) -> dict[str, Tokens]:
        features = [f for f in self.schema.encoding.features if f.name in names]
        return {f.name: as_tokens(catalogue.arrays(f, rows, times)) for f in features}

    def _no_events(self) -> Events:
        names = [feature.name for feature in self.schema.event_features]
        return Events.empty(len(self.schema.encoding.labels), names)

    def _take_turns(
        self, turns: _Turns, events: Events, places: np.ndarray, live: bool
    ) -> np.ndarray:
        """Fills in a turn for each step of `places`. Returns the rows that have retired."""
        retired = [np.zeros(0, np.int64)]
        for step, count in enumerate((places >= 0).sum(axis=1).tolist()):
            if count and not live:
                self.advance(int(events.time[places[step, 0]]))
            turns.times[step] = now = self.pool.now
            turn = self.pool.turn(now, turns.items.shape[1])
            self._credit = min(self._credit + count, self._max_credit)
            used = min(turn.new, self._credit // _EVENTS_PER_CREDIT)
            self._credit -= used * _EVENTS_PER_CREDIT
            turns.items[step, : len(turn.rows)] = turn.rows
            turns.background[step, used:] = turns.items[step, used:]
            retired.append(turn.retired)
            if self.schema.user_features:
                turns.users[step] = self._user_pool.turn(now, turns.users.shape[1]).rows
        return np.concatenate(retired)

    def _retired_keys(self, rows: np.ndarray, of_events: np.ndarray) -> np.ndarray:
        """A late event caches its item again, so that one is deleted again."""
        if self.pool.first_retirement <= self.pool.now:
            rows = np.append(rows, of_events)
        return np.unique(self.items.keys[rows[self.items.has_retired(rows, self.pool.now)]])


def sweep(
    catalogue: Catalogue, wanted: np.ndarray, batch_size: int, at: int = NEVER
) -> Iterator[TowerBatch]:
    """The `wanted` rows of a catalogue, in batches of one shape, by the records in force `at`."""
    for start in range(0, len(wanted), batch_size):
        rows = wanted[start : start + batch_size]
        mask = np.arange(batch_size) < len(rows)
        rows = np.pad(rows, (0, batch_size - len(rows)))
        yield _tower_batch(catalogue, catalogue.keys[rows], rows, at, mask, np.ones_like(mask))


def _turn_size(rows: int, batch_size: int, log_events: int | None) -> int:
    """The rows that a pool gives to each step."""
    needed = _LAPS * rows / log_events if log_events else 1
    return min(rows, math.ceil(batch_size * min(math.ceil(8 * needed) / 8, 1)))


def _tower_batch(
    catalogue: Catalogue, keys: np.ndarray, rows: np.ndarray, at: Any, mask: Any, pool: Any
) -> TowerBatch:
    return TowerBatch(jml.int64(keys), catalogue.tower_tokens(keys, rows, at), mask, pool)


def _contests(schema: Schema, events: Events, draws: Draws) -> Events:
    """Each event with its own item or a sampled one, and a label that says which."""
    own = draws.asks_own & draws.exists[:, 0] | ~draws.exists[:, 1]
    item = np.where(own, events.item, draws.keys[:, 1])
    features = dict(events.features)  # What an event says of its item is not true of another.
    for name in features.keys() & {feature.name for feature in schema.encoding.always_on}:
        features[name] = pa.nulls(len(events), features[name].type)
    return dataclasses.replace(events, item=item, labels=own[:, None], features=features)


def _placed(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The rows of `array` at `places`, with zeros for padding."""
    mask = places >= 0
    if len(array) == places.size and mask.all():
        return array.reshape(*places.shape, *array.shape[1:])
    padded = np.zeros((*places.shape, *array.shape[1:]), array.dtype)
    padded[mask] = array[places[mask]]
    return padded


def _flattened(array: np.ndarray) -> np.ndarray:
    """From `[steps, events, candidates, ...]` to one list of candidates for each step."""
    return array.reshape(len(array), array.shape[1] * array.shape[2], *array.shape[3:])
