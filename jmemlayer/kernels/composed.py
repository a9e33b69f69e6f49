"""Kernels that are made of smaller ones, for the implementations that have no fused form.

Each takes those smaller kernels as `run`, and defines what a fused form must compute.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmemlayer.jax_internals.ordering import after
from jmemlayer.kernels import hashing, quantization, xla


def locate(run: Any, tags: Array, keys: Array, query_keys: Array, **window: int) -> list[Array]:
    size = window["bucket_size"]
    homes, query_tags = xla.address(query_keys, len(tags), len(tags) // size, size)
    slots = run.probe(tags, keys, query_tags, query_keys, homes, **window)
    return [slots, slots >= 0, homes, query_tags]


def locate_dequantized(
    run: Any,
    tags: Array,
    keys: Array,
    codes: Array,
    scales: Array,
    query_keys: Array,
    **window: int,
) -> list[Array]:
    located = run.locate(tags, keys, query_keys, **window)
    return [*located, run.gather_dequantized(codes, scales, located[0])]


def round_trip(run: Any, rows: Array) -> Array:
    return quantization.round_trip(rows)


def assign(
    run: Any,
    tags: Array,
    keys: Array,
    stamps: Array,
    query_keys: Array,
    ranks: Array,
    new_stamps: Array,
    limits: Array,
    known: Array | None = None,
    rows: tuple[Array, Array] | None = None,
    *,
    num_buckets: int,
    **window: int,
) -> list[Array]:
    """Finds or makes a slot for each ID of a batch, and stamps it.

    Of the entries that share a key, the one with the highest rank is their *leader*, and the ID
    has the highest of their stamps and of their limits. IDs that are present keep their slots. The
    others `claim` one, if their leader's rank is at least `n`.

    Args:
        run: The smaller kernels.
        tags, keys, stamps: The columns, of a whole table or of one shard.
        query_keys: uint32[n, 2].
        ranks: int32[n]. That of entry `i` is `i` or `i + n`; or -1, for padding.
        new_stamps, limits: uint32[n].
        known: int32[n]. What `locate` gave for these keys, if the table has not changed since.
        rows: A column of floats, and the batch's rows for it. Every live rank is then `i + n`, and
            counts as `i` where the row is not finite.
        num_buckets: Of the whole table.

    Returns:
        The three columns; each entry's leader, or -1; and then, for each leader, its slot or -1,
        the stamp that was there, whether the slot is new to it, and the key that it evicted. Other
        entries have -1 and zeros. With `rows` there follow the column, which rows are finite, and
        which are stored already. A fused form may store any leader's, and this one stores none.
    """
    checked = []
    if rows is not None:
        finite = xla.finite_rows(rows[1])
        ranks = xla.demoted(ranks, finite)
        checked = [rows[0], finite, jnp.zeros_like(finite)]
    leaders = run.argmax_by_key(query_keys, ranks)
    leads = leaders == jnp.arange(len(ranks), dtype=jnp.int32)
    new_stamps, limits = (xla.max_to_leaders(each, leaders) for each in (new_stamps, limits))
    size, found = window["bucket_size"], known
    if found is None and num_buckets * size == len(tags):
        found, _, homes, query_tags = run.locate(tags, keys, query_keys, **window)
    else:
        homes, query_tags = xla.address(query_keys, len(tags), num_buckets, size)
    if found is None:
        found = run.probe(tags, keys, query_tags, query_keys, jnp.where(leads, homes, -1), **window)
    found = jnp.where(leads, found, -1)
    previous = run.gather(stamps, found)
    stamps = run.scatter(stamps, after(found, previous), jnp.full_like(previous, xla.NO_STAMP))

    wanting = leads & (found < 0) & (ranks >= len(ranks))
    stamps, claimed, replaced = xla.claim(stamps, jnp.where(wanting, homes, -1), limits, **window)
    evicted_keys = run.gather(keys, jnp.where(replaced != 0, claimed, -1))
    slots = jnp.maximum(found, claimed)
    return [
        run.scatter(tags, claimed, query_tags.astype(jnp.uint16)),
        run.scatter(keys, after(claimed, evicted_keys), query_keys),
        # A late event or a shorter lifetime never brings an ID's eviction forward.
        run.scatter(stamps, slots, jnp.maximum(previous, new_stamps)),
        leaders,
        slots,
        previous | replaced,
        claimed >= 0,
        evicted_keys,
        *checked,
    ]


def pool(
    run: Any,
    rows: Array,
    slots: Array,
    offsets: Array,
    extras: dict[str, Array],
    *,
    missing: hashing.InitialValues | None,
) -> Array:
    """For each list, the float32 sum of the rows at `slots[offsets[i]:offsets[i + 1]]`.

    Args:
        run: The smaller kernels.
        rows, slots, offsets: A column, int32[n], and ascending int32[lists + 1].
        extras: Any of "scales" for int8 rows, float32[n] "weights", and uint32[n, 2] "keys".
        missing: Gives the row for a slot of -1, from its key. Without it, that row is zeros.
    """
    if "scales" in extras:
        values = run.gather_dequantized(rows, extras["scales"], slots)
    else:
        values = run.gather(rows, slots).astype(jnp.float32)
    if missing is not None:
        keys, elements = extras["keys"], jnp.arange(rows.shape[1], dtype=jnp.uint32)
        values = jnp.where(slots[:, None] < 0, missing(keys[:, :1], keys[:, 1:], elements), values)
    if "weights" in extras:
        values *= extras["weights"][:, None]
    return xla.sum_lists(values, xla.owners(offsets, slots.shape[0]), offsets.shape[0] - 1)


def descend(
    run: Any,
    columns: dict[str, Array],
    keys: Array,
    slots: Array,
    fresh: Array,
    gradients: tuple[Array, Array, xla.Shares | None],
    writes: Array,
    *,
    step: Callable[..., dict[str, Array]],
    initial: hashing.InitialValues,
) -> list[Array]:
    """Takes an optimizer's step at each of some distinct slots, unless its result is not finite.

    Args:
        run: The smaller kernels.
        columns: The float32 "rows", and the optimizer's state.
        keys: The table's column.
        slots: int32[n], with -1 for padding.
        fresh: bool[n]. Such a slot starts from its key's `initial` row, and zeros elsewhere.
        gradients: The rows, chains and shares of `sum_chains`. A slot's entry heads its chain.
        writes: The table's counter.
        step: Gives one slot's new entries, from its old ones, its gradient and `writes`.
        initial: Gives a new row.

    Returns:
        The columns, sorted by name; and where a step was not taken.
    """
    (rows, following, shares), live = gradients, slots >= 0
    heads = jnp.where(live, jnp.arange(len(slots), dtype=jnp.int32), -1)
    old = {name: run.gather(x, jnp.where(fresh, -1, slots)) for name, x in columns.items()}
    old["rows"] = run.initialize(old["rows"], run.gather(keys, slots), fresh, initial)
    sums = run.sum_chains(rows, following, heads, shares)
    new, set_aside = if_finite(run, jax.vmap(step, (0, 0, None))(old, sums, writes), old)
    return [*(run.scatter(columns[k], slots, new[k]) for k in sorted(columns)), set_aside & live]


def if_finite(
    run: Any, new: dict[str, Array], old: dict[str, Array]
) -> tuple[dict[str, Array], Array]:
    """The `new` entries, but the `old` ones wherever any is not finite; and where that is."""
    floats = [name for name in new if jnp.issubdtype(new[name].dtype, jnp.floating)]
    *kept, finite = run.keep_finite([new[k] for k in floats], [old[k] for k in floats])
    integers = {k: xla.choose(finite, new[k], old[k]) for k in new if k not in floats}
    return integers | dict(zip(floats, kept, strict=True)), ~finite
