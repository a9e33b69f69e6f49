"""Trains a Flax Linen ranker with a memory layer and a hash embedding, and publishes it."""

import tempfile

import flax.linen as nn
import jax
import numpy as np
import optax

import jmemlayer as jml
from jmemlayer import linen, serving

USERS, ITEMS, BATCH = 50, 1000, 256


class Ranker(nn.Module):
    def setup(self):
        self.item_tower = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(16)])
        self.memory = linen.MemoryLayer(capacity=10_000, dim=16)
        self.users = linen.HashEmbedding(capacity=1000, dim=16, optimizer=optax.adam(0.03))

    def __call__(self, batch):
        return self.logits(batch, self.memory(batch["item"], self.item_tower(batch["features"])))

    def serve(self, inputs):
        """What is served. The item tower does not run, and is not published."""
        return jax.nn.sigmoid(self.logits(inputs, self.memory.read(inputs["item"]).rows))

    def logits(self, inputs, item):
        return (self.users(inputs["user"]) * item).sum(axis=-1)


model, optimizer = Ranker(), optax.adam(3e-3)


def loss_fn(variables, batch):
    return optax.sigmoid_binary_cross_entropy(model.apply(variables, batch), batch["click"]).mean()


@jax.jit(donate_argnums=(0, 1))
def train_step(variables, optimizer_state, batch):
    # The gradients are those of variables["params"]. The new variables have the new tables.
    (loss, grads), variables = linen.value_and_grad(loss_fn)(variables, batch)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    params = optax.apply_updates(variables["params"], updates)
    return variables | {"params": params}, optimizer_state, loss


def score(variables, inputs):
    return model.apply(variables, inputs, method="serve")


def synthetic_batches(count):
    rng = np.random.default_rng(0)
    tastes, catalogue = (rng.normal(size=(n, 8)).astype(np.float32) for n in (USERS, ITEMS))
    for _ in range(count):
        users, items = rng.integers(USERS, size=BATCH), rng.integers(ITEMS, size=BATCH)
        yield {
            "user": jml.int64(users),
            "item": jml.int64(items + 2**40),
            "features": catalogue[items],
            "click": ((tastes[users] * catalogue[items]).sum(axis=1) > 0).astype(np.float32),
        }


def main():
    *batches, held_out = synthetic_batches(300)
    variables = model.init(jax.random.key(0), held_out)
    optimizer_state = optimizer.init(variables["params"])
    for batch in batches:
        variables, optimizer_state, _ = train_step(variables, optimizer_state, batch)

    inputs = {"user": held_out["user"], "item": held_out["item"]}
    with tempfile.TemporaryDirectory() as folder:
        serving.publish(folder, variables, score, inputs)
        served = serving.Predictor.load(folder).predict(inputs)
    accuracy = ((served > 0.5) == held_out["click"]).mean()
    print(f"served accuracy {accuracy:.2f}")
    return accuracy


if __name__ == "__main__":
    main()
