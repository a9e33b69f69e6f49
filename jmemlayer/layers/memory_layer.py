"""The item cache as a Flax NNX layer."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jmemlayer.layers.optimizers import RowOptimizer
from jmemlayer.layers.table_layer import TableLayer
from jmemlayer.layers.writeback import L2, Writeback, straight_through
from jmemlayer.table import batches, explicit
from jmemlayer.table.ids import Int64
from jmemlayer.table.results import Lookup
from jmemlayer.table.spec import WRITES
from jmemlayer.table.table import make_spec
from jmemlayer.table.updates import Partition


class MemoryLayer(TableLayer):
    """A cache of the item tower's output, which training writes and serving reads.

    Args:
        capacity, dim, **options: Those of `Table.create`.
        read: Whether training sees the cache "after" its own write, or "before" it as serving
            would, misses included. Either way the gradient goes straight through to the tower.
        optimizer: None for Writeback, which stores the tower's output exactly. With an optax
            transformation, rows instead descend towards it on an L2 loss.
    """

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        read: Literal["after", "before"] = "after",
        optimizer: optax.GradientTransformation | None = None,
        **options: Any,
    ) -> None:
        if read not in ("after", "before"):
            raise ValueError(f"read must be 'after' or 'before', not {read!r}")
        spec = make_spec(capacity, dim, **options)
        if optimizer is None:
            super().__init__(spec, Writeback())
        else:
            by_row = RowOptimizer(optimizer, spec.dim, spec.dtype)
            super().__init__(dataclasses.replace(spec, state=by_row.columns), L2(by_row))
        self.read_order = read

    def __call__(
        self, ids: Int64, rows: Array, features: Int64 | None = None, **options: Any
    ) -> Array:
        """The rows of `write_and_read`."""
        return self.write_and_read(ids, rows, features, **options).rows

    def write_and_read(
        self,
        ids: Int64,
        rows: Array,
        features: Int64 | None = None,
        *,
        store: Array | None = None,
        **options: Any,
    ) -> Lookup:
        """Records a write of the tower's `rows`, and returns what the loss should be computed on.

        Outside a training step, after `model.eval()`, it returns `read(ids)` instead.

        Args:
            ids, rows, features, **options: Those of `write`.
            store: Rows to cache in place of `rows`, such as the tower's output without dropout.
        """
        if self.purpose == "serve" or (self.purpose is None and self.deterministic):
            return self.read(ids)
        batch = batches.make_batch(self.spec, ids, rows, features, **options)
        self.write(ids, rows if store is None else store, features, **options)
        rows = jnp.asarray(rows, jnp.result_type(rows, float))
        seen = self.read(ids) if self.read_order == "before" else self._after_write(batch)
        return seen._replace(rows=straight_through(rows, seen.rows.astype(rows.dtype)))

    def write(
        self,
        ids: Int64,
        rows: Array,
        features: Int64 | None = None,
        *,
        mask: Array | None = None,
        feature: str | None = None,
        background: Any = False,
    ) -> None:
        """Records a write with no loss, as for pool items. The arguments are `Table.write`'s."""
        if self.purpose == "serve":
            raise RuntimeError("a published function cannot write to a MemoryLayer: use .read(ids)")
        batch = batches.make_batch(self.spec, ids, rows, features, mask, feature, background)
        self._record(batches.flatten(batch))

    def _after_write(self, batch: batches.Batch) -> Lookup:
        """Each entry as if it were its ID's only occurrence, and had found a slot."""
        ids, rows = (
            Int64(batch.keys),
            lax.stop_gradient(batch.values["rows"]).astype(self.spec.dtype),
        )
        if isinstance(self.rule, L2):
            slots = self.table.locate(ids)
            stored = self.table.take(slots) | {"keys": ids.words}
            step = self.table.arrays[self.spec.counters_name][WRITES]
            rows = explicit.automatic(
                self._stepped, explicit.like(slots), stored, slots, rows, step
            )
        if "features" in batch.values:
            features = Int64(batch.values["features"])
        elif self.spec.num_features:
            features = self.read(ids).features
        else:
            features = Int64(jnp.zeros((*ids.shape, 0, 2), jnp.uint32))
        return Lookup(rows, jnp.ones(ids.shape, bool), features)

    def _stepped(self, stored: dict[str, Array], slots: Array, rows: Array, step: Array) -> Array:
        flat = jax.tree.map(lambda x: x.reshape(slots.size, *x.shape[slots.ndim :]), (stored, rows))
        partition = Partition(flat[0].__getitem__, slots.reshape(-1) < 0, step)
        return self.rule(partition, {"rows": flat[1]})[0]["rows"].reshape(rows.shape)
