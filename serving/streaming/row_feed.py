"""Turns a run's snapshots and deltas into plain upserts and deletes, for an index of your own."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from jmemlayer.deltas.message import Delta
from jmemlayer.kernels.quantization import dequantize
from jmemlayer.serving.artifacts import artifact
from jmemlayer.table.geometry import FIRST_TAG
from jmemlayer.table.ids import Int64

_COLUMNS = ("tags", "keys", "rows", "scales")
_BATCH_ROWS = 2**16  # Bounds the float rows that exist at once.

type _Entries = Mapping[str, np.ndarray]


class RowFeed:
    """A `Replica` that tells you which IDs of one table have a new row, and which are gone.

    Use it to keep a vector database or an approximate index fresh. After any snapshot, you are told
    only what differs from the rows that you have. For that it keeps the 8-bit rows in memory.
    Both functions are called on the follower's thread. If one raises, the change is given again.

    Args:
        upsert: Takes distinct IDs, as `int64[n]`, and their rows, as `float32[n, dim]`.
        delete: Takes IDs that were deleted or evicted.
        table: The path of a layer. By default, the one that `recommend` searches, or else the
            model's first `MemoryLayer`.

    Example:
        >>> import numpy as np
        >>> import jmemlayer as jml
        >>> from jmemlayer import serving
        >>> cache = jml.MemoryLayer(capacity=64, dim=2)
        >>> cache.load(cache.table.write([7], np.float32([[127, 1]]))[0])
        >>> def score(cache, inputs):
        ...     return cache.read(inputs["item"]).rows
        >>> serving.Streamer("run", cache, score, {"item": jml.int64([7, 8])}).close()
        >>> feed = serving.RowFeed(upsert=lambda ids, rows: print(ids, rows.round()), delete=print)
        >>> with serving.Follower("run", feed) as follower:
        ...     changed = follower.poll()
        [7] [[127.   1.]]
    """

    def __init__(
        self,
        upsert: Callable[[np.ndarray, np.ndarray], object],
        delete: Callable[[np.ndarray], object],
        table: str | None = None,
    ) -> None:
        self._upsert, self._delete, self._named = upsert, delete, table
        self._columns: _Entries | None = None
        self._cut_at, self._cut_ids = 0.0, np.zeros(0, np.int64)

    def load(self, snapshot: artifact.Artifact) -> None:
        """Internal: passes on how `snapshot` differs from the rows passed on so far."""
        manifest = snapshot.manifest
        defaults = [manifest.index.table] if manifest.index else manifest.caches
        path = next(iter(defaults), None) if self._named is None else self._named
        if path not in manifest.tables:
            raise ValueError(f"give RowFeed a table from {list(manifest.tables)}, not {path!r}")
        index, spec = list(manifest.tables).index(path), manifest.tables[path]
        slots = range(spec.geometry.capacity)
        columns = {
            name: snapshot.folder.read_blocks(artifact.table_key(index, name), slots)
            for name in _COLUMNS
        }
        self._hand_over(self._columns or _taken(columns, slice(0)), columns, np.zeros(0, np.int64))
        self._path, self._spec, self._columns, self._cut_at = path, spec, columns, -1.0

    def apply(self, delta: Delta) -> None:
        """Internal: passes on the rows that `delta` changes."""
        assert self._columns is not None
        if (rows := delta.tables.get(self._path)) is None:
            return
        rows.check(self._spec)
        # A long backlog comes in several deltas, so an ID that has moved may arrive in its new
        # slot before it leaves the old one.
        arrived = self._cut_ids if delta.changed_at == self._cut_at else self._cut_ids[:0]
        ids = self._hand_over(_taken(self._columns, rows.slots), rows.entries, arrived)
        self._cut_at, self._cut_ids = delta.changed_at, np.concatenate([arrived, ids])
        for name, column in self._columns.items():
            column[rows.slots] = rows.entries[name]

    def _hand_over(self, old: _Entries, new: _Entries, elsewhere: np.ndarray) -> np.ndarray:
        """Passes on the difference between two states of some slots. Returns the IDs in `new`.

        An ID that has left these slots is not deleted if it is `elsewhere` in the table.
        """
        (old_places, old_ids), (places, ids) = _occupied(old), _occupied(new)
        if len(gone := old_ids[~np.isin(old_ids, np.concatenate([ids, elsewhere]))]):
            self._delete(gone)
        before = np.full(len(ids), -1)
        _, in_old, in_new = np.intersect1d(old_ids, ids, return_indices=True)
        before[in_new] = old_places[in_old]
        for start in range(0, len(ids), _BATCH_ROWS):
            part = slice(start, start + _BATCH_ROWS)
            codes, scales = new["rows"][places[part]], new["scales"][places[part]]
            same = before[part] >= 0
            was = before[part][same]
            same[same] = (codes[same] == old["rows"][was]).all(axis=1) & (
                scales[same] == old["scales"][was]
            )
            if not same.all():
                self._upsert(ids[part][~same], np.asarray(dequantize(codes[~same], scales[~same])))
        return ids


def _taken(columns: _Entries, slots: np.ndarray | slice) -> _Entries:
    return {name: column[slots] for name, column in columns.items()}


def _occupied(entries: _Entries) -> tuple[np.ndarray, np.ndarray]:
    """The places of the entries that hold an ID, and those IDs."""
    places = np.flatnonzero(entries["tags"] >= FIRST_TAG)
    return places, np.asarray(Int64(entries["keys"][places]))
