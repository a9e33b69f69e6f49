"""Puts stored arrays on their devices, without holding a large one in memory twice."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmemlayer.storage import objects

STEP_BYTES = 2**26  # The most of an array that is read at once.
_SMALL_BYTES = 2**20


class StoredArrays(Protocol):
    types: dict[str, jax.ShapeDtypeStruct]

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        """All of an array, or some of its rows."""


def load(stored: StoredArrays, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    """Reads only this process's shards. Rows past a stored array's end are zeros."""

    def one(name: str) -> Array:
        like, read, shards = wanted[name], {}, []
        for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
            if index not in read:
                read[index] = _shard(stored, name, like, index, device)
            shards.append(jax.device_put(read[index], device))
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    small = [name for name, x in wanted.items() if x.size * x.dtype.itemsize <= _SMALL_BYTES]
    arrays = dict(zip(small, objects.in_parallel(one, small), strict=True))
    return {name: arrays[name] if name in arrays else one(name) for name in wanted}


def _shard(
    stored: StoredArrays, name: str, like: jax.ShapeDtypeStruct, index: Any, device: Any
) -> Array:
    if not like.shape:
        return jax.device_put(stored.read(name), device, may_alias=False)
    wanted = range(like.shape[0])[index[0]]
    rows = range(wanted.start, min(wanted.stop, stored.types[name].shape[0]))
    step = max(1, STEP_BYTES // (math.prod(like.shape[1:]) * like.dtype.itemsize))

    def read(start: int) -> np.ndarray:
        return stored.read(name, rows[start : start + step])[:, *index[1:]]

    if len(wanted) == len(rows) <= step:
        return jax.device_put(read(0), device, may_alias=False)
    with jax.set_mesh(None):
        shard = jnp.zeros(like.sharding.shard_shape(like.shape), like.dtype, device=device)
        for start in range(0, len(rows), step):
            part = read(start)  # While the last one is being copied.
            shard = _fill(shard.block_until_ready(), part, start)
    return shard


@functools.partial(jax.jit, donate_argnums=0)
def _fill(shard: Array, rows: np.ndarray, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(shard, rows, start, 0)
