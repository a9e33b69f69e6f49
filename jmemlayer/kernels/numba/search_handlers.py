"""The native code of the search. `__init__.py` checks and orders its operands.

Each thread that joins takes chunks of slots in rising order, and keeps its own heaps. The last to
leave merges them. A cheap upper bound on each score sifts the rows, and only those that may enter a
heap are scored, always by the same code. A few queries *scan* the rows where they lie, at the pace
of memory. Many *screen* them: rows are packed as int16, which multiplies twice as fast as float32.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jmemlayer.jax_internals.ffi_layout import ARGUMENT, RESULT
from jmemlayer.kernels.numba import heaps
from jmemlayer.kernels.numba.frames import data, dimension, setting
from jmemlayer.kernels.numba.intrinsics import (
    atomic_add,
    copy_bytes,
    inlined,
    load,
    lowest_bit,
    store,
)
from jmemlayer.kernels.numba.sizes import CHUNK, COPIED_ROWS, LANES, TILE_QUERIES, TILE_ROWS
from jmemlayer.kernels.numba.vectors import (
    RUN,
    inner_product,
    pack_rows,
    sift_group,
    sift_tile,
)

# The arguments, the results and scratch arrays, the settings, and the counters.
_ROWS, _SCALES, _ALLOWED, _START, _QUERIES, _, _SIFTING_QUERIES, _QUERY_UNITS = range(1, 9)
_SCORES, _SLOTS, _COUNTERS, _HEAPS, _BARS, _COPIED = range(6)
_ANY, _LISTED_SLOTS, _LISTED_ROWS, _PACKED, _UNITS = range(6, 11)
_ENTRIES, _WIDTH, _MARGIN = range(3)
_TAKEN, _JOINED, _LEFT = range(3)

_AHEAD_BYTES = 4096
_CACHED_BYTES = 2**17  # The rows that several queries scan in turn.
_UNDERFLOW = np.float32(1e-30)  # More than a score can lose to it.
_FLAGS_TO_BITS = 0x0102040810204080  # Multiplying gathers eight flags in the top byte.


class _Column(NamedTuple):
    rows: int
    scales: int  # 0 for floats.
    dim: int
    width: int  # Of a row, in bytes.
    first_copied: int
    copied_rows: int  # Where the copy's slot 0 would be.


@inlined
def _row(column: _Column, slot: int) -> int:
    return (column.rows if slot < column.first_copied else column.copied_rows) + slot * column.width


@inlined
def _scratch(frame: int, index: int, thread: int) -> Any:
    return data(frame, RESULT, index) + thread * dimension(frame, RESULT, index, 1)


@inlined
def _heap(frame: int, thread: int, query: int) -> Any:
    return _scratch(frame, _HEAPS, thread) + 8 * query * dimension(frame, RESULT, _SCORES, 1)


@inlined
def _query(frame: int, query: int) -> Any:
    return data(frame, ARGUMENT, _QUERIES) + 4 * query * dimension(frame, ARGUMENT, _QUERIES, 1)


@inlined
def _start(frame: int) -> Any:
    latest = dimension(frame, ARGUMENT, _ROWS, 0) - dimension(frame, ARGUMENT, _ALLOWED, 1)
    return max(0, min(np.int64(load(np.int32, data(frame, ARGUMENT, _START), 0)), latest)) & -LANES


@inlined
def _allowed(frame: int, query: int) -> Any:
    """Where the query's flag for slot 0 would be."""
    masks, span = dimension(frame, ARGUMENT, _ALLOWED, 0), dimension(frame, ARGUMENT, _ALLOWED, 1)
    return data(frame, ARGUMENT, _ALLOWED) + min(query, masks - 1) * span - _start(frame)


@inlined
def _take_chunk(frame: int) -> tuple[int, int]:
    """Its first slot and its end, which is no later if none is left."""
    taken = atomic_add(data(frame, RESULT, _COUNTERS), _TAKEN, CHUNK)
    end = min(taken + CHUNK, dimension(frame, ARGUMENT, _ALLOWED, 1))
    return _start(frame) + taken, _start(frame) + end


@inlined
def _join(frame: int) -> tuple[int, _Column]:
    """A number for this thread, whose scratch arrays are then ready."""
    thread = atomic_add(data(frame, RESULT, _COUNTERS), _JOINED, 1)
    places = dimension(frame, RESULT, _SCORES, 0) * dimension(frame, RESULT, _SCORES, 1)
    heaps.clear(_heap(frame, thread, 0), places)
    rows, size = data(frame, ARGUMENT, _ROWS), dimension(frame, ARGUMENT, _ROWS, 0)
    dim, width = dimension(frame, ARGUMENT, _ROWS, 1), setting(frame, _WIDTH)
    first, copy = max(0, size - COPIED_ROWS), _scratch(frame, _COPIED, thread)
    copy_bytes(copy, rows + first * width, (size - first) * width)
    for query in range(dimension(frame, ARGUMENT, _QUERY_UNITS, 0)):
        padding = query >= dimension(frame, RESULT, _SCORES, 0)
        store(_scratch(frame, _BARS, thread), query, np.float32(np.inf if padding else -np.inf))
    scales = data(frame, ARGUMENT, _SCALES) if dimension(frame, ARGUMENT, _SCALES, 0) else 0
    return thread, _Column(rows, scales, dim, width, first, copy - first * width)


@inlined
def _leave(frame: int, entries: int) -> None:
    counters = data(frame, RESULT, _COUNTERS)
    if atomic_add(counters, _LEFT, entries) + entries < setting(frame, _ENTRIES):
        return
    k = dimension(frame, RESULT, _SCORES, 1)
    for query in range(dimension(frame, RESULT, _SCORES, 0)):
        heap = _heap(frame, 0, query)
        for thread in range(1, load(np.int64, counters, _JOINED)):
            for place in range(k):
                rank = load(np.int64, _heap(frame, thread, query), place)
                if rank > heaps.worst(heap):
                    heaps.replace_worst(heap, k, rank)
        for place in range(k - 1, -1, -1):
            rank = heaps.worst(heap)
            store(data(frame, RESULT, _SCORES), query * k + place, heaps.score_of(rank))
            store(data(frame, RESULT, _SLOTS), query * k + place, heaps.slot_of(rank))
            heaps.replace_worst(heap, place, load(np.int64, heap, place))


@inlined
def _offer(frame: int, kind: Any, column: _Column, thread: int, query: int, slot: int) -> None:
    """Scores a row for the query's heap, and raises the bar for the bounds of later rows."""
    heap = _heap(frame, thread, query)
    score = inner_product(kind, column.dim, _row(column, slot), _query(frame, query))
    if column.scales:
        score *= load(np.float32, column.scales, slot)
    if score > -np.inf and heaps.rank_of(score, slot) > heaps.worst(heap):
        heaps.replace_worst(heap, dimension(frame, RESULT, _SCORES, 1), heaps.rank_of(score, slot))
    floor = heaps.score_of(heaps.worst(heap))
    unit = load(np.float32, data(frame, ARGUMENT, _QUERY_UNITS), query)
    if unit != 0:
        store(_scratch(frame, _BARS, thread), query, np.float32((floor - _UNDERFLOW) / unit))
    elif floor == 0 and heaps.slot_of(heaps.worst(heap)) < slot - CHUNK:
        # With a query of zeros all rows tie, so none from here on enters the heap.
        store(_scratch(frame, _BARS, thread), query, np.float32(np.inf))


@inlined
def _scan_piece(
    frame: int, kind: Any, column: _Column, thread: int, query: int, first: int, end: int
) -> None:
    """It reads the two halves side by side, since a core reads two streams faster than one."""
    half, allowed, bars = (end - first) // 2, _allowed(frame, query), _scratch(frame, _BARS, thread)
    stride = dimension(frame, ARGUMENT, _QUERIES, 1) * (2 if column.scales else 4)
    asked, margin = (
        data(frame, ARGUMENT, _SIFTING_QUERIES) + query * stride,
        setting(frame, _MARGIN),
    )
    low, rows = first, _row(column, first)
    while low < first + half:
        bar, passed = load(np.float32, bars, query), 0
        while low < first + half and not passed:  # Kept small, for want of registers.
            flags = np.int64(load(np.int32, allowed + low + half, 0)) << 32
            flags |= load(np.int32, allowed + low, 0)
            if flags:
                runs = rows, rows + half * column.width
                scales = column.scales + 4 * low, column.scales + 4 * (low + half)
                passed = sift_group(kind, column.dim, runs, scales, asked, margin, bar)
                passed &= flags * _FLAGS_TO_BITS >> 56
            low, rows = low + RUN, rows + RUN * column.width
        while passed:
            lane, passed = lowest_bit(passed), passed & passed - 1
            slot = low - RUN + lane % RUN + lane // RUN * half
            _offer(frame, kind, column, thread, query, slot)


@inlined
def _scan(frame: int, kind: Any, entries: int) -> None:
    first, end = _take_chunk(frame)
    if first < end:
        thread, column = _join(frame)
        queries = dimension(frame, RESULT, _SCORES, 0)
        size = CHUNK if queries == 1 else max(LANES, _CACHED_BYTES // column.width & -LANES)
        while first < end:
            stop = min(first + size, end)
            if first < column.first_copied:
                stop = min(stop, column.first_copied)
            for query in range(queries):
                _scan_piece(frame, kind, column, thread, query, first, stop)
            first, end = (stop, end) if stop < end else _take_chunk(frame)
    _leave(frame, entries)


@inlined
def _allowed_to_any(frame: int, thread: int, first: int, end: int) -> Any:
    """As `_allowed`, for one chunk."""
    flags = _scratch(frame, _ANY, thread) - first
    copy_bytes(flags + first, _allowed(frame, 0) + first, end - first)
    for query in range(1, dimension(frame, ARGUMENT, _ALLOWED, 0)):
        allowed = _allowed(frame, query)
        for slot in range(first, end):
            store(
                flags, slot, np.uint8(load(np.uint8, flags, slot) | load(np.uint8, allowed, slot))
            )
    return flags


@inlined
def _list_allowed(frame: int, column: _Column, thread: int, first: int, end: int) -> int:
    """Lists the slots and rows of a chunk that any query allows, and counts them."""
    slots, rows = _scratch(frame, _LISTED_SLOTS, thread), _scratch(frame, _LISTED_ROWS, thread)
    allowed, count = _allowed_to_any(frame, thread, first, end), 0
    for slot in range(first, end):
        store(slots, count, np.int32(slot))
        count += load(np.uint8, allowed, slot) & 1
    for index in range(count, count + LANES):
        store(slots, index, np.int32(end - 1))
    for index in range(count + LANES):
        store(rows, index, _row(column, np.int64(load(np.int32, slots, index))))
    return count


@inlined
def _screen(frame: int, kind: Any, entries: int) -> None:
    first, end = _take_chunk(frame)
    if first < end:
        thread, column = _join(frame)
        slots, rows = _scratch(frame, _LISTED_SLOTS, thread), _scratch(frame, _LISTED_ROWS, thread)
        packed, units = _scratch(frame, _PACKED, thread), _scratch(frame, _UNITS, thread)
        bars, margin = _scratch(frame, _BARS, thread), setting(frame, _MARGIN)
        sifting = data(frame, ARGUMENT, _SIFTING_QUERIES)
        queries, stride = (
            dimension(frame, RESULT, _SCORES, 0),
            2 * dimension(frame, ARGUMENT, _QUERIES, 1),
        )
        while first < end:
            count = _list_allowed(frame, column, thread, first, end)
            # The gaps are fetched too, since memory serves an unbroken stream much faster.
            covered = TILE_ROWS * column.width * min(end - first, 3 * count) // max(count, 1)
            ahead = max(_AHEAD_BYTES, 4 * covered)
            pace = 1 + covered // (stride * -(-queries // TILE_QUERIES))
            for index in range(0, count, LANES):
                pack_rows(kind, column.dim, rows + 8 * index, packed, stride, units)
                for lane in range(LANES if column.scales else 0):
                    slot = np.int64(load(np.int32, slots, index + lane))
                    store(units, lane, load(np.float32, column.scales, slot))
                for row in range(0, LANES, TILE_ROWS):
                    coming = load(np.int64, rows, index + row) + ahead
                    some = packed + row * stride
                    for tile in range(0, queries, TILE_QUERIES):
                        asked, their_bars = sifting + tile * stride, bars + 4 * tile
                        passed = sift_tile(
                            some, stride, units + 4 * row, asked, margin, their_bars, coming, pace
                        )
                        coming += pace * stride
                        while passed:
                            bit, passed = lowest_bit(passed), passed & passed - 1
                            at, query = index + row + bit // TILE_QUERIES, tile + bit % TILE_QUERIES
                            slot = np.int64(load(np.int32, slots, at))
                            real = at < count and query < queries
                            if real and load(np.uint8, _allowed(frame, query), slot):
                                _offer(frame, kind, column, thread, query, slot)
            first, end = _take_chunk(frame)
    _leave(frame, entries)


def scan_float32(frame: int, start: int, stop: int) -> None:
    _scan(frame, np.float32, stop - start)


def scan_bfloat16(frame: int, start: int, stop: int) -> None:
    _scan(frame, np.uint16, stop - start)


def scan_int8(frame: int, start: int, stop: int) -> None:
    _scan(frame, np.int8, stop - start)


def screen_float32(frame: int, start: int, stop: int) -> None:
    _screen(frame, np.float32, stop - start)


def screen_bfloat16(frame: int, start: int, stop: int) -> None:
    _screen(frame, np.uint16, stop - start)


def screen_int8(frame: int, start: int, stop: int) -> None:
    _screen(frame, np.int8, stop - start)
