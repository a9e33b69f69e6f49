"""Groups the equal keys of a batch, so that a repeated ID counts once."""

import jax.numpy as jnp
from jax import Array

from jmemlayer import kernels
from jmemlayer.kernels import xla


def find_leaders(
    implementation: kernels.Implementation, keys: Array, live: Array, preferred: Array | None = None
) -> Array:
    """The position of each entry's *leader*: the last live entry with its key. -1 if not live.

    A `preferred` entry leads before any that is not. Keys are `uint32[n, 2]` or `int32[n]`.
    """
    words = keys.astype(jnp.uint32).reshape(len(keys), -1)
    return kernels.Kernels(implementation).argmax_by_key(words, ranks(live, preferred))


def ranks(live: Array, preferred: Array | None = None) -> Array:
    """Each entry's rank: later is higher, a `preferred` one is above all others, and padding -1."""
    bonus = 0 if preferred is None else jnp.where(preferred, jnp.int32(len(live)), 0)
    return jnp.where(live, positions(live) + bonus, -1)


def positions(array: Array) -> Array:
    return jnp.arange(len(array), dtype=jnp.int32)


def from_leaders(values: Array, leaders: Array) -> Array:
    """Each entry's copy of its leader's value; zeros where it has none."""
    return xla.gather(values, leaders)
