"""Allocates the arrays of an empty table, each shard on its own device."""

import os
from collections.abc import Container

import jax
import jax.numpy as jnp
from jax import Array

from jmemlayer.ids import is_tracing
from jmemlayer.spec import TableSpec, first_device


def allocate(spec: TableSpec, only: Container[str] | None = None) -> dict[str, Array]:
    """All zeros: empty tags, free stamps, and the clock at 0."""
    if not is_tracing():  # Under `eval_shape`, nothing is allocated.
        check_fits(spec)
    return {
        name: jnp.zeros(array.shape, array.dtype, device=array.sharding)
        for name, array in spec.abstract_arrays().items()
        if only is None or name in only
    }


def check_fits(spec: TableSpec) -> None:
    """Refuses a table larger than its memory, which on a CPU would get the process killed."""
    devices = spec.placement.mesh.local_devices if spec.placement else [first_device(None)]
    needed, place = spec.shard_bytes, str(devices[0])
    if devices[0].platform == "cpu":
        needed, place = needed * len(devices), "this host"
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        limit = (devices[0].memory_stats() or {}).get("bytes_limit", needed)
    if needed > limit:
        raise MemoryError(
            f"a table of {spec.geometry.capacity:,} rows of dim {spec.dim} needs {needed:,} bytes"
            f" on {place}, which has {limit:,}. Use a lower capacity, bfloat16, or mesh= with more"
            f" than {spec.num_shards if spec.placement else jax.local_device_count()} devices."
        )
