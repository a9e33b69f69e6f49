"""The models that the online system is tested with, and a feed whose events have a history."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from flax import nnx

import jmemlayer as jml
from jmemlayer.trainers import Model, as_item_ids, embed_columns
from jmemlayer.trainers.online.interface import load_model
from support.source import ROOT

# The value of `--model` for each. None is the reference ranker.
MODELS = {
    "reference": None,
    "example": f"{ROOT}/examples/own_ranker.py:Ranker",
    "attention": f"{__file__}:Attentive",
}


def load(name):
    return MODELS[name] and load_model(MODELS[name])


class Minimal(Model):
    """It compiles quickly, for tests of the system around it."""

    def __init__(self, setup, rngs):
        self.tokens = setup.embedding(setup.settings.dim)
        self.output = nnx.Linear(setup.settings.dim, 1, rngs=rngs)

    def embed_items(self, features):
        return embed_columns(self.tokens, features.values())[:, 0]

    def logits(self, user, item):
        return self.output(item.rows)


class Attentive(Model):
    """A candidate attends to the user's history.

    It also has what the example lacks: batch statistics, a user tower, a loss of its own, and a
    table that it makes itself, with no mesh.
    """

    def __init__(self, setup, rngs):
        dim, encoding = setup.settings.dim, setup.schema.encoding
        (self.history,) = (feature for feature in encoding.context if feature.name == "history")
        self.tower_tokens = jml.HashEmbedding(4000, dim, init_scale=0.1)
        self.norm = nnx.BatchNorm(dim, momentum=0.5, rngs=rngs)
        self.tokens = setup.embedding(dim)
        self.attention = nnx.MultiHeadAttention(2, dim, dropout_rate=0.1, decode=False, rngs=rngs)
        self.output = nnx.Linear(3 * dim, len(encoding.labels), rngs=rngs)

    def embed_items(self, features):
        rows = embed_columns(self.tower_tokens, features.values()).sum(axis=1)
        return 0.1 * self.norm(rows)

    def embed_users(self, features):
        return embed_columns(self.tower_tokens, features.values()).sum(axis=1)

    def logits(self, user, item):
        v = item.rows + embed_columns(self.tokens, [item.id, *item.features.values()]).sum(axis=1)
        u = user.rows + embed_columns(self.tokens, [user.id])[:, 0]
        history = as_item_ids(self.history, user.features["history"])
        present = history["weights"] > 0
        past = self.tokens(history["ids"], present)
        past = jnp.broadcast_to(past, (v.shape[0], *past.shape[1:]))
        attended = self.attention(v[:, None], past, mask=present[:, None, None])[:, 0]
        return self.output(jnp.hstack([v, attended, u + u * v]))

    def loss(self, user, item, labels, key):
        logits = self.logits(user, item)
        smoothed = jnp.abs(labels - 0.01 * jax.random.uniform(key))
        return optax.sigmoid_binary_cross_entropy(logits, smoothed).sum(axis=1), logits


def with_history(data, length=5):
    """Adds to a `Feed`'s events the items that their user last clicked on."""
    events, column = pq.read_table(data.events), []
    clicked = collections.defaultdict(lambda: collections.deque(maxlen=length))
    for event in events.select(["user_id", "item_id", "click"]).to_pylist():
        column.append(list(clicked[event["user_id"]]))
        clicked[event["user_id"]].extend([event["item_id"]] * event["click"])
    pq.write_table(events.append_column("history", pa.array(column)), data.events)
    return dataclasses.replace(data, context=(*data.context, "history"))
