"""How the cache learns the item tower's output: by Writeback, or by descent on an L2 loss."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jmemlayer.layers.optimizers import RowOptimizer
from jmemlayer.table.shard import Columns
from jmemlayer.table.updates import Partition


@jax.custom_vjp
def writeback_loss(cached: Array, target: Array) -> Array:
    """Zero, with the gradient `cached - target` for the cache and none for the tower."""
    return jnp.zeros((), cached.dtype)


def _save_difference(cached: Array, target: Array) -> tuple[Array, Array]:
    return writeback_loss(cached, target), target - cached


def _return_difference(difference: Array, cotangent: Array) -> tuple[Array, None]:
    return -cotangent * difference, None


writeback_loss.defvjp(_save_difference, _return_difference)


@dataclasses.dataclass(frozen=True)
class Writeback:
    """One step of SGD at rate 1, which assigns the target."""

    takes_gradients = computes = False

    def __call__(self, partition: Partition, values: Columns) -> tuple[Columns, None]:
        # From the stored row, `cached - (cached - target)` would round. From zero it is exact.
        # The loss and the rate are both negated, which gives the same step. Every factor is then
        # +1, so XLA drops the arithmetic and Writeback needs no pass of its own over the rows.
        cached, sgd = jnp.zeros_like(values["rows"]), optax.sgd(-1.0)
        gradient = jax.grad(lambda cached: -writeback_loss(cached, values["rows"]))(cached)
        changes, _ = sgd.update(gradient, sgd.init(cached))
        return values | {"rows": jnp.asarray(optax.apply_updates(cached, changes))}, None


@dataclasses.dataclass(frozen=True)
class L2:
    """One step of any optimizer on half the squared distance to the target, from zero if new."""

    optimizer: RowOptimizer
    takes_gradients, computes = False, True

    def __call__(self, partition: Partition, values: Columns) -> tuple[Columns, Array]:
        cached, target = partition.stored("rows"), values["rows"].astype(jnp.float32)
        gradient = jax.grad(writeback_loss)(cached.astype(jnp.float32), target)
        columns, set_aside = self.optimizer.step(partition, cached, gradient)
        return values | columns, set_aside


@jax.custom_jvp
def straight_through(rows: Array, seen: Array) -> Array:
    """Exactly `seen`, with the gradient of `rows`."""
    return seen


straight_through.defjvps(lambda tangent, *_: tangent, None)
