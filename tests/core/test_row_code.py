"""An optimizer's step in one native pass, against optax on each row by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmemlayer as jml
from jmemlayer.kernels import Kernels

TRANSLATED = {
    "rowwise_adagrad": jml.rowwise_adagrad(0.1),
    "adagrad": optax.adagrad(0.1),
    "sgd": optax.sgd(0.1),
    "nesterov": optax.sgd(0.1, 0.9, nesterov=True),
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "amsgrad": optax.amsgrad(0.1),
    "rmsprop": optax.rmsprop(0.1, centered=True),
    "lamb": optax.lamb(0.1),
    "clipped": optax.chain(optax.clip(0.5), optax.clip_by_global_norm(1), optax.adadelta(1)),
}
LEFT_TO_XLA = {
    "lion": optax.lion(0.1),
    "a rate for each element": optax.stateless(lambda g, _: g * -np.linspace(0.1, 1, g.size)),
    "reversed": optax.stateless(lambda g, _: -g[::-1]),
}
STEPS, ENTRIES, IDS = 3, 12, 6


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("name", "dim"), [*((name, 33) for name in TRANSLATED | LEFT_TO_XLA), ("lamb", 1)]
)
def test_each_row_follows_optax(name, dim):
    optimizer, rng = (TRANSLATED | LEFT_TO_XLA)[name], np.random.default_rng(0)
    layer = jml.HashEmbedding(64, dim, optimizer=optimizer, init_scale=0)
    assert bool(layer.rule.kernel_options) == (name in TRANSLATED)
    rows = rng.normal(size=(IDS, dim)).astype(np.float32)
    layer.load(layer.table.write(np.arange(IDS), rows)[0])
    states, update = [optimizer.init(row) for row in rows], jax.jit(optimizer.update)
    for _ in range(STEPS):
        ids, gradients = rng.integers(IDS, size=ENTRIES), rng.normal(size=(ENTRIES, dim))
        jml.value_and_grad(lambda layer: (layer(ids) * gradients).sum())(layer)  # noqa: B023
        for each in np.unique(ids):
            total = np.float32(gradients[ids == each].sum(axis=0))
            change, states[each] = update(total, states[each], rows[each])
            rows[each] += change
    np.testing.assert_allclose(layer.read(np.arange(IDS)).rows, rows, atol=2e-5)


def test_the_kernel_means_what_its_definition_does():
    """With new slots, padding, slots outside the table, and steps that overflow."""
    rule = jml.HashEmbedding(8, 5, optimizer=optax.adam(optax.cosine_decay_schedule(1, 9))).rule
    rng, size = np.random.default_rng(0), 16
    columns = {
        name: rng.integers(1, 3, (size, *shape)).astype(dtype)
        for name, shape, dtype in (("rows", (5,), "float32"), *rule.optimizer.columns)
    }
    slots, following = np.int32([3, -1, 9, 0, 15, -1, 2**31 - 1]), np.int32([1, 5, *[-1] * 5])
    gradients = rng.normal(size=(len(slots), 5)).astype(np.float32)
    gradients[3:5, 2] = 1e30
    keys, fresh = rng.integers(2**32, size=(size, 2), dtype=np.uint32), np.isin(slots, [9, 15])

    def run(implementation):
        arguments = keys, slots, fresh, (gradients, following, None), jnp.uint32(4)
        return Kernels(implementation).descend(columns, *arguments, **rule.kernel_options)

    ours, defined = run("numba"), run("xla")
    assert np.flatnonzero(ours[-1]).tolist() == [3, 4]
    for array, expected in zip(ours, defined, strict=True):
        np.testing.assert_allclose(array, expected, rtol=1e-5)
