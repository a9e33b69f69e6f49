"""The functional `Table` in a Flax Linen loop: it is one more pytree in the training state."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state

import jmemlayer as jml


class Ranker(nn.Module):
    def setup(self):
        self.user_tower = nn.Dense(16)
        self.item_tower = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(16)])

    def __call__(self, user, item):
        rows = self.item_tower(item)
        return self.logits(user, rows), rows

    def logits(self, user, rows):
        return (self.user_tower(user) * rows).sum(axis=-1)


class State(train_state.TrainState):
    cache: jml.Table


@jax.jit(donate_argnums=0)
def train_step(state, ids, user, item, clicked):
    def loss_fn(params):
        logits, rows = state.apply_fn(params, user, item)
        return optax.sigmoid_binary_cross_entropy(logits, clicked).mean(), rows

    # The write follows autodiff, so that no gradient has the table's size.
    grads, rows = jax.grad(loss_fn, has_aux=True)(state.params)
    cache, report = state.cache.write(ids, rows)
    return state.apply_gradients(grads=grads, cache=cache), report.metrics


def main():
    rng, model = np.random.default_rng(0), Ranker()
    catalogue = rng.normal(size=(1000, 8)).astype(np.float32)

    def synthetic_batch():
        chosen, user = rng.integers(1000, size=256), rng.normal(size=(256, 8)).astype(np.float32)
        clicked = ((user * catalogue[chosen]).sum(axis=1) > 0).astype(np.float32)
        return jml.int64(chosen + 2**40), user, catalogue[chosen], clicked

    state = State.create(
        apply_fn=model.apply,
        params=model.init(jax.random.key(0), catalogue, catalogue),
        tx=optax.adam(3e-3),
        cache=jml.Table.create(capacity=10_000, dim=16),
    )
    for _ in range(300):
        state, metrics = train_step(state, *synthetic_batch())

    ids, user, _, clicked = synthetic_batch()
    rows = state.cache.quantize().read(ids).rows
    accuracy = ((model.apply(state.params, user, rows, method="logits") > 0) == clicked).mean()
    print(f"accuracy from the int8 cache {accuracy:.2f}, occupancy {metrics.occupancy:.2f}")
    return accuracy


if __name__ == "__main__":
    main()
