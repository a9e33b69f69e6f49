"""Moves entries into a table of another capacity, a chunk at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.table import allocation, eviction, explicit
from jmemlayer.table.batches import Batch
from jmemlayer.table.geometry import FIRST_TAG, Geometry
from jmemlayer.table.spec import BOOKKEEPING, SIZE, TableSpec
from jmemlayer.table.table import Table
from jmemlayer.table.updates import Assign

_CHUNK_BYTES = 2**25
_MAX_CHUNK = 2**16
_AGE_BANDS = 32


def resize(
    table: Table, capacity: int, *, max_probe: int | None = None, drop_oldest: bool = False
) -> Table:
    """Returns a copy of `table` with another capacity. Not for use under `jit`.

    Rows, features, recency and optimizer state are kept.

    Args:
        table: The table to copy, which is left as it is.
        capacity: The new number of slots. It is rounded up.
        max_probe: The number of slots in which an ID may live. By default it is that of `table`.
        drop_oldest: If some entries do not fit, leaves out those written longest ago, or nearest
            their deadline, instead of raising `ValueError`.

    Example:
        >>> table, _ = Table.create(capacity=8, dim=2).write(np.array([7]), np.ones((1, 2)))
        >>> larger = resize(table, 1000)
        >>> larger.capacity, int(larger.size)
        (1000, 1)
    """
    geometry = Geometry.fitting(capacity, max_probe or table.spec.geometry.max_probe)
    spec = dataclasses.replace(table.spec, geometry=geometry)
    if spec.frozen:
        raise TypeError("a quantised table cannot be resized: resize the table that it came from")
    size = int(table.size)
    lost = size - geometry.capacity
    if lost <= 0:
        resized = fill(spec, _chunks(table, 0, eviction.PINNED))
        lost = size - int(resized.size)
    if lost > 0:
        if not drop_oldest:
            raise ValueError(
                f"{lost:,} of {size:,} entries would not fit in {geometry.capacity:,} slots. Use a"
                " larger capacity or max_probe, or pass drop_oldest=True."
            )
        resized = Table({}, spec)  # Frees the first attempt.
        bands = itertools.pairwise(_age_bounds(table))
        resized = fill(spec, (c for high, low in bands for c in _chunks(table, low, high)))
    old, new = table.arrays[table.spec.counters_name], resized.arrays[spec.counters_name]
    return Table(resized.arrays | {spec.counters_name: old.at[SIZE].set(new[SIZE])}, spec)


def adapt(table: Table, spec: TableSpec) -> Table:
    """`table` with the eviction and optimizer state of `spec`, which has the same geometry.

    Each ID keeps the time of its last write. The state of another optimizer starts afresh.
    """
    arrays, old = dict(table.arrays), table.spec
    if spec.state != old.state:
        arrays |= allocation.allocate(spec, [column.name for column in spec.state])
    if spec.eviction != old.eviction:
        stamps = arrays["stamps"]
        tiers = arrays["tiers"] if "tiers" in arrays else jnp.zeros_like(stamps, jnp.uint8)
        restamp = functools.partial(eviction.restamp, old.eviction, spec.eviction)
        arrays["stamps"], arrays["tiers"] = explicit.automatic(
            restamp, explicit.like(stamps), stamps, tiers
        )
    return Table({name: arrays[name] for name in spec.abstract_arrays()}, spec)


def fill(spec: TableSpec, chunks: Iterable[Batch]) -> Table:
    """A new table with the entries of `chunks`. Those that come first are never displaced."""
    table = Table.empty(spec)
    for chunk in chunks:
        table, _ = table.update(chunk, Assign(), now=0, donate=True)
        jax.block_until_ready(table)  # Or every chunk would be in memory, waiting its turn.
    return table


def chunk_size(spec: TableSpec) -> int:
    slot_bytes = spec.shard_bytes // spec.shard_slots
    return max(1, min(_MAX_CHUNK, _CHUNK_BYTES // slot_bytes, spec.geometry.capacity))


def _chunks(table: Table, low: int, high: int) -> Iterator[Batch]:
    """The entries whose stamps are in `[low, high)`."""
    size = chunk_size(table.spec)
    for start in range(0, table.capacity, size):
        slots = _dealt(table, np.arange(start, start + size))
        yield _chunk(table, slots, np.array([low, high], np.uint32))


@jax.jit
def _chunk(table: Table, slots: jax.Array, bounds: jax.Array) -> Batch:
    taken = table.take(slots)
    stamps = taken["stamps"]
    wanted = (taken["tags"] >= FIRST_TAG) & (stamps >= bounds[0]) & (stamps < bounds[1])
    values = {name: column for name, column in taken.items() if name not in BOOKKEEPING}
    return Batch(taken["keys"], values, wanted, taken.get("tiers"), stamps=stamps)


def _dealt(table: Table, positions: np.ndarray) -> np.ndarray:
    """Slots from each bucket in turn, so that a chunk is spread over all devices."""
    geometry = table.spec.geometry
    offsets, buckets = np.divmod(positions, geometry.num_buckets)
    slots = buckets * geometry.bucket_size + offsets
    return np.where(positions < geometry.capacity, slots, -1).astype(np.int32)


def _age_bounds(table: Table) -> list[int]:
    """Descending stamps that divide the entries into bands of about equal size."""
    size = chunk_size(table.spec)
    spread = np.linspace(0, table.capacity - 1, size).astype(np.int64)
    stamps = table.take(_dealt(table, spread))["stamps"]
    everywhere = table.arrays[table.spec.counters_name].sharding
    used = np.sort(np.asarray(jax.device_put(stamps, everywhere)))
    used = used[used != eviction.FREE]
    inner = np.unique(used[:: max(1, len(used) // _AGE_BANDS)])[::-1]
    return [eviction.PINNED, *map(int, inner), 0]
