"""The layers for Flax Linen.

Each keeps its NNX namesake as the variable "layer" of the "tables" collection, and calls that. So
the variables dict is a model to the rest of the library: `jml.metrics`, `serving.publish` and
`serving.Streamer` take it as it is.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import optax
import yaml
from flax import nnx, serialization
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jmemlayer.kernels import Implementation
from jmemlayer.layers import commit, hash_embedding, memory_layer
from jmemlayer.layers.pooling import Pooling
from jmemlayer.table import defaults
from jmemlayer.table.eviction import Eviction
from jmemlayer.table.ids import Int64
from jmemlayer.table.results import Lookup

__all__ = ["HashEmbedding", "MemoryLayer", "committing", "value_and_grad"]

Variables = Mapping[str, Any]


class _TableModule(nn.Module):
    capacity: int
    dim: int
    num_features: int = 0
    eviction: Eviction = defaults.EVICTION
    admission: float = defaults.ADMISSION
    max_probe: int = defaults.MAX_PROBE
    num_buckets: int | None = None
    dtype: DTypeLike = defaults.DTYPE
    mesh: Mesh | None = None
    axes: str | Sequence[str] | None = None
    implementation: Implementation = defaults.IMPLEMENTATION

    @nn.nowrap
    def _declare(self, create: Callable[..., Any], **renamed: Any) -> Any:
        """The variable that holds the NNX layer. `init` creates it from this module's fields."""
        others = "parent", "name", "read_order"
        names = (field.name for field in dataclasses.fields(self) if field.name not in others)
        options = {name: getattr(self, name) for name in names} | renamed
        # Unboxing would copy the layer, and the copy would take its writes.
        return self.variable("tables", "layer", lambda: create(**options), unbox=False)

    def read(self, ids: Int64) -> Lookup:
        """Returns the stored row and features of each of `ids`, as serving would see them.

        An ID that is not stored gives zeros and `found=False`. There is no gradient.
        """
        return self.stored.value.read(ids)


class MemoryLayer(_TableModule):
    """A cache of the item tower's output, which training writes and serving reads.

    Its writes are committed by `linen.value_and_grad` or `linen.committing`; `init` makes none.
    `linen.committing` has an example.

    Attributes:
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
        dtype: The rows' type: float32 (the default), bfloat16, or int8, which holds just what
            serving reads.
        mesh: Shards the table over these devices.
        axes: The axes of `mesh` to shard over. By default, all.
        implementation: Which kernels run: "numba", "pallas", "pallas_interpret" or "xla". The
            default, "auto", picks the best for the device.
        read_order: Whether training sees the cache "after" its own write, or "before" it.
        optimizer: None for Writeback. With an optax transformation, rows descend an L2 loss.
    """

    read_order: Literal["after", "before"] = defaults.READ_ORDER
    optimizer: optax.GradientTransformation | None = None

    def setup(self) -> None:
        """Internal: declares the variable that holds the table."""
        self.stored = self._declare(memory_layer.MemoryLayer, read=self.read_order)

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
        deterministic: bool = False,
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
            deterministic: Reads the cache and writes nothing, for evaluation.
        """
        options = {"store": store, "mask": mask, "feature": feature, "background": background}
        return self.write_and_read(ids, rows, features, **options, deterministic=deterministic).rows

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
        deterministic: bool = False,
    ) -> Lookup:
        """Records a write of the tower's `rows`, and returns what the loss should be computed on.

        Args:
            ids: The IDs, in an array of any shape.
            rows: A row for each ID: `[*ids.shape, dim]`.
            features: `[*ids.shape, num_features]`. Without them an ID keeps those that it has.
            store: Rows to cache in place of `rows`, such as the tower's output without dropout.
            mask: False for padding, which is not written.
            feature: The name of the lifetime that applies, if the `TTL` has several.
            background: True, for all IDs or for each, refreshes a row without counting as a use.
            deterministic: Returns `read(ids)` and writes nothing, for evaluation.
        """
        if deterministic or self.is_initializing():
            return self.read(ids)
        return self.stored.value.write_and_read(
            ids, rows, features, store=store, mask=mask, feature=feature, background=background
        )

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
        if not self.is_initializing():
            layer = self.stored.value
            layer.write(ids, rows, features, mask=mask, feature=feature, background=background)


class HashEmbedding(_TableModule):
    """An embedding over raw 64-bit IDs, with no vocabulary and no collisions.

    `linen.value_and_grad` trains it, and has an example.

    Attributes:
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
        dtype: The rows' type: float32 (the default) or bfloat16.
        mesh: Shards the table over these devices.
        axes: The axes of `mesh` to shard over. By default, all.
        implementation: Which kernels run: "numba", "pallas", "pallas_interpret" or "xla". The
            default, "auto", picks the best for the device.
        optimizer: Any element-wise optax optimizer. The default is `rowwise_adagrad(0.05)`.
        init_scale: The standard deviation of a new row's uniform values; by default 0.01.
        seed: A new row depends only on this and on its ID.
        fallback: With "home", an ID that has no slot shares the row in its home slot.
    """

    optimizer: optax.GradientTransformation = hash_embedding.DEFAULT_OPTIMIZER
    init_scale: float = defaults.INIT_SCALE
    seed: int = 0
    fallback: Literal["home"] | None = None

    def setup(self) -> None:
        """Internal: declares the variable that holds the table."""
        self.stored = self._declare(hash_embedding.HashEmbedding)

    def __call__(
        self,
        ids: Int64,
        mask: Array | None = None,
        *,
        weights: Array | None = None,
        offsets: Array | None = None,
        pooling: Pooling = None,
        feature: str | None = None,
        deterministic: bool = False,
    ) -> Array:
        """Returns each ID's row; or with `pooling`, one row for each list of IDs.

        An ID that is not stored gets its initial row in a training step, and zeros elsewhere.

        Args:
            ids: The IDs, in an array of any shape.
            mask: False for padding, which gives zeros and is not trained.
            weights: A factor for each ID's row. It is differentiable.
            offsets: Cuts flat `ids` into jagged lists: list `i` is `ids[offsets[i]:offsets[i+1]]`.
            pooling: "sum" or "mean" combines the rows of each list.
            feature: The name of the lifetime that applies, if the `TTL` has several.
            deterministic: Freezes the layer for this call.
        """
        lists = {"weights": weights, "offsets": offsets, "pooling": pooling}
        frozen = deterministic or self.is_initializing()
        return self.stored.value(ids, mask, **lists, feature=feature, deterministic=frozen)


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    loss_scale: Any = None,
    microbatches: int = 1,
    skip_if: Callable[[Array, Any], Array] | None = None,
    now: Any = None,
) -> Callable[..., Any]:
    """Differentiates a loss with respect to `variables["params"]`, and updates the tables.

    The function that it returns gives `(loss, grads), variables`. These variables have the new
    tables, and everything else as it was.

    Args:
        loss_fn: `loss_fn(variables, *args, **kwargs)`, which passes `variables` to `apply`.
        has_aux: `loss_fn` returns `(loss, aux)`, and that pair comes back in place of the loss.
        loss_scale: Multiplies the loss during differentiation. All that comes back is unscaled.
        microbatches: Splits the leading axis of each array in `args`, averages the losses and
            gradients of the parts, stacks their `aux`, and commits once.
        skip_if: Given the loss and gradients, whether your optimizer skips this step; if so,
            `HashEmbedding`s skip it too. They always do when a gradient is not finite.
        now: The tables' clock: a step, or the event time in seconds. By default it advances by 1.

    Example:
        >>> import jmemlayer as jml
        >>> users, ids = HashEmbedding(capacity=100, dim=2), jml.int64([7])
        >>> variables = users.init(jax.random.key(0), ids)
        >>> step = value_and_grad(lambda variables: users.apply(variables, ids).sum())
        >>> (loss, grads), variables = step(variables)
        >>> users.apply(variables, ids, method="read").found.tolist()
        [True]
    """

    def unwrapped(grads: Any) -> Any:
        return grads["params"].get_raw_value()

    @functools.wraps(loss_fn)
    def step(variables: Variables, *args: Any, **kwargs: Any) -> tuple[Any, Variables]:
        def forward(model: Variables, *args: Any, **kwargs: Any) -> Any:
            traced = {"params": model["params"].get_raw_value(), "tables": model["tables"]}
            return loss_fn({**variables, **traced}, *args, **kwargs)

        model = {"params": nnx.Param(variables.get("params", {})), "tables": _tables(variables)}
        value, grads = commit.value_and_grad(
            forward,
            has_aux=has_aux,
            loss_scale=loss_scale,
            microbatches=microbatches,
            skip_if=skip_if and (lambda loss, grads: skip_if(loss, unwrapped(grads))),
            now=now,
        )(model, *args, **kwargs)
        return (value, unwrapped(grads)), _with_tables(variables, model["tables"])

    return step


def committing(function: Callable[..., Any], *, now: Any = None) -> Callable[..., Any]:
    """Wraps `function` so that its writes to `MemoryLayer`s are stored. Nothing is trained.

    The wrapped function returns `result, variables`, and these variables have the new tables.

    Args:
        function: `function(variables, *args, **kwargs)`, which passes `variables` to `apply`.
        now: The tables' clock: a step, or the event time in seconds. By default it advances by 1.

    Example:
        >>> import jmemlayer as jml
        >>> cache = MemoryLayer(capacity=100, dim=2)
        >>> ids, rows = jml.int64([7]), jax.numpy.ones((1, 2))
        >>> variables = cache.init(jax.random.key(0), ids, rows)
        >>> _, variables = committing(cache.apply)(variables, ids, rows)
        >>> cache.apply(variables, ids, method="read").rows.tolist()
        [[1.0, 1.0]]
    """

    @functools.wraps(function)
    def run(variables: Variables, *args: Any, **kwargs: Any) -> tuple[Any, Variables]:
        variables = _with_tables(variables, _tables(variables))
        return commit.committing(function, now=now)(variables, *args, **kwargs), variables

    return run


def _tables(variables: Variables) -> Any:
    """New layers around the same arrays, so that a commit leaves the caller's as they are."""
    if not isinstance(variables, Mapping) or "tables" not in variables:
        raise TypeError(
            'the first argument must be all the variables that model.init returned, "tables" among'
            " them, and not only the params"
        )
    return jax.tree.map(lambda array: array, variables["tables"])


def _with_tables(variables: Any, tables: Any) -> Variables:
    return type(variables)({**variables, "tables": tables})


def _to_state_dict(layer: Any) -> Any:
    return nnx.to_pure_dict(nnx.state(layer))


def _from_state_dict(layer: Any, stored: Any) -> Any:
    layer = nnx.clone(layer)
    nnx.update(layer, serialization.from_state_dict(_to_state_dict(layer), stored))
    return layer


def _summarize(dumper: Any, layer: Any) -> Any:
    """A layer's cell in `Module.tabulate`, which writes its variables as YAML."""
    spec = layer.spec
    return dumper.represent_str(f"{spec.dtype}[{spec.geometry.capacity},{spec.dim}]")


for _kind in memory_layer.MemoryLayer, hash_embedding.HashEmbedding:
    serialization.register_serialization_state(_kind, _to_state_dict, _from_state_dict)
    yaml.SafeDumper.add_representer(_kind, _summarize)
