"""Gathers what is known of users or items into the `Side` that a model gets."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jmemlayer as jml
from jmemlayer.serving.encoding.features import Tokens, as_tokens
from jmemlayer.serving.id_rules import UNKNOWN_USER, hash_text
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online.activity import TABLES, RecordLayout, Role
from jmemlayer.trainers.online.model import Model, Side
from jmemlayer.trainers.online.tokens import id_tokens


class Sides:
    """Training and serving both build their sides here, so that the two cannot differ."""

    def __init__(self, schema: Schema, dim: int) -> None:
        self._encoding, self._dim = schema.encoding, dim
        self.records = {role: RecordLayout.of(schema, role) for role in TABLES}

    def build(
        self,
        model: Any,
        role: Role,
        inputs: Mapping[str, Any],
        cached: Any,
        mask: Array | None = None,
        records: jml.Int64 | None = None,
    ) -> Side:
        """Returns the users or the items of `inputs`, as the model gets them.

        Args:
            model: Its activity tables are read, unless `records` are given.
            role: Which side to build.
            inputs: As `Encoding.encode` returns them.
            cached: A cache's rows and `found`, or None for users who have no cache.
            mask: False for padding.
            records: The activity records, as some events saw them.
        """
        encoding = self._encoding
        ids = inputs[getattr(encoding, role)]
        size, features = ids.shape[0], encoding.context if role == "user" else encoding.always_on
        nothing = jnp.zeros((size, self._dim), jnp.float32), jnp.zeros(size, bool)
        known = ids != jml.int64(UNKNOWN_USER) if role == "user" else jnp.ones(size, bool)
        token = id_tokens(role, ids[:, None], jnp.asarray(known, jnp.float32)[:, None])
        columns = {feature.name: masked(inputs[feature.name], mask) for feature in features}
        records = self.recall(model, role, ids) if records is None else records
        now = inputs[encoding.time] if encoding.time else None
        activity, entries = self.records[role].describe(records, now)
        rows, found = cached or nothing
        side = Side(masked(token, mask), columns, rows, found, activity=activity)
        if role == "user":
            return side._replace(history=entries)
        return side._replace(cached={k: _first(columns.get(k), v) for k, v in entries.items()})

    def unknown(self, role: Role, rows: Array) -> Side:
        """What a request gives for an ID that training never met, if it leaves every column out."""
        encoding, size = self._encoding, len(rows)
        inputs: dict[str, Any] = {f.name: as_tokens(f.unknown(size)) for f in encoding.features}
        inputs[getattr(encoding, role)] = jml.int64([int(hash_text("id:unknown"))] * size)
        if encoding.time:
            inputs[encoding.time] = jml.int64([0])
        cached = rows, jnp.full(size, role == "item")
        blank = self.records[role].blank(size)
        return self.build(None, role, jax.tree.map(jnp.asarray, inputs), cached, records=blank)

    def recall(self, model: Model, role: Role, ids: jml.Int64) -> jml.Int64:
        """The activity records of some items or users."""
        if not self.records[role].width:
            return self.records[role].blank(ids.shape[0])
        return getattr(model, TABLES[role]).read(ids).features


def _first(requested: Tokens | None, cached: Tokens) -> Tokens:
    """A column's first token as the request gives it, or failing that as it was cached."""
    if requested is None:
        return cached
    given = requested["weights"][:, :1] > 0
    words = jnp.where(given[..., None], requested["ids"].words[:, :1], cached["ids"].words)
    return {"ids": jml.Int64(words), "weights": jnp.maximum(given, cached["weights"])}


def masked(tokens: Tokens, mask: Array | None) -> Tokens:
    """Padding gets no weight, so that its tokens enter no table."""
    return tokens if mask is None else {**tokens, "weights": tokens["weights"] * mask[:, None]}
