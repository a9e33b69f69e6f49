"""A model of your own, for any log.

    jmemlayer train events.csv ... --model examples/own_ranker.py:Ranker --out run

The system reads the log, caches the item tower's output, streams it to serving and recovers from
crashes. The model says how to embed an item and how to score a pair; and, so that `recommend` finds
the best of a large catalogue, which vectors to search.
"""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jmemlayer.trainers import Model, embed_columns


class Ranker(Model):
    """A factorisation machine beside an MLP, over one embedding for each column."""

    def __init__(self, setup, rngs):
        dim, schema = setup.settings.dim, setup.schema
        labels = len(schema.encoding.labels)
        self.item_features = setup.embedding(dim, used_by="towers")
        self.tower = nnx.Sequential(
            nnx.Linear(dim, 64, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(64, dim, rngs=rngs),
        )
        self.embeddings = setup.embedding(dim, used_by="logits")
        self.hidden = nnx.Linear(3 * dim, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(64, labels, rngs=rngs)
        rates = np.array(schema.rates)
        self.bias = nnx.Param(jnp.log(rates / (1 - rates)))

    def embed_items(self, features):
        """The item tower. It runs in training only, and serving reads its cached output."""
        return self.tower(embed_columns(self.item_features, features.values()).mean(axis=1))

    def logits(self, user, item):
        return self.head(self.taste(user), self.profile(item))

    def search_vectors(self, item):
        """What `recommend` searches: an item's logits for a user with no taste, and its profile."""
        v = self.profile(item)
        return jnp.hstack([self.head(0, v), v])

    def search_queries(self, user):
        """For each label: that label's logit, plus this user's gain from each part of a profile."""
        u = self.taste(user)
        steps = 0.5 * jnp.vstack([jnp.eye(u.shape[1]), -jnp.eye(u.shape[1])])
        up, down = jnp.split(self.head(u, steps) - self.head(0, steps), 2)
        return jnp.hstack([jnp.eye(up.shape[1]), (up - down).T])[None]

    def taste(self, user):
        return embed_columns(self.embeddings, [user.id, *user.features.values()]).sum(axis=1)

    def profile(self, item):
        v = embed_columns(self.embeddings, [item.id, *item.features.values()]).sum(axis=1)
        return v + item.rows  # They are zeros on a cache miss, which leaves the always-on columns.

    def head(self, u, v):
        u = jnp.broadcast_to(u, v.shape)  # In serving, one user meets many items.
        hidden = self.dropout(nnx.relu(self.hidden(jnp.hstack([u, v, u * v]))))
        return self.bias + self.output(hidden) + (u * v).sum(axis=1, keepdims=True)

    def optimizer(self, settings):
        return optax.chain(
            optax.clip_by_global_norm(100.0), optax.adamw(settings.learning_rate, weight_decay=0.01)
        )
