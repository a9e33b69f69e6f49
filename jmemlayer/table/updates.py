"""The operations that change a table, on flat batches, on one device or a mesh.

Every write takes one path: deduplicate the IDs, assign their slots, then let a `Rule` turn the
touched entries (the *cache partition*) into new ones, and scatter those.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmemlayer import kernels
from jmemlayer.kernels import xla
from jmemlayer.table import grouping, routing
from jmemlayer.table.routing import Step
from jmemlayer.table.shard import Columns, Grant, Shard, SlotRequest
from jmemlayer.table.spec import TableSpec

_CHUNK_ELEMENTS = 2**18  # Smaller chunks would not be worth a second thread.


class Partition(NamedTuple):
    """The touched slots, one entry each, with padding among them."""

    stored: Callable[[str], Array]  # Gathers a column. A fresh slot gives zeros.
    keys: Callable[[Any], Array]  # Gathers the keys, where its argument is true.
    fresh: Array  # The slot has just been given to its ID.
    step: Array  # The number of writes that the table has had.
    kernels: kernels.Kernels


class Rule(Protocol):
    """How a batch's values change the slots of its IDs. It must be hashable."""

    @property
    def takes_gradients(self) -> bool:
        """Whether rows are gradients, which add up for a repeated ID. Otherwise the last wins."""

    @property
    def computes(self) -> bool:
        """Whether it reads the partition, and may set results aside. If not, it is given None."""

    def __call__(self, partition: Any, values: Columns) -> tuple[Columns, Array | None]:
        """New entries for some columns; and where a non-finite result was set aside, if any.

        If it reads a column that it replaces, the new entries must depend on what it read.
        Otherwise XLA could not tell that the read comes first, and would copy the column.
        """


@runtime_checkable
class Fusable(Protocol):
    """A rule that may be the same as the `descend` kernel, which a CPU runs in one pass."""

    @property
    def kernel_options(self) -> dict[str, Any]:
        """That kernel's options; or none, if it could not run this rule in one pass."""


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
    leaders: Array | None = None  # The entry that leads those with its slot, if that is known.
    shares: xla.Shares | None = None  # If given, the rows are those of lists, not of entries.
    following: Array | None = None  # If given, the rows are yet to be summed along these chains.


def update(
    spec: TableSpec,
    columns: Columns,
    request: SlotRequest,
    values: Columns,
    shares: xla.Shares | None,
    live: Array,
    rule: Rule,
    now: Array,
    step: Array,
) -> tuple[Columns, tuple[Grant, Array, Array]]:
    """The new columns; and for each entry its grant, its changed slot, and if it was set aside."""
    rows = None
    if not (rule.computes or spec.placement or spec.is_int8):
        # The new rows do not depend on the slots, so one pass can both check and store them.
        values, rule = rule(None, values)[0], Assign()
        rows, request = values["rows"], request._replace(storable=None)

    def body(columns: Columns, entries: Any, live: Array, shared: Any) -> tuple[Columns, Any]:
        (request, values), (now, step) = entries, shared
        columns, grant = _assign(spec, now, rows)(columns, request, live)
        slots = grant.slots
        if spec.shares_home:
            homes, _ = spec.geometry.address(request.keys)
            slots = jnp.where((slots < 0) & request.admitted, homes, slots)
        leaders = None if spec.shares_home else grant.leaders
        change = _Change(slots, grant.inserted, values, grant.stored, leaders, shares)
        storing = live & grant.storable & (slots >= 0) & (rule.takes_gradients | grant.leads)
        columns, set_aside = _store(spec, rule, step)(columns, change, storing)
        set_aside = jnp.zeros_like(live) if set_aside is None else set_aside & storing
        return columns, (grant, jnp.where(storing & grant.leads, slots, -1), set_aside)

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
            storable=request.storable,
        )

    return deduplicated


def _store(spec: TableSpec, rule: Rule, writes: Array) -> Step:
    def step(columns: Columns, change: _Change, live: Array) -> tuple[Columns, Array | None]:
        shard, slots = Shard(spec, columns), jnp.where(live, change.slots, -1)

        def stored(name: str) -> Array:
            return shard.gather_to_replace(name, jnp.where(change.fresh, -1, slots))

        def keys(wanted: Any) -> Array:
            return shard.gather("keys", jnp.where(wanted, slots, -1))

        partition = Partition(
            stored, keys, change.fresh, writes, kernels.Kernels(spec.implementation)
        )
        values, set_aside = rule(partition, change.values)
        shard.replace(slots, change.fresh, values, change.has_row)
        return shard.columns, set_aside

    def slots(change: _Change) -> Array:
        return change.slots

    def fused(columns: Columns, change: _Change, live: Array) -> tuple[Columns, Array]:
        shard, slots = Shard(spec, columns), jnp.where(live, change.slots, -1)
        gradients = change.values["rows"], change.following, change.shares
        set_aside = shard.descend(slots, change.fresh, gradients, writes, **options)
        return shard.columns, set_aside

    if spec.on_one_cpu and isinstance(rule, Fusable) and (options := rule.kernel_options):
        return _summed_for_each_slot(spec, fused)
    local = _in_chunks(spec, step) if rule.computes else step
    if not rule.takes_gradients:
        return routing.at_owners(spec, local, slots)
    summed = _summed_for_each_slot(spec, local)
    if spec.placement is None:
        return summed
    return _summed_for_each_slot(spec, routing.at_owners(spec, summed, slots, "slots"))


def _in_chunks(spec: TableSpec, step: Step) -> Step:
    """On a CPU, a rule's temporaries should stay in the cache, and need no new pages."""
    run = kernels.Kernels(spec.implementation)

    def summed(change: _Change, heads: Array) -> Columns:
        assert change.following is not None
        rows = run.sum_chains(change.values["rows"], change.following, heads, change.shares)
        return {"rows": rows}

    def chunked(columns: Columns, change: _Change, live: Array) -> tuple[Columns, Array]:
        count, size = len(live), max(1, _CHUNK_ELEMENTS // spec.dim)
        if change.shares:  # Lists are often mostly padding, and even a lone ID costs a whole chunk.
            size = min(size, max(count // 16, size // 8, 1))
        if count < 2 * size or spec.likely_implementation != "numba":
            if change.following is not None:
                heads = jnp.where(live, grouping.positions(live), -1)
                change = change._replace(values=summed(change, heads))
            return step(columns, change, live)
        # Only live entries are visited, so a batch costs what its distinct IDs do.
        order, num_live = run.compact(live)
        order = jnp.pad(order, (0, -count % size), constant_values=-1)

        def chunk(index: Array, state: tuple[Columns, Array]) -> tuple[Columns, Array]:
            taken = lax.dynamic_slice_in_dim(order, index * size, size)
            gather = functools.partial(jax.tree.map, lambda array: run.gather(array, taken))
            values = gather(change.values) if change.following is None else summed(change, taken)
            part = _Change(gather(change.slots), gather(change.fresh), values)
            columns, set_aside = step(state[0], part, taken >= 0)
            return columns, run.scatter(state[1], taken, set_aside)

        chunks = (num_live + (size - 1)) // size
        return lax.fori_loop(0, chunks, chunk, (columns, jnp.zeros_like(live)))

    return chunked


def _summed_for_each_slot(spec: TableSpec, step: Step) -> Step:
    def summed(columns: Columns, change: _Change, live: Array) -> tuple[Columns, Array | None]:
        if change.leaders is None:
            leaders = grouping.find_leaders(spec.implementation, change.slots, live)
            fresh = xla.max_to_leaders(change.fresh, leaders)
        else:
            leaders, fresh = jnp.where(live, change.leaders, -1), change.fresh
        run = kernels.Kernels(spec.implementation)
        if spec.on_one_cpu or change.shares:  # Each chunk will add up its own.
            total = change._replace(fresh=fresh, following=run.chain(leaders))
        else:
            sums = run.sum_to_leaders(change.values["rows"], leaders)
            total = _Change(change.slots, fresh, {"rows": sums})
        columns, set_aside = step(columns, total, leaders == grouping.positions(live))
        return columns, jax.tree.map(lambda mask: grouping.from_leaders(mask, leaders), set_aside)

    return summed
