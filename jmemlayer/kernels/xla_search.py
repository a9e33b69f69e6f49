"""The search kernel in plain XLA: it runs anywhere, and defines what the others must compute."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

SLOT_ALIGNMENT = 8

_CHUNK_ELEMENTS, _MOST_CHUNK_ROWS = 2**19, 2**13

Best = tuple[Array, Array]  # Scores and their slots, [queries, k].


def search(
    rows: Array, scales: Array, allowed: Array, start: Array, queries: Array, *, k: int
) -> Best:
    """For each query, the `k` allowed rows with the highest inner product, best first.

    A score is a float32 sum of float32 products, times the row's scale if it has one. The order of
    the sum is the implementation's, but it must not depend on the slot. Of equal scores the lower
    slot comes first. NaN and -inf are left out, and unfilled places are -inf with slot -1.

    Args:
        rows: [slots, dim] of float32, bfloat16 or int8.
        scales: float32[slots] for int8 rows, and otherwise float32[0].
        allowed: bool[1 or queries, span], for the slots from `start`. No others are looked at.
        start: An int32 scalar. It and `span` are multiples of `SLOT_ALIGNMENT`.
        queries: float32[queries, dim].
        k: It may exceed `span`.
    """
    span = allowed.shape[1]
    fitting = _CHUNK_ELEMENTS >> (rows.shape[1] - 1).bit_length()
    chunk = max(SLOT_ALIGNMENT, min(fitting, _MOST_CHUNK_ROWS))
    size = min(chunk, span)

    def score(offset: Array, unseen: Array) -> Best:
        first = start + offset
        part = lax.dynamic_slice_in_dim(rows, first, size).astype(jnp.float32)
        # XLA's order of summation depends on the shapes, so they must not depend on the mesh.
        part = jnp.pad(part, ((0, chunk - size), (0, 0)))
        scores = jnp.einsum("qd,sd->qs", queries, part, precision="highest")[:, :size]
        if len(scales):
            scores *= lax.dynamic_slice_in_dim(scales, first, size)[None]
        wanted = unseen[None] & lax.dynamic_slice_in_dim(allowed, offset, size, axis=1)
        scores = jnp.where(scores == 0, 0, scores)  # `top_k` would put -0.0 after 0.0.
        scores = jnp.where(wanted & ~jnp.isnan(scores), scores, -jnp.inf)
        slots = first + jnp.arange(size, dtype=jnp.int32)
        return scores, jnp.broadcast_to(slots, scores.shape)

    return in_parts(score, span, size, queries, k)


def in_parts(
    candidates: Callable[[Array, Array], Best], total: int, size: int, queries: Array, k: int
) -> Best:
    """The best of `candidates(offset, unseen)` over parts of `size` that cover `total` slots.

    The last part overlaps the one before, so it must leave out the slots that are not `unseen`.
    """

    def add_part(index: Array, best: Best) -> Best:
        begins = (index * size).astype(jnp.int32)
        offset = jnp.minimum(begins, total - size)
        scores, slots = candidates(offset, offset + jnp.arange(size, dtype=jnp.int32) >= begins)
        return merge(jnp.hstack([best[0], scores]), jnp.hstack([best[1], slots]), k)

    shape = queries.shape[0], k
    nothing = (
        jnp.full_like(queries, -jnp.inf, shape=shape),
        jnp.full_like(queries, -1, jnp.int32, shape),
    )
    return lax.fori_loop(0, -(-total // size), add_part, nothing)


def merge(scores: Array, slots: Array, k: int) -> Best:
    """The `k` best along the last axis, where equal scores are in the order of their slots."""
    scores, places = lax.top_k(scores, k)
    return scores, jnp.where(scores > -jnp.inf, jnp.take_along_axis(slots, places, axis=-1), -1)
