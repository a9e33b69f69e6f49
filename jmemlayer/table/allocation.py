"""Allocates the arrays of an empty table, each shard on its own device."""

import ctypes
import mmap
import sys
from collections.abc import Container

import jax
import jax.numpy as jnp
from jax import Array

from jmemlayer.jax_internals import trace_cache
from jmemlayer.jax_internals.tracing import is_tracing
from jmemlayer.table import host_memory
from jmemlayer.table.spec import TableSpec, first_device

_LARGE_BYTES = 2**22
_MADV_COLLAPSE = 25  # Since Linux 6.1.


def allocate(spec: TableSpec, only: Container[str] | None = None) -> dict[str, Array]:
    """All zeros: empty tags, free stamps, and the clock at 0."""
    names = tuple(name for name in spec.abstract_arrays() if only is None or name in only)
    if is_tracing():  # Under `eval_shape`, nothing is allocated.
        return _zeros(spec, names)
    check_fits(spec)
    arrays = (_zeros if spec.placement else _zeros_in_one_program)(spec, names)
    return on_huge_pages({name: arrays[name] for name in names})


def _zeros(spec: TableSpec, names: tuple[str, ...]) -> dict[str, Array]:
    types = spec.abstract_arrays()
    return {k: jnp.zeros(types[k].shape, types[k].dtype, device=types[k].sharding) for k in names}


_zeros_in_one_program = trace_cache.Program(_zeros, constants=2)


def on_huge_pages(arrays: dict[str, Array]) -> dict[str, Array]:
    """Asks Linux to back large host arrays with huge pages, which donation then keeps.

    With small pages, each access to a large table also misses the TLB. A refusal is harmless.
    """
    large = (array for array in arrays.values() if array.nbytes >= _LARGE_BYTES)
    for shard in (shard for array in large for shard in array.addressable_shards):
        if sys.platform == "linux" and shard.device.platform == "cpu":
            address = shard.data.block_until_ready().unsafe_buffer_pointer()
            start = address + -address % mmap.PAGESIZE
            length = (address + shard.data.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_COLLAPSE
            )
    return arrays


def check_fits(spec: TableSpec) -> None:
    """Refuses a table larger than its memory, which on a CPU would get the process killed."""
    needed, limit, place = _memory(spec)
    if needed > limit:
        devices = spec.num_shards if spec.placement else jax.local_device_count()
        raise MemoryError(
            f"a table of {spec.geometry.capacity:,} rows of dim {spec.dim} needs {needed:,} bytes"
            f" on {place}, which has {limit:,}. Use a lower capacity, a smaller dtype, or mesh="
            f" with more than {devices} devices."
        )


def share_of_memory(spec: TableSpec) -> float:
    """How much of each device's memory the table takes."""
    needed, limit, _ = _memory(spec)
    return needed / limit


def _memory(spec: TableSpec) -> tuple[int, int, str]:
    """The bytes that the table needs in one place, those that the place has, and its name."""
    devices = spec.placement.mesh.local_devices if spec.placement else [first_device(None)]
    if devices[0].platform == "cpu":
        return spec.shard_bytes * len(devices), host_memory.limit(), "this host"
    limit = (devices[0].memory_stats() or {}).get("bytes_limit", spec.shard_bytes)
    return spec.shard_bytes, limit, str(devices[0])
