"""Checks the arguments of a write, and gathers them into one pytree."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmemlayer.jax_internals import callback
from jmemlayer.kernels.xla import Shares
from jmemlayer.table import eviction, explicit
from jmemlayer.table.geometry import check_count
from jmemlayer.table.ids import as_int64
from jmemlayer.table.spec import TableSpec

MAX_BATCH = 2**28  # The deduplication's scratch array is indexed with int32.


class Batch(NamedTuple):
    """One write. Each array has the shape of the IDs in front; None stands for a default."""

    keys: Array
    values: dict[str, Any]  # By column.
    mask: Any = None
    tiers: Any = None
    background: Any = None
    stamps: Any = None  # Only for entries that move from another table.
    slots: Any = None  # Where a read found each ID, if the table has not changed since.
    spoiled: Any = None  # Gradients of a step that was not finite: counted, but not applied.
    # For pooled IDs. The rows are then the gradients of their lists, with one for each list.
    shares: Shares | None = None


def make_batch(
    spec: TableSpec,
    ids: Any,
    rows: Any,
    features: Any = None,
    mask: Any = None,
    feature: str | None = None,
    background: Any = False,
) -> Batch:
    check_writable(spec)
    keys = make_keys(ids)
    shape = keys.shape[:-1]
    values = {"rows": _make_rows("rows", rows, (*shape, spec.dim))}
    if features is not None:
        words = expect_shape(
            "features", as_int64(features, "features"), (*shape, spec.num_features)
        ).words
        values |= {"features": words} if spec.num_features else {}
    tier = eviction.tier_of(spec.eviction, feature)
    return Batch(
        keys,
        values,
        make_mask(mask, shape),
        jnp.full(shape, tier, jnp.uint8) if eviction.has_tiers(spec.eviction) else None,
        None if background is False else jnp.broadcast_to(jnp.asarray(background, bool), shape),
    )


def with_store(batch: Batch, store: Any) -> Batch:
    """`batch` with the rows `store` in place of its own."""
    rows = _make_rows("store", store, batch.values["rows"].shape)
    return batch._replace(values=batch.values | {"rows": rows})


def _make_rows(name: str, rows: Any, shape: tuple[int, ...]) -> Any:
    rows = expect_shape(name, as_array(rows), shape)
    if jnp.issubdtype(rows.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real numbers, not {rows.dtype}")
    return rows


def make_keys(ids: Any) -> Array:
    keys = as_int64(ids, "ids").words
    if keys.dtype != np.uint32 or keys.shape[-1:] != (2,):
        raise TypeError(f"an Int64 holds uint32[..., 2], not {keys.dtype}{list(keys.shape)}")
    if not jax.export.is_symbolic_dim(keys.size):
        check_count("the number of IDs in a call", keys.size // 2, MAX_BATCH, 0)
    return keys


def make_mask(mask: Any, shape: tuple[int, ...], name: str = "mask") -> Array | None:
    if mask is None:
        return None
    mask = expect_shape(name, as_array(mask), shape)
    if mask.dtype != bool and mask.size:
        raise TypeError(f"{name} must be bool, not {mask.dtype}")
    return mask.astype(bool)


def make_time(now: Any) -> Any:
    """`now` as a uint32 scalar."""
    if now is None:
        return None
    now = now if isinstance(now, jax.Array) else np.asarray(now)
    if now.shape or not jnp.issubdtype(now.dtype, jnp.integer):
        raise TypeError(f"now must be an integer scalar, not {now.dtype}{list(now.shape)}")
    if not isinstance(now, jax.core.Tracer):
        _check_times(np.asarray(now))
        return np.uint32(now)
    latest = now.dtype.type(min(eviction.MAX_TIME, jnp.iinfo(now.dtype).max))
    # jit refuses a Python int that does not fit 32 bits, but it truncates NumPy's int64.
    if not (now.dtype == jnp.uint32 or (now.dtype == jnp.int32 and jax.typeof(now).weak_type)):
        check = functools.partial(callback.checked, check=_check_times)
        now = lax.cond((now >= 0) & (now <= latest), lambda now: now, check, now)
    return jnp.clip(now, 0, latest).astype(jnp.uint32)


def _check_times(times: np.ndarray) -> None:
    for now in map(int, times.flat):
        if not 0 <= now <= eviction.MAX_TIME:
            raise ValueError(
                f"now must be from 0 to {eviction.MAX_TIME:,}, not {now:,}: pass a step, or a time"
                " in seconds rather than milliseconds. jit cuts an int64 to 32 bits, which can make"
                " it negative, so pass np.uint32(milliseconds // 1000)."
            )


def check_writable(spec: TableSpec) -> None:
    if spec.frozen:
        raise TypeError(
            "this quantised table is read-only: write to the table that it came from, or"
            " make it with quantize(writable=True)"
        )


def flatten(batch: Batch) -> Batch:
    """`batch` with one leading axis, and with no gradient."""
    rank, count = batch.keys.ndim - 1, math.prod(batch.keys.shape[:-1])
    if batch.shares is not None:
        return _flatten_shared(lax.stop_gradient(batch))
    return jax.tree.map(lambda a: lax.stop_gradient(a).reshape(count, *a.shape[rank:]), batch)


def _flatten_shared(batch: Batch) -> Batch:
    """Its IDs are flat already, unless it is a stack of microbatches."""
    if batch.keys.ndim == 2:
        return batch
    parts, lists, _ = batch.values["rows"].shape
    first_rows = lists * jnp.arange(parts, dtype=jnp.int32)[:, None]
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2), _sharing_from(batch, first_rows))


def _sharing_from(batch: Batch, first_row: Any) -> Batch:
    """`batch` with `shares`, for when its rows will start at `first_row` among others."""
    count = len(batch.keys)
    shares = batch.shares or Shares(
        jnp.arange(count, dtype=jnp.int32), jnp.ones(count, jnp.float32)
    )
    return batch._replace(shares=shares._replace(sources=shares.sources + first_row))


def concatenate(batches: Sequence[Batch]) -> Batch:
    """One flat batch, in which later ones come last."""
    if len({tuple(batch.values) for batch in batches}) > 1:
        raise ValueError("pass features= in all of a step's writes to a layer, or in none")
    return explicit.automatic(_concatenate, explicit.spread, batches)


def _concatenate(batches: Sequence[Batch]) -> Batch:
    flat = [flatten(batch) for batch in batches]
    for name, default in ("mask", True), ("background", False):
        if any(getattr(batch, name) is not None for batch in flat):
            flat = [_with_default(batch, name, default) for batch in flat]
    if any(batch.shares for batch in flat):
        first_rows = itertools.accumulate((len(batch.values["rows"]) for batch in flat), initial=0)
        flat = list(map(_sharing_from, flat, first_rows))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *flat)


def _with_default(batch: Batch, name: str, default: bool) -> Batch:
    filled: dict[str, Any] = {name: jnp.full(len(batch.keys), default)}
    return batch._replace(**filled) if getattr(batch, name) is None else batch


def as_array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def expect_shape(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} for these IDs and this table, not {array.shape}"
        )
    return array
