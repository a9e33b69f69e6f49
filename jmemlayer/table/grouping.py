"""Groups the equal keys of a batch: this both deduplicates IDs and settles conflicts for slots."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jmemlayer import kernels
from jmemlayer.jax_internals import deferred
from jmemlayer.kernels import xla


def find_leaders(
    implementation: kernels.Implementation, keys: Array, live: Array, preferred: Array | None = None
) -> Array:
    """The position of each entry's *leader*: the last live entry with its key. -1 if not live.

    A `preferred` entry leads before any that is not. Keys are `uint32[n, 2]` or `int32[n]`.
    """
    ranks = positions(keys)
    if preferred is not None:
        ranks += jnp.where(preferred, jnp.int32(len(keys)), 0)
    words = keys.astype(jnp.uint32).reshape(len(keys), -1)
    return kernels.Kernels(implementation).argmax_by_key(words, jnp.where(live, ranks, -1))


def positions(array: Array) -> Array:
    return jnp.arange(len(array), dtype=jnp.int32)


def from_leaders(values: Array, leaders: Array) -> Array:
    """Each entry's copy of its leader's value; zeros where it has none."""
    return xla.gather(values, leaders)


def max_to_leaders(values: Array, leaders: Array) -> Array:
    """Each group's maximum, at its leader."""
    return values.at[leaders].max(values, mode="drop", wrap_negative_indices=False)


def sum_to_leaders(values: Array, leaders: Array) -> Array:
    """Each group's sum, at its leader, with the same rounding on every run."""
    return deferred.call(_choose_sum, [(values.shape, values.dtype)], values, leaders)[0]


def _choose_sum(target: deferred.Target) -> Callable[[Array, Array], Array]:
    return _scattered_sum_to_leaders if target.platform == "cpu" else sorted_sum_to_leaders


def _scattered_sum_to_leaders(values: Array, leaders: Array) -> Array:
    leads = leaders == positions(leaders)
    repeats = jnp.where(leads[:, None], values, 0).at[jnp.where(leads, -1, leaders)]
    return repeats.add(values, mode="drop", wrap_negative_indices=False)


def sorted_sum_to_leaders(values: Array, leaders: Array) -> Array:
    """For accelerators, whose scatter adds floats in whatever order the threads arrive."""
    groups, order = lax.sort_key_val(leaders, positions(leaders))

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], jnp.where((left[0] == right[0])[:, None], left[1] + right[1], right[1])

    _, running = lax.associative_scan(add, (groups, values[order]))
    is_last = jnp.append(groups[1:] != groups[:-1], True)
    return xla.scatter(jnp.zeros_like(values), jnp.where(is_last, groups, -1), running)
