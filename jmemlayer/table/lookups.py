"""The operations that leave a table as it is, on flat batches, on one device or a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmemlayer.table import eviction, grouping, routing
from jmemlayer.table.ids import Int64
from jmemlayer.table.results import Lookup
from jmemlayer.table.shard import Columns, Shard
from jmemlayer.table.spec import TableSpec


def locate(spec: TableSpec, columns: Columns, keys: Array) -> Array:
    return _by_id(spec, columns, keys, lambda shard, keys, live, _: shard.locate(keys, live).slots)


def read(spec: TableSpec, columns: Columns, keys: Array, slots: bool = False) -> tuple[Any, ...]:
    """Rows, whether each was found, feature words if the table has any, and perhaps `slots`."""

    def answer(shard: Shard, keys: Array, live: Array | None, _: Any) -> tuple[Any, ...]:
        located, rows = shard.locate_rows(keys, live)
        features = shard.gather("features", located.slots) if spec.num_features else None
        return rows, located.found, features, located.slots if slots else None

    return _by_id(spec, columns, keys, answer)


def miss(spec: TableSpec, shape: tuple[int, ...]) -> Lookup:
    """What the quantised table returns for IDs of `shape` that it does not hold."""
    features = Int64(jnp.zeros((*shape, spec.num_features, 2), jnp.uint32))
    return Lookup(jnp.zeros((*shape, spec.dim), jnp.float32), jnp.zeros(shape, bool), features)


def has_room(spec: TableSpec, columns: Columns, keys: Array, now: Array) -> Array:
    """Whether each ID, if it were new and alone in its batch, would get a slot."""

    def answer(shard: Shard, keys: Array, _: Array | None, now: Array) -> Array:
        seen = shard.oldest(spec.geometry.address(keys)[0])[1]
        return seen < eviction.limit(spec.eviction, now, jnp.full_like(seen, eviction.FIRST_TIME))

    return _by_id(spec, columns, keys, answer, now)


def take(spec: TableSpec, columns: Columns, slots: Array) -> Columns:
    """The entries of each column at `slots`; zeros for a slot outside the table."""

    def body(columns: Columns, slots: Array, live: Array, _: None) -> tuple[None, Columns]:
        def step(_: None, slots: Array, live: Array) -> tuple[None, Columns]:
            shard, slots = Shard(spec, columns), jnp.where(live, slots, -1)
            return None, {name: shard.gather(name, slots) for name in columns}

        return routing.at_owners(spec, step, lambda slots: slots)(None, slots, live)

    live = (slots >= 0) & (slots < spec.geometry.capacity)
    return routing.on_shards(spec, body, columns, slots, live, None)[1]


def _by_id(
    spec: TableSpec, columns: Columns, keys: Array, answer: Callable[..., Any], shared: Any = None
) -> Any:
    if spec.placement is None:
        return answer(Shard(spec, columns), keys, None, shared)

    def body(columns: Columns, keys: Array, live: Array, shared: Any) -> tuple[None, Any]:
        def step(_: None, keys: Array, live: Array) -> tuple[None, Any]:
            return None, answer(Shard(spec, columns), keys, live, shared)

        # A popular ID crosses the network once from each device, and does not skew the batch.
        leaders = grouping.find_leaders(spec.implementation, keys, live)
        routed = routing.at_owners(spec, step, lambda keys: spec.geometry.address(keys)[0])
        _, replies = routed(None, keys, leaders == grouping.positions(keys))
        return None, jax.tree.map(lambda reply: grouping.from_leaders(reply, leaders), replies)

    return routing.on_shards(spec, body, columns, keys, jnp.ones(len(keys), bool), shared)[1]
