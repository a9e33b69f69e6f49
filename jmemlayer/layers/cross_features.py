"""Features that cross a user's history with an item's cached int64 features."""

import jax.numpy as jnp
from jax import Array

from jmemlayer.table import batches
from jmemlayer.table.ids import Int64, as_int64
from jmemlayer.table.results import Lookup


def count_overlap(history: Int64, item: Lookup | Int64, mask: Array | None = None) -> Array:
    """Counts, for each of an item's features, the entries of a history that equal it.

    For example, it can count how many of the authors that a user follows wrote this item.

    Args:
        history: `[..., length]`. Its leading axes broadcast against the item's.
        item: A lookup, in which a miss counts nothing; or features shaped `[..., num_features]`.
        mask: False for the history's padding.

    Returns:
        int32 `[..., num_features]`.

    Example:
        >>> from jmemlayer import int64
        >>> count_overlap(int64([7, 2**40, 7]), int64([[7, 0], [2**40, 5]])).tolist()
        [[2, 0], [1, 0]]
    """
    history = as_int64(history, "history")
    features = item.features if isinstance(item, Lookup) else as_int64(item, "features")
    matches = jnp.asarray(features[..., None] == history[..., None, :])
    mask = batches.make_mask(mask, history.shape)
    if mask is not None:
        matches &= mask[..., None, :]
    if isinstance(item, Lookup):
        matches &= item.found[..., None, None]  # A miss reads as 0, which is also a valid ID.
    return matches.sum(axis=-1, dtype=jnp.int32)
