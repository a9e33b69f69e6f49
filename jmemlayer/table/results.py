"""What a table's methods return. All are pytrees of arrays, so none waits for the device."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jmemlayer.table.ids import Int64


class Lookup(NamedTuple):
    """The result of a read. A miss is zeros, in rows and features alike."""

    rows: Array  # [..., dim]
    found: Array  # bool[...]
    features: Int64  # [..., num_features]


class Matches(NamedTuple):
    """The result of a search, best first. Each array is `[..., k]`."""

    ids: Int64  # 0 where nothing was found.
    scores: Array  # float32; -inf where nothing was found.
    found: Array  # False in the last places, if fewer than `k` IDs qualify.
    slots: Array  # Of equal scores, the lower slot comes first. -1 where nothing was found.


class Metrics(NamedTuple):
    """The scalars of one write. A repeated ID counts once, except in `non_finite`."""

    hits: Array  # IDs that were already present.
    inserts: Array
    evictions: Array
    refusals: Array  # New IDs that found no slot.
    unadmitted: Array  # New IDs that lost the draw for admission.
    non_finite: Array  # Rows that were not stored.
    occupancy: Array  # The share of slots in use afterwards.
    eviction_age: Array  # The mean time since the evicted IDs were written; 0 if there are none.


class WriteReport(NamedTuple):
    """What a write did. The arrays other than `metrics` have the shape of its IDs."""

    written: Array  # The ID now has this row, or that of a later occurrence.
    slots: Array  # Where; -1 if it was not written.
    evicted: Array  # This entry took another ID's slot...
    evicted_ids: Int64  # ...which was this one's.
    changed_slots: Array  # Every slot that changed, at least once, among entries of -1.
    metrics: Metrics


class Items(NamedTuple):
    """The contents of a table on the host, in the order of its slots."""

    ids: np.ndarray
    rows: np.ndarray
    features: np.ndarray
    slots: np.ndarray
    last_written: np.ndarray | None  # On the table's clock; None for a frozen table.
