"""Kernels that add. Each adds in a fixed order, so its rounding is the same on every run."""

import functools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .floats import Floats, load_float
from .lanes import WARP, Chunks, Lanes, Ref
from .launch import Outputs, expect, launch
from .rows import LOADS_IN_FLIGHT, spread

Missing = Callable[[Array, Array, Array], Array]  # A key's two words and an element -> its value.
# The counters, then the shared scalars, then the sums -> the new counters, and other scalars.
Conclude = Callable[[list[Array], list[Array], list[Array]], tuple[list[Array], list[Array]]]

BLOCK = 128  # The members of a run that one of `sum_runs`' `blocks` stands for.
_PARTIAL_SUMS = 256


@partial(jax.jit, static_argnames=("missing", "interpret"))
def sum_runs(
    rows: Array,
    members: Array,
    starts: Array,
    ends: Array,
    *,
    weights: Array | None = None,
    scales: Array | None = None,
    blocks: Array | None = None,
    keys: Array | None = None,
    missing: Missing | None = None,
    interpret: bool = False,
) -> Array:
    """For each run, the float32 sum of `rows[members[i]]` for `i` from its start to its end.

    Args:
        rows: [slots, dim] of float32, bfloat16 or int8.
        members: int32[n]. One that is outside `rows` counts as zeros.
        starts, ends: int32[runs]. A run stops at `n`.
        weights: float32[n], a factor for each member.
        scales: float32[slots], a factor for each row.
        blocks: float32[n // BLOCK, dim]. If a run holds all of a block of members, this is their
            sum. A run is added up by one lane, so this keeps a long one short.
        keys, missing: uint32[n, 2], and what a member outside `rows` counts as instead of zeros.
    """
    floats, (capacity, dim), n, runs = Floats.of(rows, 4), rows.shape, len(members), len(starts)
    sums = floats._replace(dtype=jnp.dtype("float32"))
    given = {"rows": rows, "members": members, "starts": starts, "ends": ends}
    optional = {"weights": weights, "scales": scales, "blocks": blocks, "keys": keys}
    given |= {name: array for name, array in optional.items() if array is not None}
    for name, dtype, shape in [
        ("members", jnp.int32, (n,)),
        ("starts", jnp.int32, (runs,)),
        ("ends", jnp.int32, (runs,)),
        ("weights", jnp.float32, (n,)),
        ("scales", jnp.float32, (capacity,)),
        ("blocks", jnp.float32, (n // BLOCK, dim)),
        ("keys", jnp.uint32, (n, 2)),
    ]:
        if name in given:
            expect(name, given[name], dtype, shape)

    def sum_runs_kernel(lanes: Lanes, *refs: Ref) -> None:
        ref = dict(zip([*given, "out"], refs, strict=True))
        run, part = spread(lanes, floats.per_row)
        (start,) = lanes.load(Chunks(ref["starts"], 4), run < runs, run)
        end = jnp.minimum(lanes.load(Chunks(ref["ends"], 4), run < runs, run)[0], n)

        def term(place: Array, wanted: Array, slot: Array) -> list[Array]:
            stored = wanted & (slot < capacity)
            values = floats.load(lanes, ref["rows"], stored, slot, part)
            if scales is not None:
                scale = load_float(lanes, ref["scales"], stored, slot)
                values = [value * scale for value in values]
            if missing is not None:
                absent = wanted & ~stored
                key = lanes.load(Chunks(ref["keys"], 8), absent, place)
                values = [
                    jnp.where(absent, missing(key[0], key[1], part * floats.length + i), value)
                    for i, value in enumerate(values)
                ]
            if weights is not None:
                weight = load_float(lanes, ref["weights"], wanted, place)
                values = [value * weight for value in values]
            return values

        def add_some(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            (place, totals), singles, terms = state, [], []
            for _ in range(LOADS_IN_FLIGHT):
                wanted, step = place < end, (place & 0) + 1
                if blocks is not None:
                    whole = ((place & BLOCK - 1) == 0) & wanted & (end - place >= BLOCK)
                    block = lax.div(place, np.uint32(BLOCK))
                    terms.append(sums.load(lanes, ref["blocks"], whole, block, part))
                    wanted, step = wanted & ~whole, jnp.where(whole, np.uint32(BLOCK), step)
                singles.append(
                    (place, wanted, *lanes.load(Chunks(ref["members"], 4), wanted, place))
                )
                place = jnp.where(place < end, place + step, place)
            for values in [*terms, *(term(*single) for single in singles)]:
                totals = list(map(operator.add, totals, values))
            return place, totals

        zeros = [lax.bitcast_convert_type(start & 0, jnp.float32)] * floats.length
        _, totals = lax.while_loop(
            lambda state: lanes.any(state[0] < end), add_some, (start, zeros)
        )
        lanes.store(
            Chunks(ref["out"], 4 * sums.length, sums.per_row), totals, run < runs, run, part
        )

    inputs, out = list(given.values()), ShapeDtypeStruct((runs, dim), jnp.float32)
    lanes = runs * floats.per_row
    return launch(sum_runs_kernel, inputs, [out], lanes=lanes, interpret=interpret)[0]


@partial(jax.jit, static_argnames="interpret")
def sum_to_leaders(values: Array, leaders: Array, *, interpret: bool = False) -> Array:
    """The sum of each group of float32 rows, at the position that `leaders` gives its members.

    Only positions are sorted. Each row is read once, and each sum is written once.
    """
    n = len(leaders)
    positions = jnp.arange(n, dtype=jnp.int32)
    groups, order = lax.sort_key_val(leaders, positions)
    # Each is the bound of a run, stored by one entry at the run's leader.
    changes = jnp.pad(groups[1:] != groups[:-1], 1, constant_values=True)
    starts, ends = (
        jnp.zeros_like(leaders)
        .at[jnp.where(is_bound, groups, -1)]
        .set(bound, mode="drop", wrap_negative_indices=False)
        for is_bound, bound in [(changes[:-1], positions), (changes[1:], positions + 1)]
    )
    blocks = None
    if n >= BLOCK:
        firsts = BLOCK * positions[: n // BLOCK]
        whole = (groups[firsts] == groups[firsts + BLOCK - 1]) & (groups[firsts] >= 0)
        blocks = sum_runs(
            values, order, firsts, jnp.where(whole, firsts + BLOCK, 0), interpret=interpret
        )
    return sum_runs(values, order, starts, ends, blocks=blocks, interpret=interpret)


@partial(jax.jit, static_argnames=("conclude", "dtypes", "interpret"))
def tally(
    counters: Array,
    shared: Sequence[Array],
    arrays: Sequence[Array],
    *,
    conclude: Conclude,
    dtypes: Sequence[Any],
    interpret: bool = False,
) -> list[Array]:
    """Sums each of `arrays`, and returns the counters and the scalars that `conclude` then gives.

    XLA would spend a launch on each scalar. It does the first part of the sums, which it can fuse
    with whatever computes the arrays. Every value has four bytes, and `conclude` is element-wise.
    Its scalars have these `dtypes`.
    """
    expect("counters", counters, jnp.uint32, (counters.size,))
    n = len(arrays[0])
    width = -(-n // _PARTIAL_SUMS)
    padded = [jnp.pad(x, (0, width * _PARTIAL_SUMS - n)).reshape(-1, width) for x in arrays]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    partials = lax.reduce(padded, zeros, lambda a, b: list(map(lax.add, a, b)), (1,))

    def tally_kernel(lanes: Lanes, *refs: Ref) -> None:
        remaining, zero, first_warp = iter(refs), lanes.index & 0, lanes.index < WARP

        def load(ref: Ref, index: Array, dtype: Any, mask: Array = first_warp) -> Array:
            (word,) = lanes.load(Chunks(ref, 4), mask, index)
            is_float = dtype == jnp.float32
            return lax.bitcast_convert_type(word, dtype) if is_float else word.astype(dtype)

        def total(ref: Ref, dtype: Any) -> Array:
            parts = (load(ref, lanes.index + i, dtype) for i in range(0, _PARTIAL_SUMS, WARP))
            value = functools.reduce(operator.add, parts)
            for distance in 1, 2, 4, 8, 16:
                value += lanes.exchange(value, distance)
            return value

        scalars = [load(next(remaining), zero, x.dtype) for x in shared]
        sums = [total(next(remaining), x.dtype) for x in partials]
        counters_ref, first = next(remaining), lanes.index == 0
        old = [load(counters_ref, zero + i, jnp.uint32, first) for i in range(len(counters))]
        new, results = conclude(old, scalars, sums)
        for i, word in enumerate(new):
            lanes.store(Chunks(counters_ref, 4), [word], first, zero + i)
        for ref, result in zip(remaining, results, strict=True):
            lanes.store(Chunks(ref, 4), [result], first, zero)

    inputs = [x.reshape(-1) for x in (*shared, *partials)]
    outputs: Outputs = [counters, *(ShapeDtypeStruct((1,), dtype) for dtype in dtypes)]
    counters, *results = launch(tally_kernel, inputs, outputs, lanes=WARP, interpret=interpret)
    return [counters, *(result.reshape(()) for result in results)]
