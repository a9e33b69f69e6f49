"""The reference ranker's loss."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jmemlayer.trainers.batches import StepBatch
from jmemlayer.trainers.ranker import Ranker, Side

# Training never meets a cache miss, nor a request that leaves a column out. A second loss, on sides
# with parts hidden at random, teaches the model to score those.
_HIDDEN_SHARE = 0.3
_HIDDEN_LOSS_WEIGHT = 0.1


def ranking_loss(ranker: Ranker, batch: StepBatch, key: Array) -> tuple[Array, Array]:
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
