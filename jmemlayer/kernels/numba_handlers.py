"""The native code of the CPU kernels. `numba.py` checks and orders their operands.

They wait on memory, not arithmetic, so each loop prefetches for the entries ahead of it.
Each handles the entries from `start` to `stop`, perhaps beside other threads.
Every slot and home is checked against the size of the buffer that it indexes.
"""

from typing import Any

import numpy as np

from jmemlayer.kernels.numba_ffi import ARGUMENT, RESULT, data, dimension, setting
from jmemlayer.kernels.numba_intrinsics import (
    CACHE_LINE,
    TAG_LANES,
    address_of,
    copy_bytes,
    inlined,
    load,
    lowest_bit,
    prefetch,
    prefetch_bytes,
    remainder,
    store,
    tags_equal,
    zero_bytes,
)
from jmemlayer.kernels.xla import EMPTY_TAG, NO_STAMP

_AHEAD = 32  # Entries between a prefetch and its use.
_AHEAD_BYTES = 8192  # The same for wide rows, which would otherwise flush the first-level cache.
_STAMP_LANES = 32


@inlined
def _entry(array: int, index: int) -> Any:
    return np.int64(load(np.int32, array, index))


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
        matches = tags_equal(tags + 2 * start, np.uint16(tag)) >> (slot - start)
        empties = tags_equal(tags + 2 * start, np.uint16(EMPTY_TAG)) >> (slot - start)
        lane = lowest_bit(matches | empties)
        if lane < lanes:
            return slot + lane if matches >> lane & 1 else -1, distance + lane
        distance += lanes
    return -1, distance


@inlined
def _probe(frame: int, start: int, stop: int, query_tags: int, homes: int) -> None:
    tags, keys = data(frame, ARGUMENT, 1), data(frame, ARGUMENT, 2)
    query_keys, slots = data(frame, ARGUMENT, 3), data(frame, RESULT, 0)
    size = dimension(frame, ARGUMENT, 2, 0)
    table = tags, dimension(frame, ARGUMENT, 1, 0), setting(frame, 0), setting(frame, 1)

    # Three stages, `_AHEAD` entries apart: fetch the tags, scan them, confirm the key.
    distance = 0
    for step in range(start - _AHEAD, stop + _AHEAD):
        if step + _AHEAD < stop:
            window = tags + 2 * _entry(homes, step + _AHEAD)
            prefetch(window)
            prefetch(window + CACHE_LINE)
            if distance >= TAG_LANES:  # One long scan means a full table, and so more of them.
                prefetch_bytes(window + 2 * CACHE_LINE, 2 * CACHE_LINE)
        if start <= step < stop:
            home, slot = _entry(homes, step), -1
            if 0 <= home < size:
                slot, distance = _next_tag(table, home, 0, _entry(query_tags, step))
                prefetch(keys + 8 * slot)
            store(slots, step, np.int32(slot))
        query = step - _AHEAD
        if query >= start:
            slot, key, searched = _entry(slots, query), load(np.int64, query_keys, query), -1
            while slot >= 0 and load(np.int64, keys, slot) != key:
                home, tag = _entry(homes, query), _entry(query_tags, query)
                slot, searched = _next_tag(table, home, searched + 1, tag)
                store(slots, query, np.int32(slot))


def probe(frame: int, start: int, stop: int) -> None:
    _probe(frame, start, stop, data(frame, ARGUMENT, 4), data(frame, ARGUMENT, 5))


def locate(frame: int, start: int, stop: int) -> None:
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
        store(found, query, np.uint8(_entry(slots, query) >= 0))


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


def oldest(frame: int, start: int, stop: int) -> None:
    stamps, size = data(frame, ARGUMENT, 1), dimension(frame, ARGUMENT, 1, 0)
    homes, slots, lowests = data(frame, ARGUMENT, 2), data(frame, RESULT, 0), data(frame, RESULT, 1)
    bucket_size, max_probe = setting(frame, 0), setting(frame, 1)

    distance = _STAMP_LANES
    for query in range(start, stop):
        if query + _AHEAD < stop and _entry(homes, query + _AHEAD) >= 0:
            # The last scan's length is the best guess at the next one's.
            prefetch_bytes(stamps + 4 * _entry(homes, query + _AHEAD), 4 * distance)
        home, slot, lowest = _entry(homes, query), -1, np.uint32(NO_STAMP)
        if 0 <= home < size:
            offset, slot, distance = remainder(home, bucket_size), home, 0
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
        store(slots, query, np.int32(slot))
        store(lowests, query, np.uint32(lowest))


@inlined
def _rows_ahead(width: int) -> int:
    return max(2, min(_AHEAD, _AHEAD_BYTES // width))


@inlined
def _prefetch_row(column: int, slot: int, width: int) -> None:
    if width <= 8:
        prefetch(column + slot * width)
    elif slot >= 0:
        prefetch_bytes(column + slot * width, min(width, _AHEAD_BYTES))


@inlined
def _move_rows(column: Any, batch: Any, width: int, into_column: bool) -> None:
    (stored, size), (values, slots, start, stop) = column, batch
    ahead = _rows_ahead(width)
    for entry in range(start, min(start + ahead, stop)):
        _prefetch_row(stored, _entry(slots, entry), width)
    for entry in range(start, stop):
        if entry + ahead < stop:
            _prefetch_row(stored, _entry(slots, entry + ahead), width)
        slot, value = _entry(slots, entry), values + entry * width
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
    # A constant width turns the call to memcpy into one instruction: tags, stamps and keys.
    if width == 2:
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
    _move(frame, start, stop, data(frame, RESULT, 0), data(frame, ARGUMENT, 3), True)


def gather_dequantized(frame: int, start: int, stop: int) -> None:
    codes, scales = data(frame, ARGUMENT, 1), data(frame, ARGUMENT, 2)
    slots, rows = data(frame, ARGUMENT, 3), data(frame, RESULT, 0)
    size, dim = dimension(frame, ARGUMENT, 1, 0), dimension(frame, ARGUMENT, 1, 1)
    ahead = _rows_ahead(dim)
    for entry in range(start - ahead, stop):
        if entry + ahead < stop:
            _prefetch_row(codes, _entry(slots, entry + ahead), dim)
            _prefetch_row(scales, _entry(slots, entry + ahead), 4)
        if entry < start:
            continue
        slot, row = _entry(slots, entry), rows + 4 * dim * entry
        if 0 <= slot < size:
            scale, source = load(np.float32, scales, slot), codes + slot * dim
            for lane in range(dim):
                store(row, lane, np.float32(load(np.int8, source, lane)) * scale)
        else:
            zero_bytes(row, 4 * dim)


BODIES = (probe, locate, oldest, gather, scatter, gather_dequantized)
