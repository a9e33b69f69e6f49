"""What a kernel body is written against: lanes that each address memory for themselves.

A *lane vector* is a 1-D array with one element for each piece of work, and ordinary `jnp`
arithmetic applies to it. Pallas cannot index a ref by such a vector, so `Lanes` adds that.

Memory is untyped. A buffer is a run of rows, each a run of *chunks* of 1, 2, 4, 8 or 16 bytes,
and a chunk travels as uint32 lane vectors: one for every four bytes, or one zero-extended.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jax import Array

Ref = Any  # A Pallas ref in global memory.

# "max" keeps the larger word, "swap" stores the new one, and "fill" stores it only over a zero.
Atomic = Literal["max", "swap", "fill"]

THREADS_PER_BLOCK = 128
WARP = 32
WIDEST_CHUNK = 16
ALL_ONES = np.uint32(0xFFFFFFFF)  # As a slot or a position, -1. As a stamp, none.


class Chunks(NamedTuple):
    """A ref, seen as rows of `per_row` chunks of `width` bytes."""

    ref: Ref
    width: int
    per_row: int = 1

    @property
    def words(self) -> int:
        return max(1, self.width // 4)


class Lanes(Protocol):
    """Rows and parts are uint32 lane vectors; byte offsets are formed in 64 bits."""

    block_size: int
    block: Array  # Each lane's block.
    lane: Array  # Each lane's place in its block.
    index: Array  # Each lane's place in the grid.

    def load(
        self, chunks: Chunks, mask: Array, row: Array, part: Array | None = None
    ) -> list[Array]:
        """Chunk `part` of `row`; zeros where `mask` is false. No other lane may be writing it."""

    def store(
        self,
        chunks: Chunks,
        words: Sequence[Array],
        mask: Array,
        row: Array,
        part: Array | None = None,
    ) -> None:
        """Writes uint32 or float32 `words` to chunk `part` of `row` where `mask` is true."""

    def atomic(
        self,
        operation: Atomic,
        chunks: Chunks,
        word: Array,
        mask: Array,
        row: Array,
        part: Array | None = None,
    ) -> Array:
        """Applies `word` to a chunk of four bytes in one step, and returns what was there.

        Lanes that meet at a chunk take their turns in any order. Where `mask` is false, it gives 0.
        """

    def exchange(self, word: Array, distance: int) -> Array:
        """The `word` of lane `index ^ distance`, for a distance below `WARP`."""

    def any(self, mask: Array) -> Array:
        """A loop condition: whether `mask` holds in this lane or one that moves in step with it.

        Which lanes those are differs between back ends, so extra turns must be harmless.
        """


Body = Callable[..., None]  # body(lanes, *input_refs, *output_refs)
