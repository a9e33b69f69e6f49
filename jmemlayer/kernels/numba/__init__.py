"""The CPU kernels as JAX functions. Each means what its namesake in `xla.py` does.

The native code reads raw bytes, so shapes and dtypes are checked here.
"""

import math
import os
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jmemlayer.kernels import xla
from jmemlayer.kernels.numba import ffi, handlers, screening, search_handlers, vectors
from jmemlayer.kernels.numba.intrinsics import CACHE_LINE, TAG_LANES

# Rough costs of an entry, which decide how a batch is divided among threads.
_SEARCH_NANOSECONDS = 8
_PADDED_NANOSECONDS = 2  # For kernels whose batches are often mostly padding.
_BYTES_PER_NANOSECOND = 16

_CELLS_PER_KEY = 4

sum_to_leaders, tally = xla.scattered_sums, xla.tally  # XLA does these well on a CPU.
_ELEMENTS_PER_THREAD = 2**20  # In a search. With fewer, a thread wakes too late to be of use.

_BODIES = *handlers.BODIES, *search_handlers.SCAN.values(), *search_handlers.SCREEN.values()


def probe(
    tags: Array, keys: Array, query_tags: Array, query_keys: Array, homes: Array, **window: int
) -> Array:
    _expect(query_tags, jnp.uint32, len(query_keys))
    _expect(homes, jnp.int32, len(query_keys))
    slots = ShapeDtypeStruct(homes.shape, jnp.int32)
    return _probing(handlers.probe, slots, 0, tags, keys, query_keys, query_tags, homes, **window)


def locate(tags: Array, keys: Array, query_keys: Array, **window: int) -> list[Array]:
    """The hash and `probe` fused, for a whole table: the slots, the hits, the homes and the tags.

    It leaves XLA no arithmetic, and XLA runs such a program on the calling thread. The hand-over
    to another thread would take longer than 2,000 lookups.
    """
    return _probing(handlers.locate, _located(query_keys), 0, tags, keys, query_keys, **window)


def locate_dequantized(
    tags: Array, keys: Array, codes: Array, scales: Array, query_keys: Array, **window: int
) -> list[Array]:
    """`locate`'s results, and then `gather_dequantized`'s. A helping thread wakes once for both."""
    rows = _dequantized(codes, scales, len(query_keys))
    body, results = handlers.locate_dequantized, [*_located(query_keys), rows]
    cost = _row_nanoseconds(rows)
    return _probing(body, results, cost, tags, keys, query_keys, codes, scales, **window)


def oldest(stamps: Array, homes: Array, **window: int) -> list[Array]:
    _expect(stamps, jnp.uint32, len(stamps))
    _expect(homes, jnp.int32, len(homes))
    results = ShapeDtypeStruct(homes.shape, jnp.int32), ShapeDtypeStruct(homes.shape, jnp.uint32)
    plan = len(homes), _PADDED_NANOSECONDS, *_window(stamps, **window)
    return _call(handlers.oldest, plan, results, stamps, homes)


def claim(stamps: Array, homes: Array, limits: Array, **window: int) -> list[Array]:
    _expect(stamps, jnp.uint32, len(stamps))
    _expect(homes, jnp.int32, len(homes))
    _expect(limits, jnp.uint32, len(homes))
    results = [ShapeDtypeStruct(each.shape, each.dtype) for each in (stamps, homes, limits)]
    plan = 1, 1, *_window(stamps, **window)  # To the threads it is one entry: IDs take turns.
    return _call(handlers.claim, plan, results, stamps, homes, limits, input_output_aliases={1: 0})


def gather(column: Array, slots: Array) -> Array:
    result = ShapeDtypeStruct((len(slots), *column.shape[1:]), column.dtype)
    return _call(handlers.gather, _row_plan(column, slots), result, column, slots)


def gather_dequantized(codes: Array, scales: Array, slots: Array) -> Array:
    result = _dequantized(codes, scales, len(slots))
    plan = _row_plan(result, slots)
    return _call(handlers.gather_dequantized, plan, result, codes, scales, slots)


def scatter(column: Array, slots: Array, values: Array) -> Array:
    _expect(values, column.dtype, len(slots), *column.shape[1:])
    result, plan = ShapeDtypeStruct(column.shape, column.dtype), _row_plan(column, slots)
    return _call(handlers.scatter, plan, result, column, slots, values, input_output_aliases={1: 0})


def argmax_by_key(keys: Array, ranks: Array) -> Array:
    _expect(keys, jnp.uint32, len(keys), min(keys.shape[1], 2))
    _expect(ranks, jnp.int32, len(keys))
    bits = (_CELLS_PER_KEY * len(keys) - 1).bit_length()
    results = ShapeDtypeStruct(ranks.shape, jnp.int32), ShapeDtypeStruct((2**bits,), jnp.int32)
    plan = 1, 1, bits  # To the threads it is one entry, since all keys share the cells.
    return _call(handlers.argmax_by_key, plan, results, keys, ranks)[0]


def search(
    rows: Array, scales: Array, allowed: Array, start: Array, queries: Array, *, k: int
) -> list[Array]:
    """It is defined in `xla_search.py`."""
    (slots, dim), count, span = rows.shape, len(queries), allowed.shape[1]
    codes = rows.dtype == jnp.int8
    _expect(scales, jnp.float32, slots if codes else 0)
    _expect(allowed, jnp.bool_, 1 if len(allowed) == 1 else count, min(span, slots))
    _expect(start, jnp.int32)
    chex.assert_is_divisible(math.gcd(span, slots), vectors.LANES)
    _expect(queries, jnp.float32, count, dim)
    queries = jnp.pad(queries, ((0, 0), (0, -dim % vectors.PACKED_LANES)))
    padded_dim, width = queries.shape[1], _row_bytes(rows)
    threads = max(1, min(os.cpu_count() or 1, span * dim * count // _ELEMENTS_PER_THREAD))
    sieve = screening.make_sieve(queries, codes)
    bodies = search_handlers.SCREEN if sieve.screens else search_handlers.SCAN
    # The bytes of each thread's scratch arrays, in the order of `search_handlers`.
    copied = search_handlers.COPIED_ROWS * width + 4 * vectors.PACKED_LANES
    scratch = [8 * count * k, 4 * len(sieve.units), copied]
    if sieve.screens:
        listed = search_handlers.CHUNK + vectors.LANES
        scratch += [
            listed,
            4 * listed,
            8 * listed,
            2 * vectors.LANES * padded_dim,
            4 * vectors.LANES,
        ]
    counters = jnp.zeros((3, 2), jnp.uint32)
    results = [
        *(ShapeDtypeStruct((count, k), dtype) for dtype in (jnp.float32, jnp.int32)),
        ShapeDtypeStruct(counters.shape, counters.dtype),
        *(ShapeDtypeStruct((threads, size + -size % CACHE_LINE), jnp.uint8) for size in scratch),
    ]
    entries, nanoseconds = ffi.entries_for(threads)
    plan = entries, nanoseconds, entries, width, sieve.margin
    operands = rows, scales, allowed, start, queries, counters, sieve.queries, sieve.units
    body = bodies[rows.dtype.name]
    return _call(body, plan, results, *operands, input_output_aliases={6: 2})[:2]


def _call(
    body: ffi.Body, plan: tuple[Any, ...], results: Any, *operands: Array, **options: Any
) -> Any:
    number = _BODIES.index(body)
    call = jax.ffi.ffi_call(ffi.register(body, number), results, **options)
    return call(ffi.plan(number, *plan), *operands)


def _probing(
    body: ffi.Body,
    results: Any,
    more_nanoseconds: float,
    tags: Array,
    keys: Array,
    query_keys: Array,
    *others: Array,
    **window: int,
) -> Any:
    _expect(tags, jnp.uint16, len(tags))
    _expect(keys, jnp.uint32, len(tags), 2)
    _expect(query_keys, jnp.uint32, len(query_keys), 2)
    padded = jnp.pad(tags, (0, TAG_LANES - len(tags))) if len(tags) < TAG_LANES else tags
    plan = len(query_keys), _SEARCH_NANOSECONDS + more_nanoseconds, *_window(tags, **window)
    return _call(body, plan, results, padded, keys, query_keys, *others)


def _window(column: Array, bucket_size: int, max_probe: int) -> tuple[int, int]:
    chex.assert_is_divisible(len(column), bucket_size)
    chex.assert_scalar_in(max_probe, 1, bucket_size)
    return bucket_size, max_probe


def _row_plan(rows: Any, slots: Array) -> tuple[int, float, int]:
    _expect(slots, jnp.int32, len(slots))
    return len(slots), _row_nanoseconds(rows), _row_bytes(rows)


def _row_bytes(rows: Any) -> int:
    return math.prod(rows.shape[1:]) * rows.dtype.itemsize


def _row_nanoseconds(rows: Any) -> float:
    return _PADDED_NANOSECONDS + _row_bytes(rows) / _BYTES_PER_NANOSECOND


def _located(query_keys: Array) -> list[ShapeDtypeStruct]:
    dtypes = jnp.int32, bool, jnp.int32, jnp.uint32
    return [ShapeDtypeStruct((len(query_keys),), dtype) for dtype in dtypes]


def _dequantized(codes: Array, scales: Array, count: int) -> ShapeDtypeStruct:
    _expect(codes, jnp.int8, len(codes), codes.shape[1])
    _expect(scales, jnp.float32, len(codes))
    return ShapeDtypeStruct((count, codes.shape[1]), jnp.float32)


def _expect(array: Array, dtype: Any, *shape: int) -> None:
    chex.assert_shape(array, shape)
    if array.dtype != dtype:
        raise TypeError(f"expected {jnp.dtype(dtype)}{list(shape)}, not {array.dtype}")
