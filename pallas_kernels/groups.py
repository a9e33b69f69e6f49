"""Finds the entries of a batch that share a key, by letting them race for the cells of an array.

The first entry to arrive with a key becomes the *delegate* of all that have it. Which one that is
differs from run to run. So no result names it: it only collects the maxima of its group.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .lanes import ALL_ONES, Chunks, Lanes, Ref
from .launch import Outputs, expect, launch

_MAX_ENTRIES = 2**28
_GOLDEN_RATIO = np.uint32(0x9E3779B1)


@partial(jax.jit, static_argnames="interpret")
def argmax_by_key(keys: Array, ranks: Array, *, interpret: bool = False) -> Array:
    """For each entry, the position of the highest rank among those with its key; -1 for padding.

    Args:
        keys: uint32[n, 1] or uint32[n, 2].
        ranks: int32[n]. That of entry `i` is `i` or `i + n`; or -1, for padding.
    """
    n = len(keys)
    expect("keys", keys, jnp.uint32, (n, min(keys.shape[-1], 2)))
    expect("ranks", ranks, jnp.int32, (n,))

    def group_kernel(lanes: Lanes, keys_ref: Ref, scratch_ref: Ref, delegates_ref: Ref) -> None:
        delegate, _ = Scratch(lanes, scratch_ref, n).group(Chunks(keys_ref, 4 * keys.shape[1]), 1)
        lanes.store(Chunks(delegates_ref, 4), [delegate], lanes.index < n, lanes.index)

    outputs: Outputs = [Scratch.create([ranks + 1], 2), ShapeDtypeStruct((n,), jnp.int32)]
    scratch, delegates = launch(group_kernel, [keys], outputs, lanes=n, interpret=interpret)
    best = scratch[0].at[delegates].get(mode="clip").astype(jnp.int32) - 1
    return jnp.where(ranks < 0, -1, jnp.where(best >= n, best - n, best))


class Scratch:
    """Rows with a word for each of `n` entries, and then rows of zeros that hold hash tables.

    A hash table has two cells for each entry, so it takes several rows: a column beyond the end of
    one row lies in the next.
    """

    @staticmethod
    def create(rows: Sequence[Array], empty_rows: int) -> Array:
        """As one array, all of it is filled by one launch."""
        n = len(rows[0])
        if n > _MAX_ENTRIES:
            raise ValueError(f"a batch may have {_MAX_ENTRIES} entries, not {n}")
        padded = [jnp.pad(row.astype(jnp.uint32), (0, _width(n) - n))[None] for row in rows]
        return jnp.concatenate([*padded, jnp.zeros((empty_rows, _width(n)), jnp.uint32)])

    @staticmethod
    def cells(n: int) -> int:
        return 2 * _width(n)

    def __init__(self, lanes: Lanes, ref: Ref, n: int) -> None:
        self._lanes, self._ref, self._n, self._zero = lanes, ref, n, lanes.index & 0
        self._words = Chunks(ref, 4, _width(n))

    def load(self, row: int, column: Array, mask: Array) -> Array:
        return self._lanes.load(self._words, mask, self._zero + row, column)[0]

    def load_pair(self, row: int, cell: Array, mask: Array) -> list[Array]:
        pairs = Chunks(self._ref, 8, _width(self._n) // 2)
        return self._lanes.load(pairs, mask, self._zero + row, cell)

    def raise_to(self, row: int, column: Array, word: Array, mask: Array) -> Array:
        """An atomic maximum. It returns the word that was there."""
        return self._lanes.atomic("max", self._words, word, mask, self._zero + row, column)

    def group(self, keys: Chunks, rows: int) -> tuple[Array, list[Array]]:
        """Each entry's delegate and key. The first `rows` get each group's maxima at its delegate.

        An entry with 0 in the first row is padding, and its delegate is all ones. The two rows
        after these hold the cells, each of which is 1 more than the position of a delegate.
        """
        lanes, entry, in_batch = self._lanes, self._lanes.index, self._lanes.index < self._n
        key = lanes.load(keys, in_batch, entry)
        # Other lanes change only a delegate's words, and a delegate has no use for its own.
        own = [self.load(row, entry, in_batch) for row in range(rows)]
        live = own[0] != 0

        def has_key(occupant: Array) -> Array:
            theirs = lanes.load(keys, occupant != 0, occupant - 1)
            return (theirs[0] == key[0]) & (theirs[-1] == key[-1])

        _, occupant = self.enter(rows, 1, key, entry + 1, live, has_key)
        delegate = jnp.where(live, occupant - 1, ALL_ONES)
        for row, word in enumerate(own):
            self.raise_to(row, delegate, word, live & (delegate != entry))
        return delegate, key

    def enter(
        self,
        row: int,
        words_per_cell: int,
        key: Sequence[Array],
        word: Array,
        mask: Array,
        has_key: Callable[[Array], Array],
    ) -> tuple[Array, Array]:
        """The cell of `key` in the hash table at `row`, and its occupant: `word`, if it is new."""
        cells = self.cells(self._n)

        def try_cell(state: tuple[Array, Array]) -> tuple[Array, Array]:
            cell, occupant = state
            place = self._zero + row, cell * words_per_cell
            there = self._lanes.atomic("fill", self._words, word, occupant == 0, *place)
            foreign = (there != 0) & ~has_key(there)
            arrived = (occupant == 0) & ~foreign
            occupant = jnp.where(arrived, jnp.where(there == 0, word, there), occupant)
            return (cell + foreign.astype(jnp.uint32)) & (cells - 1), occupant

        hashed = self._zero  # No result depends on this hash.
        for part in key:
            hashed = (hashed + part) * _GOLDEN_RATIO
            hashed = (hashed ^ (hashed >> 15)) * _GOLDEN_RATIO
        state = hashed >> 33 - cells.bit_length(), jnp.where(mask, self._zero, ALL_ONES)
        return lax.while_loop(lambda state: self._lanes.any(state[1] == 0), try_cell, state)


def _width(n: int) -> int:
    return max(2, 1 << (n - 1).bit_length())
