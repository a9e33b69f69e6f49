"""The screen lets in the columns that bear on the label, and no others."""

import jax
import numpy as np
from flax import nnx
from jax import lax

import jmemlayer as jml
from jmemlayer.trainers import Feature
from jmemlayer.trainers.ranker.screening import Screen

STEPS, BATCH, ITEMS, USERS = 80, 256, 1000, 200


def test_useful_columns_are_let_in_and_noise_is_not():
    rng = np.random.default_rng(0)
    user, item = rng.integers([USERS, ITEMS], size=(STEPS, BATCH, 2)).transpose(2, 0, 1)
    sizes = [20, 10, 5, *[2, 10, 300] * 5]
    values = rng.integers(sizes, size=(ITEMS, len(sizes)))[item]
    present = np.ones(values.shape, np.float32)
    present[..., 2] = present[..., 3] = item % 5 == 0
    # The first column matters alone, the second only with the user, and the third is mostly empty.
    logits = rng.normal(0, 0.7, 20)[values[..., 0]]
    logits += rng.normal(0, 0.8, (USERS, 10))[user, values[..., 1]]
    logits += (values[..., 2] - 2) * present[..., 2]
    # Items and users have effects of their own, which could make any of their columns look useful.
    logits += rng.normal(0, 0.7, ITEMS)[item] + rng.normal(0, 0.7, USERS)[user]
    labels = rng.logistic(size=logits.shape) < logits

    def tokens(ids, weights=None):
        weights = np.ones(ids.shape, np.float32) if weights is None else weights
        return {"ids": jml.int64(ids[..., None]), "weights": weights[..., None]}

    columns = {f"{n:02}": tokens(values[..., n], present[..., n]) for n in range(len(sizes))}
    errors = (labels - labels.mean()).astype(np.float32)[..., None]
    screen = Screen([*map(Feature, columns), Feature("title", "text", length=8)], active=True)
    graph, state = nnx.split(screen)

    def step(state, batch):
        copy = nnx.merge(graph, state)
        copy.observe(*batch)
        return nnx.state(copy), copy.weights

    batches = columns, tokens(item), tokens(user), errors
    weights = jax.jit(lambda: lax.scan(step, state, batches)[1])()
    assert (screen.weights[:-1] < 0.15).all() and screen.weights[-1] == 1
    assert (np.diff(weights, axis=0) >= 0).all()
    assert (weights[-1, :3] == 1).all() and (weights[-1, 3:-1] < 0.25).all()
