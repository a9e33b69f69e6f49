"""The part of streaming that runs in the step: it hands over the slots that a write touched."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import PartitionSpec

from jmemlayer.jax_internals.callback import hand_over
from jmemlayer.layers.table_layer import Change, TableLayer, collector, table_layers
from jmemlayer.table import routing
from jmemlayer.table.spec import SIZE, WRITES, Placement
from jmemlayer.table.table import Table

# The columns of `Record.words`. BEFORE and AFTER each hold the table's writes and its size.
SLOT, BEFORE, AFTER, TAG = 0, slice(1, 3), slice(3, 5), 5
KEY, FEATURES = slice(6, 8), slice(8, None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    """The slots that one commit or deletion changed, among padding. A `scan` adds leading axes."""

    words: Any  # uint32[n, 8 + 2 * num_features]: few arrays make a cheap hand-over.
    rows: Any  # [n, dim] floats; or [n, dim + 4] from an int8 table: codes, then the scale.
    path: str = dataclasses.field(metadata={"static": True})


@contextlib.contextmanager
def collect(model: Any = None, tables: Collection[str] | None = None) -> Iterator[list[Record]]:
    """Inside a jitted step, gathers its changes to be returned, in place of a host callback.

    Return the list from the step, and pass it to `Streamer.update` or `Capture.add`.

    Args:
        model: The NNX module that the step changes. Its commits and deletions are gathered even if
            it was split, or the step compiled, before any `Streamer` existed. Without it, only
            those of layers that a `Streamer` or a `Capture` has hooked are.
        tables: The paths of the layers of `model` to gather; by default, all. `Streamer.tables`
            spares the step the work for tables that are not served.

    Example:
        >>> import jmemlayer as jml
        >>> from flax import nnx
        >>> @nnx.jit
        ... def step(cache, ids, rows):
        ...     with collect(cache) as changes:
        ...         jml.committing(jml.MemoryLayer.write)(cache, ids, rows)
        ...     return changes
        >>> len(step(jml.MemoryLayer(capacity=100, dim=2), jml.int64([7]), jnp.ones((1, 2))))
        1
    """
    layers = table_layers(model)
    if unknown := set(tables or ()) - set(layers):
        raise ValueError(f"the model has no tables {sorted(unknown)}; it has {list(layers)}")
    paths = {layers[path]: path for path in (layers if tables is None else tables)}
    trace = get_opaque_trace_state()
    records: list[Record] = []

    def gather(layer: TableLayer, change: Change) -> bool:
        path = layer.on_change.path if isinstance(layer.on_change, Tap) else paths.get(layer)
        # What an inner scan or jit computes cannot be returned from the outer function.
        if path is None or get_opaque_trace_state() != trace:
            return False
        if change.slots.size:
            records.append(Record(*_changed_entries(layer.table, change), path))
        return True

    token = collector.set(gather)
    try:
        yield records
    finally:
        collector.reset(token)


@dataclasses.dataclass(frozen=True, eq=False)
class Tap:
    """A layer's `on_change`. `enqueue` and `note_replaced` must neither wait nor raise."""

    path: str
    enqueue: Callable[[Record], None]
    note_replaced: Callable[[str], None]

    def __call__(self, table: Table, change: Change | None) -> None:
        placement, counters = table.spec.placement, table.arrays[table.spec.counters_name]
        if change is None:
            _call(lambda _: self.note_replaced(self.path), placement, counters)
        elif change.slots.size:
            _call(self._receive, placement, *_changed_entries(table, change))

    def _receive(self, words: Any, rows: Any) -> None:
        self.enqueue(Record(words, rows, self.path))


def _call(receive: Callable[..., None], placement: Placement | None, *arrays: Array) -> None:
    """Calls `receive` now; or, while a step is traced, whenever that step runs."""
    if isinstance(arrays[0], jax.core.Tracer):
        hand_over(receive, *arrays, mesh=placement.mesh if placement else None)
    else:
        receive(*arrays)


def _changed_entries(table: Table, change: Change) -> tuple[Array, Array]:
    """The words and the rows of a `Record`."""
    slots = change.slots.reshape(-1)
    counters = change.counters_before, table.arrays[table.spec.counters_name]
    return _pack(table.spec.placement, slots, table.take(slots), counters)


@functools.partial(jax.jit, static_argnums=0)
def _pack(
    placement: Placement | None, slots: Array, entries: dict[str, Array], counters: Any
) -> tuple[Array, Array]:
    def pack(slots: Array, entries: dict[str, Array], counters: Any) -> tuple[Any, Any]:
        columns = [
            slots,
            *(
                jnp.broadcast_to(c[index], slots.shape)
                for c in counters
                for index in (WRITES, SIZE)
            ),
            *(entries[k] for k in ("tags", "keys", "features") if k in entries),
        ]
        words = jnp.concatenate([c.astype(jnp.uint32).reshape(len(slots), -1) for c in columns], 1)
        rows = entries["rows"]
        if "scales" in entries:
            rows = jnp.hstack([rows, lax.bitcast_convert_type(entries["scales"], jnp.int8)])
        packed = words, rows
        # Merges the shards, so that the process that appends has them all.
        return {}, lax.with_sharding_constraint(packed, PartitionSpec()) if placement else packed

    return routing.under_mesh(placement, pack, jnp.zeros(()), slots, entries, counters)[1]
