"""The loss for a log with positives only: each event's item should outrank the sampled ones."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jmemlayer.trainers.online.step_arrays import Candidates

_LEVEL_WEIGHT = 0.1


def loss(logits: Array, candidates: Candidates, labels: Array) -> tuple[Array, Array]:
    """Returns each event's loss, and the logit of the pair that the metrics ask about.

    Less the log of how often each item is drawn, the logits go into a softmax that stands for one
    over all items. That settles their order but not their level. A small logistic loss settles the
    level, so that a score is about the chance that the user's next event is with this item.
    """
    size = len(labels)
    logits, exists = logits.reshape(size, -1), candidates.items.mask.reshape(size, -1)
    ids, negatives = candidates.items.ids.reshape(size, -1), logits.shape[1] - 1
    corrected = logits - candidates.log_chances.reshape(size, -1) - math.log(negatives)
    own, others = corrected[:, 0], corrected[:, 1:]
    rivals = exists[:, 1:] & (ids[:, 1:] != ids[:, :1])
    order = jax.nn.logsumexp(corrected, axis=1, where=jnp.insert(rivals, 0, True, axis=1)) - own
    level = jax.nn.softplus(-own) + jax.nn.softplus(others).sum(axis=1, where=exists[:, 1:])
    # An item that nobody knew of until this event could not have been recommended for it.
    losses = jnp.where(exists[:, 0], order + _LEVEL_WEIGHT * level, 0)
    return losses, jnp.where(labels, logits[:, :1], logits[:, 1:2])
