"""Lanes in the Pallas interpreter: plain `jnp` over buffers of bytes.

The interpreter copies whole buffers at each step of its grid, so all blocks run as one step.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from .lanes import Atomic, Body, Chunks, Ref


def run(
    body: Body,
    blocks: int,
    block_size: int,
    inputs: Sequence[Array],
    outputs: Sequence[Array | ShapeDtypeStruct],
) -> list[Array]:
    def run_blocks(*refs: Ref) -> None:
        body(InterpretedLanes(blocks, block_size), *refs[: len(inputs)], *refs[-len(outputs) :])

    initial = {i: x for i, x in enumerate(outputs) if isinstance(x, Array)}
    results = pl.pallas_call(
        run_blocks,
        out_shape=[ShapeDtypeStruct((x.size * x.dtype.itemsize,), jnp.uint8) for x in outputs],
        input_output_aliases={len(inputs) + place: i for place, i in enumerate(initial)},
        name=body.__name__,
        interpret=True,
    )(*(x.reshape(-1).view(jnp.uint8) for x in (*inputs, *initial.values())))
    return [raw.view(x.dtype).reshape(x.shape) for raw, x in zip(results, outputs, strict=True)]


class InterpretedLanes:
    """One lane vector spans the grid. Unlike a GPU, it ignores an access out of bounds."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.index = lax.iota(jnp.uint32, blocks * block_size)
        self.block = lax.div(self.index, jnp.uint32(block_size))
        self.lane = lax.rem(self.index, jnp.uint32(block_size))

    def load(
        self, chunks: Chunks, mask: Array, row: Array, part: Array | None = None
    ) -> list[Array]:
        memory, index = _locate(chunks, mask, row, part)
        raw = memory.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return list(jnp.unstack(raw.view(_word_type(chunks)).astype(jnp.uint32), axis=1))

    def store(
        self,
        chunks: Chunks,
        words: Sequence[Array],
        mask: Array,
        row: Array,
        part: Array | None = None,
    ) -> None:
        memory, index = _locate(chunks, mask, row, part)
        raw = jnp.stack(words, axis=1).view(jnp.uint32).astype(_word_type(chunks)).view(jnp.uint8)
        memory = memory.at[index].set(raw, mode="drop", wrap_negative_indices=False)
        chunks.ref[...] = memory.reshape(-1)

    def atomic(
        self,
        operation: Atomic,
        chunks: Chunks,
        word: Array,
        mask: Array,
        row: Array,
        part: Array | None = None,
    ) -> Array:
        def take_turn(memory: Array, lane: tuple[Array, Array]) -> tuple[Array, Array]:
            place, new = memory.at[lane[0]], lane[1]
            old = place.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            results = {"max": jnp.maximum(old, new), "swap": new, "fill": jnp.where(old, old, new)}
            return place.set(results[operation], mode="drop", wrap_negative_indices=False), old

        raw, index = _locate(chunks, mask, row, part)
        memory, before = lax.scan(take_turn, raw.reshape(-1).view(jnp.uint32), (index, word))
        chunks.ref[...] = memory.view(jnp.uint8)
        return before

    def exchange(self, word: Array, distance: int) -> Array:
        return word[self.index ^ distance]

    def any(self, mask: Array) -> Array:
        return jnp.any(mask)


def _locate(chunks: Chunks, mask: Array, row: Array, part: Array | None) -> tuple[Array, Array]:
    """The buffer as uint8[chunks, width], and each lane's chunk or -1."""
    index = row * chunks.per_row + (0 if part is None else part)
    return chunks.ref[...].reshape(-1, chunks.width), jnp.where(mask, index.astype(jnp.int32), -1)


def _word_type(chunks: Chunks) -> jnp.dtype:
    return jnp.dtype(f"uint{8 * min(chunks.width, 4)}")
