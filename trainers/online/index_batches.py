"""Gathers what the index keeps of the items that some steps have cached."""

import dataclasses

import numpy as np

from jmemlayer.serving.encoding import spelling
from jmemlayer.serving.encoding.features import Feature
from jmemlayer.trainers.data.catalogue import Catalogue, last_of_each
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online.index import IndexBatch, packed


def index_batch(
    schema: Schema,
    items: Catalogue,
    rows: np.ndarray,
    pool: np.ndarray,
    events: Events,
    now: int,
    at: int | None = None,
) -> IndexBatch:
    """The catalogue's `rows` and the items of `events`, once each, with an item's last event.

    It leaves out those that have retired by `now`, and those whose IDs could not be given back.
    An item's columns are those of its record in force `at` a time, which by default is `now`.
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
        columns.append(column := _listed(items, feature, rows, now if at is None else at))
        if feature in schema.event_features:  # The pool knows nothing of what the events said.
            said = feature.arrays(events.features[feature.name])
            known = said["weights"].any(axis=1)
            certain[:, number] = np.append(np.zeros(len(listed), bool), known)
            column[certain[:, number]] = packed(said)[known]
    features = np.hstack([*columns, spelling.to_features(spellings, schema.id_bytes)])
    kept = spelling.fits(spellings, schema.id_bytes) & ~items.has_retired(rows, now)
    return IndexBatch(keys[kept], features[kept], certain[kept], pool[kept])


def _listed(items: Catalogue, feature: Feature, rows: np.ndarray, at: int) -> np.ndarray:
    """Unknown, unless the catalogue has the column too, and its tokens mean the same there."""
    column = packed(feature.unknown(len(rows)))
    for own in items.features:
        if (own.name, own.kind) == (feature.name, feature.kind) and _agree(own, feature):
            listed = packed(items.arrays(own, rows, at))[:, : column.shape[1]]
            column[:, : listed.shape[1]] = listed
    return column


def _agree(own: Feature, other: Feature) -> bool:
    return own == (dataclasses.replace(other, length=own.length) if own.is_list else other)
