"""Brings the activity records up to date with some events, and notes what each event saw.

A step's events may span days. So this runs on the host before the step, and each event trains on
what a request at its own time would have read.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jmemlayer.serving.id_rules import UNKNOWN_USER
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.data.times import ALWAYS
from jmemlayer.trainers.online.activity import FIRST, TIME_OFFSET, RecordLayout, Role, Seen
from jmemlayer.trainers.online.timelines import Timeline
from jmemlayer.trainers.online.tokens import id_salt


class Written(NamedTuple):
    """Records for one table to store."""

    ids: Any  # int64[n]
    records: Any  # int64[n, width]
    background: Any  # bool[n], as in a `TowerBatch`


# Gives a copy of the stored record of each key, by table.
type Recall = Callable[[Mapping[Role, np.ndarray]], Mapping[Role, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Happenings:
    """The events and pool items of one call to the device, as far as they change the records.

    Attributes:
        schema, items: Of the data.
        events: In the order in which they are trained on.
        candidates: The keys of the items that each event is scored with, `[n, 1 + negatives]`. Its
            own item comes first.
        rows: The catalogue's rows for `candidates`.
        pooled: The catalogue's rows that the pool gave.
        background: Which of `pooled` are only being refreshed.
        now: The time whose records of `pooled` are in force.
    """

    schema: Schema
    items: Catalogue
    events: Events
    candidates: np.ndarray
    rows: np.ndarray
    pooled: np.ndarray
    background: np.ndarray
    now: int

    def apply(self, recall: Recall, timeout: int = 0) -> tuple[Seen, dict[Role, Written]]:
        """Returns the records that the events saw, and those that have changed by the end.

        A trainer that waits `timeout` microseconds for a batch serves records that are as much out
        of date, so events are trained on those.
        """
        events, shape = self.events, self.candidates.shape
        item_keys, places = _factorized(np.append(self.candidates, self.items.keys_at(self.pooled)))
        user_keys, users = _factorized(events.user)
        stored = recall({"item": item_keys, "user": user_keys})
        layout, items = RecordLayout.of(self.schema, "item"), stored["item"].copy()
        read, pooled = places[: self.rows.size].reshape(shape), places[self.rows.size :]

        amounts = np.zeros((len(events), 0), np.float32)
        if layout.head:
            rows = np.append(self.rows, self.pooled)
            arrival, listed = self.items.arrival[rows[rows >= 0]], places[rows >= 0]
            items[listed[arrival > ALWAYS], FIRST] = arrival[arrival > ALWAYS] + TIME_OFFSET
            amounts = _amounts(events, items[read[:, 0], FIRST])
        listed = self._listed_tokens(self.rows, events.time[:, None])
        tokens = self._with_events_tokens(listed[:, 0])
        of_items = Timeline(layout, items, events.time, read, timeout)
        of_items.add_counts(amounts, np.ones(len(events), bool))
        of_items.add_entries(tokens, tokens.any(axis=1))
        # The catalogue knows an item's tokens before any event has brought them.
        np.copyto(of_items.seen[..., layout.head :], listed, where=listed != 0)
        for column, values in enumerate(self._listed_tokens(self.pooled, self.now).T, layout.head):
            items[pooled[values != 0], column] = values[values != 0]

        logged_in = events.user != UNKNOWN_USER
        engaged = logged_in & events.labels.any(axis=1)
        ids = events.item ^ id_salt("item")
        of_users = Timeline(
            RecordLayout.of(self.schema, "user"),
            stored["user"],
            events.time,
            users[:, None],
            timeout,
        )
        of_users.add_counts(amounts, logged_in)
        of_users.add_entries(np.column_stack([ids, tokens]), engaged)

        used = _among(item_keys, read[:, 0], pooled[~self.background])
        changed = _among(item_keys, read[:, 0], pooled) & (items != stored["item"]).any(axis=1)
        active = _among(user_keys, users[logged_in if layout.head else engaged])
        return Seen(of_items.seen, of_users.seen[:, 0]), {
            "item": Written(item_keys[changed], items[changed], ~used[changed]),
            "user": Written(user_keys[active], stored["user"][active], ~active[active]),
        }

    def _listed_tokens(self, rows: np.ndarray, at: np.ndarray | int) -> np.ndarray:
        """The first token of each crossed column in the catalogue, or 0."""
        tokens = np.zeros((*rows.shape, len(self.schema.crossed)), np.int64)
        for feature in self.items.features:
            if feature.name in self.schema.crossed:
                place = self.schema.crossed.index(feature.name)
                tokens[..., place] = self.items.tokens(feature, rows, at)[0][..., 0]
        return tokens

    def _with_events_tokens(self, listed: np.ndarray) -> np.ndarray:
        tokens = listed.copy()
        for feature in self.schema.event_features:
            if feature.name in self.schema.crossed:
                given = feature.tokenize(self.events.features[feature.name])[0][:, 0]
                np.copyto(
                    tokens[:, self.schema.crossed.index(feature.name)], given, where=given != 0
                )
        return tokens


def _factorized(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, and each key's place among them."""
    encoded = pa.array(keys).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy()


def _among(keys: np.ndarray, *places: np.ndarray) -> np.ndarray:
    """Which of `keys` are at any of the `places`."""
    return np.bincount(np.concatenate(places), minlength=len(keys)) > 0


def _amounts(events: Events, arrivals: np.ndarray) -> np.ndarray:
    """What each event adds to the counts: 1, its labels, and the log of its item's age."""
    ages = np.where(arrivals == 0, 0, events.time + TIME_OFFSET - arrivals).clip(0) / 1e6
    return np.column_stack([np.ones(len(events)), events.labels, np.log1p(ages)]).astype("f4")
