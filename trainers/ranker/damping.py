"""Ways to turn a part of the model down while it is more noise than signal."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jmemlayer.trainers import OPTIONAL

_SPEED = 10.0  # At Adam's usual pace, a factor would need hundreds of steps to go anywhere.


class Volume(nnx.Module):
    """Learned factors between 0 and 2, which start at 1.

    Each event is scored before it is learned from, so a factor falls if what it multiplies has
    only memorised earlier events.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.level = nnx.Param(jnp.zeros(shape, jnp.float32), tag=OPTIONAL)

    def __call__(self) -> Array:
        return 1 + jnp.tanh(_SPEED * self.level[...])


def damped(rows: Array, factors: Array) -> Array:
    """`rows * factors`, but the rows learn at full speed, to be ready if their factor rises."""
    fixed = lax.stop_gradient(rows)
    return fixed * factors + (rows - fixed)
