"""The collision-free table, as an immutable pytree."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jmemlayer.jax_internals import ordering
from jmemlayer.kernels import Implementation, Target, resolve
from jmemlayer.kernels.hashing import InitialValues
from jmemlayer.kernels.quantization import dequantize
from jmemlayer.table import allocation, batches, defaults, eviction, programs, searching
from jmemlayer.table.eviction import Eviction
from jmemlayer.table.geometry import FIRST_TAG, Geometry, check_count
from jmemlayer.table.ids import Int64
from jmemlayer.table.results import Items, Lookup, Matches, WriteReport
from jmemlayer.table.spec import CLOCK, ROW_DTYPES, SIZE, TableSpec
from jmemlayer.table.updates import Assign, Rule


def make_spec(
    capacity: int,
    dim: int,
    num_features: int,
    eviction: Eviction,
    admission: float,
    max_probe: int,
    num_buckets: int | None,
    dtype: DTypeLike,
) -> TableSpec:
    """Checks the options of `Table.create`, which the layers share."""
    if jnp.dtype(dtype).name not in ROW_DTYPES:
        raise ValueError(f"dtype must be float32, bfloat16 or int8, not {jnp.dtype(dtype).name}")
    geometry = Geometry.fitting(capacity, max_probe, num_buckets)
    return TableSpec(geometry, dim, jnp.dtype(dtype).name, num_features, eviction, admission)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A table of rows by 64-bit ID, in which no two IDs ever share a row.

    It is an immutable pytree, so a write returns a new table. Its methods work under `jit`, `scan`
    and donation, on IDs of any shape. Make one with `Table.create`.

    Example:
        >>> table = Table.create(capacity=1000, dim=2)
        >>> table, report = table.write(np.array([2**40 + 5]), np.array([[1.0, 2.0]]))
        >>> out = table.read(np.array([2**40 + 5, 5]))
        >>> out.found.tolist(), out.rows.tolist()
        ([True, False], [[1.0, 2.0], [0.0, 0.0]])
    """

    arrays: dict[str, Array]
    spec: TableSpec = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        capacity: int,
        dim: int,
        *,
        num_features: int = 0,
        eviction: Eviction = defaults.EVICTION,
        admission: float = defaults.ADMISSION,
        max_probe: int = defaults.MAX_PROBE,
        num_buckets: int | None = None,
        dtype: DTypeLike = defaults.DTYPE,
        mesh: Mesh | None = None,
        axes: str | Sequence[str] | None = None,
        implementation: Implementation = defaults.IMPLEMENTATION,
    ) -> Table:
        """Creates an empty table.

        Args:
            capacity: The number of slots, each of which holds one ID. It is rounded up. Allow 4
                slots for every 3 IDs.
            dim: The width of a row.
            num_features: How many int64 values, such as an item's author, are kept beside each row.
            eviction: Which ID gives way when a new one finds no free slot: `LRU()`, the default, or
                `TTL(...)`. With None, the new ID is refused.
            admission: The probability that a write adds a new ID; by default 1. A lower one keeps
                rare IDs out.
            max_probe: The number of neighbouring slots in which an ID may live; by default 255.
            num_buckets: The number of pieces into which the table can be sharded. By default it
                grows with the capacity, up to 1,024.
            dtype: The rows' type: float32 (the default), bfloat16, or int8, which quantises
                rows as they are written.
            mesh: Shards the table over these devices.
            axes: The axes of `mesh` to shard over. By default, all.
            implementation: Which kernels run: "numba", "pallas", "pallas_interpret" or "xla". The
                default, "auto", picks the best for the device.
        """
        spec = make_spec(
            capacity, dim, num_features, eviction, admission, max_probe, num_buckets, dtype
        ).placed(implementation, mesh, axes)
        return cls.empty(spec)

    @classmethod
    def empty(cls, spec: TableSpec) -> Table:
        """Internal: an empty table of this `spec`."""
        return cls(allocation.allocate(spec), spec)

    @property
    def capacity(self) -> int:
        """The number of slots, after rounding up."""
        return self.spec.geometry.capacity

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self.spec.dim

    @property
    def num_features(self) -> int:
        """How many int64 values are kept beside each row."""
        return self.spec.num_features

    @property
    def dtype(self) -> np.dtype:
        """The type in which rows are stored."""
        return jnp.dtype(self.spec.dtype)

    @property
    def implementation(self) -> str:
        """The kernels that run where the table now is."""
        tags = self.arrays.get("tags")
        concrete = isinstance(tags, Array) and not isinstance(tags, jax.core.Tracer)
        if self.spec.implementation != "auto" or not concrete:
            return self.spec.likely_implementation
        return resolve("auto", Target.of(next(iter(self.arrays["tags"].sharding.device_set))))

    @property
    def counters(self) -> Array:
        """Internal: the clock, the number of writes and the size, in one array."""
        self.spec.check_arrays(self.arrays)
        return self.arrays[self.spec.counters_name]

    @property
    def size(self) -> Array:
        """The number of IDs stored."""
        return self.counters[SIZE].astype(jnp.int32)

    @property
    def clock(self) -> Array:
        """The latest `now` of any write; by default, the number of writes."""
        return self.counters[CLOCK]

    def read(self, ids: Int64 | np.ndarray) -> Lookup:
        """Returns the row and the features of each of `ids`; zeros and `found=False` for a miss.

        Reading changes nothing, so it does not protect an ID from eviction.
        """
        return self._noted(programs.read(self.spec, self.arrays, batches.make_keys(ids)))

    def locate(self, ids: Int64 | np.ndarray) -> Array:
        """Returns the int32 slot of each of `ids`, or -1 for one that is not stored."""
        return self._noted(programs.locate(self.spec, self.arrays, batches.make_keys(ids)))

    def search(
        self,
        queries: Any,
        k: int,
        *,
        exclude: Int64 | np.ndarray | None = None,
        exclude_mask: Any = None,
        where: Mapping[int, Any] | None = None,
    ) -> Matches:
        """Finds, for each query, the `k` IDs whose rows have the highest inner product with it.

        No row is passed over. Scores are summed in float32, in an order that is each
        implementation's own, so two implementations can swap rows whose scores differ only by
        rounding. Of equal scores the lower slot comes first. A NaN score is never returned.

        Args:
            queries: `[..., dim]`.
            k: If fewer IDs qualify, the last places have `found=False`.
            exclude: IDs to leave out: `[count]` for all queries, or `[..., count]` for each.
            exclude_mask: False for padding in `exclude`.
            where: By the index of a feature, the value that it must have or a `Between`. A value
                is a scalar, or one for each query. All conditions must hold.

        Example:
            >>> table = Table.create(capacity=1000, dim=2, num_features=1)
            >>> rows, regions = np.array([[1.0, 0], [2, 0], [3, 0]]), np.array([[7], [7], [8]])
            >>> table, _ = table.write(np.array([10, 20, 30]), rows, regions)
            >>> best = table.search(np.array([[1.0, 1.0]]), k=2, where={0: 7})
            >>> np.asarray(best.ids).tolist(), best.scores.tolist()
            ([[20, 10]], [[2.0, 1.0]])
        """
        request = searching.make_request(self.spec, queries, exclude, exclude_mask, where)
        k = check_count("k", k, searching.MAX_K)
        return self._noted(searching.search(self.spec, self.arrays, request, k))

    def has_room(self, ids: Int64 | np.ndarray, *, now: Any = None) -> Array:
        """Returns whether each ID would get a slot, if it were new and were written alone.

        Args:
            ids: The IDs, in an array of any shape.
            now: The time of that write, which decides what has expired under a `TTL`.
        """
        batches.check_writable(self.spec)
        keys, now = batches.make_keys(ids), batches.make_time(now)
        return self._noted(programs.has_room(self.spec, self.arrays, keys, now))

    def read_with_slots(
        self, ids: Int64 | np.ndarray, initial: InitialValues | None = None, mask: Any = None
    ) -> tuple[Array, Array]:
        """Internal: the rows of `read` and the slots of `locate`, from one search.

        With `initial`, an ID that is not stored gets its initial row, unless `mask` is false.
        """
        keys = batches.make_keys(ids)
        return self._noted(programs.read_with_slots(self.spec, self.arrays, keys, mask, initial))

    def pool(
        self,
        ids: Int64,
        offsets: Array,
        weights: Array | None,
        initial: InitialValues | None = None,
    ) -> tuple[Array, Array, Array]:
        """Internal: the weighted sums of lists of rows, and then `read_with_slots`' results.

        It is for a table on one device. Unless those rows are used, none is gathered. If they are,
        pass what they feed to a later write's `after`. `kernels.composed.pool` has the arguments.
        """
        keys = batches.make_keys(ids)
        rows, slots = programs.read_with_slots(self.spec, self.arrays, keys, None, initial)
        extras = {} if weights is None else {"weights": weights.reshape(-1)}
        extras |= {"keys": keys.reshape(-1, 2)} if initial else {}
        sums = programs.pool(self.spec, self.arrays, slots.reshape(-1), offsets, extras, initial)
        return self._noted(sums), rows, slots

    def take(self, slots: Any) -> dict[str, Array]:
        """Returns what is stored in `slots`, as a dict by column. A slot of -1 gives zeros."""
        return self._noted(programs.take(self.spec, self.arrays, jnp.asarray(slots, jnp.int32)))

    def write(
        self,
        ids: Int64 | np.ndarray,
        rows: Any,
        features: Int64 | np.ndarray | None = None,
        *,
        mask: Any = None,
        now: Any = None,
        feature: str | None = None,
        background: Any = False,
        after: Any = None,
        donate: bool = False,
    ) -> tuple[Table, WriteReport]:
        """Stores `rows`. The last occurrence of a repeated ID wins; a non-finite row is skipped.

        Args:
            ids: The IDs, in an array of any shape.
            rows: A row for each ID: `[*ids.shape, dim]`.
            features: `[*ids.shape, num_features]`. Without them an ID keeps those that it has.
            mask: False for padding.
            now: The step, or the event time in seconds. By default the clock advances by 1.
            feature: The name of the lifetime that applies, if the `TTL` has several.
            background: True, for all IDs or for each, refreshes a row without counting as a use.
                Such an ID evicts none that is in use, and is itself evicted first.
            after: Results of a `scan`, `remat` or inner `jit` that read this table. Unless the
                write waits for them, XLA copies the table. Other reads are tracked for you.
            donate: Outside `jit`, writes in place; this table must not be used again.

        Returns:
            The new table, and a report of what happened to each ID.
        """
        batch = batches.make_batch(self.spec, ids, rows, features, mask, feature, background)
        return self.update(batch, Assign(), now=now, after=after, donate=donate)

    def update(
        self,
        batch: batches.Batch,
        rule: Rule,
        *,
        now: Any = None,
        after: Any = None,
        donate: bool = False,
    ) -> tuple[Table, WriteReport]:
        """Internal: the general write, on which `write`, Writeback and optimizers are built."""
        arrays, report = programs.UPDATE[donate](
            self.spec, self.arrays, batch, batches.make_time(now), self._reads(after), rule
        )
        return Table(arrays, self.spec), report

    def delete(
        self, ids: Int64 | np.ndarray, *, mask: Any = None, after: Any = None, donate: bool = False
    ) -> tuple[Table, Array]:
        """Removes IDs, and frees their slots.

        Args:
            ids: The IDs, in an array of any shape.
            mask: False for padding.
            after: As in `write`.
            donate: Outside `jit`, deletes in place; this table must not be used again.

        Returns:
            The new table, and the slot that each ID had, or -1 if it was not stored.
        """
        batches.check_writable(self.spec)
        keys = batches.make_keys(ids)
        batch = batches.Batch(keys, {}, batches.make_mask(mask, keys.shape[:-1]))
        arrays, slots = programs.DELETE[donate](self.spec, self.arrays, batch, self._reads(after))
        return Table(arrays, self.spec), slots

    def put(self, slots: Any, entries: dict[str, Any], *, donate: bool = False) -> Table:
        """Overwrites slots with what `take` gave, to keep a replica of a table up to date.

        The two tables must have the same capacity, buckets and columns. This one may be read-only.

        Args:
            slots: Distinct slots; -1 is padding.
            entries: For each column, an entry for each slot.
            donate: Outside `jit`, writes in place; this table must not be used again.
        """
        slots = jnp.asarray(slots, jnp.int32)
        given = {name: (array.shape, array.dtype.name) for name, array in entries.items()}
        wanted = {name: (slots.shape + shape, dtype) for name, shape, dtype in self.spec.columns}
        if given != wanted:
            raise ValueError(f"this table takes the entries {wanted}, not {given}")
        batch = batches.Batch(slots[..., None], entries)
        return Table(
            programs.PUT[donate](self.spec, self.arrays, batch, self._reads(None)), self.spec
        )

    def quantize(self, *, writable: bool = False) -> Table:
        """Returns a copy with int8 rows, as serving uses, and no optimizer state.

        Args:
            writable: Keeps the eviction state, so that training can go on in int8. By default the
                copy is read-only, for serving.
        """
        self.spec.check_arrays(self.arrays)
        if writable:
            batches.check_writable(self.spec)
        if self.spec.frozen:
            return self
        spec = self.spec.quantized(writable)
        return Table(self._noted(programs.quantize(spec, self.arrays)), spec)

    def items(self) -> Items:
        """Copies the contents to the host. Not for use under `jit`."""
        self.spec.check_arrays(self.arrays)
        slots = np.flatnonzero(np.asarray(self.arrays["tags"]) >= FIRST_TAG).astype(np.int32)

        def column(name: str, *shape: int) -> np.ndarray:
            if name not in self.arrays:
                return np.zeros((len(slots), *shape), np.uint32)
            return np.asarray(self.arrays[name])[slots]

        rows, written = column("rows"), None
        if self.spec.is_int8:
            rows = dequantize(rows, column("scales"))
        if not self.spec.frozen:
            stamps, tiers = jnp.asarray(column("stamps")), jnp.asarray(column("tiers"))
            written = np.asarray(eviction.last_written(self.spec.eviction, stamps, tiers))
        ids, features = Int64(column("keys")), Int64(column("features", 0, 2))
        return Items(np.asarray(ids), rows, np.asarray(features), slots, written)

    def __repr__(self) -> str:
        return (
            f"Table(capacity={self.capacity}, dim={self.dim}, dtype={self.spec.dtype},"
            f" num_features={self.num_features}, eviction={self.spec.eviction},"
            f" implementation={self.implementation!r}, shards={self.spec.num_shards})"
        )

    def _noted(self, results: Any) -> Any:
        ordering.note_read(self.arrays["tags"], results)
        return results

    def _reads(self, others: Any) -> list[Array]:
        return ordering.pending([ordering.reads_of(self.arrays["tags"]), others])
