"""MPZCH on the buckets of one device: discovery, claiming, and access to slots by number.

Slots are numbered over the whole table, and -1 stands for none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jmemlayer import kernels
from jmemlayer.jax_internals.ordering import after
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
    storable: Array  # If false, the entry only keeps its ID from eviction.
    admitted: Array  # If false, the ID is written where it is present, and not added.


class Grant(NamedTuple):
    """What became of each `SlotRequest`."""

    slots: Array  # The ID's own.
    leads: Array  # Of the occurrences of one ID, this is the one that counts.
    inserted: Array
    evicted: Array
    evicted_keys: Array
    evicted_at: Array  # When the evicted ID was last written.
    evicted_background: Array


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
        values = self._kernels.gather(self.columns[name], self._local(slots))
        self._reads.setdefault(name, []).append(values)
        return values

    def scatter(self, name: str, slots: Array, values: Any) -> None:
        column = self.columns[name]
        values = jnp.broadcast_to(jnp.asarray(values, column.dtype), slots.shape + column.shape[1:])
        slots = after(self._local(slots), self._reads.pop(name, ()))
        self.columns[name] = self._kernels.scatter(column, slots, values)

    def locate(self, keys: Array, live: Array | None = None) -> Located:
        """Discovery: where each live ID is, if anywhere. It changes nothing."""
        stored, window = (self.columns["tags"], self.columns["keys"]), self.spec.geometry.window
        if self.spec.on_one_cpu:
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

    def claim(
        self, homes: Array, limits: Array, found: Array, wanting: Array
    ) -> tuple[Array, Array]:
        """Action: a slot for each new ID that can have one, and the stamp that was there.

        In each round, every waiting ID asks for the best slot of its window, and the one that
        comes last in the batch gets it. The slots in `found` are never taken. The stamps of all
        the batch's slots may be left pinned, for the caller to set.
        """

        def claim_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
            stamps, to_pin, waiting, claimed, replaced = state
            shard = Shard(self.spec, {"stamps": stamps})
            shard.scatter("stamps", to_pin, jnp.uint32(eviction.PINNED))
            asked, seen = shard.oldest(jnp.where(waiting, homes, -1))
            waiting &= seen < limits
            leaders = grouping.find_leaders(self.spec.implementation, asked, waiting)
            won = leaders == grouping.positions(asked)
            claimed, replaced = jnp.where(won, asked, claimed), jnp.where(won, seen, replaced)
            to_pin = jnp.where(won, asked, -1)
            return shard.columns["stamps"], to_pin, waiting & ~won, claimed, replaced

        found = after(found, self._reads.pop("stamps", ()))
        nothing = jnp.full_like(found, -1), jnp.zeros_like(limits)
        state: tuple[Array, ...] = self.columns["stamps"], found, wanting, *nothing
        self.columns["stamps"], _, _, claimed, replaced = lax.while_loop(
            lambda state: state[2].any(), claim_round, state
        )
        return claimed, replaced

    def assign(self, request: SlotRequest, live: Array, now: Array) -> Grant:
        """Finds or makes a slot for each of some distinct IDs, and stamps it."""
        policy = self.spec.eviction
        found, present, homes, tags = self.locate(request.keys, live)
        previous = self.gather("stamps", found)
        limits = eviction.limit(policy, now, request.stamps)
        wanting = live & request.storable & request.admitted & ~present
        claimed, replaced = self.claim(homes, limits, found, wanting)

        evicted = replaced != eviction.FREE
        victims = jnp.where(evicted, claimed, -1)
        evicted_keys = self.gather("keys", victims)
        slots = jnp.maximum(found, claimed)
        victim_tiers = jnp.zeros(slots.shape, jnp.uint8)
        if request.tiers is not None:
            victim_tiers = self.gather("tiers", victims)
            self.scatter("tiers", jnp.where(request.stamps > previous, slots, -1), request.tiers)
        self.scatter("tags", claimed, tags)
        self.scatter("keys", claimed, request.keys)
        # A late event or a shorter lifetime never brings an ID's eviction forward.
        self.scatter("stamps", slots, jnp.maximum(previous, request.stamps))
        return Grant(
            slots=slots,
            leads=live,
            inserted=claimed >= 0,
            evicted=evicted,
            evicted_keys=evicted_keys,
            evicted_at=eviction.last_written(policy, replaced, victim_tiers),
            evicted_background=replaced == eviction.BACKGROUND,
        )

    def replace(self, slots: Array, fresh: Array, values: Columns) -> None:
        """Stores `values`. A `fresh` slot inherits nothing: its other columns become zeros."""
        for name in self.columns:
            if name in values:
                self.scatter(name, slots, values[name])
            elif name not in BOOKKEEPING:
                self.scatter(name, jnp.where(fresh, slots, -1), 0)

    def _local(self, slots: Array) -> Array:
        return slots - self._first_slot  # -1 stays negative, and so stays padding.

    def _global(self, slots: Array) -> Array:
        return jnp.where(slots >= 0, slots + self._first_slot, -1) if self.spec.placement else slots
