"""What a write adds up to: its metrics, and the table's counters afterwards."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmemlayer.kernels import Kernels
from jmemlayer.table import eviction
from jmemlayer.table.results import Metrics
from jmemlayer.table.shard import Grant
from jmemlayer.table.spec import CLOCK, TableSpec

_DTYPES = ("int32",) * 6 + ("float32",) * 2  # Of the fields of `Metrics`.


def time(counters: Any, given: Array | None = None) -> Array:
    """The time of a write: the one that was given, or else the next tick of the table's clock."""
    return (
        jnp.minimum(counters[CLOCK] + 1, np.uint32(eviction.MAX_TIME)) if given is None else given
    )


def settle(
    spec: TableSpec,
    counters: Array,
    given_time: Array | None,
    admitted: Array,
    grant: Grant,
    live: Array,
    non_finite: Array,
) -> tuple[Array, Metrics]:
    """The table's counters after a write, and the write's metrics."""
    shared = [np.float32(1 / spec.geometry.capacity), *([] if given_time is None else [given_time])]
    kernels = None if spec.placement else Kernels(spec.implementation)
    return _settle(kernels, counters, shared, admitted, grant, live, non_finite)


# It knows nothing of a table's shape, so all the tables of a model share one trace.
@functools.partial(jax.jit, static_argnums=0)
def _settle(
    kernels: Kernels | None,
    counters: Array,
    shared: list[Any],
    admitted: Array,
    grant: Grant,
    live: Array,
    non_finite: Array,
) -> tuple[Array, Metrics]:
    absent = grant.leads & grant.storable & (grant.slots < 0)
    aged = grant.evicted & ~grant.evicted_background
    masks = [
        grant.leads & (grant.slots >= 0) & ~grant.inserted,
        grant.inserted,
        grant.evicted,
        absent & admitted,
        absent & ~admitted,
        non_finite,
        aged,
        live,
    ]
    ages = jnp.maximum(time(counters, *shared[1:]), grant.evicted_at) - grant.evicted_at
    arrays = [mask.astype(jnp.int32) for mask in masks]
    arrays.append(jnp.where(aged, ages, 0).astype(jnp.float32))
    if kernels is None:  # The arrays are spread over a mesh, and only XLA can add those.
        advanced, metrics = _conclude(
            list(counters), shared, [x.sum(dtype=x.dtype) for x in arrays]
        )
        return jnp.stack(advanced), Metrics(*metrics)
    counters, *metrics = kernels.tally(counters, shared, arrays, _conclude, _DTYPES)
    return counters, Metrics(*metrics)


def _conclude(
    counters: list[Array], shared: list[Array], sums: list[Array]
) -> tuple[list[Array], list[Array]]:
    """From the sums to the new counters and the fields of `Metrics`. It may run inside a kernel."""
    (clock, writes, size), (share_of_a_slot, *given_time) = counters, shared
    hits, inserts, evictions, *not_written, aged, live, ages = sums
    size += (inserts - evictions).astype(jnp.uint32)
    # A batch of nothing but padding leaves no trace.
    clock = jnp.where(live > 0, jnp.maximum(clock, time(counters, *given_time)), clock)
    writes += (live > 0).astype(jnp.uint32)
    occupancy = size.astype(jnp.float32) * share_of_a_slot
    age = ages / jnp.maximum(aged, 1).astype(jnp.float32)
    return [clock, writes, size], [hits, inserts, evictions, *not_written, occupancy, age]
