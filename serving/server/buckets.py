"""Some whole buckets of a published table, in the host's memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from jmemlayer.deltas.message import Delta, Rows
from jmemlayer.serving.artifacts import artifact
from jmemlayer.table import searching
from jmemlayer.table.allocation import on_huge_pages
from jmemlayer.table.geometry import Geometry

_XLA_ALIGNMENT = 64


def shard_slots(geometry: Geometry, index: int, count: int) -> range:
    """The slots of shard `index` of `count`: whole buckets, as evenly as they divide."""
    first, end = (i * geometry.num_buckets // count for i in (index, index + 1))
    return range(first * geometry.bucket_size, end * geometry.bucket_size)


class Buckets:
    """The `columns` of one table at `slots`. Raises `FormatError` if those are damaged."""

    def __init__(
        self, source: artifact.Artifact, table: str, slots: range, columns: Sequence[str]
    ) -> None:
        self.spec, self.slots = source.manifest.tables[table], slots
        index = list(source.manifest.tables).index(table)
        self._columns = {
            name: source.folder.read_blocks(artifact.table_key(index, name), slots)
            for name in columns
        }

    def take(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        local = slots - self.slots.start
        return {name: column.take(local, axis=0) for name, column in self._columns.items()}

    def _put(self, rows: Rows) -> None:
        held = slice(*np.searchsorted(rows.slots, (self.slots.start, self.slots.stop)))
        for name, column in self._columns.items():
            column[rows.slots[held] - self.slots.start] = rows.entries[name][held]


class SearchedBuckets(Buckets):
    """Its columns are also a table that JAX searches in place. Do not patch it during a search."""

    def __init__(
        self, source: artifact.Artifact, table: str, slots: range, columns: Sequence[str]
    ) -> None:
        super().__init__(source, table, slots, columns)
        if not slots:  # There are more shards than buckets.
            return
        geometry = self.spec.geometry
        geometry = dataclasses.replace(geometry, num_buckets=len(slots) // geometry.bucket_size)
        self._own_spec = dataclasses.replace(
            self.spec, geometry=geometry, num_features=0, implementation="auto"
        )
        for name in columns:
            self._columns[name] = _aligned(self._columns[name])
        self._arrays = on_huge_pages(
            {name: jnp.from_dlpack(column, copy=False) for name, column in self._columns.items()}
        )

    def search(self, query: np.ndarray, k: int, skipped: np.ndarray) -> dict[str, np.ndarray]:
        """The `keys` and `scores` of the best `k`, best first, outside the slots `skipped`."""
        if not self.slots:
            return {"keys": np.empty(0, np.int64), "scores": np.empty(0, np.float32)}
        local: Any = skipped - np.int32(self.slots.start)
        request = searching.Request(cast(Any, query), excluded_slots=local)
        best = searching.search(self._own_spec, self._arrays, request, k)
        found = np.asarray(best.found)
        return {"keys": np.asarray(best.ids)[found], "scores": np.asarray(best.scores)[found]}


def patch(parts: Mapping[str, Buckets], delta: Delta) -> None:
    """Applies what `delta` has for `parts`, by table; or raises `FormatError`, and applies none."""
    held = [(parts[path], rows) for path, rows in delta.tables.items() if path in parts]
    for part, rows in held:
        rows.check(part.spec)
    for part, rows in held:
        part._put(rows)


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy whose memory XLA can share."""
    room = np.empty(array.nbytes + _XLA_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _XLA_ALIGNMENT
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
