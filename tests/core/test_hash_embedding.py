import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from support.tables import EDGE_IDS, IMPLEMENTATIONS, assert_same_arrays, window

IDS, DIM = np.array(EDGE_IDS), 4
RNG = np.random.default_rng(0)


def loss(layer, ids, targets, mask=None):
    return ((layer(ids, mask) - targets) ** 2).sum()


step = nnx.jit(jml.value_and_grad(loss))


def initial_rows(ids, **options):
    layer = jml.HashEmbedding(2 * len(ids), DIM, **options)
    rows = jml.value_and_grad(lambda layer: (0.0, layer(ids)), has_aux=True)
    return nnx.jit(rows)(layer)[0][1]


def compare_with_dense(optimizer, batches, pooling, **options):
    layer = jml.HashEmbedding(64, DIM, optimizer=optimizer, init_scale=0.5, **options)
    dense = nnx.Embed(len(IDS), DIM, rngs=nnx.Rngs(0))
    dense.embedding[...] = initial_rows(IDS, init_scale=0.5)
    dense_optimizer = nnx.Optimizer(dense, optimizer, wrt=nnx.Param)

    def dense_loss(dense, indices, mask):
        rows = (dense(indices) * mask[..., None]).sum(axis=1)
        counts = np.maximum(mask.sum(axis=1, keepdims=True), 1) if pooling == "mean" else 1
        return jnp.sin(rows / counts).sum()

    sparse = nnx.jit(jml.value_and_grad(lambda e, *a: jnp.sin(e(*a, pooling=pooling)).sum()))
    for indices, mask in batches:
        value, grads = nnx.value_and_grad(dense_loss)(dense, indices, mask)
        dense_optimizer.update(dense, grads)
        np.testing.assert_allclose(
            sparse(layer, jml.int64(IDS[indices]), mask)[0], value, atol=1e-4
        )
    np.testing.assert_allclose(layer.read(IDS).rows, dense.embedding[...], atol=1e-5)


def padded_lists(every_id):
    """Lists with repeats, padding and an empty one."""
    for _ in range(6):
        indices, mask = RNG.integers(0, 8, (9, 3)), RNG.random((9, 3)) < 0.6
        if every_id:
            indices[:8, 0], mask[:8, 0] = np.arange(8), True
        mask[8] = False
        yield indices, mask


@pytest.mark.parametrize(
    ("optimizer", "pooling", "every_id"),
    [
        (optax.sgd(0.1), "sum", False),
        (optax.sgd(optax.linear_schedule(0.3, 0.0, 5)), "mean", False),
        (optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.3, 0.0, 5)), "sum", False),
        (optax.adagrad(0.1), "mean", False),
        (jml.rowwise_adagrad(0.1), "sum", False),
        (
            optax.adamw(0.05),
            "mean",
            True,
        ),  # Dense Adam also moves the rows that a batch leaves out.
    ],
    ids=["sgd", "schedule", "injected", "adagrad", "rowwise", "adamw"],
)
def test_it_trains_like_a_dense_embedding(optimizer, pooling, every_id):
    compare_with_dense(optimizer, padded_lists(every_id), pooling)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_adam_on_every_implementation(implementation):
    compare_with_dense(optax.adam(0.05), padded_lists(True), "sum", implementation=implementation)


def test_rowwise_adagrad():
    optimizer, grads = jml.rowwise_adagrad(0.5), jnp.array([[3.0, 4.0], [0.0, 0.0]])
    _, state = optimizer.update(grads, optimizer.init(grads))
    np.testing.assert_allclose(optimizer.update(grads, state)[0], [[-0.3, -0.4], [0, 0]], rtol=1e-6)


def test_a_reassigned_slot_starts_again_and_other_rows_rest():
    used, new = (jml.HashEmbedding(8, DIM, optimizer=optax.adam(0.1)) for _ in range(2))
    for _ in range(5):
        step(used, jml.int64(IDS), 3.0)
    before = used.read(IDS).rows
    arrivals, half = jml.int64(np.arange(50, 58)), np.arange(8) < 4
    for layer in used, new:
        for target in -1.0, 2.0:
            step(layer, arrivals, target, half)
    np.testing.assert_array_equal(used(arrivals), new(arrivals))
    kept = np.asarray(used.read(IDS).found)
    assert kept.sum() == 4
    np.testing.assert_array_equal(used(IDS)[kept], before[kept])


def test_initial_rows_follow_the_id_and_the_seed():
    ids = np.arange(2000) << 32
    rows = np.asarray(initial_rows(ids, init_scale=0.1))
    assert (rows.mean(), rows.std()) == pytest.approx((0, 0.1), abs=0.004)
    assert np.abs(np.corrcoef(rows.T) - np.eye(DIM)).max() < 0.1
    np.testing.assert_array_equal(initial_rows(ids[:8][::-1], init_scale=0.1), rows[:8][::-1])
    assert (initial_rows(ids[:8], init_scale=0.1, seed=1) != rows[:8]).all()


@pytest.mark.parametrize("options", [{"loss_scale": 512.0}, {"microbatches": 4}, {"remat": True}])
def test_scaling_accumulation_and_remat_give_the_plain_step(options):
    def mean_loss(layer, ids, targets):
        return ((layer(ids) - targets) ** 2).mean() + layer(ids[::2]).mean()

    batch = jml.int64(IDS[[0, 1, 0, 2, 3, 0, 1, 4]]), RNG.normal(size=(8, DIM))
    plain, other = (jml.HashEmbedding(64, DIM, optimizer=optax.adagrad(0.5)) for _ in range(2))
    loss_fn = nnx.remat(mean_loss) if options.get("remat") else mean_loss
    options = {name: value for name, value in options.items() if name != "remat"}
    expected, _ = nnx.jit(jml.value_and_grad(mean_loss))(plain, *batch)
    value, _ = nnx.jit(jml.value_and_grad(loss_fn, **options))(other, *batch)
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    np.testing.assert_allclose(other(IDS), plain(IDS), atol=1e-6)


def test_pooled_and_plain_lookups_share_a_step_of_microbatches():
    indices, weights = RNG.integers(0, 8, (4, 3)), np.float32(RNG.integers(0, 3, (4, 3)))

    def mixed(layer, ids, weights):
        pooled = layer(ids, weights=weights, pooling="sum")
        return (pooled + layer(ids[:, 0]) + 2 * layer(ids[:, 1:], pooling="sum")).sum(1).mean()

    layer = jml.HashEmbedding(64, DIM, optimizer=optax.sgd(1.0), init_scale=0)
    nnx.jit(jml.value_and_grad(mixed, microbatches=2))(layer, jml.int64(IDS[indices]), weights)
    expected = np.bincount(indices.ravel(), (weights + np.array([1, 2, 2])).ravel(), 8) / -4
    np.testing.assert_array_equal(layer(IDS), expected[:, None].repeat(DIM, axis=1))


def test_a_skipped_step_skips_the_embedding():
    model = nnx.Dict(layer=jml.HashEmbedding(64, DIM), gain=nnx.Param(jnp.ones(())))

    def scaled(model, scale):
        return model["layer"](IDS).sum() + model["gain"][...] * scale

    train = nnx.jit(jml.value_and_grad(scaled, skip_if=lambda loss, _: loss > 100))
    train(model, 1.0)
    before = model["layer"].table
    for scale, non_finite in (np.inf, 8), (1000.0, 0):
        train(model, scale)
        assert_same_arrays(model["layer"].table, before)
        assert model["layer"].metrics.non_finite == non_finite


def test_non_finite_gradients_and_overflowing_steps_are_set_aside():
    layer = jml.HashEmbedding(64, DIM, optimizer=optax.adagrad(0.1))
    step(layer, jml.int64(IDS), np.ones((8, 1), np.float32))
    before = np.asarray(layer(IDS))
    step(layer, jml.int64(IDS), np.float32([np.nan, 1e30, 1, 1, 1, 1, 1, 1])[:, None])
    assert (np.asarray(layer(IDS)) == before).all(axis=1).tolist() == [True] * 2 + [False] * 6
    assert layer.metrics.non_finite == 2
    assert all(np.isfinite(array).all() for array in layer.table.arrays.values())


def test_small_steps_add_up_in_bfloat16():
    layer = jml.HashEmbedding(64, 256, dtype=jnp.bfloat16, optimizer=optax.sgd(1e-3))
    layer.load(layer.table.write(IDS, np.ones((8, 256)))[0])
    train = nnx.jit(jml.value_and_grad(lambda layer: layer(IDS).astype(jnp.float32).sum()))
    for _ in range(50):
        train(layer)
    assert float(layer(IDS).astype(jnp.float32).mean()) == pytest.approx(0.95, abs=0.002)


def test_the_home_slot_is_shared_only_by_choice():
    options = {"eviction": None, "max_probe": 1, "optimizer": optax.sgd(1.0), "init_scale": 0.0}
    strict, sharing = (jml.HashEmbedding(8, 1, fallback=f, **options) for f in (None, "home"))
    ids = np.arange(20)
    homes = np.array([window(strict.spec.geometry, key)[0] for key in ids.tolist()])
    train = nnx.jit(jml.value_and_grad(lambda layer: (-layer(ids).sum(), layer(ids)), has_aux=True))
    for layer in strict, sharing:
        train(layer)
    found = strict.read(ids).found
    np.testing.assert_array_equal(strict(ids)[:, 0], found)
    np.testing.assert_array_equal(sharing.read(ids).found, found)
    np.testing.assert_array_equal(train(sharing)[0][1][:, 0], np.bincount(homes)[homes])
    np.testing.assert_array_equal(sharing(ids)[:, 0], 2 * np.bincount(homes)[homes])
    with pytest.raises(TypeError, match="fallback"):
        jml.MemoryLayer(8, 1, fallback="home")


def test_features_share_a_table_with_their_own_lifetimes():
    layer = jml.HashEmbedding(8, 1, eviction=jml.TTL({"post": 10, "owner": 100}))

    def both(layer, posts, owners):
        return layer(owners, feature="owner").sum() + layer(posts, feature="post").sum()

    train = nnx.jit(lambda layer, now, *ids: jml.value_and_grad(both, now=now)(layer, *ids))
    owners = jml.int64(np.arange(4))
    train(layer, 0, jml.int64(np.arange(3, 8)), owners)  # 3 is both, and lives the longer.
    train(layer, 50, jml.int64(np.arange(20, 25)), jml.int64([20] * 4))
    assert layer.read(np.arange(8)).found.tolist() == [True] * 4 + [False] * 4
    assert (layer.metrics.refusals, layer.metrics.eviction_age) == (1, 50)
    assert (layer.delete(owners) >= 0).all() and layer.table.size == 4


def test_another_autodiff_would_not_train_it_and_so_raises():
    model = nnx.Dict(layer=jml.HashEmbedding(8, DIM), gain=nnx.Param(jnp.ones(())))

    def scaled(model):
        return model["layer"](IDS).sum() * model["gain"][...]

    for forward in scaled, nnx.remat(scaled):
        with pytest.raises(jml.DroppedWriteError, match="never be trained"):
            nnx.grad(forward)(model)
    model.eval()
    assert jax.tree.leaves(nnx.grad(scaled)(model)) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [0, 2])
def test_a_batch_that_the_cpu_steps_in_chunks(devices):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], "x") if devices else None
    rng, dim = np.random.default_rng(0), 2048
    ids, gradients = rng.integers(700, size=1000), rng.integers(1, 4, 1000).astype(np.float32)
    gradients[ids == ids[-1]] = 1e30
    # No kernel can reverse a row, so this leaves the step to XLA.
    optimizer = optax.chain(optax.adagrad(1, 3, 0), optax.stateless(lambda g, _: g[::-1]))
    layer = jml.HashEmbedding(2048, dim, optimizer=optimizer, init_scale=0, mesh=mesh)
    nnx.jit(jml.value_and_grad(lambda e, ids: e(ids).sum(axis=1) @ gradients), donate_argnums=0)(
        layer, jml.int64(ids)
    )
    sums = np.bincount(ids, gradients * (ids != ids[-1]))
    expected = np.broadcast_to((-sums / np.sqrt(3 + sums**2))[:, None], (len(sums), dim))
    np.testing.assert_allclose(layer.read(np.arange(len(sums))).rows, expected, rtol=1e-5)
    assert (layer.metrics.non_finite, layer.table.size) == (1, len(set(ids)))
