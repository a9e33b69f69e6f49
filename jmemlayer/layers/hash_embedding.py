"""A trainable embedding over raw 64-bit IDs, with no vocabulary and no collisions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jmemlayer.jax_internals import audit
from jmemlayer.kernels import Implementation, row_code
from jmemlayer.kernels.hashing import InitialValues
from jmemlayer.layers.optimizers import RowOptimizer, rowwise_adagrad
from jmemlayer.layers.pooling import Lists, Pooling
from jmemlayer.layers.table_layer import TableLayer
from jmemlayer.table import batches, defaults, explicit
from jmemlayer.table.eviction import Eviction
from jmemlayer.table.geometry import check_count
from jmemlayer.table.ids import Int64
from jmemlayer.table.shard import Columns
from jmemlayer.table.table import make_spec
from jmemlayer.table.updates import Partition

DEFAULT_OPTIMIZER = rowwise_adagrad(0.05)
_NEVER_TRAINED = (
    "this HashEmbedding would never be trained. Use jml.value_and_grad, with the model as the first"
    " argument, or linen.value_and_grad; or, to keep it frozen, .read(ids), .eval() or"
    " deterministic=True."
)


@dataclasses.dataclass(frozen=True)
class Descent:
    """Steps each touched row along the sum of its gradients."""

    optimizer: RowOptimizer
    initial: InitialValues
    takes_gradients = computes = True

    def __call__(self, partition: Partition, values: Columns) -> tuple[Columns, Array]:
        stored = partition.stored("rows"), partition.keys(partition.fresh)
        rows = partition.kernels.initialize(*stored, partition.fresh, self.initial)
        return self.optimizer.step(partition, rows, values["rows"])

    @property
    def kernel_options(self) -> dict[str, Any]:
        step = self.optimizer
        columns = tuple(sorted([("rows", (step.dim,), step.dtype), *step.columns]))
        fuses = step.dtype == "float32" and row_code.translate(step, columns, step.dim)
        return {"step": step, "initial": self.initial} if fuses else {}


class HashEmbedding(TableLayer):
    """A trainable embedding over raw 64-bit IDs, with no vocabulary and no collisions.

    An ID gets its own row when it is first trained on. `jml.value_and_grad` trains the layer with
    its own optimizer, and touches only the rows of the batch.

    Args:
        capacity: The number of slots, each of which holds one ID. It is rounded up. Allow 4
            slots for every 3 IDs.
        dim: The width of a row.
        optimizer: Any element-wise optax optimizer, or `rowwise_adagrad`. It is applied to each
            row by itself. The default is `rowwise_adagrad(0.05)`.
        init_scale: The standard deviation of a new row's uniform values; by default 0.01.
        seed: A new row depends only on this and on its ID.
        fallback: With "home", an ID that has no slot shares the row in its home slot, as in the
            hashing trick. By default it is a miss.
        num_features: How many int64 values, such as an item's author, are kept beside each row.
        eviction: Which ID gives way when a new one finds no free slot: `LRU()`, the default, or
            `TTL(...)`. With None, the new ID is refused.
        admission: The probability that a write adds a new ID; by default 1. A lower one keeps
            rare IDs out.
        max_probe: The number of neighbouring slots in which an ID may live; by default 255.
        num_buckets: The number of pieces into which the table can be sharded. By default it
            grows with the capacity, up to 1,024.
        dtype: The rows' type: float32 (the default) or bfloat16.
        mesh: Shards the table over these devices.
        axes: The axes of `mesh` to shard over. By default, all.
        implementation: Which kernels run: "numba", "pallas", "pallas_interpret" or "xla". The
            default, "auto", picks the best for the device.

    Example:
        >>> import jmemlayer as jml
        >>> tags = jml.HashEmbedding(capacity=100, dim=4)
        >>> ids = jml.int64([[1, 2**40], [2**40, 3]])
        >>> _ = jml.value_and_grad(lambda tags: tags(ids, pooling="mean").sum())(tags)
        >>> tags(ids, pooling="mean").shape, int(tags.table.size)
        ((2, 4), 3)
    """

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        optimizer: optax.GradientTransformation = DEFAULT_OPTIMIZER,
        init_scale: float = defaults.INIT_SCALE,
        seed: int = 0,
        fallback: Literal["home"] | None = None,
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
        if fallback not in ("home", None):
            raise ValueError(f"fallback must be 'home' or None, not {fallback!r}")
        if not 0 <= init_scale < math.inf:
            raise ValueError(f"init_scale must be finite and not negative, not {init_scale!r}")
        spec = make_spec(
            capacity, dim, num_features, eviction, admission, max_probe, num_buckets, dtype
        ).placed(implementation, mesh, axes)
        by_row = RowOptimizer(optimizer, spec.dim, spec.dtype)
        spec = dataclasses.replace(spec, state=by_row.columns, shares_home=fallback == "home")
        initial = InitialValues.of(check_count("seed", seed, 2**32 - 1, 0), init_scale, spec.dtype)
        super().__init__(spec, Descent(by_row, initial))

    def __call__(
        self,
        ids: Int64,
        mask: Array | None = None,
        *,
        weights: Array | None = None,
        offsets: Array | None = None,
        pooling: Pooling = None,
        feature: str | None = None,
        deterministic: bool | None = None,
    ) -> Array:
        """Returns each ID's row; or with `pooling`, one row for each list of IDs.

        In `jml.value_and_grad` and `jml.committing`, an ID that is not stored gets its initial row.
        It is stored once that row has a gradient. Elsewhere, or when frozen, such an ID gets zeros.

        Args:
            ids: The IDs, in an array of any shape.
            mask: False for padding, which gives zeros and is not trained.
            weights: A factor for each ID's row. It is differentiable.
            offsets: Cuts flat `ids` into jagged lists: list `i` is `ids[offsets[i]:offsets[i+1]]`.
                IDs beyond the last offset are padding.
            pooling: Combines the rows of each list: along the last axis of `ids`, or by `offsets`.
                "mean" divides by the sum of the weights. An empty list gives zeros.
            feature: The name of the lifetime that applies, if the `TTL` has several.
            deterministic: True freezes the layer for this call. By default, `eval()` does.
        """
        ids = Int64(batches.make_keys(ids))
        lists = Lists.of(ids.shape, mask, weights, offsets, pooling)
        frozen = self.deterministic if deterministic is None else deterministic
        purpose = "frozen" if frozen else self.purpose
        # A step with no loss gives new IDs their initial rows too. Otherwise the two kinds of step
        # would cache different rows for the same pool item.
        training = purpose == "gradient" or (purpose == "write" and not self.spec.frozen)
        rows, slots, sums = self._look_up(ids, lists, training)
        sum_zeros = None
        if purpose == "gradient":
            # Recording returns zeros. Once they are added to the rows, they have the same gradient.
            batch = batches.make_batch(self.spec, ids, rows, mask=lists.mask, feature=feature)
            batch = batch._replace(slots=slots)
            if sums is not None and sums.size and self.spec.on_one_cpu:
                # One gradient for each list, so that padding costs no row.
                batch = batches.flatten(batch._replace(values={}))
                batch = batch._replace(values={"rows": sums}, shares=lists.shares(ids.shape))
                sum_zeros = self._record(batch)
            elif (zeros := self._record(batch)) is not None:
                rows = rows + zeros.astype(rows.dtype)
        pooled = lists.pool(rows, sums, sum_zeros)
        return audit.refuse_autodiff(pooled, _NEVER_TRAINED) if purpose is None else pooled

    def _look_up(
        self, ids: Int64, lists: Lists, training: bool
    ) -> tuple[Array, Array | None, Array | None]:
        """Each ID's row; its slot, in training; and each list's sum, if a kernel adds them up."""
        assert isinstance(self.rule, Descent)
        initial = self.rule.initial if training else None
        if lists.pooling and self._pools_in_kernel(ids):
            sums, rows, slots = self.table.pool(
                ids, lists.bounds(ids.shape), lists.factors, initial
            )
            return rows, slots, sums
        if not training:
            return self.read(ids).rows, None, None
        new = lists.mask
        if self.spec.shares_home:  # An ID for which there is no room keeps its home slot's row.
            new = self.table.has_room(ids) & (True if new is None else new)
        return *self.table.read_with_slots(ids, initial, new), None

    def _pools_in_kernel(self, ids: Int64) -> bool:
        """Whether a kernel can add up the rows straight from the table."""
        spec = self.spec
        as_stored = not (self.purpose == "serve" or self._rounds_reads or spec.shares_home)
        on_one_gpu = spec.placement is None and spec.likely_implementation.startswith("pallas")
        has_kernel = on_one_gpu or (spec.on_one_cpu and spec.dtype == "float32")
        return as_stored and has_kernel and explicit.is_whole(ids.words) and 0 not in ids.shape
