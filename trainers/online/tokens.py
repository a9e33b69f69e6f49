"""Helpers with which a model turns columns of tokens into rows."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Feature, Tokens
from jmemlayer.serving.id_rules import hash_text

_SHORT = 4  # Columns of up to this many tokens share one lookup.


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
    listed = list(columns)
    short = [c for c in listed if "values" not in c and c["weights"].shape[1] <= _SHORT]
    shared = iter(_look_up_together(embedding, short) if short else ())

    def embed(column: Tokens) -> Array:
        ids, weights = column["ids"], column["weights"]
        if "values" in column:
            return _project(embedding, column)
        if weights.shape[1] <= _SHORT:
            return next(shared)
        return embedding(ids, weights > 0, weights=weights, pooling="sum")

    return jnp.stack([embed(column) for column in listed], axis=1)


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


def _look_up_together(embedding: jml.HashEmbedding, columns: list[Tokens]) -> list[Array]:
    ids = jml.concatenate([column["ids"] for column in columns], axis=1)
    weights = jnp.concatenate([column["weights"] for column in columns], axis=1)
    rows = embedding(ids, weights > 0, weights=weights)
    ends = np.cumsum([column["weights"].shape[1] for column in columns])
    return [part.sum(axis=1) for part in jnp.split(rows, ends[:-1], axis=1)]


def _project(embedding: jml.HashEmbedding, column: Mapping[str, Any]) -> Array:
    """The matrix is looked up once for the batch, under IDs made from the column's one token."""
    values, weights = column["values"], column["weights"]
    width = values.shape[1]
    token = jnp.where(weights[..., None] > 0, column["ids"].words, 0).max(axis=(0, 1))
    elements = jml.int64(np.arange(1, width + 1) * hash_text("vector element"))
    matrix = embedding(jml.Int64(token ^ elements.words), jnp.full(width, weights.any()))
    return (values @ matrix) * (weights / math.sqrt(width))
