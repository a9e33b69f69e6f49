"""The reference ranker: a multi-task two-tower model around a memory layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh

import jmemlayer as jml
from jmemlayer.kernels import hashing
from jmemlayer.serving.encoding.features import Encoding, Feature, Tokens
from jmemlayer.serving.id_rules import hash_text
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.model.batches import TowerBatch
from jmemlayer.trainers.reading.corpus import Counts

_HIDDEN = 64
_HASHING_TRICK: dict[str, Any] = {"fallback": "home", "max_probe": 1, "eviction": None}


@dataclasses.dataclass(frozen=True)
class Capacities:
    """The slots of each of the ranker's tables."""

    item_memory: int
    user_memory: int  # 0 where users have no features.
    embeddings: int
    tower_embeddings: int

    @classmethod
    def fitting(cls, counts: Counts, settings: Settings, user_features: bool) -> "Capacities":
        def slots(ids: int) -> int:
            return max(1024, 2 * ids)  # At half load, no probe window fills in practice.

        return cls(
            item_memory=settings.capacity or slots(counts.items),
            user_memory=slots(counts.users) if user_features else 0,
            embeddings=slots(counts.users + counts.items + counts.feature_tokens),
            tower_embeddings=slots(counts.tower_tokens),
        )


@dataclasses.dataclass(frozen=True)
class Variant:
    """Departures from the default model, for ablations."""

    read: Literal["after", "before"] = "after"  # The caches' read order.
    l2_rate: float | None = None  # Caches descend on an L2 loss at this rate, with no Writeback.
    hashed: bool = False  # The hashing trick: IDs that hash alike share a row.


class Side(NamedTuple):
    """What is known of a user or an item, as rows of one width that are zero where unknown."""

    cached: Array  # [n, width], the tower's output
    identity: Array  # [n, width], the ID's embedding
    features: Array  # [n, columns, width], context or always-on
    known: Array  # bool[n, 1 + columns]: the ID, then each feature

    def keeping(self, kept: Array) -> "Side":
        """This side with all but the `kept` parts of `known` unknown."""
        return Side(
            self.cached * kept[:, :1],
            self.identity * kept[:, :1],
            self.features * kept[:, 1:, None],
            self.known & kept,
        )


class Tower(nnx.Module):
    """Pooled feature embeddings through a residual MLP."""

    def __init__(self, dim: int, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(dim, _HIDDEN, rngs=rngs)
        self.output = nnx.Linear(_HIDDEN, dim, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, rows: Array, weights: Array) -> Array:
        columns = jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
        pooled = (rows * weights[..., None]).sum(axis=1) / jnp.sqrt(columns)
        return pooled + self.output(nnx.relu(self.hidden(pooled)))


class StandIn(nnx.Param):
    """A parameter that affects a score only where something is unknown."""


class Head(nnx.Module):
    """Scores pairs of sides: their own logits, plus a weighted dot product, plus an MLP.

    An embedding row begins with a logit for each label, so the model learns as a logistic
    regression does long before its vectors mean anything.
    """

    def __init__(self, dim: int, encoding: Encoding, rates: np.ndarray, rngs: nnx.Rngs) -> None:
        labels = len(encoding.labels)
        self.bias = nnx.Param(jnp.asarray(np.log(rates / (1 - rates)), jnp.float32))
        # A row for each part of a side that is unknown.
        self.unknown_user = StandIn(jnp.zeros((1 + len(encoding.context), labels + dim), "f4"))
        self.unknown_item = StandIn(jnp.zeros((1 + len(encoding.always_on), labels + dim), "f4"))
        # Always-on embeddings share their work with the cached row, and take it over on a miss.
        gains = jnp.zeros((len(encoding.always_on), labels + dim), "f4")
        self.miss_gain = StandIn(gains) if encoding.always_on else None
        self.cached_logits = nnx.Param(jnp.zeros((2, dim, labels), jnp.float32))
        self.dot = nnx.Param(jnp.ones((dim, labels), jnp.float32))
        self.user = nnx.Linear(dim, _HIDDEN, rngs=rngs)
        self.item = nnx.Linear(dim, _HIDDEN, use_bias=False, rngs=rngs)
        self.output = nnx.Linear(_HIDDEN, labels, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, user: Side, item: Side) -> Array:
        """Logits `[n, labels]`. The user side may have one row, and is then computed once."""
        user_logits, u = self._fuse(user, self.unknown_user[...], self.cached_logits[0])
        if self.miss_gain is not None:
            gain = 1 + self.miss_gain[...] * ~item.known[:, :1, None]
            item = item._replace(features=item.features * gain)
        item_logits, v = self._fuse(item, self.unknown_item[...], self.cached_logits[1])
        deep = self.output(nnx.relu(self.user(u) + self.item(v)))
        return self.bias[...] + user_logits + item_logits + (u * v) @ self.dot[...] + deep

    def frozen_but_for_stand_ins(self) -> "Head":
        graph, stand_ins, *others = nnx.split(self, StandIn, ...)
        return nnx.merge(graph, stand_ins, *lax.stop_gradient(others))

    def _fuse(self, side: Side, unknown: Array, cached_logits: Array) -> tuple[Array, Array]:
        rows = side.identity + side.features.sum(axis=1) + (~side.known).astype("f4") @ unknown
        logits, vector = jnp.split(rows, [self.bias.shape[0]], axis=1)
        return logits + side.cached @ cached_logits, vector + side.cached


class Ranker(nnx.Module):
    """Scores a user and an item for each label.

    The item side is the cached tower output, an ID embedding gated by `found`, and always-on
    embeddings. The user side mirrors it, with context in place of always-on columns.
    """

    def __init__(
        self,
        encoding: Encoding,
        capacities: Capacities,
        settings: Settings,
        rates: np.ndarray,
        mesh: Mesh | None = None,
        variant: Variant = Variant(),
    ) -> None:
        """`rates` are rough rates of the labels, strictly between 0 and 1, to start from."""
        rngs, dim = nnx.Rngs(settings.seed), settings.dim
        self.encoding = encoding
        self.dim = dim

        def embedding(capacity: int, width: int) -> jml.HashEmbedding:
            optimizer = optax.adagrad(settings.embedding_learning_rate)
            options = _HASHING_TRICK if variant.hashed else {}
            return jml.HashEmbedding(
                capacity, width, optimizer=optimizer, seed=settings.seed, mesh=mesh, **options
            )

        def memory(capacity: int) -> jml.MemoryLayer:
            optimizer = optax.sgd(variant.l2_rate) if variant.l2_rate else None
            return jml.MemoryLayer(capacity, dim, read=variant.read, optimizer=optimizer, mesh=mesh)

        self.embeddings = embedding(capacities.embeddings, len(encoding.labels) + dim)
        self.tower_embeddings = embedding(capacities.tower_embeddings, dim)
        self.item_tower = Tower(dim, rngs)
        # A MemoryLayer never lets IDs collide, so the hashing trick folds them before it. It has
        # room for every folded ID.
        self.folded_items = capacities.item_memory if variant.hashed else None
        self.item_memory = memory(capacities.item_memory * (2 if variant.hashed else 1))
        self.has_user_tower = capacities.user_memory > 0
        if self.has_user_tower:
            self.user_tower = Tower(dim, rngs)
            self.user_memory = memory(capacities.user_memory)
        self.head = Head(dim, encoding, rates, rngs)

    def serve(self, inputs: Mapping[str, Any]) -> tuple[Array, Array]:
        """Logits and `found`, from the caches alone. No tower runs."""
        encoding = self.encoding
        item = self.item_memory.read(self._item_keys(inputs[encoding.item]))
        item_side = self._side("item", inputs, item.rows, gate=item.found)
        user_rows = (
            self.user_memory.read(inputs[encoding.user]).rows if self.has_user_tower else None
        )
        return self.head(self._side("user", inputs, user_rows), item_side), item.found

    def score_rows(
        self, inputs: Mapping[str, Any], item_rows: Array, user_rows: Array | None
    ) -> Array:
        """Logits from towers' output that is given, and not read from the caches."""
        return self.head(
            self._side("user", inputs, user_rows), self._side("item", inputs, item_rows)
        )

    def run_tower(self, tower: Tower, tokens: Tokens) -> Array:
        """The output of `item_tower` or `user_tower`. It is not cached."""
        weights = jnp.asarray(tokens["weights"])
        return tower(self.tower_embeddings(tokens["ids"], mask=weights > 0), weights)

    def train_sides(
        self, inputs: Mapping[str, Any], mask: Array, items: TowerBatch, users: TowerBatch | None
    ) -> tuple[Side, Side]:
        """Runs each tower once over events and pool, caches both, and returns the events' sides."""
        item_rows, found, _ = jax.tree.map(lambda x: x[: len(mask)], self._cache_items(items))
        user_rows = None if users is None else self.cache_users(users)[: len(mask)]
        return (
            self._side("user", inputs, user_rows, mask=mask),
            self._side("item", inputs, item_rows, gate=found, mask=mask),
        )

    def cache_items(self, batch: TowerBatch) -> Array:
        return self._cache_items(batch).rows

    def cache_users(self, batch: TowerBatch) -> Array:
        return self._cache(self.user_tower, self.user_memory, batch).rows

    def _cache_items(self, batch: TowerBatch) -> jml.Lookup:
        batch = batch._replace(ids=self._item_keys(batch.ids))
        return self._cache(self.item_tower, self.item_memory, batch)

    def _cache(self, tower: Tower, memory: jml.MemoryLayer, batch: TowerBatch) -> jml.Lookup:
        weights = batch.tokens["weights"] * batch.mask[:, None]
        rows = self.run_tower(tower, {"ids": batch.tokens["ids"], "weights": weights})
        return memory.write_and_read(batch.ids, rows, mask=batch.mask, background=batch.pool)

    def _item_keys(self, ids: jml.Int64) -> jml.Int64:
        if self.folded_items is None:
            return ids
        folded = (hashing.uniform(ids.words, jnp.uint32(0)) * self.folded_items).astype(jnp.uint32)
        return jml.Int64(jnp.stack([folded, jnp.zeros_like(folded)], axis=-1))

    def _side(
        self,
        role: str,
        inputs: Mapping[str, Any],
        cached: Array | None,
        gate: Array | None = None,
        mask: Array | None = None,
    ) -> Side:
        encoding = self.encoding
        name, features = {
            "user": (encoding.user, encoding.context),
            "item": (encoding.item, encoding.always_on),
        }[role]
        ids = inputs[name]
        columns = [_id_token(ids, role, gate), *(inputs[feature.name] for feature in features)]
        tokens = jml.concatenate([column["ids"] for column in columns], axis=1)
        weights = jnp.concatenate([column["weights"] for column in columns], axis=1)
        if mask is not None:
            weights *= mask[:, None]
        rows = self.embeddings(tokens, mask=weights > 0) * weights[..., None]
        membership = _column_membership(features)
        pooled = jnp.einsum("ntd,tc->ncd", rows, membership)
        if cached is None:
            cached = jnp.zeros((ids.shape[0], self.dim), jnp.float32)
        return Side(cached, pooled[:, 0], pooled[:, 1:], weights @ membership > 0)


def score(ranker: Ranker, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The function that is published."""
    logits, found = ranker.serve(inputs)
    return {"scores": jax.nn.sigmoid(logits), "found": found}


def _id_token(ids: jml.Int64, role: str, gate: Array | None) -> Tokens:
    """An ID as a token, salted so that user 7 and item 7 have different rows."""
    salted = jml.Int64(ids.words ^ jml.int64(hash_text(f"id:{role}")).words)
    weights: Any = jnp.ones(ids.shape, jnp.float32) if gate is None else gate.astype(jnp.float32)
    return {"ids": salted[:, None], "weights": weights[:, None]}


def _column_membership(features: Sequence[Feature]) -> np.ndarray:
    """One-hot `[tokens, 1 + features]`: which column each token of a side belongs to."""
    widths = [1, *(feature.width for feature in features)]
    return np.eye(len(widths), dtype=np.float32).repeat(widths, axis=0)
