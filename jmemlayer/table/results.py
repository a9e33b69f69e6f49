"""What a table's methods return. All are pytrees of arrays, so none waits for the device."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jmemlayer.table.ids import Int64


class Lookup(NamedTuple):
    """The result of a read. A miss is zeros, in rows and features alike."""

    rows: Array  # A row for each ID: [..., dim].
    found: Array  # Whether each ID is stored.
    features: Int64  # Each ID's int64 features: [..., num_features].


class Matches(NamedTuple):
    """The result of a search, best first. Each array is `[..., k]`."""

    ids: Int64  # The best IDs; 0 where nothing was found.
    scores: Array  # Their float32 inner products with the query; -inf where nothing was found.
    found: Array  # False in the last places, if fewer than `k` IDs qualify.
    slots: Array  # Their slots, or -1. Of equal scores, the lower slot comes first.


class Metrics(NamedTuple):
    """The counts of what one write did. A repeated ID counts once, except in `non_finite`."""

    hits: Array  # IDs that were already present.
    inserts: Array  # New IDs that were given a slot.
    evictions: Array  # IDs that lost their slot to a new one.
    refusals: Array  # New IDs that found no slot.
    unadmitted: Array  # New IDs that were turned away at random, since `admission` is below 1.
    non_finite: Array  # Rows that were not stored because they held NaN or an infinity.
    occupancy: Array  # The share of slots in use afterwards.
    eviction_age: Array  # The mean time since the evicted IDs were written; 0 if there are none.


class WriteReport(NamedTuple):
    """What a write did. The arrays other than `metrics` have the shape of its IDs."""

    written: Array  # The ID now has this row, or that of a later occurrence.
    slots: Array  # The ID's slot; -1 if it was not written.
    evicted: Array  # Whether this entry took another ID's slot.
    evicted_ids: Int64  # The ID that it evicted, where `evicted` is true.
    changed_slots: Array  # Every slot that changed, at least once. The other entries are -1.
    metrics: Metrics  # The counts for the whole write.


class Items(NamedTuple):
    """The contents of a table on the host, in the order of its slots."""

    ids: np.ndarray  # int64[count].
    rows: np.ndarray  # [count, dim]. An int8 table gives float32.
    features: np.ndarray  # int64[count, num_features].
    slots: np.ndarray  # Where each ID is stored.
    last_written: np.ndarray | None  # On the table's clock; None for a read-only table.
