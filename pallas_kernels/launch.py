"""Checks a kernel's arguments and runs its body, compiled or interpreted."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from . import interpreted
from .lanes import THREADS_PER_BLOCK, Body

Outputs = Sequence[Array | ShapeDtypeStruct]

_INT32_MAX = 2**31 - 1


def launch(
    body: Body,
    inputs: Sequence[Array],
    outputs: Outputs,
    *,
    lanes: int,
    lanes_per_thread: int = 1,
    interpret: bool,
) -> list[Array]:
    """Runs `body` on `lanes` lanes, rounded up to whole blocks, and returns the outputs.

    An output given as an array is updated in place; one given as a type starts undefined.
    """
    for x in (*inputs, *outputs):
        if x.size == 0 or x.shape[0] > _INT32_MAX:
            raise ValueError(f"an array must have 1 to 2^31 - 1 non-empty rows, not {x.shape}")
        if interpret and x.size * x.dtype.itemsize > _INT32_MAX:
            raise ValueError(f"the interpreter takes arrays under 2 GiB, not {x.dtype}{x.shape}")
    block_size = THREADS_PER_BLOCK * lanes_per_thread
    blocks = -(-lanes // block_size)
    if interpret:
        return interpreted.run(body, blocks, block_size, inputs, outputs)

    from . import compiled  # Mosaic GPU is slow to import, and only a GPU needs it.

    return compiled.run(body, blocks, block_size, inputs, outputs)


def expect(name: str, x: Array, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    """Lanes read raw bytes, so a wrong dtype or shape would take them out of bounds."""
    if (x.dtype, x.shape) != (dtype, shape):
        wanted = f"{jnp.dtype(dtype)}{list(shape)}"
        raise ValueError(f"{name} must be {wanted}, not {x.dtype}{list(x.shape)}")
