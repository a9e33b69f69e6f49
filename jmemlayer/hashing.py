"""Hashes of 64-bit keys, in 32-bit arithmetic. They decide stored slots: they are format."""

import jax.numpy as jnp
from jax import Array

HASH_VERSION = 1


def mix(word: Array) -> Array:
    """A bijection of uint32 in which every input bit flips about half of the output bits."""
    # The finaliser of MurmurHash3.
    word = (word ^ (word >> 16)) * jnp.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * jnp.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def mix_keys(keys: Array) -> tuple[Array, Array]:
    """Two words that each depend on all of `uint32[..., 2]` keys, and together differ for each."""
    high = keys[..., 1] ^ mix(keys[..., 0] + jnp.uint32(0x9E3779B9))
    first = keys[..., 0] ^ mix(high + jnp.uint32(0x7F4A7C15))
    return mix(first), high ^ mix(first + jnp.uint32(0x94D049BB))


def scale_to(word: Array, bound: int) -> Array:
    """`word * bound >> 32`: a uniform value below `bound` with no division."""
    low, high = word & 0xFFFF, word >> 16
    bound_low, bound_high = jnp.uint32(bound & 0xFFFF), jnp.uint32(bound >> 16)
    middle = high * bound_low + (low * bound_low >> 16)
    carry = (low * bound_high + (middle & 0xFFFF)) >> 16
    return high * bound_high + (middle >> 16) + carry


def uniform(keys: Array, stream: Array) -> Array:
    """float32 values in [0, 1), fixed by the keys and by a uint32 `stream` that broadcasts."""
    first, second = mix_keys(keys)
    bits = mix(mix(first + mix(stream)) ^ second)
    return (bits >> 8).astype(jnp.float32) * 2.0**-24
