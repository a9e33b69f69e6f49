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
from jmemlayer.trainers.metrics import Predictions
from jmemlayer.trainers.ranker import Ranker, Side

# Training never meets a cache miss, nor a request that leaves a column out. A second loss, on sides
# with parts hidden at random, teaches the model to score those.
_HIDDEN_SHARE = 0.3
_HIDDEN_LOSS_WEIGHT = 0.1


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
        (_, train_logits), grads = jml.value_and_grad(_loss, has_aux=True)(ranker, batch, key)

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


def _loss(ranker: Ranker, batch: StepBatch, key: Array) -> tuple[Array, Array]:
    """Summed over events, so that a row's gradient does not depend on the batch's size."""

    def log_loss(logits: Array) -> Array:
        losses = optax.sigmoid_binary_cross_entropy(logits, batch.labels.astype(jnp.float32))
        return jnp.where(batch.mask[:, None], losses, 0).sum()

    user, item = ranker.train_sides(batch.inputs, batch.mask, batch.items, batch.users)
    logits = ranker.head(user, item)
    hidden_logits = ranker.head(*_hide(user, item, key))
    return log_loss(logits) + _HIDDEN_LOSS_WEIGHT * log_loss(hidden_logits), logits


def _hide(user: Side, item: Side, key: Array) -> tuple[Side, Side]:
    rows, parts = user.known.shape
    kept = jax.random.bernoulli(key, 1 - _HIDDEN_SHARE, (rows, parts + item.known.shape[1]))
    return user.keeping(kept[:, :parts]), item.keeping(kept[:, parts:])


def _lost(ranker: Ranker) -> dict[str, Any]:
    return {name: m.evictions + m.refusals for name, m in jml.metrics(ranker).items()}
