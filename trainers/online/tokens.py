"""Helpers with which a model turns columns of tokens into rows."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Feature, Tokens
from jmemlayer.serving.id_rules import hash_text

_SHORT = 4  # Neighbouring columns of up to this many tokens share one lookup.
_FIXED_SHARE, _LEARNED_SHARE = 0.15, 3.0  # Of the two parts of a vector's row.


def embed_columns(embedding: jml.HashEmbedding, columns: Iterable[Tokens]) -> Array:
    """Gives one row for each column, whatever its kind.

    A category gives its token's row, and a list or a text gives the mean of its tokens' rows. A
    vector is multiplied by a trainable matrix, which `embedding` holds as one row for each of the
    vector's elements. A value that is unknown gives zeros.

    Args:
        embedding: The table. Any columns can share one.
        columns: At least one, such as `features.values()` or `[user.id, *user.features.values()]`.

    Returns:
        `[n, columns, dim]`.
    """
    parts = []
    for short, neighbours in itertools.groupby(columns, _is_short):
        if short:
            parts.append(_pool(embedding, list(neighbours)))
        else:
            parts += [
                _project(embedding, c)[:, None] if "values" in c else _pool(embedding, [c])
                for c in neighbours
            ]
    return jnp.concatenate(parts, axis=1)


def as_item_ids(feature: Feature, tokens: Tokens) -> Tokens:
    """Makes a list of item IDs, such as a user's history, share its rows with `item.id`.

    Args:
        feature: The column's description, from `setup.schema`.
        tokens: The column, as the model gets it.

    Returns:
        The same list, in which each item has the token that it has as a candidate.
    """
    if feature.kind not in ("list", "category"):
        raise ValueError(
            f'column {feature.name!r} is not read as IDs: set it to "list" in --config'
        )
    return id_tokens(
        "item", jml.Int64(tokens["ids"].words ^ jml.int64(feature.salt).words), tokens["weights"]
    )


def id_salt(role: str) -> np.int64:
    """Returns what an ID's key is XORed with to make its token, for the `role` "user" or "item"."""
    return hash_text(f"id:{role}")


def id_tokens(role: str, ids: jml.Int64, weights: Any) -> Tokens:
    """IDs as tokens, salted so that user 7 and item 7 have different rows."""
    return {
        "ids": jml.Int64(ids.words ^ jml.int64(id_salt(role)).words),
        "weights": weights,
    }


def _is_short(column: Tokens) -> bool:
    return "values" not in column and column["weights"].shape[1] <= _SHORT


def _pool(embedding: jml.HashEmbedding, columns: list[Tokens]) -> Array:
    """Pads the columns to one width, so that one lookup adds up the rows of each."""
    width = max(column["weights"].shape[1] for column in columns)

    def stacked(*arrays: Array) -> Array:
        ends = [[(0, 0), (0, width - x.shape[1]), *[(0, 0)] * (x.ndim - 2)] for x in arrays]
        return jnp.stack([jnp.pad(x, end) for x, end in zip(arrays, ends, strict=True)], axis=1)

    ids = jml.Int64(stacked(*(column["ids"].words for column in columns)))
    weights = stacked(*(column["weights"] for column in columns))
    return embedding(ids, weights > 0, weights=weights, pooling="sum")


def _project(embedding: jml.HashEmbedding, column: Mapping[str, Any]) -> Array:
    """A vector's row. The matrix is looked up once, under IDs made from the column's one token."""
    values, weights = jnp.asarray(column["values"]), column["weights"]
    (size, length), dim = values.shape, embedding.spec.dim
    token = jnp.where(weights[..., None] > 0, column["ids"].words, 0).max(axis=(0, 1))
    elements = jml.int64(np.arange(1, length + 1) * hash_text("vector element"))
    matrix = embedding(jml.Int64(token ^ elements.words), jnp.full(length, weights.any()))
    # A fixed part, which folds the vector onto the row, tells vectors apart from the first step.
    padded = jnp.pad(values, ((0, 0), (0, -length % dim)))
    folded = padded.reshape(size, -(-length // dim), dim).sum(axis=1) * math.sqrt(dim / length)
    # The elements of a long vector tend to move together, so 1 / sqrt(length) would be too much.
    return (_FIXED_SHARE * folded + _LEARNED_SHARE * length**-0.75 * (values @ matrix)) * weights
