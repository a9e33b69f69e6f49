"""The operations that change a table, on flat batches, on one device or a mesh.

Every write takes one path: deduplicate the IDs, assign their slots, then let a `Rule` turn the
touched entries (the *cache partition*) into new ones, and scatter those.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmemlayer import kernels
from jmemlayer.kernels import xla
from jmemlayer.table import grouping, routing
from jmemlayer.table.routing import Step
from jmemlayer.table.shard import Columns, Grant, Shard, SlotRequest
from jmemlayer.table.spec import TableSpec

_CHUNK_ELEMENTS = 2**18


class Partition(NamedTuple):
    """The touched slots, one entry each, with padding among them."""

    stored: Callable[[str], Array]  # Gathers a column. A fresh slot gives its key, or zeros.
    fresh: Array
    step: Array  # The number of writes that the table has had.


class Rule(Protocol):
    """How a batch's values change the slots of its IDs. It must be hashable."""

    @property
    def takes_gradients(self) -> bool:
        """Whether rows are gradients, which add up for a repeated ID. Otherwise the last wins."""

    @property
    def computes(self) -> bool:
        """Whether it reads the partition, and may set results aside. If not, it is given None."""

    def __call__(self, partition: Any, values: Columns) -> tuple[Columns, Array | None]:
        """New entries for some columns; and where a non-finite result was set aside, if any."""


@dataclasses.dataclass(frozen=True)
class Assign:
    """Stores the values as they are."""

    takes_gradients = computes = False

    def __call__(self, partition: Partition, values: Columns) -> tuple[Columns, None]:
        return values, None


class _Change(NamedTuple):
    slots: Array
    fresh: Array
    values: Columns
    has_row: Array | None = None  # Its row was stored while its slot was assigned.


def update(
    spec: TableSpec,
    columns: Columns,
    request: SlotRequest,
    values: Columns,
    live: Array,
    rule: Rule,
    now: Array,
    step: Array,
) -> tuple[Columns, tuple[Grant, Array, Array, Array]]:
    """The new columns; and for each entry: its grant, storable, its changed slot, set aside."""
    rows = None
    if not (rule.computes or spec.placement or spec.is_int8):
        # The new rows do not depend on the slots, so one pass can both check and store them.
        values, rule = rule(None, values)[0], Assign()
        rows = values["rows"]

    def body(columns: Columns, entries: Any, live: Array, shared: Any) -> tuple[Columns, Any]:
        (request, values), (now, step) = entries, shared
        columns, grant = _assign(spec, now, rows)(columns, request, live)
        slots = grant.slots
        if spec.shares_home:
            homes, _ = spec.geometry.address(request.keys)
            slots = jnp.where((slots < 0) & request.admitted, homes, slots)
        change = _Change(slots, grant.inserted, values, grant.stored)
        storable = request.storable if grant.storable is None else grant.storable
        storing = live & storable & (slots >= 0) & (rule.takes_gradients | grant.leads)
        columns, set_aside = _store(spec, rule, step)(columns, change, storing)
        set_aside = jnp.zeros_like(live) if set_aside is None else set_aside & storing
        return columns, (grant, storable, jnp.where(storing & grant.leads, slots, -1), set_aside)

    return routing.on_shards(spec, body, columns, (request, values), live, (now, step))


def put(spec: TableSpec, columns: Columns, slots: Array, values: Columns, live: Array) -> Columns:
    """Overwrites distinct `slots`: with `values`, and with zeros in the other columns."""

    def step(columns: Columns, entries: tuple[Array, Columns], live: Array) -> tuple[Columns, None]:
        shard, (slots, values) = Shard(spec, columns), entries
        for name in columns:
            shard.scatter(name, jnp.where(live, slots, -1), values.get(name, 0))
        return shard.columns, None

    def body(columns: Columns, entries: Any, live: Array, _: None) -> tuple[Columns, None]:
        return routing.at_owners(spec, step, lambda entries: entries[0])(columns, entries, live)

    return routing.on_shards(spec, body, columns, (slots, values), live, None)[0]


def _assign(spec: TableSpec, now: Array, rows: Array | None) -> Step:
    def step(columns: Columns, request: SlotRequest, live: Array) -> tuple[Columns, Grant]:
        shard = Shard(spec, columns)
        grant = shard.assign(request, live, now, rows)
        return shard.columns, grant

    def homes(request: SlotRequest) -> Array:
        return spec.geometry.address(request.keys)[0]

    if spec.placement is None:
        return step
    # Who gets a contested slot must not depend on the mesh, so an owner sees all claims at once.
    return _once_for_each_id(spec, routing.at_owners(spec, step, homes, "everything"))


def _once_for_each_id(spec: TableSpec, step: Step) -> Step:
    """So that a popular ID crosses the network once from each device."""

    def deduplicated(columns: Columns, request: SlotRequest, live: Array) -> tuple[Columns, Grant]:
        leaders = grouping.find_leaders(
            spec.implementation, request.keys, live, preferred=request.storable
        )
        leads = leaders == grouping.positions(live)
        stamps, tiers = jax.tree.map(
            lambda array: xla.max_to_leaders(array, leaders), (request.stamps, request.tiers)
        )
        columns, grant = step(columns, request._replace(stamps=stamps, tiers=tiers), leads)
        # Repeats share their leader's slot. What is counted or reported stays with the leader.
        return columns, grant._replace(
            slots=jnp.where(live, grouping.from_leaders(grant.slots, leaders), -1),
            leads=grant.leads & leads,
            inserted=grant.inserted & leads,
            evicted=grant.evicted & leads,
        )

    return deduplicated


def _store(spec: TableSpec, rule: Rule, writes: Array) -> Step:
    def step(columns: Columns, change: _Change, live: Array) -> tuple[Columns, Array | None]:
        shard, slots = Shard(spec, columns), jnp.where(live, change.slots, -1)

        def stored(name: str) -> Array:
            inherited = slots if name == "keys" else jnp.where(change.fresh, -1, slots)
            return shard.gather(name, inherited)

        values, set_aside = rule(Partition(stored, change.fresh, writes), change.values)
        shard.replace(slots, change.fresh, values, change.has_row)
        return shard.columns, set_aside

    def slots(change: _Change) -> Array:
        return change.slots

    local = _in_chunks(spec, step) if rule.computes else step
    if not rule.takes_gradients:
        return routing.at_owners(spec, local, slots)
    summed = _summed_for_each_slot(spec, local)
    if spec.placement is None:
        return summed
    return _summed_for_each_slot(spec, routing.at_owners(spec, summed, slots, "slots"))


def _in_chunks(spec: TableSpec, step: Step) -> Step:
    """On a CPU, a rule's temporaries should stay in the cache, and need no new pages."""
    size = max(1, _CHUNK_ELEMENTS // spec.dim)

    def chunked(columns: Columns, change: _Change, live: Array) -> tuple[Columns, Array]:
        count = len(live)
        if count < 2 * size or spec.likely_implementation != "numba":
            return step(columns, change, live)
        # Only live entries are visited, so a batch costs what its distinct IDs do.
        (order,) = jnp.nonzero(live, size=count + -count % size, fill_value=-1)
        gather = kernels.Kernels(spec.implementation).gather

        def chunk(index: Array, state: tuple[Columns, Array]) -> tuple[Columns, Array]:
            taken = lax.dynamic_slice_in_dim(order, index * size, size).astype(jnp.int32)
            part = jax.tree.map(lambda array: gather(array, taken), change)
            columns, set_aside = step(state[0], part, taken >= 0)
            return columns, xla.scatter(state[1], taken, set_aside)

        chunks = (live.sum(dtype=jnp.int32) + (size - 1)) // size
        return lax.fori_loop(0, chunks, chunk, (columns, jnp.zeros_like(live)))

    return chunked


def _summed_for_each_slot(spec: TableSpec, step: Step) -> Step:
    def summed(columns: Columns, change: _Change, live: Array) -> tuple[Columns, Array | None]:
        leaders = grouping.find_leaders(spec.implementation, change.slots, live)
        leads = leaders == grouping.positions(live)
        total = _Change(
            change.slots,
            xla.max_to_leaders(change.fresh, leaders),
            {
                "rows": kernels.Kernels(spec.implementation).sum_to_leaders(
                    change.values["rows"], leaders
                )
            },
        )
        columns, set_aside = step(columns, total, leads)
        return columns, jax.tree.map(lambda mask: grouping.from_leaders(mask, leaders), set_aside)

    return summed
