"""Adds a memory layer to an ordinary Flax NNX training loop. Each changed line is marked."""

import tempfile

import jax
import numpy as np
import optax
from flax import nnx

import jmemlayer as jml  # changed
from jmemlayer import serving


class Tower(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(8, 32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, x, deterministic=False):
        return self.output(self.dropout(nnx.relu(self.hidden(x)), deterministic=deterministic))


class Ranker(nnx.Module):
    def __init__(self, rngs):
        self.user_tower, self.item_tower = nnx.Linear(8, 16, rngs=rngs), Tower(rngs)
        self.memory = jml.MemoryLayer(capacity=10_000, dim=16)  # changed

    def logits(self, user, item):
        return (self.user_tower(user) * item).sum(axis=-1)


def loss_fn(model, batch):
    item = model.item_tower(batch["item"])
    without_dropout = model.item_tower(batch["item"], deterministic=True)  # changed
    item = model.memory(batch["id"], item, store=without_dropout)  # changed
    logits = model.logits(batch["user"], item)
    return optax.sigmoid_binary_cross_entropy(logits, batch["clicked"]).mean()


@nnx.jit(donate_argnums=(0, 1))  # changed
def train_step(model, optimizer, batch):
    loss, grads = jml.value_and_grad(loss_fn)(model, batch)  # changed
    optimizer.update(model, grads)
    return loss


def synthetic_batches(count):
    rng = np.random.default_rng(0)
    catalogue = rng.normal(size=(1000, 8)).astype(np.float32)
    for _ in range(count):
        chosen, user = rng.integers(1000, size=256), rng.normal(size=(256, 8)).astype(np.float32)
        yield {
            "id": jml.int64(chosen + 2**40),  # changed
            "item": catalogue[chosen],
            "user": user,
            "clicked": ((user * catalogue[chosen]).sum(axis=1) > 0).astype(np.float32),
        }


def score(model, inputs):
    """What is served. The item tower does not run, and is not published."""
    item = model.memory.read(inputs["id"])
    return {"scores": jax.nn.sigmoid(model.logits(inputs["user"], item.rows)), "found": item.found}


def main():
    model = Ranker(nnx.Rngs(0))
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
    *batches, held_out = synthetic_batches(300)
    for batch in batches:
        train_step(model, optimizer, batch)

    inputs = {"id": held_out["id"], "user": held_out["user"]}
    with tempfile.TemporaryDirectory() as folder:
        serving.publish(folder, model, score, inputs)
        served = serving.Predictor.load(folder).predict(inputs)
    accuracy = ((served["scores"] > 0.5) == held_out["clicked"]).mean()
    print(f"served accuracy {accuracy:.2f}, hit rate {served['found'].mean():.2f}")
    return accuracy


if __name__ == "__main__":
    main()
