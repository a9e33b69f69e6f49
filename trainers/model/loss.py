"""The reference ranker's loss."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jmemlayer.trainers.model.batches import StepBatch
from jmemlayer.trainers.model.ranker import Ranker, Side

_HIDDEN_SHARE = 0.3
_MISS_LOSS_WEIGHT = 0.1


def ranking_loss(ranker: Ranker, batch: StepBatch, key: Array) -> tuple[Array, Array]:
    """Summed over events, so that a row's gradient does not depend on the batch's size.

    Training never meets a cache miss, nor a request that leaves a column out. A second loss scores
    each event as one of those. It trains only the head's stand-ins, so hits pay nothing for it.
    """

    def log_loss(logits: Array) -> Array:
        losses = optax.sigmoid_binary_cross_entropy(logits, batch.labels.astype(jnp.float32))
        return jnp.where(batch.mask[:, None], losses, 0).sum()

    user, item = ranker.train_sides(batch.inputs, batch.mask, batch.items, batch.users)
    logits = ranker.head(user, item)
    miss_logits = ranker.head.frozen_but_for_stand_ins()(*lax.stop_gradient(_miss(user, item, key)))
    return log_loss(logits) + _MISS_LOSS_WEIGHT * log_loss(miss_logits), logits


def _miss(user: Side, item: Side, key: Array) -> tuple[Side, Side]:
    """The sides with the item's ID hidden, and each other part at random."""
    rows, parts = user.known.shape
    kept = jax.random.bernoulli(key, 1 - _HIDDEN_SHARE, (rows, parts + item.known.shape[1]))
    return user.keeping(kept[:, :parts]), item.keeping(kept[:, parts:].at[:, 0].set(False))
