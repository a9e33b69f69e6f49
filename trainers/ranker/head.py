"""The part of the reference ranker that scores a user beside an item."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jmemlayer.trainers import Schema

HIDDEN = 64
_ITEM_SPREAD = 0.2  # About the size of the elements of an item's vector.


class Embedded(NamedTuple):
    """What is known of a user or an item, as rows of one width that are zero where unknown."""

    cached: Array  # [n, width], the tower's output
    identity: Array  # [n, width], the ID's embedding
    features: Array  # [n, columns, width], context or always-on
    known: Array  # bool[n, 1 + columns]: the ID, then each feature

    def keeping(self, kept: Array) -> Embedded:
        """This side with all but the `kept` parts of `known` unknown."""
        return Embedded(
            self.cached * kept[:, :1],
            self.identity * kept[:, :1],
            self.features * kept[:, 1:, None],
            self.known & kept,
        )


class StandIn(nnx.Param):
    """A parameter that affects a score only where something is unknown."""


class Head(nnx.Module):
    """Scores pairs of sides: their own logits, plus a weighted dot product, plus an MLP.

    An embedding row begins with a logit for each label, so the model learns as a logistic
    regression does long before its vectors mean anything.
    """

    def __init__(self, dim: int, schema: Schema, rngs: nnx.Rngs) -> None:
        encoding, rates = schema.encoding, np.array(schema.rates)
        labels = len(encoding.labels)
        self.bias = nnx.Param(jnp.asarray(np.log(rates / (1 - rates)), jnp.float32))
        # A row for each part of a side that is unknown.
        self.unknown_user = StandIn(jnp.zeros((1 + len(encoding.context), labels + dim), "f4"))
        self.unknown_item = StandIn(jnp.zeros((1 + len(encoding.always_on), labels + dim), "f4"))
        # Always-on embeddings share their work with the cached row, and take it over on a miss.
        gains = jnp.zeros((len(encoding.always_on), labels + dim), "f4")
        self.miss_gain = StandIn(gains) if encoding.always_on else None
        self.cached_logits = nnx.Param(jnp.zeros((2, dim, labels), jnp.float32))
        self.dot = nnx.Param(jnp.ones((dim, labels), jnp.float32))
        self.user = nnx.Linear(dim, HIDDEN, rngs=rngs)
        self.item = nnx.Linear(dim, HIDDEN, use_bias=False, rngs=rngs)
        self.output = nnx.Linear(HIDDEN, labels, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, user: Embedded, item: Embedded) -> Array:
        """Logits `[n, labels]`. The user side may have one row, and is then computed once."""
        user_logits, u = self._fuse(user, self.unknown_user[...], self.cached_logits[0])
        if self.miss_gain is not None:
            gain = 1 + self.miss_gain[...] * ~item.known[:, :1, None]
            item = item._replace(features=item.features * gain)
        item_logits, v = self._fuse(item, self.unknown_item[...], self.cached_logits[1])
        deep = self.output(nnx.relu(self.user(u) + self.item(v)))
        return self.bias[...] + user_logits + item_logits + (u * v) @ self.dot[...] + deep

    def search_vectors(self, item: Embedded) -> Array:
        """An item's logits for a user who has no taste, and then its vector."""
        logits, v = self._fuse(item, self.unknown_item[...], self.cached_logits[1])
        deep = self.output(nnx.relu(self.user(jnp.zeros_like(v[:1])) + self.item(v)))
        return jnp.hstack([logits + deep, v])

    def search_queries(self, user: Embedded) -> Array:
        """For each label, what picks that label's logit and adds this user's taste.

        It is exact but for the MLP, in which a unit counts by how likely an item is to find it on.
        """
        _, u = self._fuse(user, self.unknown_user[...], self.cached_logits[0])
        weights = self.item.kernel[...]
        spread = _ITEM_SPREAD * jnp.linalg.norm(weights, axis=0) + 1e-6
        on, on_anyway = (nnx.sigmoid(self.user(x) / spread) for x in (u, jnp.zeros_like(u)))
        deep = jnp.einsum("dh,nh,hl->nld", weights, on - on_anyway, self.output.kernel[...])
        taste = u[:, None] * self.dot[...].T + deep
        return jnp.concatenate([jnp.eye(self.bias.shape[0])[None], taste], axis=-1)

    def frozen_but_for_stand_ins(self) -> Head:
        graph, stand_ins, *others = nnx.split(self, StandIn, ...)
        return nnx.merge(graph, stand_ins, *lax.stop_gradient(others))

    def _fuse(self, side: Embedded, unknown: Array, cached_logits: Array) -> tuple[Array, Array]:
        rows = side.identity + side.features.sum(axis=1) + (~side.known).astype("f4") @ unknown
        logits, vector = jnp.split(rows, [self.bias.shape[0]], axis=1)
        return logits + side.cached @ cached_logits, vector + side.cached
