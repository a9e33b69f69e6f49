"""The jitted training step, and the state that it carries."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

import jmemlayer as jml
from jmemlayer import deltas
from jmemlayer.jax_internals import compiler_options, queues, trace_cache
from jmemlayer.layers.table_layer import TableMetrics, table_layers
from jmemlayer.layers.writeback import straight_through
from jmemlayer.table.geometry import Geometry
from jmemlayer.trainers.online import cluster
from jmemlayer.trainers.online.activity import TABLES, Role, as_int64
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.index import INDEX, IndexBatch
from jmemlayer.trainers.online.interface import explaining
from jmemlayer.trainers.online.metrics import Predictions
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.online.remembering import Written
from jmemlayer.trainers.online.step_arrays import StepBatch, TowerBatch

_RETIRED_PER_CALL = _INDEXED_PER_CALL = 1024
_ROWS_PER_CALL = 4096
_BRIEF_ROWS = (48, 128)
_DENSE = nnx.Not((jml.TableState, TableMetrics))  # Every variable outside the tables.
Paths = tuple[str, ...]


class TrainState(NamedTuple):
    model: nnx.State
    optimizer: optax.OptState
    step: Array
    gathered: Any = None  # The dense gradients that await a step, and their number of events.


class StepOutput(NamedTuple):
    predictions: Predictions
    lost: Array  # For each of `Trainer.capacities`, the IDs that it evicted or refused,
    sizes: Array  # and those that it holds afterwards.
    labels: Any  # Of the whole batch, where a process has loaded only its share.
    mask: Any


class _Update(NamedTuple):
    """A compiled function that changes the state, with the places of the arrays that it takes."""

    compiled: Any
    changing: list[int]
    fixed: list[int]

    def parts(self, leaves: list[Array]) -> list[list[Array]]:
        """The function's first two arguments."""
        return [[leaves[place] for place in each] for each in (self.changing, self.fixed)]


class Trainer:
    """Owns a model's state. It is donated to each call, so that tables are updated in place.

    On the harness's mesh, if it has one, batches are sharded and dense parameters replicated.

    Args:
        harness: Builds and runs the model.
        live: Whether batches may be far from full. Dense gradients are then gathered until they
            cover half a batch, since Adam would take a full step on a single event's noise.
    """

    def __init__(self, harness: Harness, live: bool = False) -> None:
        self.harness, (model, self.growable) = harness, harness.build()
        self._optimizer = harness.optimizer(model)
        with explaining(f"the optimizer of {harness.name}"):
            optimizer = self._optimizer.init(nnx.state(model, nnx.Param))
        self.streamed: Paths = ()  # The tables whose changes `take_changes` returns.
        self._changes: list[Any] = []
        # A live step has a batch of events and a turn of the pool.
        self._rows_per_call = 2 * harness.settings.batch_size if live else _ROWS_PER_CALL
        self.brief = False  # Whether a few rows get a small shape, at the price of more compiling.
        gathered = (nnx.state(model, nnx.Param), jnp.int32(0)) if live else None
        self._hold(
            model, optimizer, jnp.zeros((), jnp.uint32), jax.tree.map(jnp.zeros_like, gathered)
        )

    def resize(self, capacities: Mapping[str, int]) -> None:
        """Moves the rows of these tables into others, dropping the oldest if they do not fit."""

        def resized(path: str, table: jml.Table) -> jml.Table:
            same = capacities.get(path, table.capacity) == table.capacity
            return table if same else jml.resize(table, capacities[path], drop_oldest=True)

        self._replace_tables(resized)

    def reshape_tables(self, geometries: Mapping[str, Geometry]) -> None:
        """Makes these tables ready for a checkpoint of theirs to be read into them."""

        def reshaped(path: str, table: jml.Table) -> jml.Table:
            spec = dataclasses.replace(
                table.spec, geometry=geometries.get(path, table.spec.geometry)
            )
            return table if spec == table.spec else jml.Table.empty(spec)

        self._replace_tables(reshaped)

    def _replace_tables(self, replacement: Callable[[str, jml.Table], jml.Table]) -> None:
        model = self.model
        for path, layer in table_layers(model).items():
            if (new := replacement(path, old := layer.table)) is not old:
                layer.load(new)
        self._hold(model, *self.state[1:])

    def _hold(self, model: Model, *rest: Any) -> None:
        self._graph, variables = nnx.split(model)
        state = _unshared(TrainState(variables, *rest))
        self.capacities = {
            path: layer.table.capacity for path, layer in table_layers(model).items()
        }
        whole = None
        if self.harness.mesh:
            whole = NamedSharding(self.harness.mesh, PartitionSpec())
            state = cluster.replicate_rest(state, whole)
        self.state, self._whole = state, whole
        specs, identity = [x.spec for x in table_layers(model).values()], self.harness.identity
        self._identity = identity and (identity, specs, list(map(jax.typeof, self._leaves)))
        self._steps = self._updating(self._scan, but=TABLES.values())
        self._retire = self._updating(self._delete)
        self._refresh = self._updating(self._pool_step, static=1)
        self._index = self._updating(self._index_step, only=[INDEX])
        self._remember = self._updating(self._write, only=TABLES.values())
        self._recall = self._reading(self._read, self._identity)

    def _updating(
        self,
        function: Callable[..., Any],
        static: int = 0,
        only: Collection[str] = (),
        but: Collection[str] = (),
    ) -> _Update:
        """Compiles a function of the state, the streamed tables and `static` more constants.

        `only` may name the attributes of the model that it changes, or `but` those that it does
        not. Arrays that stay as they are cost a call less, and can be read while it runs.
        """
        paths = [path for path, _ in jax.tree.leaves_with_path(self.state)]
        wanted, spared = (tuple(f"model/{name}/" for name in names) for names in (only, but))
        names = (jax.tree_util.keystr(path, simple=True, separator="/") for path in paths)
        places = [
            place
            for place, name in enumerate(names)
            if name.startswith(wanted or "") and not name.startswith(spared)
        ]
        others = sorted(set(range(len(paths))) - set(places))

        def run(changing: list[Array], fixed: list[Array], *arguments: Any) -> Any:
            by_place = dict(zip(places + others, changing + fixed, strict=True))
            leaves = [by_place[place] for place in range(len(paths))]
            state, result = function(jax.tree.unflatten(self._structure, leaves), *arguments)
            leaves = jax.tree.leaves(state)
            return [leaves[place] for place in places], result

        run.__name__ = function.__name__
        # The same layouts go in and come out, so it is compiled once.
        layouts = self._whole and ([self._leaves[place].sharding for place in places], self._whole)
        options = {"donate_argnums": 0, "out_shardings": layouts}
        compiled = _jit(run, self._identity, states=2, constants=1 + static, **options)
        return _Update(compiled, places, others)

    def _reading(self, function: Callable[..., Any], identity: Any) -> Any:
        def run(leaves: list[Array], *arguments: Any) -> Any:
            model = nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves).model)
            return function(model, *arguments)

        run.__name__ = function.__qualname__
        return _jit(run, identity, states=1, out_shardings=self._whole)

    @property
    def state(self) -> TrainState:
        """The model and optimizer. They are held flat, since flattening costs as much as a step."""
        return jax.tree.unflatten(self._structure, self._leaves)

    @state.setter
    def state(self, state: TrainState) -> None:
        self._leaves, self._structure = jax.tree.flatten(state)
        self._step_place = len(jax.tree.leaves(state[: TrainState._fields.index("step")]))

    @state.deleter
    def state(self) -> None:
        self._leaves = []

    @property
    def step(self) -> Array:
        """The number of steps so far. Each call that may change the scores makes a new array."""
        return self._leaves[self._step_place]

    @property
    def model(self) -> Model:
        """The model as it is now. The next call invalidates its arrays."""
        return nnx.merge(self._graph, self.state.model)

    def compiled(
        self, function: Callable[..., Any], wait: bool = True, closed: bool = False
    ) -> Callable[..., Any]:
        """`function(model, ...)` as a function of the rest, on the model as it is when called.

        It returns NumPy arrays; or without `wait`, JAX's arrays while they are being computed.
        `closed` promises that the function's name and this trainer decide all that it does.
        """
        run = self._reading(function, self._identity if closed else None)
        finish = jax.device_get if wait else lambda result: result
        return lambda *rest: finish(run(self._leaves, *rest))

    def take_changes(self) -> list[Any]:
        """What the calls since the last one changed in the `streamed` tables."""
        changes, self._changes = self._changes, []
        return changes

    def train(self, batches: StepBatch) -> StepOutput:
        """Scores each of the stacked batches as it would be served, then learns from it."""
        return self._call(self._steps, self._sharded(batches) if self.harness.mesh else batches)

    def refresh(self, role: Role, batch: TowerBatch) -> Array:
        """Caches a tower's output, with no loss. Returns the IDs that each table lost."""
        return self._call(self._refresh, role, batch)

    def index(self, batch: IndexBatch, now: int) -> None:
        """Caches the vectors by which these items are recommended. Their rows come first."""
        size = min(self._rows_per_call, _INDEXED_PER_CALL)
        for (ids, features, *flags), mask in self._in_parts(batch, size):
            part = IndexBatch(jml.int64(ids), jml.int64(features), *flags)
            self._call(self._index, part, mask, jml.int64(np.array([now])))

    def recall(self, keys: Mapping[Role, np.ndarray]) -> dict[Role, np.ndarray]:
        """The activity records of these items and users. On one device, it waits for no step."""
        records = {role: np.zeros((len(ids), 0), np.int64) for role, ids in keys.items()}
        with contextlib.nullcontext() if self.harness.mesh else queues.aside():
            for role, ids in keys.items():
                if self.harness.sides.records[role].width:
                    parts = (jml.int64(part) for (part,), _ in self._in_parts([ids]))
                    read = [self._recall(self._leaves, {role: part})[role] for part in parts]
                    records[role] = np.concatenate(list(map(_on_host, read)))[: len(ids)]
        return records

    def remember(self, written: Mapping[Role, Written]) -> None:
        """Stores activity records."""
        kept = {
            role: each for role, each in written.items() if self.harness.sides.records[role].width
        }
        arrays, structure = jax.tree.flatten(
            {role: (each, np.ones(len(each.ids), bool)) for role, each in kept.items()}
        )
        for part, _ in self._in_parts(arrays) if kept else ():
            wrapped = [as_int64(x) if x.dtype == np.int64 else x for x in part]
            self._call(self._remember, jax.tree.unflatten(structure, wrapped))

    def retire(self, items: np.ndarray) -> None:
        """Deletes these keys from every table of items."""
        for (ids,), mask in self._in_parts([items], _RETIRED_PER_CALL):
            self._call(self._retire, jml.int64(ids), mask)

    def _in_parts(self, arrays: Any, size: int = 0) -> Iterator[tuple[list[np.ndarray], Any]]:
        """Cuts arrays into parts of one size, padded with zeros. Each comes with a mask.

        Arrays with no rows give one part, with which a call can be compiled.
        """
        count = max(map(len, arrays))
        fitting = [rows for rows in _BRIEF_ROWS if self.brief and count <= rows]
        size = min([size or self._rows_per_call, *fitting])
        for start in range(0, max(count, 1), size):
            yield (
                [_padded(x[start : start + size], size) for x in arrays],
                np.arange(size) < count - start,
            )

    def _call(self, update: _Update, *arguments: Any) -> Any:
        leaves = self._leaves
        changed, (result, changes) = update.compiled(
            *update.parts(leaves), self.streamed, *arguments
        )
        for place, array in zip(update.changing, changed, strict=True):
            leaves[place] = array
        self._changes += changes
        return result

    def _sharded(self, batches: StepBatch) -> StepBatch:
        """Joins the processes' shares. A tower's events and pool stay apart until `_scan`."""
        assert self.harness.mesh
        columns = NamedSharding(self.harness.mesh, PartitionSpec(None, cluster.AXIS))
        size = batches.mask.shape[1]

        def halves(tower: TowerBatch | None) -> Any:
            return jax.tree.map(lambda x: [h for h in np.split(x, [size], 1) if h.shape[1]], tower)

        batches = batches._replace(items=halves(batches.items), users=halves(batches.users))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(columns, x), batches)

    def _scan(self, state: TrainState, tables: Paths, batches: StepBatch) -> tuple[TrainState, Any]:
        batches = jax.tree.map(
            lambda x: jnp.concatenate(x, axis=1) if isinstance(x, list) else x,
            batches,
            is_leaf=lambda x: isinstance(x, list),
        )
        return lax.scan(lambda state, batch: self._step(state, tables, batch), state, batches)

    def _step(self, state: TrainState, tables: Paths, batch: StepBatch) -> tuple[TrainState, Any]:
        harness, model = self.harness, nnx.merge(self._graph, state.model)
        before = jax.tree.map(jnp.asarray, nnx.state(model, _DENSE))
        with jml.as_served():
            served_logits, found = harness.serve(model, batch.inputs, batch.seen, batch.mask)
        key = jax.random.fold_in(jax.random.key(harness.settings.seed), state.step)
        with deltas.collect(model, tables) as changes:
            differentiate = jml.value_and_grad(self._loss_to_descend, has_aux=True)
            (_, train_logits), grads = differentiate(model, batch, key)

        # A batch that is all padding must not move batch statistics or random streams.
        active = batch.mask.any()
        nnx.update(model, _where(active, nnx.state(model, _DENSE), before))
        due, gathered = active, state.gathered
        if gathered is not None:
            sums = jax.tree.map(jnp.add, gathered, (grads, batch.mask.sum(dtype=jnp.int32)))
            grads, events = sums = _where(active, sums, gathered)
            due = 2 * events >= harness.settings.batch_size
            gathered = _where(due, jax.tree.map(jnp.zeros_like, sums), sums)
        params = nnx.state(model, nnx.Param)
        with explaining(f"the optimizer of {harness.name}"):
            updates, optimizer = self._optimizer.update(grads, state.optimizer, params)
            stepped = optax.apply_updates(params, updates), optimizer
            params, optimizer = _where(due, stepped, (params, state.optimizer))
        nnx.update(model, params)
        predictions = Predictions(train_logits, served_logits, found)
        sizes = jnp.stack([layer.table.size for layer in table_layers(model).values()])
        output = StepOutput(predictions, _lost(model), sizes, batch.labels, batch.mask)
        state = TrainState(nnx.state(model), optimizer, state.step + active, gathered)
        return state, (output, changes)

    def _loss_to_descend(self, model: Model, batch: StepBatch, key: Array) -> tuple[Array, Array]:
        """It gives 0 for the loss. Nothing needs the value, but writes would wait for it."""
        loss, logits = self.harness.loss(model, batch, key)
        return straight_through(loss, jnp.zeros_like(loss)), logits

    def _pool_step(
        self, state: TrainState, tables: Paths, role: Role, batch: TowerBatch
    ) -> tuple[TrainState, Any]:
        model = nnx.merge(self._graph, state.model)
        with deltas.collect(model, tables) as changes:
            jml.committing(self.harness.cache)(model, role, batch)
        return state._replace(model=nnx.state(model)), (_lost(model), changes)

    def _index_step(
        self, state: TrainState, tables: Paths, batch: IndexBatch, mask: Array, now: jml.Int64
    ) -> tuple[TrainState, Any]:
        model = nnx.merge(self._graph, state.model)
        with deltas.collect(model, tables) as changes:
            self.harness.index(model, batch, mask, now)
        return state._replace(model=nnx.state(model)), (None, changes)

    def _read(self, model: Model, keys: Mapping[Role, jml.Int64]) -> dict[Role, jml.Int64]:
        return {role: self.harness.sides.recall(model, role, ids) for role, ids in keys.items()}

    def _write(
        self, state: TrainState, tables: Paths, written: Mapping[Role, tuple[Written, Array]]
    ) -> tuple[TrainState, Any]:
        @jml.committing
        def write(table: jml.MemoryLayer, part: Written, mask: Array) -> None:
            rows = jnp.zeros((len(mask), 1), jnp.float32)
            table.write(part.ids, rows, part.records, mask=mask, background=part.background)

        model = nnx.merge(self._graph, state.model)
        with deltas.collect(model, tables) as changes:
            for role, part in written.items():
                write(getattr(model, TABLES[role]), *part)
        return state._replace(model=nnx.state(model)), (None, changes)

    def _delete(
        self, state: TrainState, tables: Paths, ids: jml.Int64, mask: Array
    ) -> tuple[TrainState, Any]:
        model = nnx.merge(self._graph, state.model)
        with deltas.collect(model, tables) as changes:
            self.harness.retire(model, ids, mask)
        return state._replace(model=nnx.state(model)), (None, changes)


def _jit(function: Callable[..., Any], identity: Any, **options: Any) -> trace_cache.Program:
    options["compiler_options"] = compiler_options.for_small_operations()
    return trace_cache.Program(function, identity, **options)


def _unshared(state: TrainState) -> TrainState:
    """A buffer can be donated only once, and an optimizer's state may hold the parameters' own."""
    parts: Any = nnx.split_state(state.model, _DENSE, ...)
    dense, optimizer = jax.tree.map(jnp.array, (parts[0], state.optimizer))
    return state._replace(model=nnx.merge_state(dense, parts[1]), optimizer=optimizer)


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    if len(array) == size:
        return array
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def _on_host(records: jml.Int64) -> np.ndarray:
    return np.asarray(records.words).view(np.int64)[..., 0]


def _where(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def _lost(model: Model) -> Array:
    """The index is left out: it fills when the item cache does, and has the same cure."""
    metrics = jml.metrics(model).items()
    return jnp.stack([(m.evictions + m.refusals) * (name != INDEX) for name, m in metrics])
