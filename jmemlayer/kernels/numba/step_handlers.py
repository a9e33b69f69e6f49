"""The native code of an optimizer's step, whose arithmetic is XLA's or comes from `row_code.py`.

In XLA each of these would write a row for every entry of the batch, padding and repeats included.
Here they write only the rows that matter.
"""

from typing import Any

import numpy as np

from jmemlayer.jax_internals.ffi_layout import ARGUMENT, RESULT
from jmemlayer.kernels.hashing import RANDOM_STEP
from jmemlayer.kernels.numba.frames import data, dimension, row_step, setting
from jmemlayer.kernels.numba.handlers import prefetch_row, rows_ahead
from jmemlayer.kernels.numba.intrinsics import (
    add_scaled,
    call,
    copy_bytes,
    index_at,
    inlined,
    load,
    on_stack,
    random_bits,
    store,
    zero_bytes,
)
from jmemlayer.kernels.numba.sizes import LANES
from jmemlayer.kernels.quantization import LEVELS, MAX_SCALE
from jmemlayer.kernels.row_code import MAX_COLUMNS, MAX_DIM

_AHEAD = 8  # Entries between a row's prefetch and its use.
_ROW_BYTES, _ADDRESS_BYTES = 4 * MAX_DIM, 8 * MAX_COLUMNS
_INFINITY = 0x7F800000  # The bits of a float32. Those of NaN are higher still.


@inlined
def _magnitude(row: int, dim: int) -> Any:
    """The highest bits of any of a row's float32 values, without their signs."""
    highest = np.int32(0)
    for lane in range(dim):
        highest = max(highest, np.int32(load(np.int32, row, lane) & 0x7FFFFFFF))
    return highest


def inspect_rows(frame: int, start: int, stop: int) -> None:
    rows, dim = data(frame, ARGUMENT, 1), dimension(frame, ARGUMENT, 1, 1)
    live, finite, nonzero = data(frame, ARGUMENT, 2), data(frame, RESULT, 0), data(frame, RESULT, 1)
    for entry in range(start, stop):
        highest = _magnitude(rows + 4 * dim * entry, dim) if load(np.uint8, live, entry) else 0
        store(finite, entry, np.uint8(highest < _INFINITY))
        store(nonzero, entry, np.uint8(highest != 0))


def round_trip(frame: int, start: int, stop: int) -> None:
    dim, scale = dimension(frame, ARGUMENT, 1, 1), on_stack(4)
    half, most = np.float32(0.5), np.float32(LEVELS)
    for entry in range(start, stop):
        row, rounded = (
            data(frame, ARGUMENT, 1) + 4 * dim * entry,
            data(frame, RESULT, 0) + 4 * dim * entry,
        )
        store(scale, 0, np.int32(_magnitude(row, dim)))
        step = np.minimum(load(np.float32, scale, 0) * np.float32(1 / LEVELS), MAX_SCALE)
        divisor = step if step > 0 else np.float32(1)
        for lane in range(dim):
            value = load(np.float32, row, lane)
            middle = np.floor(value / divisor) + half
            bound = middle * divisor
            side = np.float32(value > bound) - np.float32(value < bound)
            store(rounded, lane, min(max(np.rint(middle + half * side), -most), most) * step)


@inlined
def _initial_value(key: int, stream: int, width: Any) -> Any:
    """`hashing.InitialValues`, for float32."""
    bits = random_bits(np.uint32(key), np.uint32(key >> 32), np.uint32(stream))
    return (np.float32(bits) * np.float32(RANDOM_STEP) - np.float32(0.5)) * width


@inlined
def _initialize(row: int, key: int, stream: int, width: Any, dim: int) -> None:
    for lane in range(dim):
        store(row, lane, _initial_value(key, stream + lane, width))


def initialize(frame: int, start: int, stop: int) -> None:
    rows, dim = data(frame, RESULT, 0), dimension(frame, RESULT, 0, 1)
    keys, wanted = data(frame, ARGUMENT, 2), data(frame, ARGUMENT, 3)
    stream, width = setting(frame, 0), load(np.float32, data(frame, ARGUMENT, 4), 0)
    for entry in range(start, stop):
        if load(np.uint8, wanted, entry):
            _initialize(rows + 4 * dim * entry, load(np.int64, keys, entry), stream, width, dim)


@inlined
def _add_row(total: int, row: int, factor: Any, dim: int) -> None:
    # LLVM's own vector loop would leave a row of under 32 values to scalar code.
    for lane in range(0, dim - LANES + 1, LANES):
        add_scaled(total + 4 * lane, row + 4 * lane, factor)
    for lane in range(dim & -LANES, dim):
        store(total, lane, load(np.float32, total, lane) + load(np.float32, row, lane) * factor)


def pool(frame: int, start: int, stop: int) -> None:
    rows, slots, offsets = (
        data(frame, ARGUMENT, 1),
        data(frame, ARGUMENT, 2),
        data(frame, ARGUMENT, 3),
    )
    weights, keys = data(frame, ARGUMENT, 4), data(frame, ARGUMENT, 5)
    size, dim = dimension(frame, ARGUMENT, 1, 0), dimension(frame, ARGUMENT, 1, 1)
    count, has_keys = dimension(frame, ARGUMENT, 2, 0), dimension(frame, ARGUMENT, 5, 0) > 0
    stream, width = setting(frame, 0), load(np.float32, data(frame, ARGUMENT, 6), 0)
    for owner in range(start, stop):
        total = data(frame, RESULT, 0) + 4 * dim * owner
        zero_bytes(total, 4 * dim)
        for entry in range(
            max(0, index_at(offsets, owner)), min(count, index_at(offsets, owner + 1))
        ):
            weight, slot = load(np.float32, weights, entry), index_at(slots, entry)
            if weight == 0:
                continue
            prefetch_row(rows, index_at(slots, min(entry + _AHEAD, count - 1)), 4 * dim)
            if 0 <= slot < size:
                _add_row(total, rows + 4 * dim * slot, weight, dim)
            elif has_keys:
                key = load(np.int64, keys, entry)
                for lane in range(dim):
                    value = _initial_value(key, stream + lane, width) * weight
                    store(total, lane, load(np.float32, total, lane) + value)


def chain(frame: int, _start: int, _stop: int) -> None:
    leaders, following = data(frame, ARGUMENT, 1), data(frame, RESULT, 0)
    count = dimension(frame, RESULT, 0, 0)
    for entry in range(count):
        store(following, entry, np.int32(-1))
    for entry in range(count - 1, -1, -1):
        leader = index_at(leaders, entry)
        if 0 <= leader < count and leader != entry:
            store(following, entry, load(np.int32, following, leader))
            store(following, leader, np.int32(entry))


@inlined
def _chains(frame: int, first: int) -> Any:
    """The operands of `sum_chains`, of which the rows are the argument `first`."""
    rows = data(frame, ARGUMENT, first), dimension(frame, ARGUMENT, first, 0)
    links = data(frame, ARGUMENT, first + 1), dimension(frame, ARGUMENT, first + 1, 0)
    shares = data(frame, ARGUMENT, first + 2), data(frame, ARGUMENT, first + 3)
    return rows, links, shares, dimension(frame, ARGUMENT, first + 2, 0) > 0


@inlined
def _sum_chain(chains: Any, entry: int, total: int, dim: int) -> None:
    (rows, size), (following, count), (sources, factors), shared = chains
    zero_bytes(total, 4 * dim)
    while 0 <= entry < count:
        source = index_at(sources, entry) if shared else entry
        factor = load(np.float32, factors, entry) if shared else np.float32(1)
        if 0 <= source < size:
            _add_row(total, rows + 4 * dim * source, factor, dim)
        entry = index_at(following, entry)


def sum_chains(frame: int, start: int, stop: int) -> None:
    chains, heads = _chains(frame, 1), data(frame, ARGUMENT, 5)
    sums, dim = data(frame, RESULT, 0), dimension(frame, RESULT, 0, 1)
    for head in range(start, stop):
        _sum_chain(chains, index_at(heads, head), sums + 4 * dim * head, dim)


def descend(frame: int, start: int, stop: int) -> None:
    """The columns are the first arguments and the first results. Their widths end the settings."""
    step, stream, arrays = row_step(frame), setting(frame, 2), setting(frame, 3)
    chains, rest = _chains(frame, 1 + arrays), 5 + arrays
    keys, slots = data(frame, ARGUMENT, rest), data(frame, ARGUMENT, rest + 1)
    fresh, set_aside = data(frame, ARGUMENT, rest + 2), data(frame, RESULT, arrays)
    writes = np.int64(load(np.uint32, data(frame, ARGUMENT, rest + 3), 0))
    spread = load(np.float32, data(frame, ARGUMENT, rest + 4), 0)
    rows = data(frame, RESULT, setting(frame, 4))
    size, dim = dimension(frame, RESULT, 0, 0), dimension(frame, RESULT, setting(frame, 4), 1)
    total, columns = on_stack(_ROW_BYTES), on_stack(_ADDRESS_BYTES)
    for array in range(arrays):
        store(columns, array, data(frame, RESULT, array))
    ahead = rows_ahead(4 * dim * arrays)
    for entry in range(start - ahead, stop):
        coming = index_at(slots, min(entry + ahead, stop - 1))
        if coming >= 0:
            for array in range(arrays):
                prefetch_row(load(np.int64, columns, array), coming, setting(frame, 5 + array))
        if entry < start:
            continue
        slot, taken = index_at(slots, entry), 1
        if 0 <= slot < size:
            if load(np.uint8, fresh, entry):
                for array in range(arrays):
                    width = setting(frame, 5 + array)
                    zero_bytes(load(np.int64, columns, array) + slot * width, width)
                _initialize(rows + 4 * dim * slot, load(np.int64, keys, slot), stream, spread, dim)
            _sum_chain(chains, entry, total, dim)
            taken = call(step, (columns, slot, total, writes))
        store(set_aside, entry, np.uint8(taken == 0))


def keep_finite(frame: int, start: int, stop: int) -> None:
    """The arguments are the new arrays and then the old. The results are the new, and the flags."""
    arrays = setting(frame, 0)
    finite = data(frame, RESULT, arrays)
    for entry in range(start, stop):
        store(finite, entry, np.uint8(1))
    for array in range(arrays):
        new, dim = data(frame, RESULT, array), dimension(frame, RESULT, array, 1)
        for entry in range(start, stop):
            if _magnitude(new + 4 * dim * entry, dim) >= _INFINITY:
                store(finite, entry, np.uint8(0))
    for entry in range(start, stop):
        if not load(np.uint8, finite, entry):
            for array in range(arrays):
                new, old = data(frame, RESULT, array), data(frame, ARGUMENT, 1 + arrays + array)
                width = 4 * dimension(frame, RESULT, array, 1)
                copy_bytes(new + entry * width, old + entry * width, width)


def compact(frame: int, _start: int, _stop: int) -> None:
    flags, positions, count = data(frame, ARGUMENT, 1), data(frame, RESULT, 0), 0
    for entry in range(dimension(frame, ARGUMENT, 1, 0)):
        store(positions, count, np.int32(entry))
        count += load(np.uint8, flags, entry) & 1
    for place in range(count, dimension(frame, RESULT, 0, 0)):
        store(positions, place, np.int32(-1))
    store(data(frame, RESULT, 1), 0, np.int32(count))
