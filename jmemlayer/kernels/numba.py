"""The CPU kernels as JAX functions. Each means what its namesake in `xla.py` does.

The native code reads raw bytes, so shapes and dtypes are checked here.
"""

import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jmemlayer.kernels import numba_ffi, numba_handlers
from jmemlayer.kernels.numba_intrinsics import TAG_LANES


def probe(
    tags: Array,
    keys: Array,
    query_tags: Array,
    query_keys: Array,
    homes: Array,
    *,
    bucket_size: int,
    max_probe: int,
) -> Array:
    _expect(query_tags, jnp.uint32, len(query_keys))
    _expect(homes, jnp.int32, len(query_keys))
    call = _call(numba_handlers.probe, ShapeDtypeStruct(homes.shape, jnp.int32))
    return call(*_probe_operands(tags, keys, query_keys, bucket_size, max_probe), query_tags, homes)


def locate(
    tags: Array, keys: Array, query_keys: Array, *, bucket_size: int, max_probe: int
) -> tuple[Array, Array]:
    """The hash and `probe` fused, for a whole table: the slots, and whether each is a hit.

    It leaves XLA no arithmetic, and XLA runs such a program on the calling thread. The hand-over
    to another thread would take longer than 2,000 lookups.
    """
    count = len(query_keys)
    results = [((count,), jnp.int32), ((count,), bool), ((2, count), jnp.uint32)]
    call = _call(numba_handlers.locate, [ShapeDtypeStruct(*result) for result in results])
    slots, found, _ = call(*_probe_operands(tags, keys, query_keys, bucket_size, max_probe))
    return slots, found


def oldest(stamps: Array, homes: Array, *, bucket_size: int, max_probe: int) -> tuple[Array, Array]:
    _expect(stamps, jnp.uint32, len(stamps))
    results = ShapeDtypeStruct(homes.shape, jnp.int32), ShapeDtypeStruct(homes.shape, jnp.uint32)
    _expect(homes, jnp.int32, len(homes))
    sizes = _window(stamps, bucket_size, max_probe)
    slots, lowest = _call(numba_handlers.oldest, results)(sizes, stamps, homes)
    return slots, lowest


def gather(column: Array, slots: Array) -> Array:
    _expect(slots, jnp.int32, len(slots))
    result = ShapeDtypeStruct((len(slots), *column.shape[1:]), column.dtype)
    return _call(numba_handlers.gather, result)(_row_bytes(column), column, slots)


def gather_dequantized(codes: Array, scales: Array, slots: Array) -> Array:
    _expect(codes, jnp.int8, len(codes), codes.shape[1])
    _expect(scales, jnp.float32, len(codes))
    _expect(slots, jnp.int32, len(slots))
    result = ShapeDtypeStruct((len(slots), codes.shape[1]), jnp.float32)
    return _call(numba_handlers.gather_dequantized, result)(codes, scales, slots)


def scatter(column: Array, slots: Array, values: Array) -> Array:
    _expect(slots, jnp.int32, len(slots))
    _expect(values, column.dtype, len(slots), *column.shape[1:])
    result = ShapeDtypeStruct(column.shape, column.dtype)
    call = _call(numba_handlers.scatter, result, input_output_aliases={1: 0})
    return call(_row_bytes(column), column, slots, values)


def _call(handler: Callable[[int], int], results: Any, **options: Any) -> Callable[..., Any]:
    name, _ = numba_ffi.register(handler)
    return jax.ffi.ffi_call(name, results, vmap_method="sequential", **options)


def _expect(array: Array, dtype: Any, *shape: int) -> None:
    chex.assert_shape(array, shape)
    if array.dtype != dtype:
        raise TypeError(f"expected {jnp.dtype(dtype)}{list(shape)}, not {array.dtype}")


def _probe_operands(
    tags: Array, keys: Array, query_keys: Array, bucket_size: int, max_probe: int
) -> tuple[Any, ...]:
    _expect(tags, jnp.uint16, len(tags))
    _expect(keys, jnp.uint32, len(tags), 2)
    _expect(query_keys, jnp.uint32, len(query_keys), 2)
    padded = jnp.pad(tags, (0, TAG_LANES - len(tags))) if len(tags) < TAG_LANES else tags
    return _window(tags, bucket_size, max_probe), padded, keys, query_keys


def _window(column: Array, bucket_size: int, max_probe: int) -> np.ndarray:
    chex.assert_is_divisible(len(column), bucket_size)
    chex.assert_scalar_in(max_probe, 1, bucket_size)
    return np.array([bucket_size, max_probe, len(column) // bucket_size], np.int32)


def _row_bytes(column: Array) -> np.ndarray:
    return np.array([math.prod(column.shape[1:]) * column.dtype.itemsize], np.int32)
