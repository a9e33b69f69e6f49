"""The kernels in plain XLA: they run anywhere, and define what the others must compute.

A table is a run of buckets of `bucket_size` slots, a multiple of 8. The *window* of a home
slot is the `max_probe <= bucket_size` slots from it onwards, wrapping inside its bucket.
A home or slot outside the table marks padding: nothing is read or written for it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmemlayer.kernels import hashing, xla_search
from jmemlayer.kernels.quantization import dequantize

EMPTY_TAG = 0
NO_STAMP = 0xFFFFFFFF

_PROBE_STRIDE = 16  # Slots examined by each turn of the probe's loop.
# More cells mean fewer rounds, for as long as they stay in the cache.
_FEWEST_CELLS_PER_KEY, _MOST_CELLS_PER_KEY, _CACHED_CELLS = 4, 16, 2**16

search = xla_search.search


def address(keys: Array, num_slots: int, num_buckets: int, bucket_size: int) -> tuple[Array, Array]:
    """The int32 home and the tag of each key, in a table or in a shard that has `num_slots`."""
    homes, tags = hashing.Address(num_slots, num_buckets, bucket_size)(keys[:, 0], keys[:, 1])
    return homes.astype(jnp.int32), tags


def probe(
    tags: Array,
    keys: Array,
    query_tags: Array,
    query_keys: Array,
    homes: Array,
    *,
    bucket_size: int,
    max_probe: int,
) -> Array:
    """The first slot of each window whose tag and key match, before any empty slot; or -1.

    Args:
        tags: uint16[slots].
        keys: uint32[slots, 2].
        query_tags: uint32[n], in 1..65535.
        query_keys: uint32[n, 2].
        homes: int32[n].
    """
    lanes = jnp.arange(_PROBE_STRIDE, dtype=jnp.int32)

    def scan(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Each query stops at its next empty slot or matching tag, and checks that one key.
        start, searching, found = state
        distances = start[:, None] + lanes
        seen = tags.at[_slots_at(homes[:, None], distances, bucket_size)].get(mode="clip")
        ended = (seen == EMPTY_TAG) | (distances >= max_probe)
        tagged = seen.astype(jnp.uint32) == query_tags[:, None]
        end = jnp.where(ended, lanes, _PROBE_STRIDE).min(axis=1)
        match = jnp.where(tagged, lanes, _PROBE_STRIDE).min(axis=1)
        slots = _slots_at(homes, start + match, bucket_size)
        hit = searching & (match < end) & (gather(keys, slots) == query_keys).all(axis=1)
        searching &= ~hit & ((match < end) | (end == _PROBE_STRIDE))
        return start + jnp.minimum(match + 1, end), searching, jnp.where(hit, slots, found)

    state = jnp.zeros_like(homes), _inside(tags, homes), jnp.full_like(homes, -1)
    return lax.while_loop(lambda state: state[1].any(), scan, state)[2]


def oldest(stamps: Array, homes: Array, *, bucket_size: int, max_probe: int) -> tuple[Array, Array]:
    """The first slot of each window with its lowest uint32 stamp, and that stamp.

    Padding gives slot -1 and `NO_STAMP`.
    """
    distances = jnp.arange(max_probe, dtype=jnp.int32)
    seen = stamps.at[_slots_at(homes[:, None], distances, bucket_size)].get(mode="clip")
    slots = _slots_at(homes, lax.argmin(seen, 1, jnp.int32), bucket_size)
    inside = _inside(stamps, homes)
    return jnp.where(inside, slots, -1), jnp.where(inside, seen.min(axis=1), jnp.uint32(NO_STAMP))


def claim(
    stamps: Array, homes: Array, limits: Array, *, bucket_size: int, max_probe: int
) -> tuple[Array, Array, Array]:
    """Each entry in turn, from the last, takes its `oldest` slot if the stamp is below its limit.

    Returns `stamps` with `NO_STAMP` in the slots that were taken; and each entry's slot and the
    stamp that was there, or -1 and 0.

    Here all entries ask at once. Of those that ask for one slot the last holds it, and the others
    ask for their next in the following round, which ends as taking turns would.
    """
    distances = jnp.arange(max_probe, dtype=jnp.int32)
    positions = jnp.arange(len(homes), dtype=jnp.int32)

    def ask(state: tuple[Array, ...]) -> tuple[Array, ...]:
        moving, slots, distance, stamp = state
        seen = stamps.at[_slots_at(homes[:, None], distances, bucket_size)].get(mode="clip")
        unasked = seen >= stamp[:, None] + (distances <= distance[:, None]).astype(jnp.uint32)
        seen = jnp.where(unasked, seen, jnp.uint32(NO_STAMP))
        distance = jnp.where(moving, lax.argmin(seen, 1, jnp.int32), distance)
        stamp = jnp.where(moving, seen.min(axis=1), stamp)
        asked = jnp.where(stamp < limits, _slots_at(homes, distance, bucket_size), -1)
        slots = jnp.where(moving, asked, slots)
        ranks = jnp.where(slots >= 0, positions, -1)
        holders = argmax_by_key(slots.astype(jnp.uint32)[:, None], ranks)
        return holders != ranks, slots, distance, stamp

    nothing = jnp.full_like(homes, -1)
    state: tuple[Array, ...] = _inside(stamps, homes), nothing, nothing, jnp.zeros_like(limits)
    _, slots, _, stamp = lax.while_loop(lambda state: state[0].any(), ask, state)
    taken = scatter(stamps, slots, jnp.full_like(limits, NO_STAMP))
    return taken, slots, jnp.where(slots >= 0, stamp, 0)


def gather(column: Array, slots: Array) -> Array:
    """`column[slots]`, bit for bit, with zeros for padding. Rows have any shape and dtype."""
    return column.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def gather_dequantized(codes: Array, scales: Array, slots: Array) -> Array:
    """float32 rows from int8[slots, dim] codes and float32[slots] scales."""
    return dequantize(gather(codes, slots), gather(scales, slots))


def scatter(column: Array, slots: Array, values: Array) -> Array:
    """`column` with `values` at `slots`, which are distinct apart from padding. In place."""
    return column.at[slots].set(values, mode="drop", wrap_negative_indices=False)


def argmax_by_key(keys: Array, ranks: Array) -> Array:
    """For each entry, the position of the highest rank among those with its key; -1 for padding.

    A sort would cost ten times as much on a CPU. Instead the entries race for the cells of a
    scratch array, where the highest rank wins whatever the order; those that lose to another key
    try again with a new hash. Each round leaves a much smaller share than the one before.

    Args:
        keys: uint32[n, 1] or uint32[n, 2].
        ranks: int32[n]. That of entry `i` is `i` or `i + n`; or -1, for padding.
    """
    count, live = len(keys), ranks >= 0
    wanted = max(_FEWEST_CELLS_PER_KEY * count, min(_MOST_CELLS_PER_KEY * count, _CACHED_CELLS))
    bits = (wanted - 1).bit_length()

    def race(state: tuple[Array, Array]) -> tuple[Array, Array]:
        leaders, multiplier = state
        waiting = live & (leaders < 0)
        # A light hash, or XLA would spend longer dividing it among threads than computing it.
        cell = keys[:, 0] * multiplier
        for word in keys.T[1:]:
            cell = ((cell ^ (cell >> 15)) + word) * multiplier
        cell = (cell >> (32 - bits)).astype(jnp.int32)
        best = (
            jnp.zeros(2**bits, jnp.int32)
            .at[cell]
            .max(jnp.where(waiting, ranks, 0), mode="promise_in_bounds")
        )
        winner = _take(best, cell)
        winner = jnp.where(winner >= count, winner - count, winner)
        for word in keys.T:
            waiting &= _take(word, winner) == word
        return jnp.where(waiting, winner, leaders), hashing.mix(multiplier) | 1

    start = jnp.full(count, -1, jnp.int32), jnp.uint32(0x9E3779B1)
    return lax.while_loop(lambda state: (live & (state[0] < 0)).any(), race, start)[0]


def finite_rows(rows: Array) -> Array:
    """Whether all of each row is finite. On a CPU a product is several times faster than `all`."""
    weights = jnp.full(rows.shape[-1], 2.0**-32, jnp.float32)  # So small that no sum overflows.
    return jnp.isfinite(jnp.dot(rows.astype(jnp.float32), weights, precision="highest"))


def inspect_rows(rows: Array, live: Array) -> tuple[Array, Array]:
    """Whether all of each row is finite, and whether any of it is not zero. Padding is zeros."""
    return finite_rows(rows) | ~live, (rows != 0).any(axis=-1) & live


def demoted(ranks: Array, finite: Array) -> Array:
    """Ranks of `i + n`, lowered to `i` for the entries that are not `finite`."""
    return jnp.where(finite | (ranks < 0), ranks, ranks - len(ranks))


def initialize(rows: Array, keys: Array, wanted: Array, *, values: hashing.InitialValues) -> Array:
    """`rows`, with each that is `wanted` replaced by the initial row of its key."""
    initial = values(keys[:, :1], keys[:, 1:], jnp.arange(rows.shape[1], dtype=jnp.uint32))
    return jnp.where(wanted[:, None], initial.astype(rows.dtype), rows)


def keep_finite(new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    """The `new` arrays, with the `old` entry wherever any is not finite; and where all are."""
    finite = jnp.ones(len(new[0]), bool)
    for array in new:
        finite &= finite_rows(array.reshape(len(array), -1))
    return [*(choose(finite, *pair) for pair in zip(new, old, strict=True)), finite]


def choose(flags: Array, chosen: Array, other: Any) -> Array:
    """`jnp.where`, with one flag for each entry of the first axis."""
    return jnp.where(jnp.expand_dims(flags, range(1, chosen.ndim)), chosen, other)


def compact(flags: Array) -> tuple[Array, Array]:
    """The positions of the `flags` that are set, padded with -1; and how many there are."""
    (positions,) = jnp.nonzero(flags, size=len(flags), fill_value=-1)
    return positions.astype(jnp.int32), flags.sum(dtype=jnp.int32)


def max_to_leaders(values: Array, leaders: Array) -> Array:
    """Each group's maximum, at the position that `argmax_by_key` gave for it."""
    return values.at[leaders].max(values, mode="drop", wrap_negative_indices=False)


def sum_to_leaders(values: Array, leaders: Array) -> Array:
    """Each group's sum of float32 rows, at its leader, with the same rounding on every run."""
    return lax.platform_dependent(values, leaders, cpu=scattered_sums, default=sorted_sums)


def scattered_sums(values: Array, leaders: Array) -> Array:
    leads = leaders == jnp.arange(len(leaders), dtype=jnp.int32)
    repeats = jnp.where(leads[:, None], values, 0).at[jnp.where(leads, -1, leaders)]
    return repeats.add(values, mode="drop", wrap_negative_indices=False)


def sorted_sums(values: Array, leaders: Array) -> Array:
    """For accelerators, whose scatter adds floats in whatever order the threads arrive."""
    groups, order = lax.sort_key_val(leaders, jnp.arange(len(leaders), dtype=jnp.int32))

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], jnp.where((left[0] == right[0])[:, None], left[1] + right[1], right[1])

    _, running = lax.associative_scan(add, (groups, values[order]))
    is_last = jnp.append(groups[1:] != groups[:-1], True)
    return scatter(jnp.zeros_like(values), jnp.where(is_last, groups, -1), running)


class Shares(NamedTuple):
    """Lets entries share rows: that of entry `i` is `rows[sources[i]] * factors[i]`."""

    sources: Array
    factors: Array


def chain(leaders: Array) -> Array:
    """Links each group, from its leader and then in order: each entry's successor, or -1."""
    positions = jnp.arange(len(leaders), dtype=jnp.int32)
    groups, _, order = lax.sort((leaders, leaders != positions, positions), num_keys=3)
    linked = (groups[:-1] == groups[1:]) & (groups[1:] >= 0)
    return scatter(jnp.full_like(leaders, -1), jnp.where(linked, order[:-1], -1), order[1:])


def sum_chains(rows: Array, following: Array, heads: Array, shares: Shares | None) -> Array:
    """The sum of the float32 rows of the `chain` from each of `heads`; zeros for -1."""

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, entries = state
        sources, factors = (
            (gather(x, entries) for x in shares) if shares else (entries, entries >= 0)
        )
        terms = choose(entries >= 0, gather(rows, sources) * factors[:, None].astype(rows.dtype), 0)
        return sums + terms, gather(following + 1, entries) - 1

    start = jnp.zeros((len(heads), rows.shape[1]), jnp.float32), heads
    return lax.while_loop(lambda state: (state[1] >= 0).any(), add, start)[0]


def owners(offsets: Array, count: int) -> Array:
    """Which of the lists that start at `offsets` each of `count` members lies in."""
    return jnp.zeros(count, jnp.int32).at[offsets].add(1, mode="drop").cumsum() - 1


def sum_lists(rows: Array, owners: Array, count: int) -> Array:
    """The sums of `count` lists of float32 rows. A row whose owner is no list is left out."""
    sums = jnp.zeros((count, rows.shape[-1]), jnp.float32).at[owners]
    return sums.add(rows, mode="drop", wrap_negative_indices=False)


def tally(
    counters: Array,
    shared: Sequence[Array],
    arrays: Sequence[Array],
    *,
    conclude: Callable[..., Any],
    dtypes: Sequence[Any],
) -> list[Array]:
    """Sums each of `arrays`, and returns the counters and the scalars that `conclude` then gives.

    `conclude(counters, shared, sums)` takes three lists of scalars, and returns two. The second
    has these `dtypes`.
    """
    # In one pass: on a CPU, each `sum` would be four operations.
    zeros = [np.zeros((), array.dtype) for array in arrays]
    sums = lax.reduce(list(arrays), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))
    advanced, results = conclude(list(counters), list(shared), sums)
    return [jnp.stack(advanced), *map(lax.convert_element_type, results, dtypes)]


def _take(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _inside(column: Array, slots: Array) -> Array:
    return (slots >= 0) & (slots < len(column))


def _slots_at(homes: Array, distances: Array, bucket_size: int) -> Array:
    offsets = homes % bucket_size
    return homes - offsets + (offsets + distances) % bucket_size
