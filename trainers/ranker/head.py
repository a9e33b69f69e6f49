"""The part of the reference ranker that scores a user beside an item."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from jmemlayer.trainers import OPTIONAL, Schema

HIDDEN = 64
_ITEM_SPREAD = 0.2  # About the size of the elements of an item's vector.
# The weights of the terms of `miss_loss`.
_MISS_LOGITS, _MISS_VECTOR, _OMITTED = 0.5, 0.025, 0.0015


class Embedded(NamedTuple):
    """What is known of a user or an item, as rows of one width that are zero where unknown."""

    cached: Array  # [n, width], the tower's output
    identity: Array  # [n, width], the ID's embedding
    features: Array  # [n, columns, width], context or always-on
    known: Array  # bool[n, 1 + columns]: the ID, then each feature


class Head(nnx.Module):
    """Scores pairs of sides: their own logits, plus a weighted dot product, plus an MLP.

    An embedding row begins with a logit for each label, so the model learns as a logistic
    regression does long before its vectors mean anything.
    """

    def __init__(self, dim: int, schema: Schema, rngs: nnx.Rngs) -> None:
        encoding, rates = schema.encoding, np.array(schema.rates)
        labels = len(encoding.labels)
        self.bias = nnx.Param(jnp.asarray(np.log(rates / (1 - rates)), jnp.float32))
        # A row stands in for each part of a side that is unknown.
        self.unknown_user = nnx.Param(jnp.zeros((1 + len(encoding.context), labels + dim), "f4"))
        self.unknown_item = nnx.Param(jnp.zeros((1 + len(encoding.always_on), labels + dim), "f4"))
        self.miss_gain = self.misses_only = None
        if encoding.always_on:
            # On a miss, an always-on column may need to count for more.
            self.miss_gain = nnx.data(nnx.Param(jnp.zeros_like(self.unknown_item[1:])))
            # A column that the tower has too would be learned twice, with twice the noise. So it
            # counts only on a miss, if there are labels from which `miss_loss` can teach it.
            repeated = [f.name in schema.item_served for f in encoding.always_on]
            flags = jnp.array(repeated) & (not schema.positives_only)
            self.misses_only = nnx.data(nnx.Variable(flags, tag=OPTIONAL))
        self.cached_logits = nnx.Param(jnp.zeros((2, dim, labels), jnp.float32))
        self.dot = nnx.Param(jnp.ones((dim, labels), jnp.float32))
        self.user = nnx.Linear(dim, HIDDEN, rngs=rngs)
        self.item = nnx.Linear(dim, HIDDEN, use_bias=False, rngs=rngs)
        self.output = nnx.Linear(HIDDEN, labels, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, user: Embedded, item: Embedded) -> Array:
        """Logits `[n, labels]`. The user side may have one row, and is then computed once."""
        (user_logits, u), (item_logits, v) = self._user(user), self._item(item)
        deep = self.output(nnx.relu(self.user(u) + self.item(v)))
        return self.bias[...] + user_logits + item_logits + (u * v) @ self.dot[...] + deep

    def miss_loss(self, user: Embedded, item: Embedded, logits: Array, labels: Array) -> Array:
        """Prepares for what training never meets: a cache miss, or a request that omits a column.

        The row that each item would have on a miss learns to imitate the row that it has, and each
        stand-in learns the mean of its column. Nothing that a hit's score depends on is trained.

        Returns:
            The loss of each event, `[n]`.
        """
        count, found = self.bias.shape[0], item.known[:, 0]
        hit = lax.stop_gradient(jnp.hstack(self._item(item)))
        parts = _or_stand_ins(item, self.unknown_item[...])
        if self.misses_only is not None:
            parts = jnp.where(self.misses_only[...][:, None], parts, lax.stop_gradient(parts))
        change = self._on_miss(item, parts) - hit
        missed = lax.stop_gradient(logits) + change[:, :count]
        loss = _MISS_LOGITS * optax.sigmoid_binary_cross_entropy(missed, labels).sum(axis=1)
        loss = found * (loss + _MISS_VECTOR * jnp.square(change[:, count:]).sum(axis=1))
        for side, stand_ins in ((user, self.unknown_user), (item, self.unknown_item)):
            # Multiplied out, a squared distance has a gradient that takes one pass over the rows.
            rows, means = lax.stop_gradient(side.features), stand_ins[1:]
            distances = jnp.square(rows).sum(axis=2) + jnp.square(means).sum(axis=1)
            distances -= 2 * (rows * means).sum(axis=2)
            loss += _OMITTED * (distances * side.known[:, 1:]).sum(axis=1)
        return loss

    def search_vectors(self, item: Embedded) -> Array:
        """An item's logits for a user who has no taste, and then its vector."""
        logits, v = self._item(item)
        deep = self.output(nnx.relu(self.user(jnp.zeros_like(v[:1])) + self.item(v)))
        return jnp.hstack([logits + deep, v])

    def search_queries(self, user: Embedded) -> Array:
        """For each label, what picks that label's logit and adds this user's taste.

        It is exact but for the MLP, in which a unit counts by how likely an item is to find it on.
        """
        _, u = self._user(user)
        weights = self.item.kernel[...]
        spread = _ITEM_SPREAD * jnp.linalg.norm(weights, axis=0) + 1e-6
        on, on_anyway = (nnx.sigmoid(self.user(x) / spread) for x in (u, jnp.zeros_like(u)))
        deep = jnp.einsum("dh,nh,hl->nld", weights, on - on_anyway, self.output.kernel[...])
        taste = u[:, None] * self.dot[...].T + deep
        return jnp.concatenate([jnp.eye(self.bias.shape[0])[None], taste], axis=-1)

    def _user(self, user: Embedded) -> tuple[Array, Array]:
        stand_ins = self.unknown_user[...]
        rows = jnp.where(user.known[:, :1], user.identity, stand_ins[0])
        return self._with_cached(rows + _or_stand_ins(user, stand_ins).sum(axis=1), user, 0)

    def _item(self, item: Embedded) -> tuple[Array, Array]:
        parts = used = _or_stand_ins(item, self.unknown_item[...])
        if self.misses_only is not None:
            used = jnp.where(self.misses_only[...][:, None], 0, parts)
        on_hit = item.identity + used.sum(axis=1)
        rows = jnp.where(item.known[:, :1], on_hit, self._on_miss(item, parts))
        return self._with_cached(rows, item, 1)

    def _on_miss(self, item: Embedded, parts: Array) -> Array:
        if self.miss_gain is not None:
            parts *= 1 + self.miss_gain[...] * item.known[:, 1:, None]
        return self.unknown_item[0] + parts.sum(axis=1)

    def _with_cached(self, rows: Array, side: Embedded, number: int) -> tuple[Array, Array]:
        """A side's logits and its vector."""
        logits, vector = jnp.split(rows, [self.bias.shape[0]], axis=1)
        return logits + side.cached @ self.cached_logits[number], vector + side.cached


def _or_stand_ins(side: Embedded, stand_ins: Array) -> Array:
    return jnp.where(side.known[:, 1:, None], side.features, stand_ins[1:])
