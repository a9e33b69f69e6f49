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

_SHORT = 4  # Columns of up to this many tokens share one lookup.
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
    listed = list(columns)
    lengths = [math.inf if "values" in c else c["weights"].shape[1] for c in listed]
    order = np.argsort(lengths, kind="stable")
    short = [listed[place] for place in order if lengths[place] <= _SHORT]
    parts = [_look_up_together(embedding, short)] if short else []
    for column in (listed[place] for place in order[len(short) :]):
        ids, weights = column["ids"], column["weights"]
        if "values" in column:
            parts.append(_project(embedding, column)[:, None])
        else:
            parts.append(embedding(ids, weights > 0, weights=weights, pooling="sum")[:, None])
    rows, places = jnp.concatenate(parts, axis=1), np.argsort(order)
    return rows if (np.diff(places) > 0).all() else rows[:, places]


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


def _look_up_together(embedding: jml.HashEmbedding, columns: list[Tokens]) -> Array:
    """Each column's weighted sum. Those of one width are summed at once, which compiles quickly."""
    widths = [column["weights"].shape[1] for column in columns]
    ids = jml.concatenate([column["ids"] for column in columns], axis=1)
    weights = jnp.concatenate([column["weights"] for column in columns], axis=1)
    rows, sums = embedding(ids, weights > 0, weights=weights), []
    for width, same in itertools.groupby(widths):
        count = len(list(same))
        part, rows = jnp.split(rows, [count * width], axis=1)
        sums.append(part.reshape(part.shape[0], count, width, part.shape[2]).sum(axis=2))
    return jnp.concatenate(sums, axis=1)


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
