"""Combines the rows of lists of IDs, whether the lists are padded or jagged."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmemlayer.kernels import xla
from jmemlayer.layers.writeback import straight_through
from jmemlayer.table import batches, explicit

Pooling = Literal["sum", "mean"] | None


class Lists(NamedTuple):
    """How some IDs form lists. Each array has the shape of the IDs."""

    pooling: Pooling
    mask: Array | None
    weights: Array | None
    offsets: Array | None = None  # For jagged lists.
    owners: Array | None = None  # For jagged lists, the one that each ID belongs to.

    @classmethod
    def of(
        cls, shape: tuple[int, ...], mask: Any, weights: Any, offsets: Any, pooling: Pooling
    ) -> "Lists":
        """Checks the arguments of `HashEmbedding.__call__` for IDs of `shape`."""
        if pooling not in ("sum", "mean", None):
            raise ValueError(f"pooling must be 'sum', 'mean' or None, not {pooling!r}")
        if pooling and not shape:
            raise ValueError("pooling needs a list of IDs, not a scalar")
        mask = batches.make_mask(mask, shape)
        if weights is not None:
            weights = batches.expect_shape("weights", jnp.asarray(weights, jnp.float32), shape)
        if offsets is None:
            return cls(pooling, mask, weights)
        if pooling is None or len(shape) != 1:
            raise ValueError(
                f"offsets= needs flat IDs and pooling='sum' or 'mean', not IDs of shape {shape}"
                f" and pooling={pooling!r}"
            )
        offsets = jnp.asarray(check_offsets(offsets, shape[0]), jnp.int32)
        owners = xla.owners(offsets, shape[0])
        listed = (owners >= 0) & (owners < offsets.shape[0] - 1)
        return cls(pooling, listed if mask is None else listed & mask, weights, offsets, owners)

    @property
    def factors(self) -> Array | None:
        """What each ID's row is multiplied by: its weight, or 0 for padding."""
        if self.mask is None:
            return self.weights
        return jnp.where(self.mask, jnp.float32(1) if self.weights is None else self.weights, 0)

    def bounds(self, shape: tuple[int, ...]) -> Array:
        """The offsets of the lists, among the flattened IDs of `shape`."""
        if self.offsets is not None:
            return self.offsets
        return shape[-1] * jnp.arange(math.prod(shape[:-1]) + 1, dtype=jnp.int32)

    def shares(self, shape: tuple[int, ...]) -> xla.Shares:
        """How the gradient of each list's sum reaches the flattened IDs of `shape`."""
        count = math.prod(shape)
        owners = self.owners
        if owners is None:
            owners = lax.div(jnp.arange(count, dtype=jnp.int32), np.int32(shape[-1]))
        factors = jnp.ones(count, jnp.float32) if self.factors is None else self.factors
        return xla.Shares(owners, factors.reshape(count))

    def pool(self, rows: Array, sums: Array | None = None, zeros: Array | None = None) -> Array:
        """One row for each list; or without pooling, for each ID.

        `sums` are the lists' weighted sums, if a kernel has them already. Then `rows` only carry
        the gradient, and XLA computes them only if that of the weights is wanted. `zeros`
        are added to the sums, to receive their gradient.
        """
        dtype, factors = rows.dtype, self.factors
        if factors is None:
            factors = jnp.ones(rows.shape[:-1], jnp.float32)
        if self.mask is not None:  # A product would let a row that is not finite through.
            rows = jnp.where(self.mask[..., None], rows, 0)
        if self.weights is not None:
            rows = rows * factors[..., None]
        if self.pooling:
            rows = self._sum(rows)
        if zeros is not None:
            rows = rows + zeros.reshape(rows.shape)
        if sums is not None:
            rows = straight_through(rows, sums.reshape(rows.shape))
        if self.pooling == "mean":
            total = self._sum(factors[..., None])
            rows = rows / jnp.where(total == 0, 1, total)
        return rows.astype(dtype)

    def _sum(self, rows: Array) -> Array:
        rows = rows.astype(jnp.float32)
        if self.offsets is None:
            return rows.sum(axis=-2)
        add = functools.partial(xla.sum_lists, count=self.offsets.shape[0] - 1)
        return explicit.automatic(add, explicit.spread, rows, self.owners)


def check_offsets(offsets: Any, num_ids: Any) -> Any:
    """`offsets` as an array. Their values are checked too, unless they are traced."""
    traced = isinstance(offsets, jax.core.Tracer)
    offsets = offsets if traced else np.asarray(offsets)
    if offsets.ndim != 1 or offsets.shape[0] == 0 or offsets.dtype.kind not in "iu":
        raise ValueError(
            "offsets must be a flat array of integers, one more than there are lists, not"
            f" {offsets.dtype}{list(offsets.shape)}"
        )
    if not traced and (
        offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any() or offsets[-1] > num_ids
    ):
        raise ValueError(
            f"offsets must start at 0, never fall, and end at no more than the {num_ids} IDs, as"
            " [0, 2, 2, 5] does for lists of 2, 0 and 3 IDs"
        )
    return offsets
