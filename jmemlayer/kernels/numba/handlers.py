"""The native code of the CPU kernels. `__init__.py` checks and orders their operands.

They wait on memory, not arithmetic, so each loop prefetches for the entries ahead of it.
Each handles the entries from `start` to `stop`, perhaps beside other threads.
Every slot and home is checked against the size of the buffer that it indexes.
"""

from typing import Any

import numpy as np

from jmemlayer.jax_internals.ffi_layout import ARGUMENT, RESULT
from jmemlayer.kernels.numba.ffi import data, dimension, setting
from jmemlayer.kernels.numba.intrinsics import (
    CACHE_LINE,
    TAG_LANES,
    address_of,
    copy_bytes,
    fence,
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
from jmemlayer.kernels.xla import EMPTY_TAG, NO_STAMP

_AHEAD = 32  # Entries between a prefetch and its use.
_AHEAD_BYTES = 8192  # The same for wide rows, which would otherwise flush the first-level cache.
_UNCACHED_BYTES = 2**25  # A larger column gains nothing from having its new rows in the cache.
_STAMP_LANES = 32
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
# Their tags are scanned, and then their keys, which have arrived, confirmed.
_PROBES_PER_BLOCK = 256


@inlined
def _entry(array: int, index: int) -> Any:
    return np.int64(load(np.int32, array, index))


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

    for query in range(start, min(start + _AHEAD, stop)):
        prefetch_bytes(tags + 2 * _entry(homes, query), 2 * TAG_LANES)
    for first in range(start, stop, _PROBES_PER_BLOCK):
        last = min(first + _PROBES_PER_BLOCK, stop)
        for query in range(first, last):
            window = tags + 2 * _entry(homes, min(query + _AHEAD, stop - 1))
            prefetch(window)
            prefetch(window + CACHE_LINE)
            if distance >= TAG_LANES:  # One long scan means a full table, and so more of them.
                for line in range(2, 5):
                    prefetch(window + line * CACHE_LINE)
            home, tag, slot = _entry(homes, query), _entry(query_tags, query), -1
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
            slot, key, searched = _entry(slots, query), load(np.int64, query_keys, query), -1
            while slot >= 0 and load(np.int64, keys, slot) != key:
                home, tag = _entry(homes, query), _entry(query_tags, query)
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
        store(found, query, np.uint8(_entry(slots, query) >= 0))


def locate(frame: int, start: int, stop: int) -> None:
    _locate(frame, start, stop)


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
        if query + _AHEAD < stop and _entry(homes, query + _AHEAD) >= 0:
            # The last scan's length is the best guess at the next one's.
            prefetch_bytes(stamps + 4 * _entry(homes, query + _AHEAD), 4 * distance)
        home, slot, lowest = _entry(homes, query), -1, np.uint32(NO_STAMP)
        if 0 <= home < size:
            slot, lowest, distance = _oldest(frame, stamps, home)
        store(slots, query, np.int32(slot))
        store(lowests, query, np.uint32(lowest))


def claim(frame: int, _start: int, _stop: int) -> None:
    stamps, size = data(frame, RESULT, 0), dimension(frame, ARGUMENT, 1, 0)
    homes, limits = data(frame, ARGUMENT, 2), data(frame, ARGUMENT, 3)
    slots, replaced = data(frame, RESULT, 1), data(frame, RESULT, 2)
    distance = _STAMP_LANES
    for query in range(dimension(frame, ARGUMENT, 2, 0) - 1, -1, -1):
        if query >= _AHEAD and _entry(homes, query - _AHEAD) >= 0:
            prefetch_bytes(stamps + 4 * _entry(homes, query - _AHEAD), 4 * distance)
        home, slot, lowest = _entry(homes, query), -1, np.uint32(NO_STAMP)
        if 0 <= home < size:
            slot, lowest, distance = _oldest(frame, stamps, home)
        taken = lowest < load(np.uint32, limits, query)
        if taken:
            store(stamps, slot, np.uint32(NO_STAMP))
        store(slots, query, np.int32(slot if taken else -1))
        store(replaced, query, np.uint32(lowest if taken else 0))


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
    stored, values = data(frame, RESULT, 0), data(frame, ARGUMENT, 3)
    size, width = dimension(frame, ARGUMENT, 1, 0), setting(frame, 0)
    if size * width < _UNCACHED_BYTES or (stored | width) % CACHE_LINE:
        _move(frame, start, stop, stored, values, True)
        return
    slots = data(frame, ARGUMENT, 2)
    for entry in range(start, stop):
        slot = _entry(slots, entry)
        if 0 <= slot < size:
            for offset in range(0, width, CACHE_LINE):
                stream_line(stored + slot * width + offset, values + entry * width + offset)
    fence()


@inlined
def _dequantize(frame: int, start: int, stop: int, first: int, slots: int, rows: int) -> None:
    """The codes are argument `first`, and the scales the next."""
    codes, scales = data(frame, ARGUMENT, first), data(frame, ARGUMENT, first + 1)
    size, dim = dimension(frame, ARGUMENT, first, 0), dimension(frame, ARGUMENT, first, 1)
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


def gather_dequantized(frame: int, start: int, stop: int) -> None:
    _dequantize(frame, start, stop, 1, data(frame, ARGUMENT, 3), data(frame, RESULT, 0))


def locate_dequantized(frame: int, start: int, stop: int) -> None:
    _locate(frame, start, stop)
    _dequantize(frame, start, stop, 4, data(frame, RESULT, 0), data(frame, RESULT, 4))


@inlined
def _argmax_by_key(frame: int, key_type: Any) -> None:
    keys, ranks = data(frame, ARGUMENT, 1), data(frame, ARGUMENT, 2)
    results, cells = data(frame, RESULT, 0), data(frame, RESULT, 1)
    count, bits = dimension(frame, ARGUMENT, 2, 0), setting(frame, 0)
    # No result depends on the hash. Seeded by an address, no choice of keys can make it slow.
    multiplier = np.uint64(cells | 1) * _GOLDEN_RATIO
    for entry in range(count):
        mixed = np.uint64(load(key_type, keys, entry)) * multiplier
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO
        store(results, entry, np.int32(mixed >> np.uint64(64 - bits)))

    # A cell holds 1 more than the position of its key's best entry so far.
    zero_bytes(cells, 4 << bits)
    for entry in range(count):
        prefetch(cells + 4 * _entry(results, min(entry + _AHEAD, count - 1)))
        key, rank, cell = load(key_type, keys, entry), _entry(ranks, entry), _entry(results, entry)
        while rank >= 0:
            best = _entry(cells, cell) - 1
            best += (entry + 1) & (best >> 63)  # An empty cell is its own, with no branch.
            if load(key_type, keys, best) == key:
                store(cells, cell, np.int32(1 + (entry if rank > _entry(ranks, best) else best)))
                break
            cell = (cell + 1) & ((1 << bits) - 1)
        store(results, entry, np.int32(cell))
    for entry in range(count):
        best = _entry(cells, _entry(results, entry)) - 1
        store(results, entry, np.int32(best | _entry(ranks, entry) >> 63))


def argmax_by_key(frame: int, _start: int, _stop: int) -> None:
    if dimension(frame, ARGUMENT, 1, 1) == 2:
        _argmax_by_key(frame, np.uint64)
    else:
        _argmax_by_key(frame, np.uint32)


BODIES = (
    probe,
    locate,
    oldest,
    claim,
    gather,
    scatter,
    gather_dequantized,
    locate_dequantized,
    argmax_by_key,
)
