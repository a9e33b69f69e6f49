"""The item cache as a Flax NNX layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jmemlayer.kernels import Implementation
from jmemlayer.layers.optimizers import RowOptimizer
from jmemlayer.layers.table_layer import TableLayer
from jmemlayer.layers.writeback import L2, Writeback, straight_through
from jmemlayer.table import batches, defaults, explicit
from jmemlayer.table.eviction import Eviction
from jmemlayer.table.ids import Int64
from jmemlayer.table.results import Lookup
from jmemlayer.table.spec import WRITES
from jmemlayer.table.table import make_spec
from jmemlayer.table.updates import Assign, Partition


class MemoryLayer(TableLayer):
    """A cache of the item tower's output, which training writes and serving reads.

    Pass the tower's rows through it in your loss. `jml.value_and_grad` then stores them, so that
    serving can `read` an item's row instead of running the tower.

    Args:
        capacity: The number of slots, each of which holds one ID. It is rounded up. Allow 4
            slots for every 3 IDs.
        dim: The width of a row.
        read: Whether training sees the cache "after" its own write, or "before" it as serving
            would, misses included. Either way the gradient goes straight through to the tower.
        optimizer: None for Writeback, which stores the tower's output exactly. With an optax
            transformation, rows instead descend towards it on an L2 loss.
        num_features: How many int64 values, such as an item's author, are kept beside each row.
        eviction: Which ID gives way when a new one finds no free slot: `LRU()`, the default, or
            `TTL(...)`. With None, the new ID is refused.
        admission: The probability that a write adds a new ID; by default 1. A lower one keeps
            rare IDs out.
        max_probe: The number of neighbouring slots in which an ID may live; by default 255.
        num_buckets: The number of pieces into which the table can be sharded. By default it
            grows with the capacity, up to 1,024.
        dtype: The rows' type: float32 (the default), bfloat16, or int8, which holds just what
            serving reads.
        mesh: Shards the table over these devices.
        axes: The axes of `mesh` to shard over. By default, all.
        implementation: Which kernels run: "numba", "pallas", "pallas_interpret" or "xla". The
            default, "auto", picks the best for the device.

    Example:
        >>> import jmemlayer as jml
        >>> cache, ids = jml.MemoryLayer(capacity=100, dim=2), jml.int64([7])
        >>> _ = jml.value_and_grad(lambda cache: cache(ids, jnp.ones((1, 2))).sum())(cache)
        >>> cache.read(ids).rows.tolist()
        [[1.0, 1.0]]
    """

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        read: Literal["after", "before"] = defaults.READ_ORDER,
        optimizer: optax.GradientTransformation | None = None,
        num_features: int = 0,
        eviction: Eviction = defaults.EVICTION,
        admission: float = defaults.ADMISSION,
        max_probe: int = defaults.MAX_PROBE,
        num_buckets: int | None = None,
        dtype: DTypeLike = defaults.DTYPE,
        mesh: Mesh | None = None,
        axes: str | Sequence[str] | None = None,
        implementation: Implementation = defaults.IMPLEMENTATION,
    ) -> None:
        if read not in ("after", "before"):
            raise ValueError(f"read must be 'after' or 'before', not {read!r}")
        spec = make_spec(
            capacity, dim, num_features, eviction, admission, max_probe, num_buckets, dtype
        ).placed(implementation, mesh, axes)
        if optimizer is None:
            # Integer codes have no gradient, so they are assigned outright.
            super().__init__(spec, Assign() if spec.is_int8 else Writeback())
        else:
            by_row = RowOptimizer(optimizer, spec.dim, spec.read_dtype)
            super().__init__(dataclasses.replace(spec, state=by_row.columns), L2(by_row))
        self.read_order = read

    def __call__(
        self,
        ids: Int64,
        rows: Array,
        features: Int64 | None = None,
        *,
        store: Array | None = None,
        mask: Array | None = None,
        feature: str | None = None,
        background: Any = False,
    ) -> Array:
        """Caches the tower's `rows`, and returns the rows on which to compute the loss.

        It is `write_and_read` without the features.

        Args:
            ids: The IDs, in an array of any shape.
            rows: The item tower's output: `[*ids.shape, dim]`.
            features: `[*ids.shape, num_features]`. Without them an ID keeps those that it has.
            store: Rows to cache in place of `rows`, such as the tower's output without dropout.
            mask: False for padding, which is not written.
            feature: The name of the lifetime that applies, if the `TTL` has several.
            background: True, for all IDs or for each, refreshes a row without counting as a use.
                It suits pool items, which then never evict an item in use.
        """
        return self.write_and_read(
            ids, rows, features, store=store, mask=mask, feature=feature, background=background
        ).rows

    def write_and_read(
        self,
        ids: Int64,
        rows: Array,
        features: Int64 | None = None,
        *,
        store: Array | None = None,
        mask: Array | None = None,
        feature: str | None = None,
        background: Any = False,
    ) -> Lookup:
        """Records a write of the tower's `rows`, and returns what the loss should be computed on.

        Outside a training step, after `model.eval()`, it returns `read(ids)` instead.

        Args:
            ids: The IDs, in an array of any shape.
            rows: A row for each ID: `[*ids.shape, dim]`.
            features: `[*ids.shape, num_features]`. Without them an ID keeps those that it has.
            store: Rows to cache in place of `rows`, such as the tower's output without dropout.
            mask: False for padding, which is not written.
            feature: The name of the lifetime that applies, if the `TTL` has several.
            background: True, for all IDs or for each, refreshes a row without counting as a use.
                It suits pool items, which then never evict an item in use.
        """
        if self.purpose == "serve" or (self.purpose is None and self.deterministic):
            return self.read(ids)
        batch = batches.make_batch(self.spec, ids, rows, features, mask, feature, background)
        stored = batch if store is None else batches.with_store(batch, store)
        self._record(batches.flatten(stored))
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
        """Caches `rows` that the loss does not use, such as those of pool items.

        Args:
            ids: The IDs, in an array of any shape.
            rows: The item tower's output: `[*ids.shape, dim]`.
            features: `[*ids.shape, num_features]`. Without them an ID keeps those that it has.
            mask: False for padding, which is not written.
            feature: The name of the lifetime that applies, if the `TTL` has several.
            background: True, for all IDs or for each, refreshes a row without counting as a use.
                It suits pool items, which then never evict an item in use.
        """
        if self.purpose == "serve":
            raise RuntimeError("a published function cannot write to a MemoryLayer: use .read(ids)")
        batch = batches.make_batch(self.spec, ids, rows, features, mask, feature, background)
        self._record(batches.flatten(batch))

    def _after_write(self, batch: batches.Batch) -> Lookup:
        """What a read would return after this write, if no ID were repeated or refused."""
        ids = Int64(batch.keys)
        rows = lax.stop_gradient(batch.values["rows"]).astype(self.spec.read_dtype)
        if self.spec.is_int8:
            # Rounding would hide a NaN from the loss, so it is passed on.
            rows = jnp.where(jnp.isfinite(rows), self._rounded(rows), rows)
        if isinstance(self.rule, L2):
            slots = self.table.locate(ids)
            stored = self.table.take(slots) | {"keys": ids.words}
            step = self.table.counters[WRITES]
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
        stored, flat = jax.tree.map(
            lambda x: x.reshape(slots.size, *x.shape[slots.ndim :]), (stored, rows)
        )
        fresh, kernels = slots.reshape(-1) < 0, self.spec.batch_kernels
        partition = Partition(stored.__getitem__, lambda _: stored["keys"], fresh, step, kernels)
        return self.rule(partition, {"rows": flat})[0]["rows"].reshape(rows.shape)
