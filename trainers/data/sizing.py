"""Counts the distinct IDs and tokens of the data, and sizes the tables for them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding.features import Feature
from jmemlayer.serving.encoding.spelling import WORD_BYTES
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.event_log import EventLog
from jmemlayer.trainers.data.numbers import as_requested
from jmemlayer.trainers.data.schema import USUAL_ID_BYTES, Capacities, Schema
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.errors import located

_GROWTH = 1.25  # A followed run's tables start with room for this many times its first IDs,
_MIN_FOLLOWED_IDS = 2**16  # and for this many of each sort.


class IdCount(NamedTuple):
    listed: int  # In the catalogue.
    seen: int  # In the events.
    unlisted: int  # In the events alone.

    @property
    def total(self) -> int:
        return self.listed + self.unlisted


class Counts(NamedTuple):
    items: IdCount
    users: IdCount
    served_tokens: int  # Of the context and always-on columns.
    tower_tokens: int


def count(
    data: Data,
    schema: Schema,
    log: EventLog,
    items: Catalogue,
    users: Catalogue,
    until: int = NEVER,
) -> Counts:
    """Of the events of `log`, and of the rows of the catalogues that have arrived by `until`."""
    served = towers = 0
    for feature in schema.event_features:
        if feature.kind == "vector":
            served += _vector_rows(feature)
            continue
        for cells in log.distinct_cells(feature.name):
            with located(data.events, feature.name):
                # A followed log's bad cells are set aside later, so they must not raise here.
                served += len(cells) if data.follow else _distinct_tokens(feature, cells)
    for catalogue, names in ((items, schema.item_served), (users, schema.user_served)):
        for feature in catalogue.features:
            is_vector = feature.kind == "vector"
            tokens = _vector_rows(feature) if is_vector else catalogue.count_tokens(feature, until)
            served, towers = served + tokens * (feature.name in names), towers + tokens
    item_ids = _count_ids(log.distinct_items(), items, until)
    towers += 0 if items.features else item_ids.total
    return Counts(item_ids, _count_ids(log.distinct_users(), users, until), served, towers)


def capacities(counts: Counts, settings: Settings, user_tower: bool, followed: bool) -> Capacities:
    def room(ids: int) -> int:
        return max(int(_GROWTH * ids), _MIN_FOLLOWED_IDS) if followed else ids

    items, users = room(counts.items.total), room(counts.users.total)
    # Only an item with events has an ID embedding, and a followed run's table can grow for more.
    served = counts.served_tokens + (room(counts.items.seen) if followed else items)
    return Capacities(
        item_memory=settings.capacity or slots(items),
        user_memory=slots(users) if user_tower else 0,
        embeddings=settings.embedding_capacity or slots(users + served),
        tower_embeddings=settings.embedding_capacity or slots(room(counts.tower_tokens)),
        users=slots(users),
    )


def id_bytes(longest: int, followed: bool) -> int:
    """The room for items' IDs. A followed run builds its model again when they outgrow it."""
    if followed:
        return max(USUAL_ID_BYTES, 2 ** (max(longest, 1) - 1).bit_length())
    return -(-longest // WORD_BYTES) * WORD_BYTES


def slots(ids: int) -> int:
    return max(1024, 2 * ids)  # At half load, no probe window fills in practice.


def _count_ids(seen: Iterable[np.ndarray], catalogue: Catalogue, until: int) -> IdCount:
    listed = np.append(catalogue.arrival <= until, False)  # The last is for row -1.
    parts = [(len(keys), (~listed[catalogue.rows_of(keys)]).sum()) for keys in seen]
    return IdCount(int(listed.sum()), *np.sum([(0, 0), *parts], axis=0).tolist())


def _distinct_tokens(feature: Feature, cells: pa.Array) -> int:
    tokens = feature.members(as_requested(feature, cells)).tokens
    return pc.count_distinct(pa.array(tokens)).as_py()


def _vector_rows(feature: Feature) -> int:
    """`embed_columns` keeps a row for each element, and a model may look up the token too."""
    return feature.length + 1
