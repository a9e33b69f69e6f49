"""Gathers what the index keeps of the items that some steps have cached."""

import dataclasses

import numpy as np

from jmemlayer.serving.encoding import spelling
from jmemlayer.serving.encoding.features import Feature
from jmemlayer.trainers.data.catalogue import Catalogue, last_of_each
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online.index import IndexBatch


def index_batch(
    schema: Schema, items: Catalogue, rows: np.ndarray, pool: np.ndarray, events: Events, now: int
) -> IndexBatch:
    """The catalogue's `rows` and the items of `events`, once each, with an item's last event.

    It leaves out those that have retired by `now`, and those whose IDs could not be given back.
    """
    keys = np.append(items.keys[rows], events.item)
    last = last_of_each(keys)
    listed, met = last[last < len(rows)], last[last >= len(rows)] - len(rows)
    # One use outweighs any number of refreshes.
    pool = ~np.isin(keys[listed], keys[: len(rows)][~pool])
    events = events[met]
    keys, pool = np.append(keys[listed], events.item), np.append(pool, np.zeros(len(met), bool))
    spellings = np.append(items.spellings[rows[listed]], events.spellings)
    rows = np.append(rows[listed], items.rows_of(events.item))

    columns, certain = [], np.ones((len(keys), len(schema.encoding.always_on)), bool)
    for number, feature in enumerate(schema.encoding.always_on):
        columns.append(tokens := _listed_tokens(items, feature, rows))
        if feature in schema.event_features:  # The pool knows nothing of what the events said.
            ids, weights = feature.tokenize(events.features[feature.name])
            certain[:, number] = np.append(np.zeros(len(listed), bool), weights.any(axis=1))
            tokens[certain[:, number]] = ids[weights.any(axis=1)]
    features = np.hstack([*columns, spelling.to_features(spellings, schema.id_bytes)])
    kept = spelling.fits(spellings, schema.id_bytes) & ~items.has_retired(rows, now)
    return IndexBatch(keys[kept], features[kept], certain[kept], pool[kept])


def _listed_tokens(items: Catalogue, feature: Feature, rows: np.ndarray) -> np.ndarray:
    """Unknown, unless the catalogue has the column too, and its tokens mean the same there."""
    tokens = feature.unknown(len(rows))[0]
    for own in items.features:
        if dataclasses.replace(own, length=feature.length) == feature:
            tokens[:, : own.width] = items.tokens(own, rows)[0][:, : feature.width]
    return tokens
