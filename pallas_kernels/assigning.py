"""Gives each ID of a write its slot, with no rounds.

Lanes race for the cells of a scratch array. Every race that matters ends in an atomic maximum over
ranks, so the result is the same in whatever order they run.

1. *Finding.* The occurrences of an ID leave their highest rank, stamp and limit with one of them,
   their delegate. It looks for the ID, and pins its slot.
2. *Refreshing*, if the rows are given. One pass finds the rows that are not finite, and stores
   those of the IDs that were found. So most rows are read only once.
3. *Claiming.* A new ID asks for the slots of its window, oldest first. Of two that ask for one
   slot, the later in the batch holds it, and the lane goes on as the other one. This ends as if the
   IDs had chosen one at a time, from the end of the batch.
4. *Settling.* Each slot that is held gets its tag, key and stamp.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .groups import Scratch
from .lanes import ALL_ONES, WARP, Chunks, Lanes, Ref
from .launch import Outputs, expect, launch
from .rows import LOADS_IN_FLIGHT, split_row, spread
from .windows import Address, Geometry, Windows

# The rows of the scratch array. After the cells of the IDs come those of the slots that are asked
# for. Each of these is a pair: 1 more than the slot, and 1 more than the position of its holder.
# The last row has the ranks again, once the rows have been checked.
_RANKS, _STAMPS, _LIMITS, _IDS, _HOLDERS, _CHECKED_RANKS = 0, 1, 2, 3, 5, 9
_EXPONENTS = {"float32": [0x7F800000], "bfloat16": [0x7F80, 0x7F800000]}  # In a word.


@partial(jax.jit, static_argnames=("address", "bucket_size", "max_probe", "interpret"))
def assign(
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
    address: Address,
    bucket_size: int,
    max_probe: int,
    interpret: bool = False,
) -> list[Array]:
    """What `jmemlayer.kernels.composed.assign` defines, in place where the caller donates."""
    n = len(query_keys)
    geometry = Geometry.of(tags, keys, query_keys, n, bucket_size, max_probe)
    expect("stamps", stamps, jnp.uint32, tags.shape)
    expect("ranks", ranks, jnp.int32, (n,))
    expect("new_stamps", new_stamps, jnp.uint32, (n,))
    expect("limits", limits, jnp.uint32, (n,))
    if known is not None:
        expect("known", known, jnp.int32, (n,))
    job = _Job(geometry, address, n, _RANKS if rows is None else _CHECKED_RANKS)
    run = partial(launch, interpret=interpret)
    words, numbers, flags = (ShapeDtypeStruct((n,), kind) for kind in ("uint32", "int32", "bool"))

    scratch = Scratch.create([ranks + 1, new_stamps, limits], _CHECKED_RANKS - _IDS + bool(rows))
    inputs = [query_keys, *([tags, keys] if known is None else [known])]
    outputs: Outputs = [scratch, stamps, words, words, words]
    scratch, stamps, delegates, found, previous = run(job.find_kernel, inputs, outputs, lanes=n)

    refreshed: list[Array] = []
    if rows is not None:
        column, values = rows
        if column.dtype.name not in _EXPONENTS or len(column) != len(tags):
            raise ValueError(f"rows must be float32 or bfloat16, and {len(tags)} of them")
        expect("values", values, column.dtype, (n, *column.shape[1:]))
        refresh = _Refresh(n, column.dtype.name, *split_row(column))
        scratch, *refreshed = run(
            refresh.refresh_kernel,
            [values, delegates, found],
            [scratch, column, flags, flags],
            lanes=n * refresh.sharing,
            lanes_per_thread=LOADS_IN_FLIGHT,
        )

    outputs = [scratch, numbers, numbers, words, flags, ShapeDtypeStruct((n, 2), jnp.uint32)]
    inputs = [stamps, query_keys, delegates, found, previous]
    scratch, leaders, *results = run(job.claim_kernel, inputs, outputs, lanes=n)

    inputs = [scratch, query_keys, delegates, found, previous]
    outputs = [tags, keys, stamps, *results]
    settled = run(job.settle_kernel, inputs, outputs, lanes=Scratch.cells(n))
    return [*settled[:3], leaders, *settled[3:], *refreshed]


class _Job(NamedTuple):
    geometry: Geometry
    address: Address
    n: int
    final_ranks: int  # A row of the scratch array.

    def find_kernel(self, lanes: Lanes, *refs: Ref) -> None:
        queries, *table, scratch_ref, stamps, delegates, found, previous = refs
        entry, in_batch = lanes.index, lanes.index < self.n
        delegate, key = Scratch(lanes, scratch_ref, self.n).group(Chunks(queries, 8), _IDS)
        is_delegate = delegate == entry
        if len(table) == 1:
            (slot,) = lanes.load(Chunks(table[0], 4), is_delegate, entry)
        else:
            home, tag = self.address(*key)
            slot = Windows(self.geometry, home, is_delegate).find(
                lanes, table[0], table[1], tag, key
            )
        present = is_delegate & (slot < self.geometry.capacity)
        before = lanes.atomic("swap", Chunks(stamps, 4), entry | ALL_ONES, present, slot)
        slot = jnp.where(present, slot, ALL_ONES)
        for ref, word in (delegates, delegate), (found, slot), (previous, before):
            lanes.store(Chunks(ref, 4), [word], in_batch, entry)

    def claim_kernel(self, lanes: Lanes, *refs: Ref) -> None:
        stamps, queries, delegates, found, previous, scratch_ref, *results = refs
        scratch = Scratch(lanes, scratch_ref, self.n)
        entry, in_batch = lanes.index, lanes.index < self.n
        (delegate,) = lanes.load(Chunks(delegates, 4), in_batch, entry)
        live = in_batch & (delegate != ALL_ONES)
        rank = scratch.load(self.final_ranks, delegate, live) - 1
        leader = jnp.where(live, jnp.where(rank >= self.n, rank - self.n, rank), ALL_ONES)
        leads = leader == entry
        (slot,) = lanes.load(Chunks(found, 4), leads, delegate)
        (before,) = lanes.load(Chunks(previous, 4), leads, delegate)
        zero = entry & 0
        # Settling overwrites these for each ID that gets a new slot.
        defaults = [leader], [jnp.where(leads, slot, ALL_ONES)], [before], [zero], [zero, zero]
        for ref, width, words in zip(results, (4, 4, 4, 1, 8), defaults, strict=True):
            lanes.store(Chunks(ref, width), words, in_batch, entry)

        def ask(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            # `seeker` is 1 more than the position of the ID that this lane acts for, or 0.
            seeker, *passed = state
            seeking = seeker != 0
            (delegate,) = lanes.load(Chunks(delegates, 4), seeking, seeker - 1)
            home, _ = self.address(*lanes.load(Chunks(queries, 8), seeking, seeker - 1))
            limit = scratch.load(_LIMITS, delegate, seeking)
            windows = Windows(self.geometry, home, limit != 0)
            slot, stamp = windows.oldest(lanes, stamps, (passed[0], passed[1]))
            asking = stamp < limit
            cell, _ = scratch.enter(_HOLDERS, 2, [slot], slot + 1, asking, lambda x: x == slot + 1)
            holder = scratch.raise_to(_HOLDERS, 2 * cell + 1, seeker, asking)
            return jnp.minimum(holder, seeker), slot, stamp

        seeker = jnp.where(leads & (slot == ALL_ONES) & (rank >= self.n), entry + 1, zero)
        lax.while_loop(lambda state: lanes.any(state[0] != 0), ask, (seeker, zero | ALL_ONES, zero))

    def settle_kernel(self, lanes: Lanes, *refs: Ref) -> None:
        scratch_ref, queries, delegates, found, previous, tags, keys, stamps, *results = refs
        scratch = Scratch(lanes, scratch_ref, self.n)
        index, in_batch = lanes.index, lanes.index < self.n

        # For an entry: a late event or a shorter lifetime never brings an eviction forward.
        (slot,) = lanes.load(Chunks(found, 4), in_batch, index)
        (before,) = lanes.load(Chunks(previous, 4), in_batch, index)
        stamp = jnp.maximum(before, scratch.load(_STAMPS, index, in_batch))
        lanes.store(Chunks(stamps, 4), [stamp], in_batch & (slot != ALL_ONES), slot)

        # For a cell: its holder moves in.
        slot, holder = scratch.load_pair(_HOLDERS, index, index < Scratch.cells(self.n))
        held, slot, entry = holder != 0, slot - 1, holder - 1
        (delegate,) = lanes.load(Chunks(delegates, 4), held, entry)
        key = lanes.load(Chunks(queries, 8), held, entry)
        (before,) = lanes.load(Chunks(stamps, 4), held, slot)
        evicted = lanes.load(Chunks(keys, 8), before != 0, slot)
        lanes.store(Chunks(stamps, 4), [scratch.load(_STAMPS, delegate, held)], held, slot)
        lanes.store(Chunks(tags, 2), [self.address(*key)[1]], held, slot)
        lanes.store(Chunks(keys, 8), key, held, slot)
        outcome = [slot], [before], [(index & 0) + 1], evicted
        for ref, width, words in zip(results, (4, 4, 1, 8), outcome, strict=True):
            lanes.store(Chunks(ref, width), words, held, entry)


class _Refresh(NamedTuple):
    """Neighbouring lanes share a row of `per_row` chunks of `width` bytes, and take turns at it."""

    n: int
    dtype: str
    width: int
    per_row: int

    @property
    def sharing(self) -> int:
        return min(WARP, 1 << (self.per_row - 1).bit_length())

    def refresh_kernel(self, lanes: Lanes, *refs: Ref) -> None:
        values_ref, delegates, found, scratch_ref, column_ref, finite_ref, stored_ref = refs
        values, column = (Chunks(ref, self.width, self.per_row) for ref in (values_ref, column_ref))
        scratch, turns = Scratch(lanes, scratch_ref, self.n), -(-self.per_row // self.sharing)
        entry, share = spread(lanes, self.sharing)
        in_batch = entry < self.n

        def load(turn: Any, mask: Array) -> tuple[list[Array], Array, Array]:
            part = share + jnp.asarray(turn).astype(jnp.uint32) * self.sharing
            mask &= part < self.per_row
            return lanes.load(values, mask, entry, part), mask, part

        def flaws_in(words: list[Array], flaws: Array) -> Array:
            for word, bits in itertools.product(words, map(np.uint32, _EXPONENTS[self.dtype])):
                flaws |= ((word & bits) == bits).astype(jnp.uint32)
            return flaws

        first, in_row, _ = load(0, in_batch)
        (delegate,) = lanes.load(Chunks(delegates, 4), in_batch, entry)
        live = in_batch & (delegate != ALL_ONES)
        (slot,) = lanes.load(Chunks(found, 4), live, delegate)
        is_last = scratch.load(_RANKS, delegate, live) == entry + self.n + 1

        flaws = flaws_in(first, entry & 0)
        if turns > 1:
            flaws = lax.fori_loop(1, turns, lambda i, x: flaws_in(load(i, in_batch)[0], x), flaws)
        for power in range(self.sharing.bit_length() - 1):
            flaws |= lanes.exchange(flaws, 1 << power)
        finite = flaws == 0
        stored = live & is_last & finite & (slot != ALL_ONES)

        def store_turn(turn: Array, _: None) -> None:
            words, mask, part = load(turn, stored)  # From the cache, where the check left it.
            lanes.store(column, words, mask, slot, part)

        lanes.store(column, first, stored & in_row, slot, share)
        if turns > 1:
            lax.fori_loop(1, turns, store_turn, None)
        rank = jnp.where(finite, entry + self.n, entry)
        scratch.raise_to(_CHECKED_RANKS, delegate, rank + 1, live & (share == 0))
        for ref, flag in (finite_ref, finite), (stored_ref, stored):
            lanes.store(Chunks(ref, 1), [flag.astype(jnp.uint32)], in_batch & (share == 0), entry)
