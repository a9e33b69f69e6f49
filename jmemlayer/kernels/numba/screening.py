"""The queries' side of the int16 screen, and how far its inner products can be off."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array

from jmemlayer.kernels.numba.vectors import (
    LANES,
    PACKED_LANES,
    PACKED_NORM,
    SMALLEST_NORM,
    TILE_QUERIES,
)

FEWEST_QUERIES = 5  # For fewer, a scan is faster.
MOST_DIM = 4096  # `margin` holds up to here.


def pack_queries(queries: Array, for_codes: bool) -> tuple[Array, Array]:
    """int16 tiles as `screen_tile` reads them, and the float32 that 1 stands for in each query."""
    queries = jnp.pad(queries, ((0, -len(queries) % TILE_QUERIES), (0, 0)))
    norms = jnp.sqrt(jnp.square(queries).sum(axis=1) + SMALLEST_NORM**2)
    packed = jnp.round(queries * (PACKED_NORM / norms)[:, None]).astype(jnp.int16)
    if not for_codes:  # Zipped, as `pack_rows` leaves floats.
        packed = packed.reshape(len(queries), -1, 2, LANES).swapaxes(2, 3)
    tiles = packed.reshape(len(queries) // TILE_QUERIES, TILE_QUERIES, -1, 2).swapaxes(1, 2)
    return tiles, jnp.where((queries == 0).all(axis=1), 0, norms / PACKED_NORM)


def margin(dim: int, for_codes: bool) -> int:
    """The most by which a float32 score can exceed the packed inner product, in its units."""
    assert dim % PACKED_LANES == 0 and dim <= MOST_DIM
    # Packing moves each element by half a unit, and so a vector by half the root of `dim`. Codes
    # are not moved at all.
    row_norm = 128 * math.sqrt(dim) if for_codes else 1.01 * PACKED_NORM
    packing = 0.51 * math.sqrt(dim) * (row_norm if for_codes else 2 * row_norm)
    roundings = dim / LANES + 16  # In the score's own sum, and then in the units and the bar.
    return math.ceil(packing + roundings * 2**-24 * row_norm * PACKED_NORM)
