"""The native code that finds IDs and moves rows. `__init__.py` checks and orders their operands.

They wait on memory, not arithmetic, so each loop prefetches for the entries ahead of it.
Each handles the entries from `start` to `stop`, perhaps beside other threads.
Every slot and home is checked against the size of the buffer that it indexes.
"""

from typing import Any

import numpy as np

from jmemlayer.jax_internals.ffi_layout import ARGUMENT, RESULT
from jmemlayer.kernels.numba.frames import data, dimension, setting
from jmemlayer.kernels.numba.intrinsics import (
    address_of,
    copy_bytes,
    fence,
    index_at,
    inlined,
    load,
    lowest_bit,
    prefetch,
    prefetch_bytes,
    remainder,
    store,
    stream_line,
    tags_equal,
    zero_bytes,
)
from jmemlayer.kernels.numba.sizes import CACHE_LINE, TAG_LANES
from jmemlayer.kernels.xla import EMPTY_TAG

AHEAD = 32  # Entries between a prefetch and its use.
_AHEAD_BYTES = 8192  # The same for wide rows, which would otherwise flush the first-level cache.
_UNCACHED_BYTES = 2**25  # Rows go into a larger column without passing through the cache.
# A block's tags are scanned first, which gives its keys time to arrive from memory.
_PROBES_PER_BLOCK = 256


@inlined
def _stops(tags: int, slot: int, tag: int) -> tuple[Any, Any]:
    """Among the tags from `slot`: a bit for each that is `tag`, and one for each that is empty."""
    address = tags + 2 * slot
    return tags_equal(address, np.uint16(tag)), tags_equal(address, np.uint16(EMPTY_TAG))


@inlined
def _next_tag(table: Any, home: int, distance: int, tag: int) -> tuple[int, int]:
    """The first slot at `distance` or more from `home` with `tag`, or -1; and its distance."""
    tags, size, bucket_size, max_probe = table
    offset = remainder(home, bucket_size)
    while distance < max_probe:
        position = offset + distance
        position -= bucket_size if position >= bucket_size else 0
        slot = home - offset + position
        lanes = min(TAG_LANES, bucket_size - position, max_probe - distance)
        start = min(slot, size - TAG_LANES)  # The load stays inside the buffer.
        matches, empties = _stops(tags, start, tag)
        lane = lowest_bit((matches | empties) >> (slot - start))
        if lane < lanes:
            return slot + lane if matches >> (slot - start + lane) & 1 else -1, distance + lane
        distance += lanes
    return -1, distance


@inlined
def _probe(frame: int, start: int, stop: int, query_tags: int, homes: int) -> None:
    tags, keys = data(frame, ARGUMENT, 1), data(frame, ARGUMENT, 2)
    query_keys, slots = data(frame, ARGUMENT, 3), data(frame, RESULT, 0)
    size, bucket_size, max_probe = (
        dimension(frame, ARGUMENT, 2, 0),
        setting(frame, 0),
        setting(frame, 1),
    )
    table = tags, dimension(frame, ARGUMENT, 1, 0), bucket_size, max_probe
    first_lanes, distance = min(TAG_LANES, max_probe), 0

    for query in range(start, min(start + AHEAD, stop)):
        prefetch_bytes(tags + 2 * index_at(homes, query), 2 * TAG_LANES)
    for first in range(start, stop, _PROBES_PER_BLOCK):
        last = min(first + _PROBES_PER_BLOCK, stop)
        for query in range(first, last):
            window = tags + 2 * index_at(homes, min(query + AHEAD, stop - 1))
            prefetch(window)
            prefetch(window + CACHE_LINE)
            if distance >= TAG_LANES:  # One long scan means a full table, and so more of them.
                for line in range(2, 5):
                    prefetch(window + line * CACHE_LINE)
            home, tag, slot = index_at(homes, query), index_at(query_tags, query), -1
            if 0 <= home < size:
                # Most scans end in their first load, which need not wait for the division.
                matches, empties = _stops(tags, home, tag) if home <= size - TAG_LANES else (0, 0)
                distance = lowest_bit(matches | empties)
                if distance < min(first_lanes, bucket_size - remainder(home, bucket_size)):
                    slot = (home + distance) | ((matches >> distance & 1) - 1)
                else:
                    slot, distance = _next_tag(table, home, 0, tag)
                prefetch(keys + 8 * slot)
            store(slots, query, np.int32(slot))
        for query in range(first, last):
            slot, key, searched = index_at(slots, query), load(np.int64, query_keys, query), -1
            while slot >= 0 and load(np.int64, keys, slot) != key:
                home, tag = index_at(homes, query), index_at(query_tags, query)
                slot, searched = _next_tag(table, home, searched + 1, tag)
                store(slots, query, np.int32(slot))


def probe(frame: int, start: int, stop: int) -> None:
    _probe(frame, start, stop, data(frame, ARGUMENT, 4), data(frame, ARGUMENT, 5))


@inlined
def _locate(frame: int, start: int, stop: int) -> None:
    query_keys, bucket_size = data(frame, ARGUMENT, 3), setting(frame, 0)
    slots, found = data(frame, RESULT, 0), data(frame, RESULT, 1)
    homes, query_tags = data(frame, RESULT, 2), data(frame, RESULT, 3)
    num_buckets = dimension(frame, ARGUMENT, 2, 0) // bucket_size
    for query in range(start, stop):
        key = load(np.int64, query_keys, query)
        home, tag = address_of(np.uint32(key), np.uint32(key >> 32), num_buckets, bucket_size)
        store(homes, query, home)
        store(query_tags, query, tag)
    _probe(frame, start, stop, query_tags, homes)
    for query in range(start, stop):
        store(found, query, np.uint8(index_at(slots, query) >= 0))


def locate(frame: int, start: int, stop: int) -> None:
    _locate(frame, start, stop)


@inlined
def rows_ahead(width: int) -> int:
    return max(2, min(AHEAD, _AHEAD_BYTES // width))


@inlined
def prefetch_row(column: int, slot: int, width: int) -> None:
    if width <= 8:
        prefetch(column + slot * width)
    elif slot >= 0:
        prefetch_bytes(column + slot * width, min(width, _AHEAD_BYTES))


@inlined
def _move_rows(column: Any, batch: Any, width: int, into_column: bool) -> None:
    (stored, size), (values, slots, start, stop) = column, batch
    ahead = rows_ahead(width)
    for entry in range(start, min(start + ahead, stop)):
        prefetch_row(stored, index_at(slots, entry), width)
    for entry in range(start, stop):
        if entry + ahead < stop:
            prefetch_row(stored, index_at(slots, entry + ahead), width)
        slot, value = index_at(slots, entry), values + entry * width
        if not 0 <= slot < size:
            if not into_column:
                zero_bytes(value, width)
        elif into_column:
            copy_bytes(stored + slot * width, value, width)
        else:
            copy_bytes(value, stored + slot * width, width)


@inlined
def _move(frame: int, start: int, stop: int, stored: int, values: int, into_column: bool) -> None:
    column = stored, dimension(frame, ARGUMENT, 1, 0)
    batch = values, data(frame, ARGUMENT, 2), start, stop
    width = setting(frame, 0)
    # A constant width turns memcpy into one instruction, for flags, tags, stamps and keys.
    if width == 1:
        _move_rows(column, batch, 1, into_column)
    elif width == 2:
        _move_rows(column, batch, 2, into_column)
    elif width == 4:
        _move_rows(column, batch, 4, into_column)
    elif width == 8:
        _move_rows(column, batch, 8, into_column)
    else:
        _move_rows(column, batch, width, into_column)


def gather(frame: int, start: int, stop: int) -> None:
    _move(frame, start, stop, data(frame, ARGUMENT, 1), data(frame, RESULT, 0), False)


def scatter(frame: int, start: int, stop: int) -> None:
    stored, values = data(frame, RESULT, 0), data(frame, ARGUMENT, 3)
    size, width = dimension(frame, ARGUMENT, 1, 0), setting(frame, 0)
    if size * width < _UNCACHED_BYTES or (stored | width) % CACHE_LINE:
        _move(frame, start, stop, stored, values, True)
        return
    slots = data(frame, ARGUMENT, 2)
    for entry in range(start, stop):
        slot = index_at(slots, entry)
        if 0 <= slot < size:
            for offset in range(0, width, CACHE_LINE):
                stream_line(stored + slot * width + offset, values + entry * width + offset)
    fence()


@inlined
def _dequantize(frame: int, start: int, stop: int, first: int, slots: int, rows: int) -> None:
    """The codes are argument `first`, and the scales the next."""
    codes, scales = data(frame, ARGUMENT, first), data(frame, ARGUMENT, first + 1)
    size, dim = dimension(frame, ARGUMENT, first, 0), dimension(frame, ARGUMENT, first, 1)
    ahead = rows_ahead(dim)
    for entry in range(start - ahead, stop):
        if entry + ahead < stop:
            prefetch_row(codes, index_at(slots, entry + ahead), dim)
            prefetch_row(scales, index_at(slots, entry + ahead), 4)
        if entry < start:
            continue
        slot, row = index_at(slots, entry), rows + 4 * dim * entry
        if 0 <= slot < size:
            scale, source = load(np.float32, scales, slot), codes + slot * dim
            for lane in range(dim):
                store(row, lane, np.float32(load(np.int8, source, lane)) * scale)
        else:
            zero_bytes(row, 4 * dim)


def gather_dequantized(frame: int, start: int, stop: int) -> None:
    _dequantize(frame, start, stop, 1, data(frame, ARGUMENT, 3), data(frame, RESULT, 0))


def locate_dequantized(frame: int, start: int, stop: int) -> None:
    _locate(frame, start, stop)
    _dequantize(frame, start, stop, 4, data(frame, RESULT, 0), data(frame, RESULT, 4))
