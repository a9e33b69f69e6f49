"""A multi-task two-tower model."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jmemlayer.trainers import Model, Setup, Side, Tokens, embed_columns
from jmemlayer.trainers.ranker.damping import Volume, damped
from jmemlayer.trainers.ranker.head import Embedded, Head
from jmemlayer.trainers.ranker.screening import Screen
from jmemlayer.trainers.ranker.signals import Signals
from jmemlayer.trainers.ranker.tower import Tower, are_known, texts_among, with_words_weighed

# A softmax over many candidates gives each a small gradient, from which a tower learns too slowly.
_RANKING_GAIN = 3.0


class Ranker(Model):
    """Scores a user and an item for each label.

    An item is described by its tower's cached output, an embedding of its ID that a cache miss
    turns off, and embeddings of its always-on columns. A user is described in the same way, with
    context in place of always-on columns.
    """

    def __init__(self, setup: Setup, rngs: nnx.Rngs) -> None:
        schema, encoding, dim = setup.schema, setup.schema.encoding, setup.settings.dim
        labelled = not schema.positives_only  # Without labels, `loss` is never called.
        self._gain = 1.0 if labelled else _RANKING_GAIN
        self.embeddings = setup.embedding(len(encoding.labels) + dim, used_by="logits")
        self.tower_embeddings = setup.embedding(dim, used_by="towers")
        self.item_tower = Tower(dim, schema.item_features, labelled, rngs)
        self.user_tower = (
            Tower(dim, schema.user_features, labelled, rngs) if schema.user_features else None
        )
        self.head = Head(dim, schema, rngs)
        self.signals = Signals(dim, schema, rngs) if schema.history or encoding.time else None
        self.context = Screen(encoding.context, labelled)
        self.always_on = Screen(encoding.always_on, labelled)
        self._texts = texts_among(encoding.features)
        # An ID's row holds logits and then a vector. Each part has a volume, a learned factor that
        # scales it down while it is mostly noise. A user's vector has one only if a vector column
        # can replace it, since otherwise no taste could be learned.
        self.user_id, self.item_id = Volume((2,)), Volume((2,))
        self._parts = len(encoding.labels), dim
        of_users = *encoding.context, *schema.user_features
        self._users_have_vectors = any(feature.kind == "vector" for feature in of_users)

    def embed_items(self, features: Mapping[str, Tokens]) -> Array:
        return self._gain * self.item_tower(self.tower_embeddings, features)

    def embed_users(self, features: Mapping[str, Tokens]) -> Array:
        assert self.user_tower is not None
        return self.user_tower(self.tower_embeddings, features)

    def logits(self, user: Side, item: Side) -> Array:
        added, rows = self._signals(user, item)
        return self.head(self._user(user), self._item(item)._replace(cached=rows)) + added

    def search_vectors(self, item: Side) -> Array:
        added, rows = self._signals(None, item)
        vectors = self.head.search_vectors(self._item(item)._replace(cached=rows))
        return vectors.at[:, : added.shape[1]].add(added)

    def search_queries(self, user: Side) -> Array:
        return self.head.search_queries(self._user(user))

    def loss(self, user: Side, item: Side, labels: Array, key: Array) -> tuple[Array, Array]:
        """The log loss, plus the loss for misses.

        It also shows each `Screen` the errors, from which that learns which columns matter.
        """
        added, rows = self._signals(user, item)
        of_user, of_item = self._user(user), self._item(item)
        logits = self.head(of_user, of_item._replace(cached=rows)) + added
        losses = optax.sigmoid_binary_cross_entropy(logits, labels).sum(axis=1)
        losses += self.head.miss_loss(of_user, of_item, logits, labels)

        errors = (labels - nnx.sigmoid(logits)) * item.id["weights"]  # Padding has no weight.
        self.context.observe(user.features, user.id, item.id, errors)
        self.always_on.observe(item.features, item.id, user.id, errors)
        self.item_tower.screen.observe(item.columns, item.id, user.id, errors)
        if self.user_tower is not None:
            self.user_tower.screen.observe(user.columns, user.id, item.id, errors)
        return losses, logits

    def _signals(self, user: Side | None, item: Side) -> tuple[Array, Array]:
        """Logits to add, and the item's rows with its activity mixed in."""
        if self.signals is None:
            return jnp.zeros_like(self.head.bias[...])[None], item.rows
        added, item = self.signals(user, item)
        return added, item.rows

    def _user(self, user: Side) -> Embedded:
        volumes = jnp.where(np.array([True, self._users_have_vectors]), self.user_id(), 1)
        return self._embed(user, user.id, volumes, self.context)

    def _item(self, item: Side) -> Embedded:
        if_found: Tokens = {**item.id, "weights": item.id["weights"] * item.found[:, None]}
        return self._embed(item, if_found, self.item_id(), self.always_on)

    def _embed(self, side: Side, identity: Tokens, volumes: Array, screen: Screen) -> Embedded:
        columns = [identity, *with_words_weighed(side.features, self._texts)]
        rows, features = jnp.split(embed_columns(self.embeddings, columns), [1], axis=1)
        factors = volumes[np.repeat([0, 1], self._parts)]
        return Embedded(
            side.rows, damped(rows[:, 0], factors), screen(features), are_known(columns)
        )
