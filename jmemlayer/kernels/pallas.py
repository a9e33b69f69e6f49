"""The GPU kernels, given the table's hash. Each means what its namesake in this folder does."""

from typing import Any

from jax import Array, lax

from jmemlayer import pallas_kernels
from jmemlayer.kernels import hashing, xla
from jmemlayer.pallas_kernels import (
    argmax_by_key,
    gather,
    gather_dequantized,
    oldest,
    probe,
    scatter,
    search,
    sum_to_leaders,
    tally,
)

__all__ = [
    "argmax_by_key",
    "assign",
    "gather",
    "gather_dequantized",
    "locate",
    "oldest",
    "pool",
    "probe",
    "scatter",
    "search",
    "sum_to_leaders",
    "tally",
]


def locate(tags: Array, keys: Array, query_keys: Array, **options: Any) -> list[Array]:
    size = options["bucket_size"]
    address = hashing.Address(len(tags), len(tags) // size, size)
    found = pallas_kernels.locate(tags, keys, query_keys, address=address, **options)
    return [*found, *xla.address(query_keys, *address)]  # XLA drops these unless they are used.


def assign(tags: Array, *operands: Any, num_buckets: int, **options: Any) -> list[Array]:
    address = hashing.Address(len(tags), num_buckets, options["bucket_size"])
    return pallas_kernels.assign(tags, *operands, address=address, **options)


def pool(
    rows: Array, slots: Array, offsets: Array, extras: dict[str, Any], **options: Any
) -> Array:
    # Or XLA would fuse these slices into the kernel's call, and leave one of them unaligned.
    starts, ends = lax.optimization_barrier((offsets[:-1], offsets[1:]))
    return pallas_kernels.sum_runs(rows, slots, starts, ends, **extras, **options)
