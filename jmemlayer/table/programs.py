"""The jitted programs behind `Table`'s methods: any shape of batch, the clock, and reports."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmemlayer import kernels
from jmemlayer.jax_internals import audit, deferred, trace_cache
from jmemlayer.jax_internals.ordering import after
from jmemlayer.kernels import hashing, xla
from jmemlayer.kernels.quantization import quantize_columns
from jmemlayer.table import accounts, batches, eviction, grouping, lookups, routing, updates
from jmemlayer.table.batches import Batch
from jmemlayer.table.geometry import DELETED_TAG, FIRST_TAG
from jmemlayer.table.ids import Int64
from jmemlayer.table.results import Lookup, WriteReport
from jmemlayer.table.shard import Columns, SlotRequest
from jmemlayer.table.spec import SIZE, WRITES, TableSpec

_jit = functools.partial(jax.jit, static_argnums=0)


@_jit
def locate(spec: TableSpec, arrays: Columns, keys: Array) -> Array:
    return _look_up(spec, lookups.locate, arrays, keys)


@_jit
def read(spec: TableSpec, arrays: Columns, keys: Array) -> Lookup:
    rows, found, features, _ = _look_up(spec, lookups.read, arrays, keys)
    if features is None:
        features = jnp.zeros((*found.shape, 0, 2), jnp.uint32)
    return Lookup(rows, found, Int64(features))


@functools.partial(jax.jit, static_argnums=(0, 4))
def read_with_slots(
    spec: TableSpec,
    arrays: Columns,
    keys: Array,
    mask: Array | None,
    initial: hashing.InitialValues | None,
) -> tuple[Array, Array]:
    def read(spec: TableSpec, columns: Columns, keys: Array, mask: Array | None) -> Any:
        rows, found, _, slots = lookups.read(spec, columns, keys, slots=True)
        if initial is not None:
            wanted = ~found if mask is None else ~found & _at_least_one(mask.reshape(-1))
            rows = spec.batch_kernels.initialize(rows, keys, wanted, initial)
        return rows, slots

    return _look_up(spec, read, arrays, keys, mask)


@functools.partial(jax.jit, static_argnums=(0, 5))
def pool(
    spec: TableSpec,
    arrays: Columns,
    slots: Array,
    offsets: Array,
    extras: Columns,
    missing: hashing.InitialValues | None,
) -> Array:
    """Runs the `pool` kernel on a table that is not sharded."""
    extras = extras | ({"scales": arrays["scales"]} if spec.is_int8 else {})
    operands = lax.stop_gradient((arrays["rows"], slots, offsets, extras))
    return kernels.Kernels(spec.implementation).pool(*operands, missing)


@_jit
def has_room(spec: TableSpec, arrays: Columns, keys: Array, now: Array | None) -> Array:
    now = accounts.time(arrays[spec.counters_name], now)
    return _look_up(spec, lookups.has_room, arrays, keys, now)


@_jit
def take(spec: TableSpec, arrays: Columns, slots: Array) -> Columns:
    def by_slot(spec: TableSpec, columns: Columns, slots: Array) -> Columns:
        return lookups.take(spec, columns, slots[:, 0])

    return _look_up(spec, by_slot, arrays, slots[..., None])


@functools.partial(trace_cache.Program, constants=1)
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
    def run(columns: Columns, counters: Array, batch: Batch, given_time: Any) -> tuple[Any, ...]:
        now = accounts.time(counters, given_time)
        # Gradients add up in float32. Anything else must be finite in the dtype of a read.
        rows = batch.values["rows"].astype(jnp.float32 if rule.takes_gradients else spec.read_dtype)
        finite, nonzero = _inspect(spec, batch, rows)
        # A lookup with a gradient of zero, such as a pool item's, does not count as using its ID.
        given = nonzero if rule.takes_gradients else batch.mask
        live = given if batch.spoiled is None else given & ~batch.spoiled
        request = _request(spec, batch, finite, now, counters[WRITES])
        values = batch.values | {"rows": rows}
        if spec.is_int8:  # Before routing, so that only the codes cross the network.
            values = quantize_columns(values)
        # Only `resize` and imports bring their own stamps, and their entries must evict nothing.
        policy = spec if batch.stamps is None else dataclasses.replace(spec, eviction=None)
        columns, (grant, changed, set_aside) = updates.update(
            policy, columns, request, values, batch.shares, live, rule, now, counters[WRITES]
        )
        usable = live & grant.storable
        non_finite = given & ~usable | set_aside & grant.leads
        counters, metrics = accounts.settle(
            spec, counters, given_time, request.admitted, grant, live, non_finite
        )
        written = usable & (grant.slots >= 0) & ~set_aside
        entries = (
            written,
            jnp.where(written, grant.slots, -1),
            grant.evicted,
            Int64(grant.evicted_keys),
            changed,
        )
        return columns, counters, entries, metrics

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
    """`Table.put`. Its batch has a slot in place of each key."""

    def run(columns: Columns, counters: Array, batch: Batch) -> tuple[Any, ...]:
        slots = batch.keys[:, 0]
        live = (slots >= 0) & (slots < spec.geometry.capacity) & batch.mask
        before = lookups.take(spec, {"tags": columns["tags"]}, slots)["tags"]
        added, removed = (live & (tags >= FIRST_TAG) for tags in (batch.values["tags"], before))
        growth = added.sum(dtype=jnp.uint32) - removed.sum(dtype=jnp.uint32)
        columns = updates.put(spec, columns, slots, batch.values, after(live, before))
        return columns, counters.at[SIZE].add(growth), None, None

    return _change(spec, run, arrays, batch, reads)[0]


# Each has two programs: index it with whether the table's arrays are donated.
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


def _inspect(spec: TableSpec, batch: Batch, rows: Array) -> list[Array]:
    """Whether each entry's row is finite, and whether it is live and not all zeros."""
    if batch.shares is None:
        return spec.batch_kernels.inspect_rows(rows, batch.mask)
    sources, factors = batch.shares
    flags = spec.batch_kernels.inspect_rows(rows, jnp.ones(len(rows), bool))
    finite, nonzero = (xla.gather(each, sources) for each in flags)
    return [finite & jnp.isfinite(factors), nonzero & (factors != 0) & batch.mask]


def _request(
    spec: TableSpec, batch: Batch, finite: Array, now: Array, writes: Array
) -> SlotRequest:
    count = len(batch.keys)
    stamps = batch.stamps
    if stamps is None:
        tiers = jnp.zeros(count, jnp.uint8) if batch.tiers is None else batch.tiers
        stamps = eviction.stamp(spec.eviction, now, tiers)
    if batch.background is not None:
        stamps = jnp.where(batch.background, eviction.BACKGROUND, stamps)
    admitted = jnp.ones(count, bool)
    if spec.admission < 1 and batch.stamps is None:
        admitted = hashing.uniform(batch.keys, writes) < spec.admission
    return SlotRequest(batch.keys, stamps, batch.tiers, finite, admitted, batch.slots)


def _columns(spec: TableSpec, arrays: Columns) -> Columns:
    return {column.name: lax.stop_gradient(arrays[column.name]) for column in spec.columns}


def _at_least_one(array: Array) -> Array:
    """Pads an empty batch with zeros, so that no kernel has to handle one."""
    return array if array.shape[0] != 0 else jnp.zeros((1, *array.shape[1:]), array.dtype)


def _unflatten(results: Any, shape: tuple[int, ...]) -> Any:
    empty = 0 in shape
    return jax.tree.map(lambda a: (a[:0] if empty else a).reshape(shape + a.shape[1:]), results)
