"""Weighted and jagged lists, against a dense embedding and Python loops."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from support.tables import IMPLEMENTATIONS

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(8, 3)).astype(np.float32)
# Four lists, of which one is empty; then two IDs of padding, which are in no list.
INDICES, OFFSETS = np.array([0, 1, 1, 2, 0, 3, 4, 6, 7]), np.array([0, 3, 3, 4, 7])
WEIGHTS = RNG.uniform(0.5, 2, 9).astype(np.float32)


def ids_of(indices):
    return jml.int64(indices + 2**40)


def by_loops(rows, weights, pooling):
    pooled = []
    for start, end in itertools.pairwise(OFFSETS):
        total = sum((rows[INDICES[i]] * weights[i] for i in range(start, end)), jnp.zeros(3))
        pooled.append(
            total / weights[start:end].sum() if pooling == "mean" and end > start else total
        )
    return jnp.stack(pooled)


def jagged(layer, weights, offsets, pooling):
    return layer(ids_of(INDICES), weights=weights, offsets=offsets, pooling=pooling)


def padded(layer, weights, offsets, pooling):
    places = OFFSETS[:-1, None] + np.arange(3)
    mask = places < OFFSETS[1:, None]
    weights = jnp.where(mask, weights[places], np.nan)
    return layer(ids_of(INDICES[places]), mask, weights=weights, pooling=pooling)


@pytest.mark.parametrize(
    ("embed", "pooling", "implementation"),
    [
        *itertools.product([padded, jagged], ["sum", "mean"], ["numba"]),
        (jagged, "mean", "pallas_interpret"),
        pytest.param(padded, "sum", "pallas", marks=pytest.mark.gpu),
        pytest.param(jagged, "mean", "pallas", marks=pytest.mark.gpu),
    ],
)
def test_weighted_lists_train_rows_and_weights_as_loops_do(embed, pooling, implementation):
    layer = jml.HashEmbedding(64, 3, optimizer=optax.sgd(0.5), implementation=implementation)
    layer.load(layer.table.write(ids_of(np.arange(6)), ROWS[:6])[0])
    model = nnx.Dict(layer=layer, weights=nnx.Param(jnp.asarray(WEIGHTS)))

    def loss(model, offsets):
        return jnp.sin(embed(model["layer"], model["weights"][...], offsets, pooling)).sum()

    value, grads = nnx.jit(jml.value_and_grad(loss))(model, OFFSETS)
    reference = jax.value_and_grad(lambda *a: jnp.sin(by_loops(*a, pooling)).sum(), (0, 1))
    expected, (row_grads, weight_grads) = jax.jit(reference)(ROWS, WEIGHTS)
    np.testing.assert_allclose(value, expected, atol=1e-5)
    np.testing.assert_allclose(grads["weights"][...], weight_grads, atol=1e-5)
    stored = layer.read(ids_of(np.arange(8)))
    np.testing.assert_allclose(stored.rows[:6], (ROWS - 0.5 * row_grads)[:6], atol=1e-5)
    assert not stored.found[6:].any()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_pooling_kernel_gives_the_sums_of_the_rows(implementation):
    """Half of the IDs are new. In a step they count with their initial rows; outside, as zeros."""
    options = {"init_scale": 1, "seed": 3, "dtype": jnp.bfloat16}
    layer, reference = (
        jml.HashEmbedding(64, 3, implementation=name, **options) for name in (implementation, "xla")
    )
    table = reference.table.write(ids_of(np.arange(4)), ROWS[:4])[0]
    reference.load(table)
    layer.load(jml.Table(table.arrays, layer.spec))
    rows = nnx.jit(jml.committing(lambda layer: layer(ids_of(np.arange(8)))))(reference)
    rows = np.asarray(rows, np.float32)

    in_step = nnx.jit(jml.committing(lambda layer: padded(layer, WEIGHTS, OFFSETS, "sum")))(layer)
    expected = by_loops(rows, WEIGHTS, "sum")
    np.testing.assert_allclose(in_step.astype(np.float32), expected, rtol=2**-7)
    sums, *_ = layer.table.pool(ids_of(INDICES), OFFSETS, WEIGHTS, layer.rule.initial)
    np.testing.assert_allclose(sums, expected, atol=1e-5)

    frozen = jml.Table(table.quantize().arrays, layer.spec.quantized())
    sums, *_ = frozen.pool(ids_of(INDICES), OFFSETS, None)
    stored = table.quantize().read(ids_of(np.arange(8))).rows
    np.testing.assert_allclose(sums, by_loops(stored, np.ones(9), "sum"), atol=1e-5)


def test_weights_with_no_pooling_and_jagged_lists_with_no_weights():
    layer = jml.HashEmbedding(64, 3)
    layer.load(layer.table.write(ids_of(np.arange(8)), ROWS)[0])
    weighted = layer(ids_of(INDICES), weights=WEIGHTS)
    np.testing.assert_allclose(weighted, ROWS[INDICES] * WEIGHTS[:, None], rtol=1e-6)
    means = jagged(layer, None, OFFSETS, "mean")
    np.testing.assert_allclose(means, by_loops(ROWS, np.ones(9), "mean"), atol=1e-6)
    assert layer(ids_of(INDICES[:0]), offsets=[0, 0], pooling="sum").tolist() == [[0, 0, 0]]


@pytest.mark.slow
def test_jagged_ids_may_be_sharded_over_an_explicit_axis():
    mesh = jax.make_mesh(
        (3,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        layer = jml.HashEmbedding(64, 3, mesh=mesh)
        layer.load(layer.table.write(ids_of(np.arange(8)), ROWS)[0])
        ids = jax.device_put(ids_of(INDICES), jax.P("x"))
        step = jml.value_and_grad(lambda e, ids: e(ids, offsets=OFFSETS, pooling="mean").sum())
        value, _ = nnx.jit(step)(layer, ids)
    np.testing.assert_allclose(value, by_loops(ROWS, np.ones(9), "mean").sum(), atol=1e-5)
    assert layer.metrics.hits == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": WEIGHTS[:3]}, "weights must have shape"),
        ({"offsets": OFFSETS}, "pooling='sum'"),
        ({"offsets": [0.0, 1.0], "pooling": "sum"}, "integers"),
        ({"offsets": [3, 0, 1, 3], "pooling": "sum"}, "start at 0"),
        ({"offsets": [0, 4, 2], "pooling": "sum"}, "never fall"),
        ({"offsets": [0, 10], "pooling": "sum"}, "9 IDs"),
    ],
)
def test_bad_lists_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jml.HashEmbedding(64, 3)(ids_of(INDICES), **options)
