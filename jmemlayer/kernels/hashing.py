"""Hashes of 64-bit keys, in 32-bit arithmetic. They decide stored slots: they are format.

`address` and `random_bits` use only operators, so the same lines serve JAX arrays and the native
CPU kernels.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

HASH_VERSION = 1
FIRST_TAG = 2  # Lower tags mark empty and deleted slots.
RANDOM_STEP = 2.0**-24  # Scales `random_bits` to [0, 1).

Word = Any  # uint32, with arithmetic that wraps.


def mix(word: Word) -> Word:
    """A bijection in which every input bit flips about half of the output bits."""
    # The finaliser of MurmurHash3.
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def mix_key(low: Word, high: Word) -> tuple[Word, Word]:
    """Two words that each depend on all of a key, and that together differ for each key."""
    high = high ^ mix(low + np.uint32(0x9E3779B9))
    low = low ^ mix(high + np.uint32(0x7F4A7C15))
    return mix(low), high ^ mix(low + np.uint32(0x94D049BB))


def scale_to(word: Word, bound: Word) -> Word:
    """`word * bound >> 32`: a uniform value below `bound` with no division."""
    low, high, bound_low, bound_high = word & 0xFFFF, word >> 16, bound & 0xFFFF, bound >> 16
    middle = high * bound_low + (low * bound_low >> 16)
    carry = (low * bound_high + (middle & 0xFFFF)) >> 16
    return high * bound_high + (middle >> 16) + carry


def address(low: Word, high: Word, num_buckets: Word, bucket_size: Word) -> tuple[Word, Word]:
    """A key's home slot and its tag."""
    first, second = mix_key(low, high)
    home = scale_to(first, num_buckets) * bucket_size + scale_to(second, bucket_size)
    # The bucket comes from the high bits of `first`, which leaves the low ones for the tag.
    return home, ((first & 0xFFFF) * (2**16 - FIRST_TAG) >> 16) + FIRST_TAG


class Address(NamedTuple):
    """`address`, for a table of `num_buckets`, or for any of its shards of `num_slots`."""

    num_slots: int
    num_buckets: int
    bucket_size: int

    def __call__(self, low: Array, high: Array) -> tuple[Array, Array]:
        homes, tags = address(low, high, self.num_buckets, self.bucket_size)
        if self.num_slots < self.num_buckets * self.bucket_size:
            homes = lax.rem(homes, np.uint32(self.num_slots))
        return homes, tags


def random_bits(low: Word, high: Word, stream: Word) -> Word:
    """24 bits that look random, and are fixed by a key and a `stream`."""
    first, second = mix_key(low, high)
    return mix(mix(first + mix(stream)) ^ second) >> 8


def uniform(keys: Array, stream: Array) -> Array:
    """float32 values in [0, 1), fixed by `uint32[..., 2]` keys and a `stream` that broadcasts."""
    return random_bits(keys[..., 0], keys[..., 1], stream).astype(jnp.float32) * RANDOM_STEP


class InitialValues(NamedTuple):
    """The values of a new row. They follow from its ID: not from the slot, the step or the mesh."""

    stream: int
    width: float  # Of the interval around zero in which they are uniform.
    dtype: str  # They are rounded to it.

    @classmethod
    def of(cls, seed: int, deviation: float, dtype: str) -> "InitialValues":
        return cls(int(mix(np.array([seed], np.uint32))[0]), math.sqrt(12) * deviation, dtype)

    def __call__(self, low: Array, high: Array, element: Array) -> Array:
        """The float32 value at the index `element` of the row of the key `(low, high)`."""
        bits = random_bits(low, high, np.uint32(self.stream) + element)
        values = (bits.astype(jnp.float32) * RANDOM_STEP - 0.5) * self.width
        return values.astype(self.dtype).astype(jnp.float32)
