"""Puts the caches around a model, and makes of it the functions that are trained and served."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.kernels import hashing
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.serving.encoding.features import Feature, Tokens
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.catalogue import tower_columns
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online import cluster, interface, probing, ranking
from jmemlayer.trainers.online.activity import TABLES, Role, Seen
from jmemlayer.trainers.online.index import INDEX, INDEX_SHARE, IndexBatch, Layout
from jmemlayer.trainers.online.interface import ModelError, expect_array, explaining
from jmemlayer.trainers.online.model import Model, Setup, Side
from jmemlayer.trainers.online.sides import Sides, masked
from jmemlayer.trainers.online.step_arrays import StepBatch, TowerBatch

_SWITCHES = ("deterministic", "use_running_average")  # Those that `nnx.Module.eval` sets.
_ONE_USER = (
    "In serving, `user` has one row and `item` has any number. Broadcast the user, as in"
    " jnp.broadcast_to(u, (v.shape[0], u.shape[1])), and use x.shape[0] in place of len(x)."
)


@dataclasses.dataclass(frozen=True)
class Variant:
    """Departures from the default system, for ablations."""

    read: Literal["after", "before"] = "after"  # The caches' read order.
    l2_rate: float | None = None  # Caches descend on an L2 loss at this rate, with no Writeback.
    hashed: bool = False  # The hashing trick: IDs that hash alike share a row.
    int8: bool = True  # The caches hold what serving reads, unless they descend on a loss.


class Harness:
    """Builds a model, and runs it. It holds no state: each method takes the model."""

    def __init__(
        self,
        model_class: type[Model],
        schema: Schema,
        settings: Settings,
        mesh: Mesh | None = None,
        variant: Variant = Variant(),
    ) -> None:
        self.notes: list[str] = []
        if not interface.defines(model_class, "embed_users"):
            if unused := [f.name for f in schema.user_features if f.name not in schema.user_served]:
                self.notes.append(
                    f"The model has no embed_users, so it does not use {unused} of --users."
                )
            schema = dataclasses.replace(schema, user_features=())
        self.schema, self.settings, self.mesh = schema, settings, mesh
        self._class, self._variant, self.name = model_class, variant, model_class.__name__
        self._layout = Layout.of(schema)
        self.sides = Sides(schema, settings.dim)

    @property
    def identity(self) -> Any:
        """All that decides its functions, for `trace_cache`; None for a model of the user's."""
        if self.mesh or not self._class.__module__.startswith("jmemlayer."):
            return None
        parts: list[Any] = [self.schema, self.settings, self._variant]
        return self._class, *map(dataclasses.asdict, parts)  # A feature's `repr` omits fields.

    def with_schema(self, schema: Schema) -> Harness:
        return Harness(self._class, schema, self.settings, self.mesh, self._variant)

    def build(self) -> tuple[Model, list[str]]:
        """A new model in training mode, and the paths of the tables whose capacity nobody set."""
        variant, capacities, settings = self._variant, self.schema.capacities, self.settings
        embeddings: list[jml.HashEmbedding] = []
        setup = Setup(self.schema, settings, self.mesh, variant.hashed, embeddings.append)
        with explaining(f"{self.name}.__init__"):
            model = self._class(setup, nnx.Rngs(self.settings.seed))  # type: ignore[call-arg]
        interface.check_instance(model)
        for module, switch in _switches(model):
            setattr(module, switch, False)  # Attention starts with None.

        def memory(capacity: int) -> jml.MemoryLayer:
            optimizer = optax.sgd(variant.l2_rate) if variant.l2_rate else None
            dtype = "int8" if variant.int8 and not optimizer else "float32"
            return jml.MemoryLayer(
                capacity,
                settings.dim,
                read=variant.read,
                optimizer=optimizer,
                dtype=dtype,
                mesh=self.mesh,
            )

        # A MemoryLayer never lets IDs collide, so the hashing trick folds them before it. It has
        # room for every folded ID.
        model.item_memory = memory(capacities.item_memory * (2 if variant.hashed else 1))
        if self.schema.user_features:
            model.user_memory = memory(capacities.user_memory)
        for role, capacity in zip(TABLES, (capacities.item_memory, capacities.users), strict=True):
            if width := self.sides.records[role].width:
                # Only the features are used, but a table must have rows.
                table = jml.MemoryLayer(
                    capacity, 1, num_features=width, dtype="int8", mesh=self.mesh
                )
                setattr(model, TABLES[role], table)
        if self.mesh:
            cluster.shard_tables(model, self.mesh)
        model.item_index = jml.MemoryLayer(
            settings.capacity or round(INDEX_SHARE * capacities.item_memory),
            self._index_width(model),
            num_features=self._layout.width,
            dtype="int8",
            mesh=self.mesh,
        )
        unset = {id(each) for each in embeddings if settings.embedding_capacity is None}
        caches = {"user_memory", TABLES["user"]}
        caches |= set() if settings.capacity else {"item_memory", INDEX, TABLES["item"]}
        layers = table_layers(model).items()
        return model, [path for path, layer in layers if path in caches or id(layer) in unset]

    def optimizer(self, model: Model) -> optax.GradientTransformation:
        with explaining(f"{self.name}.optimizer"):
            optimizer = model.optimizer(self.settings)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ModelError(
                f"{self.name}.optimizer must return an optax transformation, such as"
                f" optax.adamw(1e-3), not a {type(optimizer).__name__}"
            )
        return optimizer

    def published(self, model: Model, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The function that a predictor runs."""
        logits, found = self.serve(model, inputs)
        return {"scores": jax.nn.sigmoid(logits), "found": found}

    @property
    def retrieval(self) -> serving.Retrieval:
        """How a predictor recommends."""
        labels, id_bytes = self.schema.encoding.labels, self.schema.id_bytes
        return serving.Retrieval(INDEX, self.query, self._candidates, labels, id_bytes)

    def query(self, model: Model, inputs: Mapping[str, Any]) -> Array:
        """One request's vector for each label, `[1, labels, width]`."""
        encoding, width = self.schema.encoding, model.item_index.spec.dim
        cached = (
            model.user_memory.read(inputs[encoding.user]) if self.schema.user_features else None
        )
        user = self.sides.build(model, "user", inputs, cached and cached[:2])
        queries, shape = (
            self._searching(model, "search_queries", user),
            (1, len(encoding.labels), width),
        )
        if getattr(queries, "shape", None) == (1, width):
            queries = jnp.broadcast_to(queries[:, None], shape)
        meaning = f"Its width is that of search_vectors, and [1, {width}] would suit every label."
        return expect_array(f"{self.name}.search_queries", queries, shape, meaning)

    def index(self, model: Model, batch: IndexBatch, mask: Array, now: jml.Int64) -> None:
        """Caches the vectors of items whose rows are cached, as they would be served `now`."""
        ids, given = jml.int64(batch.ids), jml.int64(batch.features)
        features = self._layout.merged(given, batch.certain, model.item_index.read(ids).features)
        cached = model.item_memory.read(self._item_keys(ids))
        inputs = self._candidates(ids, features)
        if time := self.schema.encoding.time:
            inputs[time] = now
        item = self.sides.build(model, "item", inputs, cached[:2])
        vectors = self._searching(model, "search_vectors", item)

        @jml.committing
        def write(index: jml.MemoryLayer) -> None:
            index.write(ids, vectors, features, mask=mask & cached.found, background=batch.pool)

        write(model.item_index)

    def serve(
        self,
        model: Model,
        inputs: Mapping[str, Any],
        seen: Seen | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, Array]:
        """Logits and `found`, from the caches alone. `seen` stands in for the activity tables.

        Given the same `mask` as `loss`, XLA computes once whatever the two have in common.
        """
        encoding = self.schema.encoding
        item = model.item_memory.read(self._item_keys(inputs[encoding.item]))
        user = model.user_memory.read(inputs[encoding.user]) if self.schema.user_features else None
        return self._logits(model, inputs, item[:2], user and user[:2], seen, mask), item.found

    def score_rows(
        self, model: Model, inputs: Mapping[str, Any], item_rows: Array, user_rows: Array | None
    ) -> Array:
        """Logits as they would be served, from towers' output that is given."""
        user = None if user_rows is None else (user_rows, jnp.ones(user_rows.shape[0], bool))
        return self._logits(model, inputs, (item_rows, jnp.ones(item_rows.shape[0], bool)), user)

    def embed(self, model: Model, role: Role, tokens: Tokens) -> Array:
        """A tower's output as it would be cached."""
        with _evaluating(model):
            return self._tower(model, role, tokens)

    def loss(self, model: Model, batch: StepBatch, key: Array) -> tuple[Array, Array]:
        """Caches the events' and the pool's rows, and returns the events' loss and logits.

        The loss is a sum, so that a row's gradient does not depend on the size of the batch.
        """
        size, labels = batch.labels.shape
        seen, inputs = batch.seen or Seen(None, None), batch.inputs
        cached = batch.users and self.cache(model, "user", batch.users, size)
        user = self.sides.build(model, "user", inputs, cached, batch.mask, seen.user)
        if batch.candidates:
            return self._ranking_loss(model, batch, user)
        cached = self.cache(model, "item", batch.items, size)
        item = self.sides.build(model, "item", inputs, cached, batch.mask, seen.item)
        item = item._replace(columns=self._columns("item", batch.items.tokens, size))
        if batch.users:
            user = user._replace(columns=self._columns("user", batch.users.tokens, size))
        with explaining(f"{self.name}.loss"):
            result = model.loss(user, item, batch.labels.astype(jnp.float32), key)
        meaning = "It returns (the loss of each event, the logits); do not sum over events."
        if not isinstance(result, tuple) or len(result) != 2:
            raise ModelError(f"{self.name}.loss must return a pair. {meaning}")
        losses = expect_array(f"{self.name}.loss", result[0], (size,), meaning)
        logits = expect_array(f"{self.name}.loss", result[1], (size, labels), meaning)
        return jnp.where(batch.mask, losses, 0).sum(), logits

    def cache(
        self, model: Model, role: Role, batch: TowerBatch, events: int = 0, write: bool = True
    ) -> Sequence[Array]:
        """Writes a tower's output. Returns the rows and `found` of the first `events`."""
        tokens = masked(batch.tokens, batch.mask)
        rows, store = self.embed(model, role, tokens), None
        if events and _switches(model):
            # The cache keeps the output without dropout, and the loss sees the one with it.
            trained = self._tower(model, role, jax.tree.map(lambda x: x[:events], tokens))
            store = lax.stop_gradient(rows)
            rows = jnp.concatenate([trained, store[events:]])
        ids = self._item_keys(batch.ids) if role == "item" else batch.ids
        seen = getattr(model, f"{role}_memory").write_and_read(
            ids, rows, store=store, mask=batch.mask & write, background=batch.pool
        )
        return seen.rows[:events], seen.found[:events]

    def retire(self, model: Model, ids: jml.Int64, mask: Array) -> None:
        if not self._variant.hashed:  # Other items may share the row.
            model.item_memory.delete(ids, mask=mask)
        model.item_index.delete(ids, mask=mask)
        if self.sides.records["item"].width:
            getattr(model, TABLES["item"]).delete(ids, mask=mask)

    def _ranking_loss(self, model: Model, batch: StepBatch, user: Side) -> tuple[Array, Array]:
        """Scores each event's user with every one of its candidates."""
        candidates, encoding = batch.candidates, self.schema.encoding
        assert candidates
        (ids, _, exists, _), size = candidates.items, len(batch.mask)
        self.cache(model, "item", batch.items)
        # A sampled item goes through the tower too, or only positives would train it.
        cached = self.cache(model, "item", candidates.items, len(exists), write=False)
        inputs = {encoding.item: ids, **candidates.always_on}
        if len(candidates.always_on) < len(encoding.always_on):
            # The catalogue lacks some always-on columns, so use what past events said of them.
            inputs = self._candidates(ids, model.item_index.read(ids).features) | inputs

        def repeated(tree: Any) -> Any:
            if isinstance(tree, dict):  # JAX would sort its keys, and serving would not.
                return {name: repeated(value) for name, value in tree.items()}
            return jax.tree.map(lambda x: jnp.repeat(x, len(exists) // size, axis=0), tree)

        if encoding.time:
            inputs[encoding.time] = repeated(batch.inputs[encoding.time])
        item = self.sides.build(model, "item", inputs, cached, exists, candidates.records)
        logits = self._checked_logits(model, Side(*map(repeated, user)), item, training=True)
        losses, asked = ranking.loss(logits, candidates, batch.labels)
        return jnp.where(batch.mask, losses, 0).sum(), asked

    def _candidates(self, ids: jml.Int64, features: jml.Int64) -> dict[str, Any]:
        return {self.schema.encoding.item: ids, **self._layout.tokens(features)}

    def _searching(self, model: Model, method: str, side: Side) -> Any:
        """Runs `search_vectors` or `search_queries`: the model's own, or else the default."""
        if interface.defines(self._class, method):
            with explaining(f"{self.name}.{method}"), _evaluating(model):
                return getattr(model, method)(side)
        logits = functools.partial(self._checked_logits, model)
        return getattr(probing, method)(logits, self.sides.unknown, side)

    def _index_width(self, model: Model) -> int:
        encoding, dim = self.schema.encoding, self.settings.dim
        if not interface.defines(self._class, "search_vectors"):
            return dim + len(encoding.labels)
        graph, state = nnx.split(model)

        def width(state: nnx.State) -> Array:
            item = self.sides.unknown("item", jnp.zeros((2, dim)))
            vectors = self._searching(nnx.merge(graph, state), "search_vectors", item)
            shape = 2, getattr(vectors, "shape", [dim])[-1]
            meaning = "That is a row of any width for each item."
            return expect_array(f"{self.name}.search_vectors", vectors, shape, meaning)

        return jax.eval_shape(width, state).shape[1]

    def _columns(self, role: Role, tokens: Tokens, rows: int | None = None) -> dict[str, Tokens]:
        """The first `rows` of a tower's input, by column."""
        features = self.schema.item_features if role == "item" else self.schema.user_features
        features = features or (Feature(self.schema.encoding.item),)
        return tower_columns(features, jax.tree.map(lambda x: jnp.asarray(x)[:rows], tokens))

    def _tower(self, model: Model, role: Role, tokens: Tokens) -> Array:
        columns, method = self._columns(role, tokens), f"embed_{role}s"
        with explaining(f"{self.name}.{method}", f"Its features are {list(columns)}."):
            rows = getattr(model, method)(columns)
        shape = len(tokens["weights"]), self.settings.dim
        meaning = f"That is a row of setup.settings.dim for each {role}."
        return expect_array(f"{self.name}.{method}", rows, shape, meaning)

    def _logits(
        self,
        model: Model,
        inputs: Mapping[str, Any],
        item: Any,
        user: Any,
        seen: Any = None,
        mask: Array | None = None,
    ) -> Array:
        seen = seen or Seen(None, None)
        return self._checked_logits(
            model,
            self.sides.build(model, "user", inputs, user, mask, seen.user),
            self.sides.build(model, "item", inputs, item, mask, seen.item),
        )

    def _checked_logits(
        self, model: Model, user: Side, item: Side, training: bool = False
    ) -> Array:
        mode = contextlib.nullcontext() if training else _evaluating(model)
        with explaining(f"{self.name}.logits", _ONE_USER), mode:
            logits = model.logits(user, item)
        shape = item.rows.shape[0], len(self.schema.encoding.labels)
        meaning = "That is a row for each item and a column for each label, even if there is one."
        return expect_array(f"{self.name}.logits", logits, shape, meaning)

    def _item_keys(self, ids: jml.Int64) -> jml.Int64:
        if not self._variant.hashed:
            return ids
        folded = hashing.uniform(ids.words, jnp.uint32(0)) * self.schema.capacities.item_memory
        return jml.Int64.from_int32(folded.astype(jnp.uint32))


def _switches(model: Model) -> list[tuple[nnx.Module, str]]:
    """The attributes that make a module behave differently in training, such as dropout's.

    Those that are on already are left out, since the model means to keep that part frozen.
    """
    return [
        (module, switch)
        for _, module in nnx.iter_modules(model)
        if not isinstance(module, jml.MemoryLayer | jml.HashEmbedding)
        for switch in _SWITCHES
        if not getattr(module, switch, True)
    ]


@contextlib.contextmanager
def _evaluating(model: Model) -> Iterator[None]:
    """Like `model.eval()`, but the tables stay as they are, and it is undone afterwards."""
    switches = _switches(model)
    for module, switch in switches:
        setattr(module, switch, True)
    yield
    for module, switch in switches:
        setattr(module, switch, False)
