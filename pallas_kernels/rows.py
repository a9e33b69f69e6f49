"""Kernels that move rows between a column and a batch.

One lane moves one chunk and neighbouring lanes take neighbouring chunks, so a warp's accesses
coalesce and no lane idles, whatever the row's width.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .floats import Floats, load_float
from .lanes import THREADS_PER_BLOCK, WIDEST_CHUNK, Body, Chunks, Lanes, Ref
from .launch import expect, launch

LOADS_IN_FLIGHT = 4  # For each thread.
_MAX_CHUNKS_PER_ROW = 2**32 // (THREADS_PER_BLOCK * LOADS_IN_FLIGHT)  # See `spread`.


@partial(jax.jit, static_argnames="interpret")
def gather(column: Array, slots: Array, *, interpret: bool = False) -> Array:
    """`column[slots]`, bit for bit, with zeros for a slot outside the column."""
    width, per_row = split_row(column)

    def gather_kernel(lanes: Lanes, column_ref: Ref, slots_ref: Ref, out_ref: Ref) -> None:
        at = _assign(lanes, slots_ref, len(slots), len(column), per_row)
        words = lanes.load(Chunks(column_ref, width, per_row), at.in_column, at.slot, at.part)
        lanes.store(Chunks(out_ref, width, per_row), words, at.in_batch, at.row, at.part)

    expect("slots", slots, jnp.int32, (slots.size,))
    out = ShapeDtypeStruct((len(slots), *column.shape[1:]), column.dtype)
    return _move(gather_kernel, [column, slots], out, len(slots), per_row, interpret)


@partial(jax.jit, static_argnames="interpret")
def gather_dequantized(
    codes: Array, scales: Array, slots: Array, *, interpret: bool = False
) -> Array:
    """float32 rows from int8[slots, dim] codes and float32[slots] scales."""
    capacity, dim = len(codes), codes.shape[-1]
    expect("codes", codes, jnp.int8, (capacity, dim))
    # The output is four fifths of the traffic, so it is the stores that are widest.
    floats = Floats.of(codes, WIDEST_CHUNK // 4)
    per_row = floats.per_row

    def gather_dequantized_kernel(
        lanes: Lanes, codes_ref: Ref, scales_ref: Ref, slots_ref: Ref, out_ref: Ref
    ) -> None:
        at = _assign(lanes, slots_ref, len(slots), capacity, per_row)
        values = floats.load(lanes, codes_ref, at.in_column, at.slot, at.part)
        scale = load_float(lanes, scales_ref, at.in_column, at.slot)
        out = Chunks(out_ref, 4 * floats.length, per_row)
        lanes.store(out, [value * scale for value in values], at.in_batch, at.row, at.part)

    expect("scales", scales, jnp.float32, (capacity,))
    expect("slots", slots, jnp.int32, (slots.size,))
    inputs, out = [codes, scales, slots], ShapeDtypeStruct((len(slots), dim), jnp.float32)
    return _move(gather_dequantized_kernel, inputs, out, len(slots), per_row, interpret)


@partial(jax.jit, static_argnames="interpret")
def scatter(column: Array, slots: Array, values: Array, *, interpret: bool = False) -> Array:
    """`column` with `values` at `slots`, skipping any slot outside the column.

    The write is in place when the caller's `jit` donates `column`. Slots must be distinct: two
    writers of one slot can leave a mixture of their rows.
    """
    width, per_row = split_row(column)

    def scatter_kernel(lanes: Lanes, slots_ref: Ref, values_ref: Ref, column_ref: Ref) -> None:
        at = _assign(lanes, slots_ref, len(slots), len(column), per_row)
        # Waiting for the slot spares the values of padding, which often fills most of a batch.
        words = lanes.load(Chunks(values_ref, width, per_row), at.in_column, at.row, at.part)
        lanes.store(Chunks(column_ref, width, per_row), words, at.in_column, at.slot, at.part)

    expect("slots", slots, jnp.int32, (slots.size,))
    expect("values", values, column.dtype, (len(slots), *column.shape[1:]))
    return _move(scatter_kernel, [slots, values], column, len(slots), per_row, interpret)


class _Assignment(NamedTuple):
    """Each lane moves chunk `part` between `row` of the batch and `slot` of the column."""

    row: Array
    slot: Array
    part: Array
    in_batch: Array
    in_column: Array


def spread(lanes: Lanes, per_row: int) -> tuple[Array, Array]:
    """Each lane's row and part, when rows of `per_row` chunks are laid end to end."""
    # A batch's chunks can outnumber 32 bits. So they are counted within a group of `per_row`
    # blocks, which holds exactly `block_size` rows.
    divisor = np.uint32(per_row)
    chunk = lax.rem(lanes.block, divisor) * lanes.block_size + lanes.lane
    row = lax.div(lanes.block, divisor) * lanes.block_size + lax.div(chunk, divisor)
    return row, lax.rem(chunk, divisor)


def _assign(lanes: Lanes, slots_ref: Ref, rows: int, capacity: int, per_row: int) -> _Assignment:
    row, part = spread(lanes, per_row)
    in_batch = row < rows
    (slot,) = lanes.load(Chunks(slots_ref, 4), in_batch, row)
    in_column = in_batch & (slot < capacity)  # Unsigned, so a negative slot is too large.
    return _Assignment(row, slot, part, in_batch, in_column)


def split_row(column: Array) -> tuple[int, int]:
    """The widest access that divides a row, in bytes, and how many of them a row takes."""
    if jnp.iscomplexobj(column) or jax.dtypes.itemsize_bits(column.dtype) % 8:
        raise ValueError(f"a column must hold real numbers of whole bytes, not {column.dtype}")
    row_bytes = math.prod(column.shape[1:]) * column.dtype.itemsize
    width = math.gcd(row_bytes, WIDEST_CHUNK)
    return width, row_bytes // width


def _move(
    body: Body,
    inputs: list[Array],
    output: Array | ShapeDtypeStruct,
    rows: int,
    per_row: int,
    interpret: bool,
) -> Array:
    if per_row > _MAX_CHUNKS_PER_ROW:
        raise ValueError(f"a row may take {_MAX_CHUNKS_PER_ROW} accesses, not {per_row}")
    (result,) = launch(
        body,
        inputs,
        [output],
        lanes=rows * per_row,
        lanes_per_thread=LOADS_IN_FLIGHT,
        interpret=interpret,
    )
    return result
