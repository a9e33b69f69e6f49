"""Kernels that search the window of each home slot.

One lane walks one window, an aligned *span* of 16 slots a turn: one 32-byte sector of tags, or
two of stamps. Most searches end in their first span, and a warp leaves when its 32 have ended.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .lanes import ALL_ONES, WIDEST_CHUNK, Chunks, Lanes, Ref
from .launch import expect, launch

_SPAN = 16
_LOW_BITS = np.uint32(0x7FFF7FFF)
_TOP_BITS = np.uint32(0x80008000)

Address = Callable[[Array, Array], tuple[Array, Array]]  # A key's two words -> its home and tag.

_WINDOW = "bucket_size", "max_probe", "interpret"


@partial(jax.jit, static_argnames=_WINDOW)
def probe(
    tags: Array,
    keys: Array,
    query_tags: Array,
    query_keys: Array,
    homes: Array,
    *,
    bucket_size: int,
    max_probe: int,
    interpret: bool = False,
) -> Array:
    """The first slot of each window whose tag and key match, before any empty slot; or -1.

    Args:
        tags: uint16[slots], 0 where empty.
        keys: uint32[slots, 2].
        query_tags: uint32[n], in 1..65535.
        query_keys: uint32[n, 2].
        homes: int32[n]. A home outside the table gives -1.
    """
    n = homes.size
    expect("query_tags", query_tags, jnp.uint32, (n,))
    expect("homes", homes, jnp.int32, (n,))
    geometry = Geometry.of(tags, keys, query_keys, n, bucket_size, max_probe)

    def probe_kernel(lanes: Lanes, *refs: Ref) -> None:
        tags_ref, keys_ref, query_tags_ref, query_keys_ref, homes_ref, out_ref = refs
        query, in_batch = lanes.index, lanes.index < n
        (home,) = lanes.load(Chunks(homes_ref, 4), in_batch, query)
        (tag,) = lanes.load(Chunks(query_tags_ref, 4), in_batch, query)
        key = lanes.load(Chunks(query_keys_ref, 8), in_batch, query)
        windows = Windows(geometry, home, in_batch & (tag <= 0xFFFF))
        found = windows.find(lanes, tags_ref, keys_ref, tag, key)
        lanes.store(Chunks(out_ref, 4), [found], in_batch, query)

    inputs = [tags, keys, query_tags, query_keys, homes]
    outputs = [ShapeDtypeStruct((n,), jnp.int32)]
    return launch(probe_kernel, inputs, outputs, lanes=n, interpret=interpret)[0]


@partial(jax.jit, static_argnames=("address", *_WINDOW))
def locate(
    tags: Array,
    keys: Array,
    query_keys: Array,
    *,
    address: Address,
    bucket_size: int,
    max_probe: int,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """`probe` from the home and the tag that `address` gives; and whether each key was found."""
    n = len(query_keys)
    geometry = Geometry.of(tags, keys, query_keys, n, bucket_size, max_probe)

    def locate_kernel(lanes: Lanes, *refs: Ref) -> None:
        tags_ref, keys_ref, query_keys_ref, slots_ref, found_ref = refs
        query, in_batch = lanes.index, lanes.index < n
        key = lanes.load(Chunks(query_keys_ref, 8), in_batch, query)
        home, tag = address(*key)
        slot = Windows(geometry, home, in_batch).find(lanes, tags_ref, keys_ref, tag, key)
        lanes.store(Chunks(slots_ref, 4), [slot], in_batch, query)
        lanes.store(Chunks(found_ref, 1), [(slot != ALL_ONES).astype(jnp.uint32)], in_batch, query)

    outputs = [ShapeDtypeStruct((n,), jnp.int32), ShapeDtypeStruct((n,), bool)]
    inputs = [tags, keys, query_keys]
    slots, found = launch(locate_kernel, inputs, outputs, lanes=n, interpret=interpret)
    return slots, found


@partial(jax.jit, static_argnames=_WINDOW)
def oldest(
    stamps: Array, homes: Array, *, bucket_size: int, max_probe: int, interpret: bool = False
) -> tuple[Array, Array]:
    """The first slot of each window with its lowest uint32 stamp, and that stamp.

    A home outside the table gives slot -1 and stamp 0xFFFFFFFF.
    """
    capacity, n = stamps.size, homes.size
    expect("stamps", stamps, jnp.uint32, (capacity,))
    expect("homes", homes, jnp.int32, (n,))
    geometry = Geometry(capacity, bucket_size, max_probe)

    def oldest_kernel(lanes: Lanes, *refs: Ref) -> None:
        stamps_ref, homes_ref, out_slots_ref, out_stamps_ref = refs
        query, in_batch = lanes.index, lanes.index < n
        (home,) = lanes.load(Chunks(homes_ref, 4), in_batch, query)
        slot, stamp = Windows(geometry, home, in_batch).oldest(lanes, stamps_ref)
        lanes.store(Chunks(out_slots_ref, 4), [slot], in_batch, query)
        lanes.store(Chunks(out_stamps_ref, 4), [stamp], in_batch, query)

    outputs = [ShapeDtypeStruct((n,), jnp.int32), ShapeDtypeStruct((n,), jnp.uint32)]
    slots, lowest = launch(oldest_kernel, [stamps, homes], outputs, lanes=n, interpret=interpret)
    return slots, lowest


@dataclasses.dataclass(frozen=True)
class Geometry:
    capacity: int
    bucket_size: int
    max_probe: int

    def __post_init__(self) -> None:
        if not 1 <= self.max_probe <= self.bucket_size:
            raise ValueError(f"max_probe must be in 1..{self.bucket_size}, not {self.max_probe}")
        # Otherwise a 16-byte load, or a window, could cross the end of the table.
        if self.bucket_size % 8 or self.capacity % self.bucket_size:
            raise ValueError(
                f"bucket_size must be a multiple of 8 that divides the {self.capacity} slots,"
                f" not {self.bucket_size}"
            )

    @classmethod
    def of(cls, tags: Array, keys: Array, query_keys: Array, n: int, *window: int) -> "Geometry":
        """Checks a table's tags and keys, and the `n` keys that are looked for in it."""
        expect("tags", tags, jnp.uint16, (tags.size,))
        expect("keys", keys, jnp.uint32, (tags.size, 2))
        expect("query_keys", query_keys, jnp.uint32, (n, 2))
        return cls(tags.size, *window)


class _Span(NamedTuple):
    """The slots that a turn examines: `base + i` for each bit i of `members`, `length` in all."""

    base: Array
    members: Array
    length: Array

    def load(self, lanes: Lanes, ref: Ref, itemsize: int) -> list[Array]:
        """The span's words. Only chunks that hold a member are read, which keeps them in bounds."""
        per_chunk = WIDEST_CHUNK // itemsize
        chunks = Chunks(ref, WIDEST_CHUNK)
        first = lax.div(self.base, np.uint32(per_chunk))
        words = []
        for i in range(_SPAN // per_chunk):
            wanted = (self.members & ((1 << per_chunk) - 1 << i * per_chunk)) != 0
            words += lanes.load(chunks, wanted, first + i)
        return words


class Windows:
    """Each lane's window. A walk is at `slot` with `left` slots to go, and has ended at none.

    Slots are unsigned and below 2^31, so no sum here overflows.
    """

    def __init__(self, geometry: Geometry, home: Array, wanted: Array) -> None:
        inside = wanted & (home < geometry.capacity)
        self._geometry, self._home = geometry, home
        self._length = inside.astype(jnp.uint32) * geometry.max_probe
        self._bucket_start = home - lax.rem(home, np.uint32(geometry.bucket_size))
        self._bucket_end = self._bucket_start + geometry.bucket_size

    def find(
        self, lanes: Lanes, tags_ref: Ref, keys_ref: Ref, tag: Array, key: Sequence[Array]
    ) -> Array:
        """The first slot with `tag` and `key` that comes before any empty slot; or all ones."""
        tag_twice = tag * 0x10001

        def search_span(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            # A turn ends at the first empty slot or matching tag, and checks that one key.
            slot, left, found = state
            span = self._span(slot, left)
            pairs = span.load(lanes, tags_ref, itemsize=2)
            occupied = _nonzero_halves(pairs)
            different = _nonzero_halves([pair ^ tag_twice for pair in pairs])
            stops = span.members & ((occupied & different) ^ ALL_ONES)
            stop = stops & (0 - stops)
            candidate = span.base + 31 - lax.clz(stop)
            tagged = (stop & occupied) != 0
            stored = lanes.load(Chunks(keys_ref, 8), tagged, candidate)
            hit = tagged & (stored[0] == key[0]) & (stored[1] == key[1])
            ended = hit | ((stop != 0) & ~tagged)
            step = jnp.where(tagged, candidate + 1 - slot, span.length)
            return *self._advance(slot, left, step, ended), jnp.where(hit, candidate, found)

        state = self._home, self._length, self._home | ALL_ONES
        return lax.while_loop(lambda state: lanes.any(state[1] != 0), search_span, state)[2]

    def oldest(
        self, lanes: Lanes, stamps_ref: Ref, passed: tuple[Array, Array] | None = None
    ) -> tuple[Array, Array]:
        """The first slot with the lowest stamp, and that stamp.

        `passed` is the slot and stamp of an earlier answer, or all ones and 0. The result is then
        the next slot in that order.
        """
        floor = skipped = self._home & 0
        if passed is not None:
            last, floor = passed
            wrapped = jnp.where(last < self._home, last + self._geometry.bucket_size, last)
            skipped = jnp.where(last == ALL_ONES, skipped, wrapped + 1 - self._home)

        def search_span(state: tuple[Array, ...]) -> tuple[Array, ...]:
            slot, left, best_slot, best = state
            span, walked = self._span(slot, left), self._length - left
            # Among the slots that were passed over, a stamp must be above the floor to count.
            fresh = slot - span.base + jnp.maximum(skipped, walked) - walked
            for i, stamp in enumerate(span.load(lanes, stamps_ref, itemsize=4)):
                older = ((span.members & (1 << i)) != 0) & (stamp < best)
                if passed is not None:
                    older &= stamp >= floor + (fresh > i).astype(jnp.uint32)
                best_slot = jnp.where(older, span.base + i, best_slot)
                best = jnp.where(older, stamp, best)
            return *self._advance(slot, left, span.length, ended=best == floor), best_slot, best

        first = jnp.where(self._length != 0, self._home, ALL_ONES)
        state: tuple[Array, ...] = self._home, self._length, first, self._home | ALL_ONES
        *_, slot, stamp = lax.while_loop(lambda state: lanes.any(state[1] != 0), search_span, state)
        return slot, stamp

    def _span(self, slot: Array, left: Array) -> _Span:
        offset = slot & (_SPAN - 1)
        length = jnp.minimum(jnp.minimum(_SPAN - offset, self._bucket_end - slot), left)
        return _Span(slot - offset, ((1 << length) - 1) << offset, length)

    def _advance(self, slot: Array, left: Array, step: Array, ended: Array) -> tuple[Array, Array]:
        slot = slot + step
        slot = jnp.where(slot == self._bucket_end, self._bucket_start, slot)
        return slot, jnp.where(ended, np.uint32(0), left - step)


def _nonzero_halves(words: list[Array]) -> Array:
    """A mask whose bit i says that the i-th 16-bit half of eight `words` is not zero.

    The bits above the sixteenth mean nothing.
    """
    # Adding 0x7FFF to a half's low 15 bits carries into its top bit unless they are all zero.
    flags = [(((word & _LOW_BITS) + _LOW_BITS) | word) & _TOP_BITS for word in words]
    merged = reduce(operator.or_, (flag >> 15 - 2 * i for i, flag in enumerate(flags)))
    return merged | (merged >> 15)
