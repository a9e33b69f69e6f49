"""Some whole buckets of a published table, in the host's memory."""

from collections.abc import Mapping, Sequence

import numpy as np

from jmemlayer.deltas.message import Delta, Rows
from jmemlayer.serving.artifacts import artifact
from jmemlayer.table.geometry import Geometry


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


def patch(parts: Mapping[str, Buckets], delta: Delta) -> None:
    """Applies what `delta` has for `parts`, by table; or raises `FormatError`, and applies none."""
    held = [(parts[path], rows) for path, rows in delta.tables.items() if path in parts]
    for part, rows in held:
        rows.check(part.spec)
    for part, rows in held:
        part._put(rows)
