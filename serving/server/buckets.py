"""Some whole buckets of a published table, in the host's memory."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import tensorstore

from jmemlayer import storage
from jmemlayer.deltas.message import Delta, Rows
from jmemlayer.geometry import Geometry
from jmemlayer.serving import artifact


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
            name: _read(source.folder, artifact.table_key(index, name), slots) for name in columns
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


def _read(folder: storage.Folder, name: str, slots: range) -> np.ndarray:
    """orbax restores only whole arrays, so this reads its Zarr arrays directly."""
    with storage.blaming(folder.path):
        base = {"driver": "file", "path": f"{folder.path / storage._CHECKPOINT}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
        stored = tensorstore.open(spec, read=True).result()
        array = stored[slots.start : slots.stop].read().result()
        size, sums = folder._arrays[name]["block_rows"], folder._arrays[name]["crc32"]
        for start in range(0, len(array), size):
            crc = zlib.crc32(array[start : start + size].data)
            folder._verify(name, crc == sums[(slots.start + start) // size])
    return array
