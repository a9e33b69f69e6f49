"""The CPU kernels as JAX functions. Each means what its namesake in `xla.py` does.

The native code reads raw bytes, so shapes and dtypes are checked here.
"""

import math
import os
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jmemlayer.kernels import Kernels, composed, hashing, row_code, xla
from jmemlayer.kernels.numba import ffi, screening
from jmemlayer.kernels.numba.sizes import (
    CACHE_LINE,
    CHUNK,
    COPIED_ROWS,
    LANES,
    PACKED_LANES,
    TAG_LANES,
)

# Rough costs of an entry, which decide how a batch is divided among threads.
_SEARCH_NANOSECONDS = 8
_PADDED_NANOSECONDS = 4  # For kernels whose batches are often mostly padding.
_BYTES_PER_NANOSECOND = 8
_ALONE = 1, 1  # The entries and the cost of a body that cannot be divided among threads.

_CELLS_PER_KEY = 4
_ELEMENTS_PER_THREAD = 2**20  # In a search. With fewer, a thread wakes too late to be of use.


def probe(
    tags: Array, keys: Array, query_tags: Array, query_keys: Array, homes: Array, **window: int
) -> Array:
    _expect(query_tags, jnp.uint32, len(query_keys))
    _expect(homes, jnp.int32, len(query_keys))
    slots = ShapeDtypeStruct(homes.shape, jnp.int32)
    return _probing("handlers.probe", slots, 0, tags, keys, query_keys, query_tags, homes, **window)


def locate(tags: Array, keys: Array, query_keys: Array, **window: int) -> list[Array]:
    """The hash and `probe` fused, for a whole table: the slots, the hits, the homes and the tags.

    It leaves XLA no arithmetic, and XLA runs such a program on the calling thread. The hand-over
    to another thread would take longer than 2,000 lookups.
    """
    return _probing("handlers.locate", _located(query_keys), 0, tags, keys, query_keys, **window)


def locate_dequantized(
    tags: Array, keys: Array, codes: Array, scales: Array, query_keys: Array, **window: int
) -> list[Array]:
    """`locate`'s results, and then `gather_dequantized`'s. A helping thread wakes once for both."""
    rows = _dequantized(codes, scales, len(query_keys))
    body, results = "handlers.locate_dequantized", [*_located(query_keys), rows]
    cost = _row_nanoseconds(rows)
    return _probing(body, results, cost, tags, keys, query_keys, codes, scales, **window)


def oldest(stamps: Array, homes: Array, **window: int) -> list[Array]:
    _expect(stamps, jnp.uint32, len(stamps))
    _expect(homes, jnp.int32, len(homes))
    results = ShapeDtypeStruct(homes.shape, jnp.int32), ShapeDtypeStruct(homes.shape, jnp.uint32)
    plan = len(homes), _PADDED_NANOSECONDS, *_window(stamps, **window)
    return _call("slot_handlers.oldest", plan, results, stamps, homes)


def assign(
    tags: Array,
    keys: Array,
    stamps: Array,
    query_keys: Array,
    ranks: Array,
    new_stamps: Array,
    limits: Array,
    known: Array | None = None,
    rows: tuple[Array, Array] | None = None,
    *,
    num_buckets: int,
    **window: int,
) -> list[Array]:
    """It is defined in `composed.py`. All but the lookup is one native call, on one thread."""
    count, size, checked = len(query_keys), window["bucket_size"], []
    if rows is not None:
        finite, _ = inspect_rows(rows[1], ranks >= 0)
        ranks, checked = xla.demoted(ranks, finite), [rows[0], finite, jnp.zeros_like(finite)]
    if known is None and num_buckets * size == len(tags):
        known = locate(tags, keys, query_keys, **window)[0]
    elif known is None:
        homes, query_tags = xla.address(query_keys, len(tags), num_buckets, size)
        known = probe(tags, keys, query_tags, query_keys, homes, **window)
    _expect(tags, jnp.uint16, len(stamps))
    _expect(keys, jnp.uint32, len(stamps), 2)
    _expect(stamps, jnp.uint32, len(stamps))
    _expect(query_keys, jnp.uint32, count, 2)
    for array in ranks, known:
        _expect(array, jnp.int32, count)
    for array in new_stamps, limits:
        _expect(array, jnp.uint32, count)
    bits, cells = _cells(count)
    flags = ShapeDtypeStruct((count,), bool)
    results = _types(tags, keys, stamps, ranks, ranks, new_stamps, flags, query_keys)
    scratch = _types(cells, query_keys, ranks, ranks)
    plan = *_ALONE, *_window(stamps, **window), num_buckets, bits
    operands = tags, keys, stamps, query_keys, ranks, new_stamps, limits, known
    done = _call("slot_handlers.assign", plan, results + scratch, *operands, in_place=3)
    return [*done[: len(results)], *checked]


def gather(column: Array, slots: Array) -> Array:
    result = ShapeDtypeStruct((len(slots), *column.shape[1:]), column.dtype)
    return _call("handlers.gather", _row_plan(column, slots), result, column, slots)


def gather_dequantized(codes: Array, scales: Array, slots: Array) -> Array:
    result = _dequantized(codes, scales, len(slots))
    plan = _row_plan(result, slots)
    return _call("handlers.gather_dequantized", plan, result, codes, scales, slots)


def scatter(column: Array, slots: Array, values: Array) -> Array:
    _expect(values, column.dtype, len(slots), *column.shape[1:])
    (result,), plan = _types(column), _row_plan(column, slots)
    return _call("handlers.scatter", plan, result, column, slots, values, in_place=1)


def argmax_by_key(keys: Array, ranks: Array) -> Array:
    keys = jnp.pad(keys, ((0, 0), (0, 1))) if keys.shape[1] == 1 else keys
    _expect(keys, jnp.uint32, len(keys), 2)
    _expect(ranks, jnp.int32, len(keys))
    bits, cells = _cells(len(keys))
    return _call("slot_handlers.argmax_by_key", (*_ALONE, bits), _types(ranks, cells), keys, ranks)[
        0
    ]


def inspect_rows(rows: Array, live: Array) -> list[Array]:
    rows, flags = rows.astype(jnp.float32), ShapeDtypeStruct((len(rows),), bool)
    _expect(rows, jnp.float32, len(rows), rows.shape[1])
    _expect(live, jnp.bool_, len(rows))
    plan = len(rows), _row_nanoseconds(rows) / 2  # It only reads.
    return _call("step_handlers.inspect_rows", plan, [flags, flags], rows, live)


def round_trip(rows: Array) -> Array:
    flat = rows.astype(jnp.float32).reshape(-1, rows.shape[-1])
    plan = len(flat), _row_nanoseconds(flat)
    return _call("step_handlers.round_trip", plan, _types(flat), flat)[0].reshape(rows.shape)


def initialize(rows: Array, keys: Array, wanted: Array, *, values: hashing.InitialValues) -> Array:
    _expect(keys, jnp.uint32, len(rows), 2)
    _expect(wanted, jnp.bool_, len(rows))
    _expect(rows, rows.dtype, len(rows), rows.shape[1])
    floats, plan = rows.astype(jnp.float32), (len(rows), _SEARCH_NANOSECONDS, values.stream)
    operands = floats, keys, wanted, np.float32(values.width)
    done = _call("step_handlers.initialize", plan, _types(floats), *operands, in_place=1)
    return done[0].astype(values.dtype).astype(rows.dtype)


def pool(
    rows: Array,
    slots: Array,
    offsets: Array,
    extras: dict[str, Array],
    *,
    missing: hashing.InitialValues | None,
) -> Array:
    """It is defined in `composed.py`."""
    if rows.dtype != jnp.float32:
        return composed.pool(Kernels("numba"), rows, slots, offsets, extras, missing=missing)
    count, lists = len(slots), len(offsets) - 1
    weights = extras.get("weights", jnp.ones(count, jnp.float32))
    keys = extras["keys"] if missing else np.zeros((0, 2), np.uint32)
    stream, width, _ = missing or (0, 0, None)
    _expect(slots, jnp.int32, count)
    _expect(offsets, jnp.int32, lists + 1)
    _expect(weights, jnp.float32, count)
    _expect(keys, jnp.uint32, count if missing else 0, 2)
    sums = ShapeDtypeStruct((lists, rows.shape[1]), jnp.float32)
    plan = lists, _row_nanoseconds(rows) * (1 + count / max(lists, 1)), stream
    operands = rows, slots, offsets, weights, keys, np.float32(width)
    return _call("step_handlers.pool", plan, sums, *operands)


def chain(leaders: Array) -> list[Array]:
    _expect(leaders, jnp.int32, len(leaders))
    return _call("step_handlers.chain", _ALONE, _types(leaders), leaders)


def sum_chains(rows: Array, following: Array, heads: Array, shares: xla.Shares | None) -> Array:
    _expect(rows, jnp.float32, len(rows), rows.shape[1])
    _expect(following, jnp.int32, len(following))
    sums = ShapeDtypeStruct((len(heads), rows.shape[1]), jnp.float32)
    operands = rows, following, *_shares(shares, len(following)), heads
    return _call("step_handlers.sum_chains", _row_plan(sums, heads), sums, *operands)


def keep_finite(new: list[Array], old: list[Array]) -> list[Array]:
    if any(array.dtype != jnp.float32 for array in new):
        return xla.keep_finite(new, old)
    count = len(new[0])
    for array, other in zip(new, old, strict=True):
        _expect(other, jnp.float32, *array.shape)
    flat = [array.reshape(count, -1) for array in (*new, *old)]
    plan = count, sum(map(_row_nanoseconds, new)) / 2, len(new)
    results = _types(*flat[: len(new)], ShapeDtypeStruct((count,), bool))
    *kept, finite = _call("step_handlers.keep_finite", plan, results, *flat, in_place=len(new))
    return [*(x.reshape(array.shape) for x, array in zip(kept, new, strict=True)), finite]


def descend(
    columns: dict[str, Array],
    keys: Array,
    slots: Array,
    fresh: Array,
    gradients: tuple[Array, Array, xla.Shares | None],
    writes: Array,
    *,
    step: Any,
    initial: hashing.InitialValues,
) -> list[Array]:
    """It is defined in `composed.py`."""
    (size, dim), (rows, following, shares) = columns["rows"].shape, gradients
    names, arrays = sorted(columns), jax.tree.leaves(columns)
    entries = tuple((name, columns[name].shape[1:], columns[name].dtype.name) for name in names)
    code = row_code.translate(step, entries, dim)
    assert code, "the caller has checked that the step can be translated"
    chex.assert_equal_shape_prefix([keys, *arrays], 1)
    _expect(columns["rows"], jnp.float32, size, dim)
    _expect(keys, jnp.uint32, size, 2)
    _expect(rows, jnp.float32, len(rows), dim)
    _expect(following, jnp.int32, len(slots))
    _expect(slots, jnp.int32, len(slots))
    _expect(fresh, jnp.bool_, len(slots))
    _expect(writes, jnp.uint32)
    settings = *ffi.register_row_step(code), initial.stream, len(arrays), names.index("rows")
    plan = len(slots), sum(map(_row_nanoseconds, arrays)), *settings, *map(_row_bytes, arrays)
    chains = rows, following, *_shares(shares, len(slots))
    others = keys, slots, fresh, writes, np.float32(initial.width)
    operands, results = (*arrays, *chains, *others), _types(*arrays, fresh)
    return _call("step_handlers.descend", plan, results, *operands, in_place=len(arrays))


def compact(flags: Array) -> list[Array]:
    _expect(flags, jnp.bool_, len(flags))
    results = ShapeDtypeStruct(flags.shape, jnp.int32), ShapeDtypeStruct((), jnp.int32)
    return _call("step_handlers.compact", _ALONE, results, flags)


def search(
    rows: Array, scales: Array, allowed: Array, start: Array, queries: Array, *, k: int
) -> list[Array]:
    """It is defined in `xla_search.py`."""
    (slots, dim), count, span = rows.shape, len(queries), allowed.shape[1]
    codes = rows.dtype == jnp.int8
    _expect(scales, jnp.float32, slots if codes else 0)
    _expect(allowed, jnp.bool_, 1 if len(allowed) == 1 else count, min(span, slots))
    _expect(start, jnp.int32)
    chex.assert_is_divisible(math.gcd(span, slots), LANES)
    _expect(queries, jnp.float32, count, dim)
    queries = jnp.pad(queries, ((0, 0), (0, -dim % PACKED_LANES)))
    padded_dim, width = queries.shape[1], _row_bytes(rows)
    threads = max(1, min(os.cpu_count() or 1, span * dim * count // _ELEMENTS_PER_THREAD))
    sieve = screening.make_sieve(queries, codes)
    # The bytes of each thread's scratch arrays, in the order of `search_handlers`.
    copied = COPIED_ROWS * width + 4 * PACKED_LANES
    scratch = [8 * count * k, 4 * len(sieve.units), copied]
    if sieve.screens:
        listed = CHUNK + LANES
        scratch += [
            listed,
            4 * listed,
            8 * listed,
            2 * LANES * padded_dim,
            4 * LANES,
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
    body = f"search_handlers.{'screen' if sieve.screens else 'scan'}_{rows.dtype.name}"
    call = jax.ffi.ffi_call(ffi.register(body), results, input_output_aliases={6: 2})
    return list(call(ffi.plan(body, *plan), *operands)[:2])


def _call(body: str, plan: tuple[Any, ...], results: Any, *operands: Any, in_place: int = 0) -> Any:
    """The first `in_place` operands share their buffers with the first results."""
    aliases = {1 + index: index for index in range(in_place)}
    call = jax.ffi.ffi_call(ffi.register(body), results, input_output_aliases=aliases)
    return call(ffi.plan(body, *plan), *operands)


def _types(*arrays: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def _shares(shares: xla.Shares | None, count: int) -> tuple[Any, Any]:
    """The sources and the factors of `count` entries, or two empty arrays."""
    sources, factors = shares or (np.zeros(0, np.int32), np.zeros(0, np.float32))
    _expect(sources, jnp.int32, count if shares else 0)
    _expect(factors, jnp.float32, len(sources))
    return sources, factors


def _cells(count: int) -> tuple[int, ShapeDtypeStruct]:
    """The scratch array in which `count` keys are grouped, and the logarithm of its size."""
    bits = (_CELLS_PER_KEY * count - 1).bit_length()
    return bits, ShapeDtypeStruct((2**bits,), jnp.int32)


def _probing(
    body: str,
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


def _expect(array: Any, dtype: Any, *shape: int) -> None:
    if (array.dtype, array.shape) != (dtype, shape):
        raise TypeError(
            f"expected {jnp.dtype(dtype)}{list(shape)}, not {array.dtype}{list(array.shape)}"
        )
