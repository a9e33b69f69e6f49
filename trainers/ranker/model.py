"""A multi-task two-tower model."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

import jmemlayer as jml
from jmemlayer.trainers import Model, Setup, Side, Tokens, embed_columns
from jmemlayer.trainers.ranker.head import HIDDEN, Embedded, Head
from jmemlayer.trainers.ranker.signals import Signals

_HIDDEN_SHARE = 0.3
_MISS_LOSS_WEIGHT = 0.1


class Tower(nnx.Module):
    """Pooled feature embeddings through a residual MLP."""

    def __init__(self, dim: int, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(dim, HIDDEN, rngs=rngs)
        self.output = nnx.Linear(HIDDEN, dim, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, embedding: jml.HashEmbedding, features: Mapping[str, Tokens]) -> Array:
        ids = jml.concatenate([column["ids"] for column in features.values()], axis=1)
        weights = jnp.concatenate([column["weights"] for column in features.values()], axis=1)
        columns = jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
        pooled = embedding(ids, weights > 0, weights=weights, pooling="sum") / jnp.sqrt(columns)
        return pooled + self.output(nnx.relu(self.hidden(pooled)))


class Ranker(Model):
    """Scores a user and an item for each label.

    The item side is the cached tower output, an ID embedding that a miss turns off, and always-on
    embeddings. The user side mirrors it, with context in place of always-on columns.
    """

    def __init__(self, setup: Setup, rngs: nnx.Rngs) -> None:
        schema, dim = setup.schema, setup.settings.dim
        self.embeddings = setup.embedding(len(schema.encoding.labels) + dim, used_by="logits")
        self.tower_embeddings = setup.embedding(dim, used_by="towers")
        self.item_tower = Tower(dim, rngs)
        if schema.user_features:
            self.user_tower = Tower(dim, rngs)
        self.head = Head(dim, schema, rngs)
        self.signals = (
            Signals(dim, schema, rngs) if schema.history or schema.encoding.time else None
        )

    def embed_items(self, features: Mapping[str, Tokens]) -> Array:
        return self.item_tower(self.tower_embeddings, features)

    def embed_users(self, features: Mapping[str, Tokens]) -> Array:
        return self.user_tower(self.tower_embeddings, features)

    def logits(self, user: Side, item: Side) -> Array:
        added, item = self._signals(user, item)
        return self.head(*self._embedded(user, item)) + added

    def search_vectors(self, item: Side) -> Array:
        added, item = self._signals(None, item)
        return (
            self.head.search_vectors(self._embed(item, item.id)).at[:, : added.shape[1]].add(added)
        )

    def search_queries(self, user: Side) -> Array:
        return self.head.search_queries(self._embed(user, user.id))

    def loss(self, user: Side, item: Side, labels: Array, key: Array) -> tuple[Array, Array]:
        """Training never meets a cache miss, nor a request that leaves a column out.

        A second loss scores each event as one of those. It trains only the head's stand-ins, so
        hits pay nothing for it.
        """
        added, item = self._signals(user, item)
        sides = self._embedded(user, item)
        logits = self.head(*sides) + added
        miss_logits = self.head.frozen_but_for_stand_ins()(*lax.stop_gradient(_miss(*sides, key)))
        miss_logits += lax.stop_gradient(added)
        hit, miss = (optax.sigmoid_binary_cross_entropy(z, labels) for z in (logits, miss_logits))
        return (hit + _MISS_LOSS_WEIGHT * miss).sum(axis=1), logits

    def _signals(self, user: Side | None, item: Side) -> tuple[Array, Side]:
        if self.signals is None:
            return jnp.zeros_like(self.head.bias[...])[None], item
        return self.signals(user, item)

    def _embedded(self, user: Side, item: Side) -> tuple[Embedded, Embedded]:
        if_found: Tokens = {**item.id, "weights": item.id["weights"] * item.found[:, None]}
        return self._embed(user, user.id), self._embed(item, if_found)

    def _embed(self, side: Side, identity: Tokens) -> Embedded:
        columns = [identity, *side.features.values()]
        rows = embed_columns(self.embeddings, columns)
        known = jnp.stack([column["weights"].any(axis=1) for column in columns], axis=1)
        return Embedded(side.rows, rows[:, 0], rows[:, 1:], known)


def _miss(user: Embedded, item: Embedded, key: Array) -> tuple[Embedded, Embedded]:
    """The sides with the item's ID hidden, and each other part at random."""
    rows, parts = user.known.shape
    kept = jax.random.bernoulli(key, 1 - _HIDDEN_SHARE, (rows, parts + item.known.shape[1]))
    return user.keeping(kept[:, :parts]), item.keeping(kept[:, parts:].at[:, 0].set(False))
