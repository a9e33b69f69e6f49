"""The queries' side of the bounds that sift rows, and how far those can be from the scores."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jmemlayer.kernels.numba.sizes import LANES, PACKED_NORM, SMALLEST_NORM, TILE_QUERIES

_FEWEST_SCREENED = 8  # For fewer queries, a scan is faster.
_MOST_SCREENED_DIM = 4096  # Well past it, rounding could take a packed float out of int16.
_LARGEST_CODE = 128


class Sieve(NamedTuple):
    """A score is at most `(row . query + margin) * unit`, times the row's own unit if any."""

    queries: Array
    units: Array
    margin: int
    screens: bool  # If so, the queries are tiles for `sift_tile`; if not, rows for `sift_group`.


def make_sieve(queries: Array, for_codes: bool) -> Sieve:
    """From float32 queries that are padded to whole vectors."""
    count, dim = queries.shape
    screens = count >= _FEWEST_SCREENED and dim <= _MOST_SCREENED_DIM
    if screens:
        queries = jnp.pad(queries, ((0, -count % TILE_QUERIES), (0, 0)))
    nonzero = (queries != 0).any(axis=1)
    if not screens and not for_codes:
        return Sieve(queries, nonzero.astype(jnp.float32), 0, screens)

    row_norm = _LARGEST_CODE * math.sqrt(dim) if for_codes else 1.01 * PACKED_NORM
    query_norm = min(PACKED_NORM, 2**30 / row_norm)
    norms = jnp.sqrt(jnp.square(queries).sum(axis=1) + SMALLEST_NORM**2)
    packed = jnp.round(queries * (query_norm / norms)[:, None]).astype(jnp.int16)
    if not for_codes:  # Zipped, as `pack_rows` leaves floats.
        packed = packed.reshape(len(packed), -1, 2, LANES).swapaxes(2, 3)
    if screens:
        packed = packed.reshape(len(packed) // TILE_QUERIES, TILE_QUERIES, -1, 2).swapaxes(1, 2)
    # Packing moves each element by half a unit, and so a vector by half the root of `dim`. Codes
    # are not moved at all.
    packing = 0.51 * math.sqrt(dim) * (row_norm if for_codes else 2 * row_norm)
    roundings = dim / LANES + 16  # In the score's own sum, and then in the units and the bar.
    margin = math.ceil(packing + roundings * 2**-24 * row_norm * query_norm)
    return Sieve(packed, jnp.where(nonzero, norms / query_norm, 0), margin, screens)
