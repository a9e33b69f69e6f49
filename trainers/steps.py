"""The jitted training step, and the state that it carries."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

import jmemlayer as jml
from jmemlayer.trainers.batches import StepBatch, TowerBatch
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.loss import ranking_loss
from jmemlayer.trainers.metrics import Predictions
from jmemlayer.trainers.ranker import Ranker


class TrainState(NamedTuple):
    model: nnx.State
    optimizer: optax.OptState
    step: Array


class StepOutput(NamedTuple):
    predictions: Predictions
    lost: Mapping[str, Array]  # IDs that each table evicted or refused.


class Trainer:
    """Owns a ranker's state. It is donated to each call, so that tables are updated in place."""

    def __init__(self, ranker: Ranker, settings: Settings) -> None:
        self._graph, model = nnx.split(ranker)
        self._seed = settings.seed
        self._optimizer = optax.flatten(optax.adam(settings.learning_rate))
        optimizer = self._optimizer.init(nnx.state(ranker, nnx.Param))
        self.state = TrainState(model, optimizer, jnp.zeros((), jnp.uint32))
        self._steps = jax.jit(functools.partial(lax.scan, self._step), donate_argnums=0)
        self._refresh = jax.jit(self._pool_step, donate_argnums=0)

    @property
    def ranker(self) -> Ranker:
        """The model as it is now. The next call invalidates its arrays."""
        return nnx.merge(self._graph, self.state.model)

    def train(self, batches: StepBatch) -> StepOutput:
        """Scores each of the stacked batches as it would be served, then learns from it."""
        self.state, outputs = self._steps(self.state, batches)
        return outputs

    def refresh(self, items: TowerBatch | None, users: TowerBatch | None) -> Mapping[str, Array]:
        """Caches the towers' output, with no loss. Returns the IDs that each table lost."""
        model, lost = self._refresh(self.state.model, items, users)
        self.state = self.state._replace(model=model)
        return lost

    def _step(self, state: TrainState, batch: StepBatch) -> tuple[TrainState, StepOutput]:
        ranker = nnx.merge(self._graph, state.model)
        with jml.as_served():
            served_logits, found = ranker.serve(batch.inputs)
        key = jax.random.fold_in(jax.random.key(self._seed), state.step)
        (_, train_logits), grads = jml.value_and_grad(ranking_loss, has_aux=True)(
            ranker, batch, key
        )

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
        output = StepOutput(Predictions(train_logits, served_logits, found), _lost(ranker))
        return TrainState(nnx.state(ranker), optimizer, state.step + active), output

    def _pool_step(
        self, model: nnx.State, items: TowerBatch | None, users: TowerBatch | None
    ) -> tuple[nnx.State, Mapping[str, Array]]:
        def cache(ranker: Ranker) -> None:
            if items is not None:
                ranker.cache_items(items)
            if users is not None:
                ranker.cache_users(users)

        ranker = nnx.merge(self._graph, model)
        jml.committing(cache)(ranker)
        return nnx.state(ranker), _lost(ranker)


def _lost(ranker: Ranker) -> dict[str, Any]:
    return {name: m.evictions + m.refusals for name, m in jml.metrics(ranker).items()}
