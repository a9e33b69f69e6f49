"""Where an ID may live: its bucket, its home slot and its tag."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array

from jmemlayer.kernels import hashing

MAX_CAPACITY = 2**31 - 2**24  # Slots are int32, with room for rounding and for padded shards.
MAX_PROBE = 4096
# At 75% load, this depth leaves about 1 ID in 50 million with no slot, and 128 leaves 1 in 140,000.
DEFAULT_PROBE = 255
DELETED_TAG = 1  # Probing passes over it, so the IDs stored beyond it stay reachable.
FIRST_TAG = hashing.FIRST_TAG

_SLOT_ALIGNMENT = 8  # Tags are loaded 16 bytes at a time.
_MAX_DEFAULT_BUCKETS = 1024
_WINDOWS_PER_BUCKET = 4  # Smaller buckets would overflow sooner than windows do.


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shape of a table's slots. It does not depend on the number of devices."""

    num_buckets: int
    bucket_size: int
    max_probe: int
    hash_version: int = hashing.HASH_VERSION

    def __post_init__(self) -> None:
        check_count("num_buckets", self.num_buckets, MAX_CAPACITY)
        check_count("bucket_size", self.bucket_size, (2**31 - 1) // self.num_buckets)
        check_count("max_probe", self.max_probe, MAX_PROBE)
        if self.bucket_size % _SLOT_ALIGNMENT:
            raise ValueError(f"bucket_size must be a multiple of {_SLOT_ALIGNMENT}")
        if self.hash_version != hashing.HASH_VERSION:
            raise ValueError(f"hash version {self.hash_version} needs a newer jmemlayer")

    @classmethod
    def fitting(cls, capacity: int, max_probe: int, num_buckets: int | None = None) -> Geometry:
        """The smallest geometry with at least `capacity` slots."""
        capacity = check_count("capacity", capacity, MAX_CAPACITY)
        max_probe = check_count("max_probe", max_probe, MAX_PROBE)
        if num_buckets is None:
            window = max(_layout_probe(max_probe), _SLOT_ALIGNMENT)
            most = max(1, capacity // (_WINDOWS_PER_BUCKET * window))
            num_buckets = min(_MAX_DEFAULT_BUCKETS, 1 << (most.bit_length() - 1))
        num_buckets = check_count("num_buckets", num_buckets, capacity)
        groups = -(-capacity // (num_buckets * _SLOT_ALIGNMENT))
        return cls(num_buckets, groups * _SLOT_ALIGNMENT, max_probe)

    @property
    def capacity(self) -> int:
        return self.num_buckets * self.bucket_size

    @property
    def window(self) -> dict[str, int]:
        """The keyword arguments of the kernels that scan."""
        return {"bucket_size": self.bucket_size, "max_probe": min(self.max_probe, self.bucket_size)}

    @property
    def signature(self) -> str:
        return (
            f"hash{self.hash_version}_buckets{self.num_buckets}x{self.bucket_size}"
            f"_probe{_layout_probe(self.max_probe)}"
        )

    def address(self, keys: Array) -> tuple[Array, Array]:
        """The int32 home slot and the uint32 tag of each key."""
        homes, tags = hashing.address(
            keys[..., 0], keys[..., 1], self.num_buckets, self.bucket_size
        )
        return homes.astype(jnp.int32), tags


def _layout_probe(max_probe: int) -> int:
    """The probe depth that decides a table's buckets, and the name in its checkpoints.

    A deeper probe finds all that a shallower one stored. So the default shares both with 128, and
    a model's checkpoint at that depth loads into it. No other depth does, 256 included.
    """
    return 128 if max_probe == DEFAULT_PROBE else max_probe


def check_count(name: str, value: Any, most: int, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}, not {int(value):,}")
    return int(value)
