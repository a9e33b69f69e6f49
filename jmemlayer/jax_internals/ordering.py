"""Keeps XLA from copying a table.

XLA writes a buffer in place only if every read of it is sure to come first, and it goes by data
dependencies alone. So each write is made to depend on the reads that precede it in the program.
"""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# (id of a traced array, id of a result) -> a result that was read from that array. The trace
# keeps a result alive for as long as the program uses it.
_READS: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def after(value: Array, reads: Any) -> Array:
    """`value`, which XLA cannot compute before each array of the pytree `reads`."""
    arrays = pending(reads)
    if not arrays:
        return value
    # Some versions of XLA drop the barrier before they insert copies, so it is not enough.
    value, arrays = lax.optimization_barrier((value, arrays))
    return jnp.where(_never(arrays), jnp.zeros_like(value), value)


def summary(reads: Any) -> Array | None:
    """One scalar that stands for all of `reads`, when several writes must wait for the same."""
    arrays = pending(reads)
    if not arrays:
        return None
    # XLA copies cheap arithmetic into each of its users, but it computes a root only once.
    return jnp.sqrt(_never(lax.optimization_barrier(arrays)).astype(jnp.float32))


def pending(tree: Any) -> list[Array]:
    """The numeric arrays of `tree` that are yet to be computed."""
    traced = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    numeric = [x for x in traced if x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)]
    return [lax.stop_gradient(array) for array in numeric if array.size]


def note_read(source: Array, results: Any) -> None:
    """Remembers that `results` were read from `source`, for a later write to wait for."""
    for result in jax.tree.leaves(results):
        if _same_trace(source, result):
            _READS[id(source), id(result)] = result


def reads_of(source: Array) -> list[Array]:
    noted = [result for (key, _), result in list(_READS.items()) if key == id(source)]
    return [result for result in noted if _same_trace(source, result)]


def _same_trace(source: Any, result: Any) -> bool:
    # A result from inside a scan or a remat cannot be used outside it.
    traced = isinstance(source, jax.core.Tracer) and isinstance(result, jax.core.Tracer)
    return traced and source._trace is result._trace


def _never(arrays: list[Array]) -> Array:
    """False, in a way that XLA cannot see without computing each of `arrays`."""
    return functools.reduce(jnp.logical_or, map(_false_from, arrays))


@jax.jit
def _false_from(array: Array) -> Array:
    # One element; or all of each axis that is explicitly sharded, which cannot be sliced.
    spec = jax.typeof(array).sharding.spec
    sample = array[tuple(slice(1) if axis is None else slice(None) for axis in spec)]
    sample = sample.astype(jnp.float32)
    return ((sample < 0.25) & (sample > 0.75)).any()
