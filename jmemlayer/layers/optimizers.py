"""optax on the touched rows of a table, with the optimizer's state stored in the same slots."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jmemlayer.kernels import Kernels, composed, hashing
from jmemlayer.table.shard import Columns
from jmemlayer.table.spec import Column
from jmemlayer.table.updates import Partition

# Zero where the state is yet to be initialised, so that clearing a slot resets any optimizer.
_READY = Column("state_ready", (), "uint8")
# The optax states that count steps for a schedule, and the field that does. Few are exported.
_SCHEDULE_COUNTS = {
    "ScaleByScheduleState": "count",
    "WrappedScheduleState": "count",
    "InjectHyperparamsState": "count",
    "WeightDecaySchedule": "count",
    "ConditionallyTransformState": "step",
    "ConditionallyMaskState": "step",
}


class RowwiseAdagradState(NamedTuple):
    mean_squares: Any


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule, initial_accumulator_value: float = 0.0, eps: float = 1e-8
) -> optax.GradientTransformation:
    """Adagrad with one accumulator for each row, so that its state takes almost no memory.

    The accumulator adds up the mean of the row's squared gradients. It is the default optimizer of
    a `HashEmbedding`.

    Args:
        learning_rate: A number, or an optax schedule.
        initial_accumulator_value: What a new row's accumulator starts at.
        eps: Added to the accumulator's root, to avoid a division by zero.

    Example:
        >>> import jmemlayer as jml
        >>> users = jml.HashEmbedding(capacity=100, dim=2, optimizer=jml.rowwise_adagrad(0.1))
    """

    def init(params: Any) -> RowwiseAdagradState:
        def start(rows: Array) -> Array:
            return jnp.full(rows.shape[:-1], initial_accumulator_value, jnp.float32)

        return RowwiseAdagradState(jax.tree.map(start, params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, RowwiseAdagradState]:
        sums = jax.tree.map(lambda g, s: s + jnp.square(g).mean(-1), grads, state.mean_squares)
        scaled = jax.tree.map(lambda g, s: g / (jnp.sqrt(s)[..., None] + eps), grads, sums)
        return scaled, RowwiseAdagradState(sums)

    scale = optax.scale_by_learning_rate(learning_rate)
    return optax.chain(optax.GradientTransformation(init, update), scale)


@dataclasses.dataclass(frozen=True)
class RowOptimizer:
    """Treats each row as a parameter of its own, so that Adam counts each row's steps.

    Schedules are the exception: they follow the table's steps.
    """

    transformation: optax.GradientTransformation
    dim: int
    dtype: str

    def __post_init__(self) -> None:
        if not isinstance(self.transformation, optax.GradientTransformation):
            raise TypeError(
                "optimizer must be an optax transformation, such as optax.adagrad(0.1), not"
                f" {self.transformation!r}"
            )

    @functools.cached_property
    def columns(self) -> tuple[Column, ...]:
        state = jax.eval_shape(self.transformation.init, jnp.zeros(self.dim, jnp.float32))
        columns = tuple(
            Column(_column_name(path), leaf.shape, leaf.dtype.name)
            for path, leaf in jax.tree.leaves_with_path(state)
        )
        return (*columns, _READY) if columns else ()

    def step(self, partition: Partition, rows: Array, grads: Array) -> tuple[Columns, Array]:
        """The columns after one step from `rows`; and where it was not finite, and so not taken."""
        stored = {column.name: partition.stored(column.name) for column in self.columns}
        keys = None if self.dtype == "float32" else partition.keys(True)
        return self._step(partition.kernels, stored | {"rows": rows}, grads, keys, partition.step)

    def __call__(self, old: Columns, gradient: Array, step: Array) -> Columns:
        """One slot's entries after a step. The row is float32, whatever the table's type."""
        row = old["rows"].astype(jnp.float32)
        state = jax.tree.map_with_path(
            lambda path, start: jnp.where(old[_READY.name] > 0, old[_column_name(path)], start),
            self.transformation.init(row),
        )
        change, state = self.transformation.update(gradient, _at_step(state, step), row)
        new = {_column_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
        new |= {_READY.name: 1} if self.columns else {}
        new = {name: jnp.asarray(array, old[name].dtype) for name, array in new.items()}
        return new | {"rows": jnp.asarray(optax.apply_updates(row, change))}

    # Its own jit, so that the tables of a model that share an optimizer share its trace too.
    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _step(
        self, kernels: Kernels, old: Columns, grads: Array, keys: Array | None, step: Array
    ) -> tuple[Columns, Array]:
        new = jax.vmap(self, (0, 0, None))(old, grads, step)
        if keys is not None:
            new["rows"] = _round_at_random(new["rows"], keys, step)
        return composed.if_finite(kernels, new, old)


def _round_at_random(rows: Array, keys: Array, step: Array) -> Array:
    """To bfloat16. Rounding to nearest would drop every step below 0.2% of a value."""
    streams = hashing.mix(step) + jnp.arange(rows.shape[1], dtype=jnp.uint32)
    draws = hashing.uniform(keys[:, None], streams)
    bits = lax.bitcast_convert_type(rows, jnp.uint32) + (draws * 2**16).astype(jnp.uint32)
    rounded = lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
    return jnp.where(jnp.isnan(rows), jnp.nan, rounded)


def _column_name(path: Any) -> str:
    return "state_" + jax.tree_util.keystr(path, simple=True, separator="_")


def _at_step(state: Any, step: Array) -> Any:
    """`state` with every schedule at `step`, including those inside another's state."""

    def counts(node: Any) -> bool:
        return type(node).__name__ in _SCHEDULE_COUNTS

    def advanced(node: Any) -> Any:
        if not counts(node):
            return node
        field = _SCHEDULE_COUNTS[type(node).__name__]
        node = node._make(_at_step(tuple(node), step))
        count = getattr(node, field)
        return node._replace(**{field: jnp.full_like(count, step.astype(count.dtype))})

    return jax.tree.map(advanced, state, is_leaf=counts)
