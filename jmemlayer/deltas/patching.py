"""Applies deltas to a quantised table in place, with a few programs that can be compiled early."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jmemlayer.deltas.message import Rows
from jmemlayer.table.spec import TableSpec
from jmemlayer.table.table import Table

_BATCH_SIZES = (256, 2048, 8192)
_MAX_BATCH_ELEMENTS = 2**23

Patch = list[tuple[Any, np.ndarray, dict[str, np.ndarray]]]  # Programs, with their arguments.


def batch_sizes(spec: TableSpec) -> list[int]:
    widest = max(1, _MAX_BATCH_ELEMENTS // (spec.dim + 2 * spec.num_features))
    return sorted({min(size, widest, spec.geometry.capacity) for size in _BATCH_SIZES})


def in_batches(array: np.ndarray, spec: TableSpec, padding: int = 0) -> Iterator[np.ndarray]:
    """`array` in parts whose lengths are among `batch_sizes`. Only the last is padded."""
    sizes = batch_sizes(spec)
    for start in range(0, len(array), sizes[-1]):
        part = array[start : start + sizes[-1]]
        size = next(size for size in sizes if size >= len(part))
        yield np.concatenate(
            [part, np.full((size - len(part), *part.shape[1:]), padding, part.dtype)]
        )


class Patcher:
    """Patches any table of one `spec`. Only `apply` touches the table, so only it needs a lock."""

    def __init__(self, spec: TableSpec) -> None:
        self.spec = spec
        self._programs: dict[int, Any] = {}

    def compile(self) -> None:
        """After this, no patch waits for a compilation."""
        for size in batch_sizes(self.spec):
            self._program(size)

    def prepare(self, rows: Rows) -> Patch:
        """Raises `FormatError` if `rows` are not of this table."""
        rows.check(self.spec)
        columns = {name: in_batches(array, self.spec) for name, array in rows.entries.items()}
        return [
            (self._program(len(slots)), slots, {name: next(c) for name, c in columns.items()})
            for slots in in_batches(rows.slots, self.spec, -1)
        ]

    @staticmethod
    def apply(table: Table, patch: Patch) -> Table:
        """`table` is donated. Reads that were already dispatched still see it as it was."""
        for program, slots, entries in patch:
            table = program(table, slots, entries)
        return table

    def _program(self, size: int) -> Any:
        if size not in self._programs:
            table = Table(self.spec.abstract_arrays(), self.spec)  # type: ignore[arg-type]
            slots = jax.ShapeDtypeStruct((size,), np.int32)
            entries = {
                name: jax.ShapeDtypeStruct((size, *shape), dtype)
                for name, shape, dtype in self.spec.columns
            }
            shardings = jax.tree.map(lambda array: array.sharding, table)
            put = jax.jit(Table.put, donate_argnums=0, out_shardings=shardings)
            self._programs[size] = put.lower(table, slots, entries).compile()
        return self._programs[size]
