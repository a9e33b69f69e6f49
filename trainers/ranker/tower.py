"""The reference ranker's towers, whose output is cached."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import jmemlayer as jml
from jmemlayer.trainers import Feature, Tokens, embed_columns
from jmemlayer.trainers.ranker.damping import Volume
from jmemlayer.trainers.ranker.head import HIDDEN
from jmemlayer.trainers.ranker.screening import Screen


class Tower(nnx.Module):
    """Adds up the embeddings of an item's or a user's columns, and applies a residual MLP."""

    def __init__(self, dim: int, features: Sequence[Feature], screened: bool, rngs: nnx.Rngs):
        self.hidden = nnx.Linear(dim, HIDDEN, rngs=rngs)
        self.output = nnx.Linear(HIDDEN, dim, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.volume, self.screen = Volume(), Screen(features, screened)
        self._texts = texts_among(features)

    def __call__(self, embedding: jml.HashEmbedding, columns: Mapping[str, Tokens]) -> Array:
        listed = with_words_weighed(columns, self._texts)
        # Rows learn at full speed even while the screen turns their column down.
        total = _sum(embedding, listed)
        if self.screen.is_active:
            screened = _sum(embedding, listed, self.screen.weights)
            total += lax.stop_gradient(screened - total)
        if vectors := [column for column in listed if "values" in column]:
            total += sum(jnp.unstack(embed_columns(embedding, vectors), axis=1))
        count = (are_known(listed) * self.screen.weights).sum(axis=1, keepdims=True)
        pooled = total / jnp.sqrt(jnp.maximum(count, 1))
        return pooled + self.volume() * self.output(nnx.relu(self.hidden(pooled)))


def _sum(
    embedding: jml.HashEmbedding, columns: Sequence[Tokens], factors: Array | None = None
) -> Array:
    """Adds up all tokens' rows. Given `factors`, it scales each column and trains nothing."""
    ids = jml.concatenate([column["ids"] for column in columns], axis=1)
    weights = jnp.hstack([column["weights"] for column in columns])
    if factors is None:
        return embedding(ids, weights > 0, weights=weights, pooling="sum")
    weights *= factors.repeat(np.array([column["weights"].shape[1] for column in columns]))
    return embedding(ids, weights > 0, weights=weights, pooling="sum", deterministic=True)


def texts_among(features: Sequence[Feature]) -> frozenset[str]:
    return frozenset(feature.name for feature in features if feature.kind == "text")


def with_words_weighed(columns: Mapping[str, Tokens], texts: frozenset[str]) -> list[Tokens]:
    """Gives each of a text's `n` words the weight `1 / sqrt(n)`, since a mean would fade them."""
    return [
        {**column, "weights": jnp.sqrt(column["weights"])} if name in texts else column
        for name, column in columns.items()
    ]


def are_known(columns: Sequence[Tokens]) -> Array:
    """Whether each column has a value, `bool[n, columns]`."""
    return jnp.stack([column["weights"].any(axis=1) for column in columns], axis=1)
