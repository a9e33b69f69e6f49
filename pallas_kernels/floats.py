"""Reads the chunks of a row as float32, whatever the row's dtype."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .lanes import Chunks, Lanes, Ref


class Floats(NamedTuple):
    """Rows of `dtype`, seen as `per_row` chunks of `length` values."""

    dtype: jnp.dtype
    length: int
    per_row: int

    @classmethod
    def of(cls, rows: Array, most: int) -> "Floats":
        """The widest chunks that divide a row, of at most `most` values."""
        if rows.ndim != 2 or rows.dtype not in (jnp.float32, jnp.bfloat16, jnp.int8):
            raise ValueError(
                f"rows must be a matrix of float32, bfloat16 or int8, not {rows.dtype}{rows.shape}"
            )
        length = math.gcd(rows.shape[1], most)
        return cls(rows.dtype, length, rows.shape[1] // length)

    def load(self, lanes: Lanes, ref: Ref, mask: Array, row: Array, part: Array) -> list[Array]:
        chunks = Chunks(ref, self.length * self.dtype.itemsize, self.per_row)
        words = lanes.load(chunks, mask, row, part)
        if self.dtype == jnp.int8:
            # After a bitcast, Mosaic would still deem the words unsigned.
            signed = [word.astype(jnp.int32) for word in words]
            codes = [(signed[i // 4] << 24 - 8 * (i % 4)) >> 24 for i in range(self.length)]
            return [code.astype(jnp.float32) for code in codes]
        if self.dtype == jnp.bfloat16:
            halves = [half for word in words for half in (word << 16, word >> 16 << 16)]
            words = halves[: self.length]
        return [lax.bitcast_convert_type(word, jnp.float32) for word in words]


def load_float(lanes: Lanes, ref: Ref, mask: Array, index: Array) -> Array:
    """An element of a flat float32 array."""
    return lax.bitcast_convert_type(lanes.load(Chunks(ref, 4), mask, index)[0], jnp.float32)
