"""Builds a table from the state dict of TorchRec's MPZCH, without importing torch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jmemlayer.kernels import Implementation
from jmemlayer.table import rehashing
from jmemlayer.table.batches import Batch
from jmemlayer.table.eviction import FIRST_TIME, LRU, MAX_TIME, TTL, Eviction, has_tiers
from jmemlayer.table.geometry import DEFAULT_PROBE, check_count
from jmemlayer.table.ids import int64
from jmemlayer.table.spec import CLOCK
from jmemlayer.table.table import Table, make_spec

_IDENTITIES, _METADATA = "_hash_zch_identities", "_hash_zch_metadata"
_FEATURES, _WEIGHT = "_hash_zch_runtime_meta", "weight"
_EMPTY = -1
_HOUR = 3600


def from_torchrec(
    state_dict: Mapping[str, Any],
    name: str = "",
    *,
    ttl_hours: int | None = None,
    capacity: int | None = None,
    eviction: Eviction = LRU(),
    admission: float = 1.0,
    max_probe: int = DEFAULT_PROBE,
    num_buckets: int | None = None,
    dtype: DTypeLike = jnp.float32,
    mesh: Mesh | None = None,
    axes: str | Sequence[str] | None = None,
    implementation: Implementation = "auto",
) -> Table:
    """Converts one table of TorchRec's `HashZchManagedCollisionModule` into a `Table`.

    It keeps the IDs, their rows, their runtime metadata as features, and their order of eviction.
    Under each of its policies, LRU included, TorchRec stores an ID's deadline: the hour of its
    last use plus a TTL that is not in the state dict. Hours become seconds, so pass `now=` in Unix
    seconds afterwards.

    Args:
        state_dict: Unsharded arrays, or anything else that `np.asarray` takes.
        name: The table's name, if the state dict has several.
        ttl_hours: TorchRec's `single_ttl`, which gives the true time of each ID's last use.
            Without it, a `TTL` table keeps the deadlines. Any other keeps the IDs' order and the
            gaps between them, from time 0, so that each is older than whatever is written next.
        capacity: By default TorchRec's, or more if that would be over 60% full: the hash differs,
            so the IDs have to be placed again.
        eviction: `LRU()`, `TTL(...)`, or None to refuse IDs that do not fit.
        admission: The probability that a write adds an ID that is new.
        max_probe: The number of slots in which an ID may live.
        num_buckets: The units of sharding. By default up to 1,024, by capacity.
        dtype: The type of the rows: float32, bfloat16, or int8 to quantise them.
        mesh: Shards the table over these devices.
        axes: The axes of `mesh` to shard over. By default, all.
        implementation: The kernels: "auto", "numba", "pallas", "pallas_interpret" or "xla".

    Example:
        >>> import numpy as np
        >>> import jmemlayer as jml
        >>> state_dict = {
        ...     "videos._hash_zch_identities": np.array([[-1], [42]]),  # -1 is an empty slot.
        ...     "videos.weight": np.float32([[0, 0], [1, 2]]),
        ... }
        >>> jml.from_torchrec(state_dict, "videos").read([42]).rows.tolist()
        [[1.0, 2.0]]
    """
    identities, weights = (_find(state_dict, name, part) for part in (_IDENTITIES, _WEIGHT))
    if identities is None or weights is None:
        raise KeyError(f"no keys end in '{name}.{_IDENTITIES}' and '{name}.{_WEIGHT}'")
    if identities.dtype != np.int64:
        raise TypeError(
            f"the identities are {identities.dtype}, but TorchRec keeps raw IDs as int64. Export"
            " the state dict again without converting its integers."
        )
    hours, features = (_find(state_dict, name, part) for part in (_METADATA, _FEATURES))
    for array in identities, weights, hours, features:
        if array is not None and (array.ndim != 2 or len(array) != len(identities)):
            raise ValueError(f"expected {len(identities)} rows in each array, not {array.shape}")
    slots = np.flatnonzero(identities[:, 0] != _EMPTY)
    capacity = capacity or max(len(identities), len(slots) * 5 // 3)
    dim, num_features = weights.shape[1], 0 if features is None else features.shape[1]
    spec = make_spec(
        capacity, dim, num_features, eviction, admission, max_probe, num_buckets, dtype
    ).placed(implementation, mesh, axes)
    # The longest lifetime, so that no ID seems to have been used after the newest.
    lifetimes = spec.eviction.lifetimes if isinstance(spec.eviction, TTL) else (0,)
    tier, lifetime = len(lifetimes) - 1, lifetimes[-1]
    deadlines = (
        np.zeros(len(slots), np.int64) if hours is None else hours[slots, 0] * np.int64(_HOUR)
    )
    if ttl_hours is not None:
        ahead = check_count("ttl_hours", ttl_hours, MAX_TIME // _HOUR, 0) * _HOUR
    elif isinstance(spec.eviction, TTL):
        ahead = lifetime
    else:
        ahead = int(deadlines.min(where=deadlines > 0, initial=MAX_TIME))
    last_used = (deadlines - ahead).clip(0, MAX_TIME - lifetime)
    stamps = (last_used + lifetime + FIRST_TIME).astype(np.uint32)

    def chunks() -> Iterator[Batch]:
        size = rehashing.chunk_size(spec)
        for start in range(0, len(slots), size):
            positions = np.arange(start, start + size)
            part = slots.take(positions, mode="clip")
            values = {"rows": weights[part].astype(np.float32)}
            if features is not None:
                values["features"] = int64(features[part]).words
            yield Batch(
                int64(identities[part, 0]).words,
                values,
                positions < len(slots),
                np.full(size, tier, np.uint8) if has_tiers(spec.eviction) else None,
                stamps=stamps.take(positions, mode="clip"),
            )

    table = rehashing.fill(spec, chunks())
    if int(table.size) < len(slots):
        raise ValueError(
            f"{len(slots) - int(table.size):,} of {len(slots):,} entries were not placed. Use a"
            " larger capacity or max_probe, and check for repeated IDs and non-finite rows."
        )
    clock = np.uint32(last_used.max(initial=0))
    counters = table.arrays[spec.counters_name].at[CLOCK].set(clock)
    return Table(table.arrays | {spec.counters_name: counters}, spec)


def _find(state_dict: Mapping[str, Any], name: str, part: str) -> np.ndarray | None:
    ending = f".{name}.{part}" if name else f".{part}"
    keys = [key for key in state_dict if f".{key}".endswith(ending)]
    if len(keys) > 1:
        raise ValueError(f"name the table to convert: there are {keys}")
    return np.asarray(state_dict[keys[0]]) if keys else None
