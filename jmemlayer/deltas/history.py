"""Checks that the changes which were captured add up to a table.

Two checks share the work. A table's counters show at no cost that a change was missed. Its
fingerprints take a pass over the table, and also tell apart two tables whose counters agree.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmemlayer.jax_internals import trace_cache
from jmemlayer.kernels import hashing

_MAX_EARLY = 2**16  # A change that arrives later than this many others was lost.
_SERVED_COLUMNS = ("tags", "keys", "features", "rows", "scales")


class History:
    """Checks that each of a table's changes arrives once, in whatever order.

    They do not if a checkpoint is restored, if a copy of the model trains too, or if a step's
    changes are dropped. Deltas then no longer add up to the table.
    """

    def __init__(self, writes: int, size: int) -> None:
        self._first_write = self._last_write = writes
        self.newest = self._reached = self.revision(writes, size)
        self._early: dict[int, int] = {}  # Changes that came before one that they follow.
        self.broken: str | None = None

    def revision(self, writes: int, size: int) -> int:
        """A positive number that rises with every change of the table.

        A write advances the 32-bit counter `writes`. A deletion leaves it alone, since optimizers'
        schedules follow it, but lowers `size`.
        """
        writes = self._last_write + (writes - self._last_write + 2**31) % 2**32 - 2**31
        self._last_write = max(self._last_write, writes)
        return (writes - self._first_write + 1) * 2**31 - size

    def note(self, before: int, after: int) -> None:
        """A change took the table from one revision to another."""
        if before == after:  # It was all padding.
            return
        if before < self._reached or before in self._early or len(self._early) >= _MAX_EARLY:
            self.broken = "was replaced, or written by two copies of the model"
            return
        self._early[before], self.newest = after, max(self.newest, after)
        while self._reached in self._early:
            self._reached = self._early.pop(self._reached)

    def expect(self, found: int, seen_before: int) -> None:
        """The table was at the revision `found`, after `seen_before` had arrived."""
        if found < seen_before:
            self.broken = "went back to an earlier state"
        elif found > self._reached:
            self.broken = (
                "has changes that were not captured (run each step in deltas.collect(model), and"
                " hand over all that it gathers)"
            )


@trace_cache.Program
def fingerprints(columns: Mapping[str, Array]) -> Array:
    """For each slot, a 32-bit hash of all that serving reads of it."""
    total = jnp.uint32(0)
    for seed, name in enumerate(_SERVED_COLUMNS):
        if (column := columns.get(name)) is None:
            continue
        if jnp.issubdtype(column.dtype, jnp.floating):
            # A gather over a mesh may turn -0.0 into 0.0.
            column = jnp.where(column == 0, 0, column).astype(jnp.float32)
            column = lax.bitcast_convert_type(column, jnp.uint32)
        salts = np.random.default_rng(seed).integers(2**32, size=column.shape[1:], dtype=np.uint32)
        hashes = hashing.mix(column.astype(jnp.uint32) ^ salts)
        # For a plain sum, XLA on a CPU would first store all the hashes: a second table.
        sums, xors = lax.reduce(
            (hashes, hashes), (np.uint32(0),) * 2, _sum_and_xor, range(1, column.ndim)
        )
        total += sums + hashing.mix(xors)
    return total


def _sum_and_xor(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    return left[0] + right[0], left[1] ^ right[1]
