"""The native code that gives IDs their slots. What `handlers.py` says of its own holds here too."""

from typing import Any

import numpy as np

from jmemlayer.jax_internals.ffi_layout import ARGUMENT, RESULT
from jmemlayer.kernels.numba.frames import data, dimension, setting
from jmemlayer.kernels.numba.handlers import AHEAD
from jmemlayer.kernels.numba.intrinsics import (
    address_of,
    index_at,
    inlined,
    load,
    prefetch,
    prefetch_bytes,
    remainder,
    store,
    zero_bytes,
)
from jmemlayer.kernels.xla import NO_STAMP

_STAMP_LANES = 32
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

# The arguments and the results of `assign`. The last four results are scratch arrays.
_QUERY_KEYS, _RANKS, _NEW_STAMPS, _LIMITS, _FOUND = range(4, 9)
_TAGS, _KEYS, _STAMPS, _LEADERS, _SLOTS, _PREVIOUS, _INSERTED, _EVICTED = range(8)
_CELLS, _BEST, _PRESENT, _ABSENT = range(8, 12)


@inlined
def _lowest_stamp(stamps: int, first: int, count: int) -> Any:
    lowest = np.uint32(NO_STAMP)
    if count == _STAMP_LANES:  # A constant count compiles to straight vector code.
        for lane in range(_STAMP_LANES):
            lowest = min(lowest, load(np.uint32, stamps, first + lane))
    else:
        for lane in range(count):
            lowest = min(lowest, load(np.uint32, stamps, first + lane))
    return lowest


@inlined
def _oldest(frame: int, stamps: int, home: int) -> tuple[int, Any, int]:
    """The first slot of a window with its lowest stamp, that stamp, and how far the scan went."""
    bucket_size, max_probe = setting(frame, 0), setting(frame, 1)
    offset, slot, distance, lowest = remainder(home, bucket_size), home, 0, np.uint32(NO_STAMP)
    while distance < max_probe and lowest > 0:
        position = offset + distance
        position -= bucket_size if position >= bucket_size else 0
        lanes = min(_STAMP_LANES, bucket_size - position, max_probe - distance)
        seen = _lowest_stamp(stamps, home - offset + position, lanes)
        if seen < lowest:
            slot, lowest = home - offset + position, seen
        distance += lanes
    while load(np.uint32, stamps, slot) != lowest:
        slot += 1
    return slot, lowest, distance


def oldest(frame: int, start: int, stop: int) -> None:
    stamps, size = data(frame, ARGUMENT, 1), dimension(frame, ARGUMENT, 1, 0)
    homes, slots, lowests = data(frame, ARGUMENT, 2), data(frame, RESULT, 0), data(frame, RESULT, 1)
    distance = _STAMP_LANES
    for query in range(start, stop):
        if query + AHEAD < stop and index_at(homes, query + AHEAD) >= 0:
            # The last scan's length is the best guess at the next one's.
            prefetch_bytes(stamps + 4 * index_at(homes, query + AHEAD), 4 * distance)
        home, slot, lowest = index_at(homes, query), -1, np.uint32(NO_STAMP)
        if 0 <= home < size:
            slot, lowest, distance = _oldest(frame, stamps, home)
        store(slots, query, np.int32(slot))
        store(lowests, query, np.uint32(lowest))


@inlined
def _find_leaders(keys: int, ranks: int, count: int, leaders: int, cells: int, bits: int) -> None:
    """`xla.argmax_by_key` on 64-bit keys, with a hash table of `2**bits` int32 `cells`."""
    # No result depends on the hash. Seeded by an address, no choice of keys can make it slow.
    multiplier = np.uint64(cells | 1) * _GOLDEN_RATIO
    for entry in range(count):
        mixed = load(np.uint64, keys, entry) * multiplier
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO
        store(leaders, entry, np.int32(mixed >> np.uint64(64 - bits)))

    # A cell holds 1 more than the position of its key's best entry so far.
    zero_bytes(cells, 4 << bits)
    for entry in range(count):
        prefetch(cells + 4 * index_at(leaders, min(entry + AHEAD, count - 1)))
        key, rank = load(np.uint64, keys, entry), index_at(ranks, entry)
        cell = index_at(leaders, entry)
        while rank >= 0:
            best = index_at(cells, cell) - 1
            best += (entry + 1) & (best >> 63)  # An empty cell is its own, with no branch.
            if load(np.uint64, keys, best) == key:
                store(cells, cell, np.int32(1 + (entry if rank > index_at(ranks, best) else best)))
                break
            cell = (cell + 1) & ((1 << bits) - 1)
        store(leaders, entry, np.int32(cell))
    for entry in range(count):
        best = index_at(cells, index_at(leaders, entry)) - 1
        store(leaders, entry, np.int32(best | index_at(ranks, entry) >> 63))


def argmax_by_key(frame: int, _start: int, _stop: int) -> None:
    keys, ranks = data(frame, ARGUMENT, 1), data(frame, ARGUMENT, 2)
    leaders, cells = data(frame, RESULT, 0), data(frame, RESULT, 1)
    _find_leaders(keys, ranks, dimension(frame, ARGUMENT, 2, 0), leaders, cells, setting(frame, 0))


@inlined
def _list_leaders(frame: int, count: int, size: int) -> tuple[int, int]:
    """Lists the leaders that have a slot and those that may claim one, and counts both.

    It also gives each leader the highest stamp and limit of its ID, as a pair in `_BEST`.
    """
    leaders, found = data(frame, RESULT, _LEADERS), data(frame, ARGUMENT, _FOUND)
    stamps, limits = data(frame, ARGUMENT, _NEW_STAMPS), data(frame, ARGUMENT, _LIMITS)
    ranks, best = data(frame, ARGUMENT, _RANKS), data(frame, RESULT, _BEST)
    present, absent = data(frame, RESULT, _PRESENT), data(frame, RESULT, _ABSENT)
    num_present = num_absent = 0
    zero_bytes(best, 8 * count)
    for entry in range(count):
        leader = index_at(leaders, entry)
        if leader >= 0:
            pair = best + 8 * leader
            store(pair, 0, max(load(np.uint32, pair, 0), load(np.uint32, stamps, entry)))
            store(pair, 1, max(load(np.uint32, pair, 1), load(np.uint32, limits, entry)))
            has_slot = np.uint64(index_at(found, entry)) < np.uint64(size)
            store(present, num_present, np.int32(entry))
            store(absent, num_absent, np.int32(entry))
            num_present += (leader == entry) & has_slot
            num_absent += (leader == entry) & ~has_slot & (index_at(ranks, entry) >= count)
    return num_present, num_absent


@inlined
def _claim(frame: int, num_absent: int, size: int) -> None:
    """New IDs take the oldest slots of their windows, in turn from the end of the batch."""
    tags, keys, stamps = (
        data(frame, RESULT, _TAGS),
        data(frame, RESULT, _KEYS),
        data(frame, RESULT, _STAMPS),
    )
    query_keys, absent = data(frame, ARGUMENT, _QUERY_KEYS), data(frame, RESULT, _ABSENT)
    addresses = data(frame, RESULT, _CELLS)  # The hash table is no longer needed.
    for turn in range(num_absent):
        key = load(np.int64, query_keys, index_at(absent, turn))
        home, tag = address_of(
            np.uint32(key), np.uint32(key >> 32), setting(frame, 2), setting(frame, 0)
        )
        store(addresses, 2 * turn, np.int32(remainder(home, size)))
        store(addresses, 2 * turn + 1, tag)
    distance = _STAMP_LANES
    for turn in range(num_absent - 1, -1, -1):
        coming = index_at(addresses, 2 * max(turn - AHEAD // 2, 0))
        prefetch_bytes(stamps + 4 * coming, 4 * distance)
        prefetch(keys + 8 * coming)
        entry = index_at(absent, turn)
        slot, lowest, distance = _oldest(frame, stamps, index_at(addresses, 2 * turn))
        if lowest < load(np.uint32, data(frame, RESULT, _BEST), 2 * entry + 1):
            if lowest:
                store(data(frame, RESULT, _EVICTED), entry, load(np.int64, keys, slot))
            store(tags, slot, np.uint16(index_at(addresses, 2 * turn + 1)))
            store(keys, slot, load(np.int64, query_keys, entry))
            store(stamps, slot, np.uint32(NO_STAMP))
            store(data(frame, RESULT, _SLOTS), entry, np.int32(slot))
            store(data(frame, RESULT, _PREVIOUS), entry, np.uint32(lowest))
            store(data(frame, RESULT, _INSERTED), entry, np.uint8(1))


def assign(frame: int, _start: int, _stop: int) -> None:
    count, size = dimension(frame, ARGUMENT, _RANKS, 0), dimension(frame, RESULT, _STAMPS, 0)
    stamps, found = data(frame, RESULT, _STAMPS), data(frame, ARGUMENT, _FOUND)
    slots, previous = data(frame, RESULT, _SLOTS), data(frame, RESULT, _PREVIOUS)
    present, absent = data(frame, RESULT, _PRESENT), data(frame, RESULT, _ABSENT)
    best = data(frame, RESULT, _BEST)
    keys, ranks = data(frame, ARGUMENT, _QUERY_KEYS), data(frame, ARGUMENT, _RANKS)
    leaders, cells = data(frame, RESULT, _LEADERS), data(frame, RESULT, _CELLS)
    _find_leaders(keys, ranks, count, leaders, cells, setting(frame, 3))
    num_present, num_absent = _list_leaders(frame, count, size)
    for entry in range(count):
        store(slots, entry, np.int32(-1))
    zero_bytes(previous, 4 * count)
    zero_bytes(data(frame, RESULT, _INSERTED), count)
    zero_bytes(data(frame, RESULT, _EVICTED), 8 * count)

    # The batch's own slots are pinned, so that its new IDs cannot take them.
    for turn in range(num_present):
        prefetch(
            stamps + 4 * index_at(found, index_at(present, min(turn + AHEAD, num_present - 1)))
        )
        entry = index_at(present, turn)
        slot = index_at(found, entry)
        store(slots, entry, np.int32(slot))
        store(previous, entry, load(np.uint32, stamps, slot))
        store(stamps, slot, np.uint32(NO_STAMP))
    _claim(frame, num_absent, size)
    for turn in range(num_present):
        entry = index_at(present, turn)
        stamp = max(load(np.uint32, previous, entry), load(np.uint32, best, 2 * entry))
        store(stamps, index_at(slots, entry), stamp)
    for turn in range(num_absent):
        entry = index_at(absent, turn)
        if index_at(slots, entry) >= 0:
            store(stamps, index_at(slots, entry), load(np.uint32, best, 2 * entry))
