"""Applies deltas to a quantised table in place, with one program that can be compiled early."""

from typing import Any

import jax
import numpy as np

from jmemlayer.deltas.message import Rows
from jmemlayer.jax_internals import trace_cache
from jmemlayer.table.spec import TableSpec
from jmemlayer.table.table import Table

_BATCH_SIZE = 1024  # Padding costs next to nothing, so one size serves small and large deltas.
_MAX_BATCH_ELEMENTS = 2**23

Patch = list[tuple[Any, np.ndarray, dict[str, np.ndarray]]]  # Programs, with their arguments.


def fitting_size(size: int, spec: TableSpec) -> int:
    """`size`, or fewer if that many of the table's slots would take too much memory."""
    widest = max(1, _MAX_BATCH_ELEMENTS // (spec.dim + 2 * spec.num_features))
    return min(size, widest, spec.geometry.capacity)


def padded(array: np.ndarray, size: int, padding: int = 0) -> np.ndarray:
    """`array`, lengthened to `size` entries."""
    if len(array) == size:
        return array
    longer = np.empty((size, *array.shape[1:]), array.dtype)
    longer[: len(array)], longer[len(array) :] = array, padding
    return longer


class Patcher:
    """Applies the `Rows` of deltas to a replica of a table, as a predictor does.

    Only `apply` touches the table, so a server need hold its lock only for that.

    Args:
        spec: The replica's `spec`. The replica is a quantised table.

    Example:
        >>> import jmemlayer as jml
        >>> from jmemlayer import deltas
        >>> layer = jml.MemoryLayer(capacity=100, dim=2)
        >>> replica, capture = layer.table.quantize(), deltas.Capture({"items": layer})
        >>> jml.committing(jml.MemoryLayer.write)(layer, jml.int64([7]), np.array([[0.0, 127.0]]))
        >>> (delta,), patcher = capture.cut(), deltas.Patcher(replica.spec)
        >>> replica = patcher.apply(replica, patcher.prepare(delta.tables["items"]))
        >>> replica.read(jml.int64([7])).rows.tolist()
        [[0.0, 127.0]]
    """

    def __init__(self, spec: TableSpec) -> None:
        self.spec, self._size = spec, fitting_size(_BATCH_SIZE, spec)
        self._program: Any = None

    def compile(self) -> None:
        """Compiles now, so that the first patch need not wait for it."""
        if self._program is None:
            table = Table(self.spec.abstract_arrays(), self.spec)  # type: ignore[arg-type]
            slots = jax.ShapeDtypeStruct((self._size,), np.int32)
            entries = {
                name: jax.ShapeDtypeStruct((self._size, *shape), dtype)
                for name, shape, dtype in self.spec.columns
            }
            shardings = jax.tree.map(lambda array: array.sharding, table)
            put = jax.jit(Table.put, donate_argnums=0, out_shardings=shardings)
            self._program = trace_cache.compiled("put", put, table, slots, entries)

    def prepare(self, rows: Rows) -> Patch:
        """Checks `rows` and lays them out for `apply`.

        Raises:
            FormatError: They are not of this table.
        """
        rows.check(self.spec)
        self.compile()
        size, columns = self._size, rows.entries.items()
        return [
            (
                self._program,
                padded(rows.slots[start : start + size], size, -1),
                {name: padded(array[start : start + size], size) for name, array in columns},
            )
            for start in range(0, len(rows.slots), size)
        ]

    @staticmethod
    def apply(table: Table, patch: Patch) -> Table:
        """Returns the patched table.

        Args:
            table: It is donated, so it must not be used again. Reads that were already dispatched
                still see it as it was.
            patch: What `prepare` returned.
        """
        for program, slots, entries in patch:
            table = program(table, slots, entries)
        return table
