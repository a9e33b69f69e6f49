"""Search vectors and queries for a model that defines none, found by scoring made-up pairs.

A logit is taken to be the item's logit for an unknown user, plus a term that is linear in the
item's cached row. That misses only what else of the item, such as its ID, interacts with the user.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.serving.id_rules import hash_text
from jmemlayer.trainers.online.model import Side

type Logits = Callable[[Side, Side], Array]

_STEP = 0.1  # About the size of a row's elements, so that a slope spans the kinks of a ReLU.


def search_vectors(logits: Logits, encoding: Encoding, item: Side) -> Array:
    appeal = logits(_nobody(encoding, item.rows.shape[1]), item)
    return jnp.hstack([item.rows, jnp.nan_to_num(appeal, posinf=0, neginf=0)])


def search_queries(logits: Logits, encoding: Encoding, user: Side) -> Array:
    dim = user.rows.shape[1]
    steps = _STEP * jnp.vstack([jnp.eye(dim), -jnp.eye(dim)])
    probes = unknown(encoding.always_on, steps, found=True)

    def slopes(user: Side) -> Array:
        up, down = jnp.split(logits(user, probes), 2)
        return jnp.nan_to_num((up - down).T / (2 * _STEP), posinf=0, neginf=0)

    taste = slopes(user) - slopes(_nobody(encoding, dim))
    return jnp.hstack([taste, jnp.eye(len(taste))])[None]


def _nobody(encoding: Encoding, dim: int) -> Side:
    return unknown(encoding.context, jnp.zeros((1, dim)), found=False)


def unknown(features: Sequence[Feature], rows: Array, found: bool) -> Side:
    """What a request gives for an ID that training never met, with no columns."""

    def tokens(ids: np.ndarray, weights: np.ndarray) -> Any:
        words = jnp.asarray(jml.int64(ids).words)
        return {"ids": jml.Int64(words), "weights": jnp.asarray(weights)}

    shape = len(rows), 1
    identity = tokens(np.full(shape, hash_text("id:unknown")), np.ones(shape, np.float32))
    columns = {feature.name: tokens(*feature.unknown(len(rows))) for feature in features}
    return Side(identity, columns, rows, jnp.full(len(rows), found))
