"""MPZCH on the buckets of one device: discovery, claiming, and access to slots by number.

Slots are numbered over the whole table, and -1 stands for none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jmemlayer import kernels
from jmemlayer.jax_internals.ordering import after
from jmemlayer.kernels import xla
from jmemlayer.table import eviction, grouping
from jmemlayer.table.spec import BOOKKEEPING, TableSpec

Columns = dict[str, Array]


class Located(NamedTuple):
    slots: Array
    found: Array
    homes: Array
    tags: Array


class SlotRequest(NamedTuple):
    """IDs that ask for a slot."""

    keys: Array
    stamps: Array
    tiers: Array | None
    # If false, the entry only keeps its ID from eviction. None leaves it to `Shard.assign`'s rows.
    storable: Array | None
    admitted: Array  # If false, the ID is written where it is present, and not added.
    known: Array | None = None  # Where `locate` found it, if the table has not changed since.


class Grant(NamedTuple):
    """What became of each `SlotRequest`."""

    slots: Array  # The ID's own.
    leads: Array  # Of the occurrences of one ID, this is the one that counts.
    inserted: Array
    evicted: Array
    evicted_keys: Array
    evicted_at: Array  # When the evicted ID was last written.
    evicted_background: Array
    storable: Array  # Its row is finite.
    stored: Array | None  # Its row is in place already. Only if `Shard.assign` was given the rows.
    leaders: Array | None  # The position of the occurrence that leads. Only without a mesh.


class Shard:
    """One device's part of each column. Writing replaces the entries of `columns`."""

    def __init__(self, spec: TableSpec, columns: Columns) -> None:
        self.spec, self.columns = spec, dict(columns)
        self._kernels = kernels.Kernels(spec.implementation)
        self._first_slot = (
            lax.axis_index(spec.placement.axes) * spec.shard_slots if spec.placement else 0
        )
        self._reads: dict[str, list[Array]] = {}

    def gather(self, name: str, slots: Array) -> Array:
        """A column's entries. A later `scatter` to that column waits for them."""
        values = self.gather_to_replace(name, slots)
        self._reads.setdefault(name, []).append(values)
        return values

    def gather_to_replace(self, name: str, slots: Array) -> Array:
        """Entries from which the column's new ones are computed, which is wait enough."""
        return self._kernels.gather(self.columns[name], self._local(slots))

    def scatter(self, name: str, slots: Array, values: Any) -> None:
        column = self.columns[name]
        values = jnp.broadcast_to(jnp.asarray(values, column.dtype), slots.shape + column.shape[1:])
        slots = after(self._local(slots), self._reads.pop(name, ()))
        self.columns[name] = self._kernels.scatter(column, slots, values)

    def locate(self, keys: Array, live: Array | None = None) -> Located:
        """Discovery: where each live ID is, if anywhere. It changes nothing."""
        stored, window = (self.columns["tags"], self.columns["keys"]), self.spec.geometry.window
        if self.spec.placement is None:
            slots, found, homes, tags = self._kernels.locate(*stored, keys, **window)
            if live is not None:
                slots, found = jnp.where(live, slots, -1), live & found
            return Located(slots, found, homes, tags)
        homes, tags = self.spec.geometry.address(keys)
        asked = self._local(homes if live is None else jnp.where(live, homes, -1))
        slots = self._kernels.probe(*stored, tags, keys, asked, **window)
        return Located(self._global(slots), slots >= 0, homes, tags)

    def locate_rows(self, keys: Array, live: Array | None) -> tuple[Located, Array]:
        """`locate`, and each ID's row."""
        spec, columns = self.spec, self.columns
        if spec.on_one_cpu and spec.is_int8 and live is None and not spec.shares_home:
            *found, rows = self._kernels.locate_dequantized(
                columns["tags"],
                columns["keys"],
                columns["rows"],
                columns["scales"],
                keys,
                **spec.geometry.window,
            )
            return Located(*found), rows
        located = self.locate(keys, live)
        slots = located.slots
        if spec.shares_home:
            slots = jnp.where(located.found, slots, located.homes)
        if not spec.is_int8:
            return located, self.gather("rows", slots)
        quantized = columns["rows"], columns["scales"]
        return located, self._kernels.gather_dequantized(*quantized, self._local(slots))

    def oldest(self, homes: Array) -> tuple[Array, Array]:
        """The best slot of each window for a new ID, and that slot's stamp."""
        slots, stamps = self._kernels.oldest(
            self.columns["stamps"], self._local(homes), **self.spec.geometry.window
        )
        return self._global(slots), stamps

    def assign(self, request: SlotRequest, live: Array, now: Array, rows: Array | None) -> Grant:
        """Finds or makes a slot for each live ID, and stamps it. An ID may be repeated.

        The batch's own IDs are never evicted. New IDs choose in turn, from the end of the batch.
        If the `rows` to be stored are given, the kernel finds which are storable, and may store
        some while it has them at hand.
        """
        policy, geometry, names = self.spec.eviction, self.spec.geometry, ("tags", "keys", "stamps")
        ranks = grouping.ranks(live, live if request.storable is None else request.storable)
        limits = jnp.where(request.admitted, eviction.limit(policy, now, request.stamps), 0)
        results = self._kernels.assign(
            *(self.columns[name] for name in names),
            *(request.keys, ranks, request.stamps, limits),
            known=None if request.known is None else self._local(request.known),
            rows=None if rows is None else (self.columns["rows"], rows),
            num_buckets=geometry.num_buckets,
            **geometry.window,
        )
        self.columns.update(zip(names, results, strict=False))
        leaders, slots, previous, inserted, evicted_keys, *checked = results[len(names) :]
        storable, stored = request.storable, None
        if checked:
            self.columns["rows"], storable, stored = checked
        assert storable is not None

        slots, replaced = self._global(slots), jnp.where(inserted, previous, eviction.FREE)
        evicted = replaced != eviction.FREE
        victim_tiers = jnp.zeros(slots.shape, jnp.uint8)
        if request.tiers is not None:
            victim_tiers = self.gather("tiers", jnp.where(evicted, slots, -1))
            stamps, tiers = (
                xla.max_to_leaders(x, leaders) for x in (request.stamps, request.tiers)
            )
            self.scatter("tiers", jnp.where(inserted | (stamps > previous), slots, -1), tiers)
        return Grant(
            slots=jnp.where(
                live, slots.at[leaders].get(mode="clip", wrap_negative_indices=False), -1
            ),
            leads=leaders == grouping.positions(live),
            inserted=inserted,
            evicted=evicted,
            evicted_keys=evicted_keys,
            evicted_at=eviction.last_written(policy, replaced, victim_tiers),
            evicted_background=replaced == eviction.BACKGROUND,
            storable=storable,
            stored=stored,
            leaders=None if self.spec.placement else leaders,
        )

    def replace(self, slots: Array, fresh: Array, values: Columns, has_row: Array | None) -> None:
        """Stores `values`. A `fresh` slot inherits nothing: its other columns become zeros."""
        for name in self.columns:
            if name == "rows" and has_row is not None:
                self.scatter(name, jnp.where(has_row, -1, slots), values[name])
            elif name in values:
                self.scatter(name, slots, values[name])
            elif name not in BOOKKEEPING:
                self.scatter(name, jnp.where(fresh, slots, -1), 0)

    def descend(self, slots: Array, fresh: Array, *others: Any, **options: Any) -> Array:
        """Runs the kernel on the rows and their state. Returns where a step was not taken."""
        names = sorted(["rows", *(column.name for column in self.spec.state)])
        stepped = {name: self.columns.pop(name) for name in names}
        self.replace(slots, fresh, {}, None)
        *columns, set_aside = self._kernels.descend(
            stepped, self.columns["keys"], slots, fresh, *others, **options
        )
        self.columns.update(zip(names, columns, strict=True))
        return set_aside

    def _local(self, slots: Array) -> Array:
        # -1 stays negative, and so stays padding.
        return slots - self._first_slot if self.spec.placement else slots

    def _global(self, slots: Array) -> Array:
        return jnp.where(slots >= 0, slots + self._first_slot, -1) if self.spec.placement else slots
