"""A log and its catalogues, prepared so that nothing evaluated depends on what comes after it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import located
from jmemlayer.trainers.reading.catalogue import Catalogue, Lifetimes, feature_names
from jmemlayer.trainers.reading.corpus import Corpus, Counts
from jmemlayer.trainers.reading.events import Events, required_columns
from jmemlayer.trainers.reading.features import count_tokens, fit_feature, spread_sample
from jmemlayer.trainers.reading.files import Source
from jmemlayer.trainers.reading.id_spaces import IdSpace
from jmemlayer.trainers.reading.python_sources import open_source
from jmemlayer.trainers.reading.times import ALWAYS, NEVER
from jmemlayer.trainers.replay.delays import SECOND


class _KnownItems(Catalogue):
    def turn_size(self, batch_size: int) -> int:
        return batch_size  # And not a size that tells how many items are to come.


@dataclasses.dataclass(frozen=True)
class History:
    """The first half of the events is the warm-up. Columns' kinds and bins are fitted to it."""

    events: Events
    items: Catalogue  # Every item. One that is not listed by its first event arrives with it.
    users: Catalogue
    encoding: Encoding
    item_ages: np.ndarray  # float[events], seconds; NaN where unknown
    age_since: str

    @classmethod
    def of(cls, corpus: Corpus, data: Data, settings: Settings) -> Self:
        """The sources of `data` are files, since they are opened again."""
        events = corpus.log.read(0, len(corpus.log))
        half = len(events) // 2
        items, first_events = _with_unlisted(corpus.items, events)
        if data.items is not None and data.item_time:
            early = items.arrival <= events.time[half]
            source = open_source(data.items, "items", [data.item])
            items = _refitted(items, early, source, data, settings)
        features = {feature.name: feature for feature in items.features}
        source = open_source(data.events, "events", required_columns(data))
        for name, column in events.features.items():
            features[name] = _fit(name, column[:half], source, settings)

        def fitted(columns: Sequence[Feature]) -> tuple[Feature, ...]:
            return tuple(features.get(column.name, column) for column in columns)

        encoding = corpus.encoding
        encoding = dataclasses.replace(
            encoding, context=fitted(encoding.context), always_on=fitted(encoding.always_on)
        )
        born = (items.arrival if data.item_time else first_events)[items.rows_of(events.item)]
        ages = np.where(born == ALWAYS, np.nan, (events.time - born) / SECOND)
        since = "arrival" if data.item_time else "first event"
        return cls(events, items, corpus.users, encoding, ages, since)

    @property
    def warm_up(self) -> int:
        return len(self.events) // 2

    @functools.cached_property
    def item_rows(self) -> np.ndarray:
        """Each event's row of `items`."""
        return self.items.rows_of(self.events.item)

    def step_times(self, batch_size: int) -> np.ndarray:
        """A training step runs when its batch is full, or the log ends."""
        ends = np.arange(batch_size, len(self.events) + batch_size, batch_size)
        return self.events.time[np.minimum(ends, len(self.events)) - 1]

    def counts(self, events: int) -> Counts:
        """The IDs that are known once so many events have passed."""
        arrived = self.items.arrival <= self.events.time[max(events - 1, 0)]

        def listed(catalogue: Catalogue, rows: np.ndarray | slice) -> dict[str, int]:
            tokens = catalogue.tokens.items()
            return {name: count_tokens(ids[rows], w[rows]) for name, (ids, w) in tokens}

        of_items, of_users = (
            listed(self.items, np.flatnonzero(arrived)),
            listed(self.users, slice(None)),
        )
        served = sum(of_items[name] for name in self.items.served)
        served += sum(of_users[name] for name in self.users.served)
        for feature in self.encoding.features:
            if feature.name in self.events.features:
                distinct = self.events.features[feature.name][:events].unique()
                served += count_tokens(*feature.tokenize(distinct))
        items = int(arrived.sum())
        users = len(np.union1d(self.users.keys, self.events.user[:events]))
        tower_tokens = (sum(of_items.values()) if of_items else items) + sum(of_users.values())
        return Counts(items, users, served, tower_tokens)


def _with_unlisted(listed: Catalogue, events: Events) -> tuple[Catalogue, np.ndarray]:
    """Also returns the time of each item's first event."""
    seen, firsts = np.unique(events.item, return_index=True)
    keys = np.union1d(listed.keys, seen)
    first_events = np.full(len(keys), NEVER)
    first_events[np.searchsorted(keys, seen)] = events.time[firsts]
    rows = listed.rows_of(keys)
    with_unknown = np.append(rows, -1)
    catalogue = _KnownItems(
        keys,
        listed.features,
        {name: (ids[with_unknown], w[with_unknown]) for name, (ids, w) in listed.tokens.items()},
        listed.served,
        arrival=np.minimum(np.append(listed.arrival, NEVER)[rows], first_events),
        retirement=np.append(listed.retirement, NEVER)[rows],
    )
    return catalogue, first_events


def _refitted(
    items: Catalogue, early: np.ndarray, source: Source, data: Data, settings: Settings
) -> Catalogue:
    """`items`, with features that are fitted to the `early` ones alone."""
    times = Lifetimes(data.item_time, data.retire_time)
    names = feature_names(source.names, data.item, items.served, times, settings)
    batches = list(source.batches([data.item, *names]))
    keys = np.concatenate([IdSpace(data.item).read(batch) for batch in batches])
    places = np.full(len(items) + 1, -1)
    np.maximum.at(places, items.rows_of(keys), np.arange(len(keys)))  # The last row wins.
    features = []
    tokens: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for name in names:
        column = pa.chunked_array([cells.as_text(batch.columns[name]) for batch in batches])
        column = column.take(pa.array(places, mask=places < 0)).combine_chunks()
        feature = _fit(name, column[:-1].filter(early), source, settings)
        with located(source.path, name):
            ids, weights = feature.tokenize(column)
        if weights[:-1][early].any() or name in items.served:
            features.append(feature)
            tokens[name] = ids, weights
    return dataclasses.replace(items, features=tuple(features), tokens=tokens)


def _fit(name: str, column: pa.Array, source: Source, settings: Settings) -> Feature:
    return fit_feature(name, spread_sample(column), source, settings.kind_of(name))
