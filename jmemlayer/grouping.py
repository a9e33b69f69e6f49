"""Groups the equal keys of a batch: this both deduplicates IDs and settles conflicts for slots."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmemlayer import hashing
from jmemlayer.kernels import xla

# More cells mean fewer rounds, for as long as they stay in the cache.
_FEWEST_CELLS_PER_KEY, _MOST_CELLS_PER_KEY, _CACHED_CELLS = 4, 16, 2**16


def find_leaders(keys: Array, live: Array, preferred: Array | None = None) -> Array:
    """The position of each entry's *leader*: the last live entry with its key. -1 if not live.

    A `preferred` entry leads before any that is not. Keys are `uint32[n, 2]` or `int32[n]`.

    A sort would cost ten times as much on a CPU. Instead the entries race for the cells of a
    scratch array, where the highest rank wins whatever the order; those that lose to another key
    try again with a new hash. Each round leaves a much smaller share than the one before.
    """
    count = len(keys)
    words = keys.astype(jnp.uint32).reshape(count, -1)
    wanted = max(_FEWEST_CELLS_PER_KEY * count, min(_MOST_CELLS_PER_KEY * count, _CACHED_CELLS))
    cell_bits = (wanted - 1).bit_length()
    ranks = positions(keys)
    if preferred is not None:
        ranks += jnp.where(preferred, jnp.int32(count), 0)

    def race(state: tuple[Array, Array]) -> tuple[Array, Array]:
        leaders, multiplier = state
        waiting = live & (leaders < 0)
        # A light hash, or XLA would spend longer dividing it among threads than computing it.
        cell = words[:, 0] * multiplier
        for word in words.T[1:]:
            cell = ((cell ^ (cell >> 15)) + word) * multiplier
        cell = (cell >> (32 - cell_bits)).astype(jnp.int32)
        best = (
            jnp.zeros(2**cell_bits, jnp.int32)
            .at[cell]
            .max(jnp.where(waiting, ranks, 0), mode="promise_in_bounds")
        )
        winner = _take(best, cell)
        winner = jnp.where(winner >= count, winner - count, winner)
        for word in words.T:
            waiting &= _take(word, winner) == word
        return jnp.where(waiting, winner, leaders), hashing.mix(multiplier) | 1

    start = jnp.full(count, -1, jnp.int32), jnp.uint32(0x9E3779B1)
    return lax.while_loop(lambda state: (live & (state[0] < 0)).any(), race, start)[0]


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
    if jax.default_backend() != "cpu":
        return sorted_sum_to_leaders(values, leaders)
    return jnp.zeros_like(values).at[leaders].add(values, mode="drop", wrap_negative_indices=False)


def sorted_sum_to_leaders(values: Array, leaders: Array) -> Array:
    """For accelerators, whose scatter adds floats in whatever order the threads arrive."""
    groups, order = lax.sort_key_val(leaders, positions(leaders))

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], jnp.where((left[0] == right[0])[:, None], left[1] + right[1], right[1])

    _, running = lax.associative_scan(add, (groups, _take(values, order)))
    is_last = jnp.append(groups[1:] != groups[:-1], True)
    return xla.scatter(jnp.zeros_like(values), jnp.where(is_last, groups, -1), running)


def _take(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
