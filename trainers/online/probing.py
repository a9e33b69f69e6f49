"""Search vectors and queries for a model that defines none, found by scoring made-up pairs.

A logit is taken to be the item's logit for an unknown user, plus a term that is linear in the
item's cached row. That misses only what else of the item, such as its ID, interacts with the user.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jmemlayer.trainers.online.activity import Role
from jmemlayer.trainers.online.model import Side

type Logits = Callable[[Side, Side], Array]
type Unknown = Callable[[Role, Array], Side]  # A side of which nothing is known but these rows.

_STEP = 0.1  # About the size of a row's elements, so that a slope spans the kinks of a ReLU.


def search_vectors(logits: Logits, unknown: Unknown, item: Side) -> Array:
    appeal = logits(unknown("user", jnp.zeros((1, item.rows.shape[1]))), item)
    return jnp.hstack([item.rows, jnp.nan_to_num(appeal, posinf=0, neginf=0)])


def search_queries(logits: Logits, unknown: Unknown, user: Side) -> Array:
    dim = user.rows.shape[1]
    probes = unknown("item", _STEP * jnp.vstack([jnp.eye(dim), -jnp.eye(dim)]))

    def slopes(user: Side) -> Array:
        up, down = jnp.split(logits(user, probes), 2)
        return jnp.nan_to_num((up - down).T / (2 * _STEP), posinf=0, neginf=0)

    taste = slopes(user) - slopes(unknown("user", jnp.zeros((1, dim))))
    return jnp.hstack([taste, jnp.eye(len(taste))])[None]
