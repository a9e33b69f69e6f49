"""The best inner products in a table: which slots qualify, and the merging of shards.

All that limits a search becomes one mask for the kernel. It is made for a span of slots at a time,
so that no temporary grows with the table.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jmemlayer import kernels
from jmemlayer.jax_internals import deferred
from jmemlayer.kernels import xla, xla_search
from jmemlayer.kernels.xla_search import SLOT_ALIGNMENT, Best
from jmemlayer.table import batches, routing
from jmemlayer.table.geometry import FIRST_TAG, check_count
from jmemlayer.table.ids import Int64, as_int64
from jmemlayer.table.results import Matches
from jmemlayer.table.shard import Columns, Shard
from jmemlayer.table.spec import TableSpec

MAX_K = 2**20

_MASK_BYTES = 2**22
_SHORTEST_SPAN = 2**16  # Each span starts its top k afresh.


class Between(NamedTuple):
    """The int64 values from `low` to `high`, both included. None leaves that end open."""

    low: Any = None
    high: Any = None


class Request(NamedTuple):
    """One search. Where the queries share an array, it lacks their leading shape."""

    queries: Array  # [..., dim]
    excluded_keys: Array | None = None  # [..., count, 2]
    excluded_mask: Array | None = None
    ranges: dict[int, Between] | None = None  # By feature. A bound is a pair of words.
    # [..., count], with -1 for padding. For a run of buckets that cannot locate IDs by itself.
    excluded_slots: Array | None = None


def make_request(
    spec: TableSpec, queries: Any, exclude: Any, exclude_mask: Any, where: Mapping[int, Any] | None
) -> Request:
    """Checks the arguments of `Table.search`."""
    queries = batches.as_array(queries)
    if queries.shape[-1:] != (spec.dim,):
        raise ValueError(f"queries must have shape [..., {spec.dim}], not {list(queries.shape)}")
    if not jnp.isdtype(queries.dtype, ("real floating", "integral")):
        raise TypeError(f"queries must be real numbers, not {queries.dtype}")
    if isinstance(queries, np.ndarray):
        queries = queries.astype(np.float32, copy=False)  # jit would truncate int64.
    shape, keys, mask = queries.shape[:-1], None, None
    if exclude is not None:
        keys = as_int64(exclude, "exclude").words
        if keys.ndim < 2 or keys.shape[:-2] not in ((), shape):
            raise ValueError(
                f"exclude must have shape [count] for all queries, or {[*shape]} + [count] for"
                f" each, not {list(keys.shape[:-1])}. Pad short lists, and pass exclude_mask."
            )
        mask = batches.make_mask(exclude_mask, keys.shape[:-1], "exclude_mask")
    elif exclude_mask is not None:
        raise ValueError("exclude_mask= needs exclude=")
    if not isinstance(where, Mapping | None):
        raise TypeError(f"where must be like {{0: region, 1: jml.Between(low=t)}}, not {where!r}")
    ranges = {
        _feature_index(spec, index): _range(f"where[{index}]", wanted, shape)
        for index, wanted in (where or {}).items()
    }
    return Request(queries, keys, mask, ranges)


@functools.partial(jax.jit, static_argnums=(0, 3))
def search(spec: TableSpec, arrays: Columns, request: Request, k: int) -> Matches:
    shape = request.queries.shape[:-1]

    def run(arrays: Columns, request: Request) -> tuple[Columns, Matches]:
        columns = {column.name: arrays[column.name] for column in spec.columns}
        columns, request = deferred.vary_alike(lax.stop_gradient((columns, request)))
        if 0 in shape:
            flat = jnp.zeros((0, k), jnp.float32), jnp.zeros((0, k), jnp.int32)
            scores, slots, keys = *flat, jnp.zeros((0, k, 2), jnp.uint32)
        else:
            scores, slots, keys = _on_all_shards(spec, columns, _flatten(request), k)
        found = Matches(Int64(keys), scores, slots >= 0, slots)
        return {}, jax.tree.map(lambda array: array.reshape(shape + array.shape[1:]), found)

    spec.check_arrays(arrays)
    return routing.under_mesh(spec.placement, run, request.queries[..., 0], arrays, request)[1]


def _feature_index(spec: TableSpec, index: Any) -> int:
    if not spec.num_features:
        raise ValueError("where= filters on features, and this table has num_features=0")
    return check_count("each key of where, a feature's index,", index, spec.num_features - 1, 0)


def _range(name: str, wanted: Any, shape: tuple[int, ...]) -> Between:
    def words(value: Any) -> Array:
        bound = as_int64(value, name)
        if bound.shape not in ((), shape):
            raise ValueError(
                f"{name} must be one value, or one for each query, of shape {list(shape)}, not"
                f" {list(bound.shape)}"
            )
        return bound.words

    if isinstance(wanted, Between):
        return Between(*(None if bound is None else words(bound) for bound in wanted))
    if isinstance(wanted, tuple):
        raise TypeError(f"{name} is a tuple: for a range, pass jml.Between(low, high)")
    return Between(words(wanted), words(wanted))


def _flatten(request: Request) -> Request:
    """With one leading axis, of length 1 for what the queries share."""

    def flat(rank: int, tree: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:-rank]), *a.shape[-rank:]), tree)

    queries, keys, mask, ranges, slots = request
    keys, slots = (None if x is None or x.size == 0 else x for x in (keys, slots))
    return Request(
        flat(1, queries.astype(jnp.float32)), flat(2, keys), *flat(1, (mask, ranges, slots))
    )


def _on_all_shards(
    spec: TableSpec, columns: Columns, request: Request, k: int
) -> tuple[Array, Array, Array]:
    """The scores, slots and keys of the best in the whole table."""
    if spec.placement is None:
        return _on_one_shard(spec, columns, request, k)
    axes = spec.placement.axes

    def body(columns: Columns, request: Request) -> tuple[Array, Array, Array]:
        # Shards come in the order of their slots, so a stable merge keeps the rule for ties.
        scores, slots, keys = lax.all_gather(
            _on_one_shard(spec, columns, request, k), axes, axis=1, tiled=True
        )
        scores, places = lax.top_k(scores, k)
        slots = jnp.take_along_axis(slots, places, axis=1)
        return scores, slots, jnp.take_along_axis(keys, places[..., None], axis=1)

    split, whole = PartitionSpec(axes), PartitionSpec()
    mapped = jax.shard_map(body, in_specs=(split, whole), out_specs=whole, check_vma=False)
    return mapped(columns, request)


def _on_one_shard(
    spec: TableSpec, columns: Columns, request: Request, k: int
) -> tuple[Array, Array, Array]:
    total, (queries, keys, mask, ranges, excluded) = spec.shard_slots, request
    first_slot = lax.axis_index(spec.placement.axes) * total if spec.placement else 0
    if keys is not None:
        live = None if mask is None else mask.reshape(-1)
        located = Shard(spec, columns).locate(keys.reshape(-1, 2), live)
        excluded = located.slots.reshape(keys.shape[:-1])
    shared = all(array.shape[0] == 1 for array in jax.tree.leaves((excluded, ranges)))
    masks = 1 if shared else queries.shape[0]
    span = _span(total, masks)
    scales = columns.get("scales", jnp.zeros(0, jnp.float32))

    def best_in_span(start: Array, unseen: Array | None) -> Best:
        allowed = lax.dynamic_slice_in_dim(columns["tags"], start, span) >= FIRST_TAG
        allowed = jnp.broadcast_to(allowed if unseen is None else allowed & unseen, (masks, span))
        for index, bounds in (ranges or {}).items():
            corner = start, np.int32(index), np.int32(0)
            values = lax.dynamic_slice(columns["features"], corner, (span, 1, 2))
            allowed &= _within(values.reshape(1, span, 2), bounds)
        if excluded is not None:
            places = jnp.arange(masks, dtype=jnp.int32)[:, None], excluded - first_slot - start
            allowed = allowed.at[places].set(False, mode="drop", wrap_negative_indices=False)
        run = kernels.Kernels(spec.implementation)
        return run.search(columns["rows"], scales, allowed, start, queries, k=k)

    if span == total:
        scores, slots = best_in_span(jnp.int32(0), None)
    else:
        scores, slots = xla_search.in_parts(best_in_span, total, span, queries, k)
    return scores, jnp.where(slots >= 0, slots + first_slot, -1), xla.gather(columns["keys"], slots)


def _span(total: int, masks: int) -> int:
    """The slots of one call to the kernel. Spans are even, so that the last hardly overlaps."""
    longest = _SHORTEST_SPAN
    if not jax.export.is_symbolic_dim(masks):
        longest = max(longest, _MASK_BYTES // masks)
    spans = -(-total // longest)
    return -(-total // (spans * SLOT_ALIGNMENT)) * SLOT_ALIGNMENT


def _within(values: Array, bounds: Between) -> Array:
    """Whether each of `values[1, span]` is within the bounds of each query."""
    low, high = jax.tree.map(lambda bound: bound[:, None], bounds)
    inside = jnp.ones(values.shape[:-1], bool)
    if low is not None:
        inside &= _at_most(low, values)
    if high is not None:
        inside &= _at_most(values, high)
    return inside


def _at_most(left: Array, right: Array) -> Array:
    """`left <= right`, for the words of signed 64-bit integers."""
    left_high, right_high = (lax.bitcast_convert_type(x[..., 1], jnp.int32) for x in (left, right))
    return jnp.where(left_high == right_high, left[..., 0] <= right[..., 0], left_high < right_high)
