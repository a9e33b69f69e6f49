"""Gives each ID of a write its slot, in three launches and with no rounds.

Lanes race for the cells of a scratch array. Every race that matters ends in an atomic maximum over
ranks, so the result is the same in whatever order they run.

1. *Finding.* The occurrences of an ID leave their highest rank, stamp and limit with one of them,
   their delegate. It looks for the ID, and pins its slot.
2. *Claiming.* A new ID asks for the slots of its window, oldest first. Of two that ask for one
   slot, the later in the batch holds it, and the lane goes on as the other one. This ends as if the
   IDs had chosen one at a time, from the end of the batch.
3. *Settling.* Each slot that is held gets its tag, key and stamp.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from .groups import Scratch
from .lanes import ALL_ONES, Chunks, Lanes, Ref
from .launch import Outputs, expect, launch
from .windows import Address, Geometry, Windows

# The rows of the scratch array. After the cells of the IDs come those of the slots that are asked
# for. Each of these is a pair: 1 more than the slot, and 1 more than the position of its holder.
_RANKS, _STAMPS, _LIMITS, _IDS, _HOLDERS, _ROWS = 0, 1, 2, 3, 5, 9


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
    job, run = _Job(geometry, address, n), partial(launch, interpret=interpret)
    words, numbers, flags = (ShapeDtypeStruct((n,), kind) for kind in ("uint32", "int32", "bool"))

    scratch = Scratch.create([ranks + 1, new_stamps, limits], _ROWS - _IDS)
    inputs = [query_keys, *([tags, keys] if known is None else [known])]
    outputs: Outputs = [scratch, stamps, words, words, words]
    scratch, stamps, delegates, found, previous = run(job.find_kernel, inputs, outputs, lanes=n)

    outputs = [scratch, numbers, numbers, words, flags, ShapeDtypeStruct((n, 2), jnp.uint32)]
    inputs = [stamps, query_keys, delegates, found, previous]
    scratch, leaders, *results = run(job.claim_kernel, inputs, outputs, lanes=n)

    inputs = [scratch, query_keys, delegates, found, previous]
    outputs = [tags, keys, stamps, *results]
    settled = run(job.settle_kernel, inputs, outputs, lanes=Scratch.cells(n))
    return [*settled[:3], leaders, *settled[3:]]


class _Job(NamedTuple):
    geometry: Geometry
    address: Address
    n: int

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
        rank = scratch.load(_RANKS, delegate, live) - 1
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
