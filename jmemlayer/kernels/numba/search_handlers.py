"""The native code of the search. `__init__.py` checks and orders its operands.

Each thread that joins takes chunks of slots in rising order, and keeps its own heaps. The last to
leave merges them. A few queries *scan*: memory sets the pace, so every score is computed. Many
*screen*: an inner product in int16, at twice the speed, bounds each score from above, and only the
rows that may enter a heap are scored. Both give the same bits.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jmemlayer.jax_internals.ffi_layout import ARGUMENT, RESULT
from jmemlayer.kernels.numba import heaps
from jmemlayer.kernels.numba.ffi import data, dimension, setting
from jmemlayer.kernels.numba.intrinsics import (
    atomic_add,
    copy_bytes,
    inlined,
    load,
    lowest_bit,
    prefetch_bytes,
    store,
)
from jmemlayer.kernels.numba.vectors import (
    LANES,
    PACKED_LANES,
    TILE_QUERIES,
    TILE_ROWS,
    Column,
    pack_rows,
    score_row,
    score_rows,
    screen_tile,
)

CHUNK = 4096  # Slots.
LIST_PADDING = 64  # Repeats of a list's last slot, for whole vectors and for prefetches.

# The arguments, the results and scratch arrays, the settings, and the counters.
_ROWS, _SCALES, _ALLOWED, _START, _QUERIES, _, _PACKED_QUERIES, _QUERY_UNITS = range(1, 9)
_SCORES, _SLOTS, _COUNTERS, _HEAPS, _LIST, _COPIED, _VECTOR, _BARS, _PACKED, _ANY = range(10)
_ENTRIES, _WIDTH, _MARGIN = range(3)
_TAKEN, _JOINED, _LEFT = range(3)

_AHEAD_BYTES = 2048
_UNDERFLOW = np.float32(1e-30)  # More than a score can lose to it.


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
    return max(0, min(np.int64(load(np.int32, data(frame, ARGUMENT, _START), 0)), latest))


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
def _join(frame: int) -> tuple[int, Column]:
    """A number for this thread, whose scratch arrays are then ready."""
    thread = atomic_add(data(frame, RESULT, _COUNTERS), _JOINED, 1)
    places = dimension(frame, RESULT, _SCORES, 0) * dimension(frame, RESULT, _SCORES, 1)
    heaps.clear(_heap(frame, thread, 0), places)
    rows, size = data(frame, ARGUMENT, _ROWS), dimension(frame, ARGUMENT, _ROWS, 0)
    dim, width = dimension(frame, ARGUMENT, _ROWS, 1), setting(frame, _WIDTH)
    first, copy = max(0, size - 1 - PACKED_LANES // dim), _scratch(frame, _COPIED, thread)
    copy_bytes(copy, rows + first * width, (size - first) * width)
    return thread, Column(rows, data(frame, ARGUMENT, _SCALES), dim, first, copy - first * width)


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
def _slot(slots: int, index: int) -> Any:
    return np.int64(load(np.int32, slots, index))


@inlined
def _list_allowed(slots: int, allowed: int, first: int, end: int) -> int:
    """Lists the allowed slots of a chunk, and returns how many there are."""
    count = 0
    for slot in range(first, end):
        store(slots, count, np.int32(slot))
        count += load(np.uint8, allowed, slot) & 1
    last = load(np.int32, slots, max(count - 1, 0))
    for index in range(count, count + LIST_PADDING):
        store(slots, index, last)
    return count


@inlined
def _prefetch_rows(column: Column, width: int, slots: int, index: int, count: int) -> None:
    for each in range(index, index + count):
        prefetch_bytes(column.rows + _slot(slots, each) * width, min(width, _AHEAD_BYTES))


@inlined
def _scan(frame: int, kind: Any, entries: int) -> None:
    first, end = _take_chunk(frame)
    if first < end:
        thread, column = _join(frame)
        slots, scores = _scratch(frame, _LIST, thread), _scratch(frame, _VECTOR, thread)
        k, width = dimension(frame, RESULT, _SCORES, 1), setting(frame, _WIDTH)
        ahead, count = max(LANES, min(_AHEAD_BYTES // width, LIST_PADDING - LANES)), 0
        while first < end:
            for query in range(dimension(frame, RESULT, _SCORES, 0)):
                if query < dimension(frame, ARGUMENT, _ALLOWED, 0):
                    count = _list_allowed(slots, _allowed(frame, query), first, end)
                heap, asked = _heap(frame, thread, query), _query(frame, query)
                floor = heaps.score_of(heaps.worst(heap))
                for index in range(0, count, LANES):
                    _prefetch_rows(column, width, slots, index + ahead, LANES)
                    above = score_rows(kind, column, slots + 4 * index, asked, floor, scores)
                    while above:
                        lane, above = lowest_bit(above), above & above - 1
                        score = load(np.float32, scores, lane)
                        if score > floor and index + lane < count:
                            rank = heaps.rank_of(score, _slot(slots, index + lane))
                            heaps.replace_worst(heap, k, rank)
                            floor = heaps.score_of(heaps.worst(heap))
            first, end = _take_chunk(frame)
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
def _offer(frame: int, kind: Any, column: Column, thread: int, query: int, listed: int) -> None:
    """Scores the row whose slot is at `listed`. If it enters the heap, the query's bar rises."""
    heap, slot = _heap(frame, thread, query), _slot(listed, 0)
    score = score_row(kind, column, listed, _query(frame, query))
    if score > heaps.score_of(heaps.worst(heap)):
        heaps.replace_worst(heap, dimension(frame, RESULT, _SCORES, 1), heaps.rank_of(score, slot))
        floor = heaps.score_of(heaps.worst(heap))
        unit = load(np.float32, data(frame, ARGUMENT, _QUERY_UNITS), query)
        # With a query of zeros all rows tie, so no later one enters a full heap.
        bar = np.inf if unit == 0 and floor == 0 else (floor - _UNDERFLOW) / unit
        store(_scratch(frame, _BARS, thread), query, np.float32(bar))


@inlined
def _screen(frame: int, kind: Any, entries: int) -> None:
    first, end = _take_chunk(frame)
    if first < end:
        thread, column = _join(frame)
        slots, units = _scratch(frame, _LIST, thread), _scratch(frame, _VECTOR, thread)
        bars, packed = _scratch(frame, _BARS, thread), _scratch(frame, _PACKED, thread)
        queries, width = dimension(frame, RESULT, _SCORES, 0), setting(frame, _WIDTH)
        dim, margin = dimension(frame, ARGUMENT, _QUERIES, 1), setting(frame, _MARGIN)
        packed_queries = data(frame, ARGUMENT, _PACKED_QUERIES)
        ahead = max(2 * LANES, min(2 * _AHEAD_BYTES // width, LIST_PADDING - LANES))
        for query in range(dimension(frame, ARGUMENT, _QUERY_UNITS, 0)):
            store(bars, query, np.float32(-np.inf if query < queries else np.inf))
        while first < end:
            count = _list_allowed(slots, _allowed_to_any(frame, thread, first, end), first, end)
            for index in range(0, count, LANES):
                pack_rows(kind, column, slots + 4 * index, packed, units)
                for row in range(0, LANES, TILE_ROWS):
                    _prefetch_rows(column, width, slots, index + row + ahead, TILE_ROWS)
                    for tile in range(0, queries, TILE_QUERIES):
                        passed = screen_tile(
                            packed + 2 * PACKED_LANES * row,
                            units + 4 * row,
                            packed_queries + 2 * dim * tile,
                            dim,
                            margin,
                            bars + 4 * tile,
                        )
                        while passed:
                            bit, passed = lowest_bit(passed), passed & passed - 1
                            at, query = index + row + bit // TILE_QUERIES, tile + bit % TILE_QUERIES
                            allowed = load(np.uint8, _allowed(frame, query), _slot(slots, at))
                            if allowed and at < count and query < queries:
                                _offer(frame, kind, column, thread, query, slots + 4 * at)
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


SCAN = {"float32": scan_float32, "bfloat16": scan_bfloat16, "int8": scan_int8}
SCREEN = {"float32": screen_float32, "bfloat16": screen_bfloat16, "int8": screen_int8}
