"""Sends the entries of a batch to the devices that own their slots, and the replies back.

A *step* is `step(state, entries, live) -> (state, replies)`, over pytrees with one leading entry
for each member of a batch. `at_owners` wraps a step so that it runs where the slots are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jmemlayer.kernels import xla
from jmemlayer.table import explicit, grouping
from jmemlayer.table.spec import Placement, TableSpec

Step = Callable[[Any, Any, Array], tuple[Any, Any]]

_SPARE_DEVIATIONS = 5  # Spread IDs overflow one message in about a million.
_NO_SLOT = 2**31 - 1


def on_shards(
    spec: TableSpec, body: Callable[..., Any], columns: Any, entries: Any, live: Array, shared: Any
) -> tuple[Any, Any]:
    """Runs `body(columns, entries, live, shared) -> (columns, replies)` on each device's part."""
    if spec.placement is None:
        return body(columns, entries, live, shared)
    count = len(live)

    def pad(array: Array) -> Array:
        return jnp.pad(array, [(0, -count % spec.num_shards)] + [(0, 0)] * (array.ndim - 1))

    split = PartitionSpec(spec.placement.axes)
    mapped = jax.shard_map(
        body, in_specs=(split, split, split, PartitionSpec()), out_specs=split, check_vma=False
    )
    columns, replies = mapped(columns, *jax.tree.map(pad, (entries, live)), shared)
    return columns, jax.tree.map(lambda reply: reply[:count], replies)


def under_mesh(
    placement: Placement | None, function: Callable[..., Any], batch: Array, *args: Any
) -> tuple[Any, Any]:
    """`function(*args) -> (table arrays, results)`, whose results are sharded like `batch`."""
    mesh = placement.mesh.abstract_mesh if placement else None

    def layout(shapes: tuple[Any, Any]) -> tuple[Any, Any]:
        explicit_axes = jax.sharding.get_abstract_mesh().explicit_axes
        axes = tuple(a for a in placement.axes if a in explicit_axes) if placement else ()
        by_bucket, whole = PartitionSpec(axes or None), PartitionSpec()
        arrays = {name: whole if name.startswith("counters") else by_bucket for name in shapes[0]}
        return arrays, explicit.like(batch)(shapes[1])

    return explicit.automatic(function, layout, *args, mesh=mesh)


def at_owners(
    spec: TableSpec,
    step: Step,
    slots_of: Callable[[Any], Array],
    together: Literal["nothing", "slots", "everything"] = "nothing",
) -> Step:
    """`step`, run by the owner of each entry's slot. An owner sees entries in the batch's order.

    Messages are sized for spread IDs, and a skewed batch takes several rounds. `together` is what
    must not be divided among rounds: the entries of each slot, of which no device may have two;
    or everything, in which case a skewed batch takes one round of full-sized messages.
    """
    if spec.placement is None:
        return step
    axes = spec.placement.axes

    def routed(state: Any, entries: Any, live: Array) -> tuple[Any, Any]:
        slots, count = jnp.where(live, slots_of(entries), _NO_SLOT), len(live)
        owners = jnp.where(live, slots // spec.shard_slots, spec.num_shards)
        ranked, order = lax.sort_key_val(
            slots if together == "slots" else owners, grouping.positions(live)
        )
        bounds = jnp.searchsorted(owners[order], jnp.arange(spec.num_shards + 1, dtype=jnp.int32))
        starts, ends = bounds[:-1].astype(jnp.int32), bounds[1:].astype(jnp.int32)

        def exchange(size: int, cursors: Array, state: Any) -> tuple[Array, Any, Array, Any]:
            places = cursors[:, None] + jnp.arange(size, dtype=jnp.int32)
            going = places < ends[:, None]
            if together == "slots":
                # Every device stops before the first slot that any of them has no room for.
                beyond = jnp.where(cursors + size < ends, ranked[cursors + size], _NO_SLOT)
                going &= ranked[places] < lax.pmin(beyond, axes)[:, None]
            sent = jnp.where(going, order[places], -1).reshape(-1)
            outgoing = jax.tree.map(lambda array: xla.gather(array, sent), entries)
            state, answers = step(state, *_all_to_all((outgoing, sent >= 0), axes))
            cursors += going.sum(axis=1, dtype=jnp.int32)
            return cursors, state, sent, _all_to_all(answers, axes)

        def rounds(size: int, cursors: Array, state: Any, replies: Any) -> tuple[Any, Any]:
            def one_round(carry: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
                cursors, state, sent, answers = exchange(size, *carry[:2])
                filed = jax.tree.map(lambda r, a: xla.scatter(r, sent, a), carry[2], answers)
                return cursors, state, filed

            carry = cursors, state, replies
            return lax.while_loop(lambda c: _anywhere(c[0] < ends, axes), one_round, carry)[1:]

        answers = jax.eval_shape(step, state, entries, live)[1]
        replies = jax.tree.map(lambda answer: jnp.zeros(answer.shape, answer.dtype), answers)
        size = message_size(spec, count)
        if together != "everything" or size == count:
            return rounds(size, starts, state, replies)
        # Two loops, one of which never runs: a `cond` would copy the table.
        skewed = _anywhere(ends - starts > size, axes)
        state, replies = rounds(size, jnp.where(skewed, ends, starts), state, replies)
        return rounds(count, jnp.where(skewed, starts, ends), state, replies)

    return routed


def message_size(spec: TableSpec, count: int) -> int:
    """The entries that a device sends to each other in a round, if it has `count` in all."""
    expected = count * spec.shard_slots / spec.geometry.capacity
    return min(count, math.ceil(expected + _SPARE_DEVIATIONS * math.sqrt(expected)) + 1)


def _all_to_all(tree: Any, axes: tuple[str, ...]) -> Any:
    """Each collective has a fixed cost, so keys, slots and flags travel in one array of words."""
    exchange = functools.partial(
        lax.all_to_all, axis_name=axes, split_axis=0, concat_axis=0, tiled=True
    )
    leaves, structure = jax.tree.flatten(tree)
    packed = [i for i, leaf in enumerate(leaves) if leaf.dtype in (bool, jnp.int32, jnp.uint32)]
    received = [leaf if i in packed else exchange(leaf) for i, leaf in enumerate(leaves)]
    if packed:
        words = [leaves[i].astype(jnp.uint32).reshape(len(leaves[i]), -1) for i in packed]
        parts = lax.split(exchange(jnp.hstack(words)), [part.shape[1] for part in words], axis=1)
        for i, part in zip(packed, parts, strict=True):
            received[i] = part.reshape(leaves[i].shape).astype(leaves[i].dtype)
    return jax.tree.unflatten(structure, received)


def _anywhere(condition: Array, axes: tuple[str, ...]) -> Array:
    return lax.pmax(condition.any().astype(jnp.int32), axes) > 0
