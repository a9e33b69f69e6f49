"""The jitted programs behind `Table`'s methods: any shape of batch, the clock, and reports."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmemlayer.jax_internals import audit, deferred
from jmemlayer.jax_internals.ordering import after
from jmemlayer.kernels import hashing
from jmemlayer.kernels.quantization import quantize_columns
from jmemlayer.table import batches, eviction, grouping, lookups, routing, updates
from jmemlayer.table.batches import Batch
from jmemlayer.table.geometry import DELETED_TAG, FIRST_TAG
from jmemlayer.table.ids import Int64
from jmemlayer.table.results import Lookup, Metrics, WriteReport
from jmemlayer.table.shard import Columns, Grant, SlotRequest
from jmemlayer.table.spec import CLOCK, SIZE, WRITES, TableSpec

_jit = functools.partial(jax.jit, static_argnums=0)


@_jit
def locate(spec: TableSpec, arrays: Columns, keys: Array) -> Array:
    return _look_up(spec, lookups.locate, arrays, keys)


@_jit
def read(spec: TableSpec, arrays: Columns, keys: Array) -> Lookup:
    rows, found, features = _look_up(spec, lookups.read, arrays, keys)
    if features is None:
        features = jnp.zeros((*found.shape, 0, 2), jnp.uint32)
    return Lookup(rows, found, Int64(features))


@_jit
def has_room(spec: TableSpec, arrays: Columns, keys: Array, now: Array | None) -> Array:
    now = _time(arrays[spec.counters_name], now)
    return _look_up(spec, lookups.has_room, arrays, keys, now)


@_jit
def take(spec: TableSpec, arrays: Columns, slots: Array) -> Columns:
    def by_slot(spec: TableSpec, columns: Columns, slots: Array) -> Columns:
        return lookups.take(spec, columns, slots[:, 0])

    return _look_up(spec, by_slot, arrays, slots[..., None])


@_jit
def quantize(spec: TableSpec, arrays: Columns) -> Columns:
    """The arrays of the int8 table `spec`, from those of a table of any dtype."""
    # Copies, because jit would hand back the source's own buffers, which may later be donated.
    columns = quantize_columns(jax.tree.map(jnp.copy, lax.stop_gradient(arrays)))
    return {name: columns[name] for name in spec.abstract_arrays()}


def _update(
    spec: TableSpec,
    arrays: Columns,
    batch: Batch,
    now: Array | None,
    reads: Any,
    rule: updates.Rule,
) -> tuple[Columns, WriteReport]:
    def run(columns: Columns, counters: Array, batch: Batch, now: Any) -> tuple[Any, ...]:
        now = _time(counters, now)
        request, values = _request(spec, batch, rule, now, counters[WRITES])
        # Entries that move from another table displace nothing.
        policy = spec if batch.stamps is None else dataclasses.replace(spec, eviction=None)
        columns, (grant, changed, set_aside) = updates.update(
            policy, columns, request, values, batch.mask, rule, now, counters[WRITES]
        )
        metrics, live = _metrics(spec, request, grant, batch.mask, set_aside, now)
        size = counters[SIZE] + (metrics["inserts"] - metrics["evictions"]).astype(jnp.uint32)
        advanced = jnp.stack([jnp.maximum(counters[CLOCK], now), counters[WRITES] + 1, size])
        counters = jnp.where(live > 0, advanced, counters)  # Mere padding leaves no trace.
        occupancy = size.astype(jnp.float32) / float(spec.geometry.capacity)
        written = batch.mask & request.storable & (grant.slots >= 0) & ~set_aside
        evicted = grant.leads & grant.evicted
        entries = (
            written,
            jnp.where(written, grant.slots, -1),
            evicted,
            Int64(jnp.where(evicted[:, None], grant.evicted_keys, 0)),
            changed,
        )
        return columns, counters, entries, Metrics(occupancy=occupancy, **metrics)

    arrays, (entries, metrics) = _change(spec, run, arrays, batch, reads, now)
    return arrays, WriteReport._make([*entries, metrics])


def _delete(spec: TableSpec, arrays: Columns, batch: Batch, reads: Any) -> tuple[Columns, Array]:
    def run(columns: Columns, counters: Array, batch: Batch) -> tuple[Any, ...]:
        slots = lookups.locate(spec, columns, batch.keys)
        present = batch.mask & (slots >= 0)
        leaders = grouping.find_leaders(spec.implementation, slots, present)
        freed = leaders == grouping.positions(slots)
        tombstones = {"tags": jnp.full(len(slots), DELETED_TAG, jnp.uint16)}
        columns = updates.put(spec, columns, slots, tombstones, freed)
        counters = counters.at[SIZE].subtract(freed.sum(dtype=jnp.uint32))
        return columns, counters, jnp.where(present, slots, -1), None

    arrays, (slots, _) = _change(spec, run, arrays, batch, reads)
    return arrays, slots


def _put(spec: TableSpec, arrays: Columns, batch: Batch, reads: Any) -> Columns:
    """Here the batch has a slot in place of each key."""

    def run(columns: Columns, counters: Array, batch: Batch) -> tuple[Any, ...]:
        slots = batch.keys[:, 0]
        live = (slots >= 0) & (slots < spec.geometry.capacity) & batch.mask
        before = lookups.take(spec, {"tags": columns["tags"]}, slots)["tags"]
        added, removed = _sums(
            spec, *(live & (tags >= FIRST_TAG) for tags in (batch.values["tags"], before))
        )
        columns = updates.put(spec, columns, slots, batch.values, after(live, before))
        return columns, counters.at[SIZE].add((added - removed).astype(jnp.uint32)), None, None

    return _change(spec, run, arrays, batch, reads)[0]


# By whether the arrays are donated.
UPDATE = {d: _jit(_update, static_argnums=(0, 5), donate_argnums=[1] * d) for d in (False, True)}
PUT = {d: _jit(_put, donate_argnums=[1] * d) for d in (False, True)}
DELETE = {d: _jit(_delete, donate_argnums=[1] * d) for d in (False, True)}


def _look_up(
    spec: TableSpec, operation: Callable[..., Any], arrays: Columns, keys: Array, *shared: Any
) -> Any:
    def run(arrays: Columns, keys: Array, *shared: Any) -> tuple[Columns, Any]:
        flat = _at_least_one(keys.reshape(-1, keys.shape[-1]))
        results = operation(spec, _columns(spec, arrays), flat, *shared)
        return {}, _unflatten(results, keys.shape[:-1])

    spec.check_arrays(arrays)
    return routing.under_mesh(spec.placement, run, keys[..., 0], arrays, keys, *shared)[1]


def _change(
    spec: TableSpec,
    operation: Callable[..., Any],
    arrays: Columns,
    batch: Batch,
    reads: Any,
    *shared: Any,
) -> tuple[Columns, Any]:
    """Runs `operation(columns, counters, flat batch) -> (columns, counters, entries, scalars)`."""

    def run(arrays: Columns, batch: Batch, reads: Any, *shared: Any) -> tuple[Columns, Any]:
        flat = batches.flatten(batch)
        mask = jnp.ones(len(flat.keys), bool) if flat.mask is None else flat.mask
        flat = jax.tree.map(_at_least_one, flat._replace(mask=mask))
        mask = audit.expect_donated(after(flat.mask, reads), len(arrays["tags"]), spec.shard_bytes)
        flat = flat._replace(mask=mask)
        arrays, flat, shared = deferred.vary_alike((arrays, flat, shared))
        columns, counters, entries, scalars = operation(
            _columns(spec, arrays), arrays[spec.counters_name], flat, *shared
        )
        results = _unflatten(entries, batch.keys.shape[:-1]), scalars
        return columns | {spec.counters_name: counters}, results

    spec.check_arrays(arrays)
    return routing.under_mesh(
        spec.placement, run, batch.keys[..., 0], arrays, batch, reads, *shared
    )


def _request(
    spec: TableSpec, batch: Batch, rule: updates.Rule, now: Array, writes: Array
) -> tuple[SlotRequest, Columns]:
    count = len(batch.keys)
    # Gradients add up in float32. Anything else must be finite in the dtype that a read returns.
    rows = batch.values["rows"].astype(jnp.float32 if rule.takes_gradients else spec.read_dtype)
    stamps = batch.stamps
    if stamps is None:
        tiers = jnp.zeros(count, jnp.uint8) if batch.tiers is None else batch.tiers
        stamps = eviction.stamp(spec.eviction, now, tiers)
    if batch.background is not None:
        stamps = jnp.where(batch.background, eviction.BACKGROUND, stamps)
    admitted = jnp.ones(count, bool)
    if spec.admission < 1 and batch.stamps is None:
        admitted = hashing.uniform(batch.keys, writes) < spec.admission
    request = SlotRequest(batch.keys, stamps, batch.tiers, finite_rows(rows), admitted)
    values = batch.values | {"rows": rows}
    # Before routing, so that only the codes cross the network.
    return request, quantize_columns(values) if spec.is_int8 else values


def _metrics(
    spec: TableSpec, request: SlotRequest, grant: Grant, live: Array, set_aside: Array, now: Array
) -> tuple[dict[str, Array], Array]:
    """All of `Metrics` but the occupancy; and the number of live entries."""
    absent = grant.leads & request.storable & (grant.slots < 0)
    aged = grant.leads & grant.evicted & ~grant.evicted_background
    masks = {
        "hits": grant.leads & (grant.slots >= 0) & ~grant.inserted,
        "inserts": grant.leads & grant.inserted,
        "evictions": grant.leads & grant.evicted,
        "refusals": absent & request.admitted,
        "unadmitted": absent & ~request.admitted,
        "non_finite": live & ~request.storable | set_aside & grant.leads,
    }
    ages = jnp.where(aged, jnp.maximum(now, grant.evicted_at) - grant.evicted_at, 0)
    *counts, num_aged, num_live, age = _sums(
        spec, *masks.values(), aged, live, ages.astype(jnp.float32)
    )
    age /= jnp.maximum(num_aged, 1).astype(jnp.float32)
    return dict(zip(masks, counts, strict=True), eviction_age=age), num_live


def finite_rows(rows: Array) -> Array:
    """Whether all of each row is finite. On a CPU a product is several times faster than `all`."""
    weights = jnp.full(rows.shape[-1], 2.0**-32, jnp.float32)  # So small that no sum overflows.
    return jnp.isfinite(jnp.dot(rows.astype(jnp.float32), weights, precision="highest"))


def _time(counters: Array, now: Array | None) -> Array:
    return jnp.minimum(counters[CLOCK] + 1, jnp.uint32(eviction.MAX_TIME)) if now is None else now


def _columns(spec: TableSpec, arrays: Columns) -> Columns:
    return {column.name: lax.stop_gradient(arrays[column.name]) for column in spec.columns}


def _sums(spec: TableSpec, *arrays: Array) -> Sequence[Array]:
    """Masks count as int32."""
    numbers = tuple(x.astype(jnp.int32) if x.dtype == bool else x for x in arrays)
    if not spec.on_one_cpu:
        return [x.sum(dtype=x.dtype) for x in numbers]
    # In one pass: there, each `sum` would be four operations.
    zeros = tuple(np.zeros((), x.dtype) for x in numbers)
    return lax.reduce(numbers, zeros, lambda a, b: tuple(map(lax.add, a, b)), (0,))


def _at_least_one(array: Array) -> Array:
    """Pads an empty batch with zeros, so that no kernel has to handle one."""
    return array if array.shape[0] != 0 else jnp.zeros((1, *array.shape[1:]), array.dtype)


def _unflatten(results: Any, shape: tuple[int, ...]) -> Any:
    empty = 0 in shape
    return jax.tree.map(lambda a: (a[:0] if empty else a).reshape(shape + a.shape[1:]), results)
