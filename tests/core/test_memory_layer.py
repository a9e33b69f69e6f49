import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer.layers.writeback import writeback_loss
from support.tables import EDGE_IDS, IMPLEMENTATIONS, assert_same_arrays

IDS, POOL = jml.int64(EDGE_IDS), jml.int64(np.arange(100, 108))
X, POOL_X = np.random.default_rng(0).normal(size=(2, 8, 3)).astype(np.float32)


class Model(nnx.Module):
    def __init__(self, **options):
        rngs = nnx.Rngs(0)
        self.tower, self.head = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
        self.memory = jml.MemoryLayer(64, 4, **options)

    def score(self, item):
        return (self.head(jnp.tanh(item)) ** 2).mean()


def loss(model, ids=IDS, x=X, pool=POOL, pool_x=POOL_X):
    """Also returns the tower's output from the same program, which the cache must equal."""
    rows, pool_rows = model.tower(x), model.tower(pool_x)
    model.memory.write(pool, pool_rows)
    return model.score(model.memory(ids, rows)), jnp.stack([rows, pool_rows])


def cached(model):
    return np.stack([model.memory.read(ids).rows for ids in (IDS, POOL)])


step = nnx.jit(jml.value_and_grad(loss, has_aux=True))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_stored_row_is_the_towers_output(implementation, dtype):
    model = Model(dtype=dtype, implementation=implementation)
    for scale in 1000.0, 0.001:  # From a far larger row, `cached - (cached - target)` would round.
        (_, rows), _ = step(model, x=X * scale, pool_x=POOL_X * scale)
        np.testing.assert_array_equal(cached(model), rows.astype(dtype))
    assert (model.memory.metrics.hits, model.memory.metrics.inserts) == (16, 0)


def test_the_writeback_gradient_reaches_only_the_cache():
    grads = jax.grad(writeback_loss, (0, 1))(jnp.array([3.0]), jnp.array([1.0]))
    assert [g.tolist() for g in grads] == [[2.0], [0.0]]


def test_gradients_equal_those_of_the_model_without_a_cache():
    model, repeated = Model(), IDS[np.array([0, 1, 1, 2, 3, 3, 3, 4])]
    expected = nnx.value_and_grad(lambda model: model.score(model.tower(X)))(model)
    (value, _), grads = jml.value_and_grad(loss, has_aux=True)(model, repeated)
    chex.assert_trees_all_equal((value, grads), expected)
    np.testing.assert_array_equal(model.memory.read(IDS[3]).rows, model.tower(X)[6])


def test_reading_before_sees_what_serving_would_and_still_trains_the_tower():
    model = Model(read="before")
    (first, rows), _ = step(model)
    assert first == model.score(jnp.zeros((8, 4)))
    (second, _), grads = step(model, x=2 * X)
    np.testing.assert_allclose(second, model.score(rows[0]), rtol=1e-6)
    expected = 2 * X.T @ jax.grad(model.score)(rows[0])
    np.testing.assert_allclose(grads["tower"]["kernel"][...], expected, rtol=1e-5, atol=1e-7)


def scanned(model):
    def microbatch(model, *part):
        (_, rows), grads = jml.value_and_grad(loss, has_aux=True)(model, *part)
        return model, (rows, grads)

    parts = jax.tree.map(lambda a: a.reshape(2, 4, *a.shape[1:]), (IDS, X, POOL, POOL_X))
    scan = nnx.scan(microbatch, in_axes=(nnx.Carry, 0, 0, 0, 0), out_axes=(nnx.Carry, 0))
    rows, grads = scan(model, *parts)[1]
    return (None, rows), jax.tree.map(lambda g: g.mean(axis=0), grads)


def scaled_by_hand(model):
    def scaled(model):
        value, rows = loss(model)
        return value * 1024, rows

    result, grads = jml.value_and_grad(scaled, has_aux=True)(model)
    return result, jax.tree.map(lambda g: g / 1024, grads)


def microbatched(model):
    return jml.value_and_grad(loss, has_aux=True, microbatches=2)(model, IDS, X, POOL, POOL_X)


@pytest.mark.parametrize(
    "differentiate",
    [
        jml.value_and_grad(loss, has_aux=True, loss_scale=1024.0),
        scaled_by_hand,
        jml.value_and_grad(nnx.remat(loss), has_aux=True),
        jml.value_and_grad(nnx.jit(loss), has_aux=True),
        scanned,
        microbatched,
    ],
    ids=["loss_scale", "scaled_by_hand", "remat", "inner_jit", "scan", "microbatches"],
)
def test_the_write_is_exact_in_any_training_loop(differentiate):
    model = Model()
    chain = optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.1, weight_decay=0.5))
    optimizer = nnx.Optimizer(model, optax.MultiSteps(chain, 2), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def train(model, optimizer):
        (_, rows), grads = differentiate(model)
        optimizer.update(model, grads)
        return rows, grads

    chex.clear_trace_counter()
    for _ in range(3):
        expected = nnx.grad(lambda model: model.score(model.tower(X)))(model)
        rows, grads = train(model, optimizer)
        rows = np.concatenate(rows, axis=1) if rows.ndim == 4 else rows
        np.testing.assert_array_equal(cached(model), rows)
        chex.assert_trees_all_close(grads, expected, rtol=1e-4, atol=1e-7)


def closed_over_by_remat(model):
    return jax.checkpoint(lambda x: loss(model, x=x))(X)


@pytest.mark.parametrize(
    "drop",
    [
        loss,
        lambda model: model.memory.write(POOL, model.tower(POOL_X)),
        nnx.value_and_grad(loss, has_aux=True),
        jax.jit(jml.value_and_grad(loss, has_aux=True)),
        jax.jit(lambda model: jml.value_and_grad(loss, has_aux=True)(model)[1]),
        jml.value_and_grad(jax.checkpoint(loss), has_aux=True),
        jml.value_and_grad(jax.jit(loss), has_aux=True),
        jml.value_and_grad(closed_over_by_remat, has_aux=True),
        jml.value_and_grad(lambda model: loss(nnx.clone(model)), has_aux=True),
        lambda model: jml.value_and_grad(lambda _: loss(model), has_aux=True)(model.head),
    ],
)
def test_a_write_is_never_dropped_silently(drop):
    model = Model()
    for _ in range(2):  # A cached trace must not hide it.
        with pytest.raises(jml.DroppedWriteError):
            drop(model)
    step(model)
    assert model.memory.read(IDS).found.all()


def test_evaluation_reads_the_cache_but_never_stops_a_training_step():
    model = Model()
    model.eval()
    assert not model.memory(IDS, model.tower(X)).any()
    (_, rows), _ = step(model)
    np.testing.assert_array_equal(model.memory(IDS, model.tower(2 * X)), rows[0])
    model.train()
    with pytest.raises(jml.DroppedWriteError):
        model.memory(IDS, model.tower(X))


def test_as_served_is_the_int8_table_even_through_a_cached_jit():
    model = Model()
    (_, rows), _ = step(model)
    read = nnx.jit(lambda model: model.memory.read(IDS).rows)
    np.testing.assert_array_equal(read(model), rows[0])
    with jml.as_served():
        np.testing.assert_array_equal(read(model), model.memory.table.quantize().read(IDS).rows)


def test_store_masks_features_and_non_finite_rows():
    layer, rows = jml.MemoryLayer(64, 3, num_features=1), jnp.asarray(X).at[1, 0].set(np.nan)

    def forward(layer):
        options = {"store": rows, "mask": np.arange(8) != 2}
        return layer.write_and_read(IDS, -jnp.asarray(X), POOL[:, None], **options)

    seen, stored = jml.committing(forward, now=50)(layer), layer.read(IDS)
    np.testing.assert_array_equal(seen.rows, -X)
    assert (seen.features == POOL[:, None]).all()
    assert stored.found.tolist() == [True, False, False] + [True] * 5
    np.testing.assert_array_equal(stored.rows[3:], X[3:])
    assert (stored.features[3:] == POOL[3:, None]).all()
    assert (jml.metrics(layer)[""].non_finite, layer.table.clock) == (1, 50)


def test_a_masked_step_leaves_no_trace():
    layer = jml.MemoryLayer(64, 3)
    before = layer.table
    jml.committing(lambda layer: layer.write(IDS, X, mask=np.zeros(8, bool)))(layer)
    assert_same_arrays(layer.table, before)


def test_l2_descends_as_optax_does_on_the_dense_loss():
    adam = optax.adam(0.1)
    layer, expected = jml.MemoryLayer(64, 3, optimizer=adam), jnp.zeros((8, 3))
    state, train = adam.init(expected), nnx.jit(jml.committing(lambda layer: layer(IDS, X)))
    for _ in range(4):
        changes, state = adam.update(jax.grad(lambda m: optax.l2_loss(m, X).sum())(expected), state)
        expected += changes
        np.testing.assert_allclose(train(layer), expected, rtol=1e-5)
        np.testing.assert_allclose(layer.read(IDS).rows, expected, rtol=1e-5)


def test_a_shared_layer_commits_once_in_the_order_of_its_calls():
    layer = jml.MemoryLayer(64, 3)

    def forward(model):
        model["b"].write(IDS, X)
        model["a"].write(IDS[:1], POOL_X[:1])

    jml.committing(forward)(nnx.Dict(a=layer, b=layer))
    np.testing.assert_array_equal(layer.read(IDS).rows, [POOL_X[0], *X[1:]])
    assert layer.table.clock == 1
