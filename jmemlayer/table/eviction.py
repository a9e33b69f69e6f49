"""Eviction policies, expressed as one uint32 *stamp* for each slot.

A new ID takes the slot of its window with the lowest stamp, if that stamp is below the limit
that the policy sets. So the kernels know nothing of policies.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jmemlayer.kernels.xla import NO_STAMP
from jmemlayer.table.geometry import check_count

FREE = 0
BACKGROUND = 1  # Only ever written in the background, so it gives way to anything.
FIRST_TIME = 2  # The stamp of time 0.
PINNED = NO_STAMP  # Touched by the write in progress.

MAX_TIME = PINNED - FIRST_TIME - 1
_MAX_FEATURES = 256


@dataclasses.dataclass(frozen=True)
class LRU:
    """Evicts the ID that was written longest ago, when a new ID finds no free slot."""


@dataclasses.dataclass(frozen=True, init=False)
class TTL:
    """Evicts only IDs that have expired. If none has, a new ID that finds no free slot is refused.

    An expired ID can still be read until its slot is needed.

    Args:
        lifetime: How long an ID lives after its last write, in the units of the table's clock. If
            several features share a table, a dict gives each its own, and each write then names its
            `feature`.

    Example:
        >>> TTL({"post": 24 * 3600, "owner": 72 * 3600}).lifetimes
        (86400, 259200)
    """

    features: tuple[str, ...]
    lifetimes: tuple[int, ...]  # Ascending, so that the highest tier lives longest.

    def __init__(self, lifetime: int | Mapping[str, int]) -> None:
        named = lifetime if isinstance(lifetime, Mapping) else {"": lifetime}
        check_count("the number of lifetimes", len(named), _MAX_FEATURES)
        pairs = sorted((check_count("a lifetime", v, MAX_TIME, 0), k) for k, v in named.items())
        object.__setattr__(self, "lifetimes", tuple(value for value, _ in pairs))
        object.__setattr__(self, "features", tuple(name for _, name in pairs))


Eviction = LRU | TTL | None


def has_tiers(policy: Eviction) -> bool:
    """Whether each slot must remember which of several lifetimes it has."""
    return isinstance(policy, TTL) and len(policy.lifetimes) > 1


def tier_of(policy: Eviction, feature: str | None) -> int:
    """The index of `feature`'s lifetime."""
    if not isinstance(policy, TTL) or policy.features == ("",):
        return 0
    if feature not in policy.features:
        raise ValueError(
            f"this table has a lifetime for each feature: pass feature= one of {policy.features},"
            f" not {feature!r}"
        )
    return policy.features.index(feature)


def stamp(policy: Eviction, now: Array, tiers: Array) -> Array:
    """The stamp of an ID written at `now`: under TTL, its deadline."""
    lifetime = _lifetime(policy, tiers)
    return jnp.minimum(now, jnp.uint32(MAX_TIME) - lifetime) + lifetime + FIRST_TIME


def last_written(policy: Eviction, stamps: Array, tiers: Array) -> Array:
    """The inverse of `stamp`; 0 for a background entry."""
    return jnp.where(stamps < FIRST_TIME, 0, stamps - FIRST_TIME - _lifetime(policy, tiers))


def restamp(old: Eviction, new: Eviction, stamps: Array, tiers: Array) -> tuple[Array, Array]:
    """The stamps and tiers that entries of the `old` policy would have had under the `new` one.

    A feature that `new` does not name gets its longest lifetime.
    """
    before, after = (policy.features if isinstance(policy, TTL) else ("",) for policy in (old, new))
    renumbered = [after.index(name) if name in after else len(after) - 1 for name in before]
    new_tiers = jnp.array(renumbered, jnp.uint8).at[tiers].get(mode="clip")
    new_stamps = stamp(new, last_written(old, stamps, tiers), new_tiers)
    free = stamps == FREE
    return jnp.where(stamps < FIRST_TIME, stamps, new_stamps), jnp.where(free, 0, new_tiers)


def limit(policy: Eviction, now: Array, stamps: Array) -> Array:
    """For new IDs with `stamps`, the stamp below which each may take a slot."""
    if isinstance(policy, LRU):
        return jnp.where(stamps == BACKGROUND, jnp.uint32(FIRST_TIME), jnp.uint32(PINNED))
    bound = now + FIRST_TIME if isinstance(policy, TTL) else FREE + 1
    return jnp.full_like(stamps, bound)


def to_json(policy: Eviction) -> Any:
    if isinstance(policy, TTL):
        return {"ttl": dict(zip(policy.features, policy.lifetimes, strict=True))}
    return policy and "lru"


def from_json(stored: Any) -> Eviction:
    return TTL(stored["ttl"]) if isinstance(stored, dict) else {"lru": LRU(), None: None}[stored]


def _lifetime(policy: Eviction, tiers: Array) -> Array:
    if not isinstance(policy, TTL):
        return jnp.zeros(tiers.shape, jnp.uint32)
    return jnp.array(policy.lifetimes, jnp.uint32).at[tiers].get(mode="clip")
