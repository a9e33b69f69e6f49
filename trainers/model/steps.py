"""The jitted training step, and the state that it carries."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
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
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.metrics import Predictions
from jmemlayer.trainers.model.batches import StepBatch, TowerBatch
from jmemlayer.trainers.model.loss import ranking_loss
from jmemlayer.trainers.model.ranker import Ranker

_RETIRED_PER_CALL = 1024


class TrainState(NamedTuple):
    model: nnx.State
    optimizer: optax.OptState
    step: Array


class StepOutput(NamedTuple):
    predictions: Predictions
    lost: Mapping[str, Array]  # IDs that each table evicted or refused.
    labels: Any  # Of the whole batch, where a process has loaded only its share.
    mask: Any


class Trainer:
    """Owns a ranker's state. It is donated to each call, so that tables are updated in place.

    On the ranker's mesh, if it has one, batches are sharded and dense parameters replicated.
    """

    def __init__(self, ranker: Ranker, settings: Settings) -> None:
        self._graph, model = nnx.split(ranker)
        self._seed = settings.seed
        self._optimizer = optax.flatten(optax.adam(settings.learning_rate))
        optimizer = self._optimizer.init(nnx.state(ranker, nnx.Param))
        self.state = TrainState(model, optimizer, jnp.zeros((), jnp.uint32))
        self._changes: list[Any] = []
        self._placement = ranker.item_memory.spec.placement
        layouts: Any = None
        if self._placement:
            whole = NamedSharding(self._placement.mesh, PartitionSpec())
            self.state = jax.tree.map(functools.partial(_on_mesh, whole), self.state)
            layouts = jax.tree.map(lambda array: array.sharding, self.state), whole
        # The same layouts go in and come out, so each of these is compiled once.
        jit = functools.partial(jax.jit, donate_argnums=0, out_shardings=layouts)
        self._steps, self._refresh, self._retire = map(
            jit, (self._scan, self._pool_step, self._delete)
        )

    @property
    def ranker(self) -> Ranker:
        """The model as it is now. The next call invalidates its arrays."""
        return nnx.merge(self._graph, self.state.model)

    @contextlib.contextmanager
    def hooking(self) -> Iterator[Ranker]:
        """The model, for a `Streamer` to hook before the first step."""
        ranker = self.ranker
        yield ranker
        self._graph, model = nnx.split(ranker)
        self.state = self.state._replace(model=model)

    def take_changes(self) -> list[Any]:
        """What the calls since the last one changed in hooked tables."""
        changes, self._changes = self._changes, []
        return changes

    def compile(self, dummy: StepBatch, retiring: bool) -> None:
        """Compiles for batches like `dummy`, by running it."""
        self.train(dummy)
        if retiring:
            self._retire_some(np.zeros(0, np.int64))

    def train(self, batches: StepBatch) -> StepOutput:
        """Scores each of the stacked batches as it would be served, then learns from it."""
        return self._call(self._steps, self._sharded(batches) if self._placement else batches)

    def refresh(self, items: TowerBatch | None, users: TowerBatch | None) -> Mapping[str, Array]:
        """Caches the towers' output, with no loss. Returns the IDs that each table lost."""
        return self._call(self._refresh, items, users)

    def retire(self, items: np.ndarray) -> None:
        """Deletes these keys from the item cache."""
        for start in range(0, len(items), _RETIRED_PER_CALL):
            self._retire_some(items[start : start + _RETIRED_PER_CALL])

    def _retire_some(self, items: np.ndarray) -> None:
        padded = jml.int64(np.pad(items, (0, _RETIRED_PER_CALL - len(items))))
        self._call(self._retire, padded, np.arange(_RETIRED_PER_CALL) < len(items))

    def _call(self, function: Any, *arguments: Any) -> Any:
        self.state, (result, changes) = function(self.state, *arguments)
        self._changes += changes
        return result

    def _sharded(self, batches: StepBatch) -> StepBatch:
        """Joins the processes' shares. A tower's events and pool stay apart until `_scan`."""
        assert self._placement
        columns = NamedSharding(self._placement.mesh, PartitionSpec(None, self._placement.axes))
        size = batches.mask.shape[1]

        def halves(tower: TowerBatch | None) -> Any:
            return jax.tree.map(lambda x: [h for h in np.split(x, [size], 1) if h.shape[1]], tower)

        batches = batches._replace(items=halves(batches.items), users=halves(batches.users))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(columns, x), batches)

    def _scan(self, state: TrainState, batches: StepBatch) -> tuple[TrainState, Any]:
        batches = jax.tree.map(
            lambda x: jnp.concatenate(x, axis=1) if isinstance(x, list) else x,
            batches,
            is_leaf=lambda x: isinstance(x, list),
        )
        return lax.scan(self._step, state, batches)

    def _step(self, state: TrainState, batch: StepBatch) -> tuple[TrainState, Any]:
        ranker = nnx.merge(self._graph, state.model)
        with jml.as_served():
            served_logits, found = ranker.serve(batch.inputs)
        key = jax.random.fold_in(jax.random.key(self._seed), state.step)
        with deltas.collect() as changes:
            differentiate = jml.value_and_grad(ranking_loss, has_aux=True)
            (_, train_logits), grads = differentiate(ranker, batch, key)

        params = nnx.state(ranker, nnx.Param)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, params)
        # A batch that is all padding must not let momentum move the parameters.
        active = batch.mask.any()
        params, optimizer = jax.tree.map(
            functools.partial(jnp.where, active),
            (optax.apply_updates(params, updates), optimizer),
            (params, state.optimizer),
        )
        nnx.update(ranker, params)
        predictions = Predictions(train_logits, served_logits, found)
        output = StepOutput(predictions, _lost(ranker), batch.labels, batch.mask)
        return TrainState(nnx.state(ranker), optimizer, state.step + active), (output, changes)

    def _pool_step(
        self, state: TrainState, items: TowerBatch | None, users: TowerBatch | None
    ) -> tuple[TrainState, Any]:
        def cache(ranker: Ranker) -> None:
            if items is not None:
                ranker.cache_items(items)
            if users is not None:
                ranker.cache_users(users)

        ranker = nnx.merge(self._graph, state.model)
        with deltas.collect() as changes:
            jml.committing(cache)(ranker)
        return state._replace(model=nnx.state(ranker)), (_lost(ranker), changes)

    def _delete(self, state: TrainState, ids: jml.Int64, mask: Array) -> tuple[TrainState, Any]:
        ranker = nnx.merge(self._graph, state.model)
        with deltas.collect() as changes:
            ranker.item_memory.delete(ids, mask=mask)
        return state._replace(model=nnx.state(ranker)), (None, changes)


def _on_mesh(whole: NamedSharding, array: Array) -> Array:
    if isinstance(array.sharding, NamedSharding):
        return array
    return jax.make_array_from_process_local_data(whole, np.asarray(array))


def _lost(ranker: Ranker) -> dict[str, Any]:
    return {name: m.evictions + m.refusals for name, m in jml.metrics(ranker).items()}
