"""Tables over meshes of virtual CPU devices."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.table.spec import Placement
from support import h100
from support.tables import POLICIES, Harness, assert_in_place, assert_same_arrays, window

pytestmark = pytest.mark.slow

CAPACITY, DIM, BATCH = 4096, 4, 1024
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def make_mesh(*shape, kind=AUTO):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(
        shape, ("data", "model")[: len(shape)], (kind,) * len(shape), devices=devices
    )


def create(**options):
    return jml.Table.create(CAPACITY, DIM, num_features=1, max_probe=16, **options)


@pytest.fixture(scope="module")
def history():
    """Spread batches that overflow the table, then one for a single shard and one for one ID."""
    rng, geometry = np.random.default_rng(0), create().spec.geometry
    skewed = [key for key in range(20_000) if window(geometry, key)[0] < CAPACITY // 8]
    batches = [*rng.integers(0, 9000, (7, BATCH)), np.array(skewed[:BATCH]), np.full(BATCH, -1)]
    return [
        (jml.int64(ids), rng.normal(size=(BATCH, DIM)).astype(np.float32), jml.int64(~ids[:, None]))
        for ids in batches
    ]


def replay(table, history):
    @jax.jit
    def step(table, ids, rows, features):
        seen = table.read(ids)
        table, report = table.write(ids, rows, features)
        table, deleted = table.delete(ids[:7])
        # A float sum's rounding depends on the mesh.
        metrics = report.metrics._replace(eviction_age=report.metrics.eviction_age.round(2))
        return table, (seen, report._replace(metrics=metrics), deleted)

    results = []
    for batch in history:
        table, result = step(table, *batch)
        results.append(jax.device_get(result))
    return table, results


@pytest.fixture(scope="module")
def unsharded(history):
    table, results = replay(create(), history)
    assert all(result[1].metrics.evictions for result in results[-4:-1])
    return table, results


def assert_sharded(table, count):
    for name, array in table.arrays.items():
        if not name.startswith("counters"):
            rows = {len(shard.data) for shard in array.addressable_shards}
            buckets = -(-table.spec.geometry.num_buckets // count)
            assert rows == {buckets * table.spec.geometry.bucket_size}, name


@pytest.mark.parametrize(
    ("shape", "kind", "axes", "implementation"),
    [
        ((1,), AUTO, None, "numba"),
        ((2,), AUTO, None, "xla"),
        ((3,), AUTO, None, "numba"),
        ((4,), EXPLICIT, None, "numba"),
        ((4, 2), AUTO, None, "numba"),
        ((2, 4), EXPLICIT, "model", "numba"),
    ],
)
def test_every_mesh_gives_the_same_table(history, unsharded, shape, kind, axes, implementation):
    mesh = make_mesh(*shape, kind=kind)
    table, results = replay(create(mesh=mesh, axes=axes, implementation=implementation), history)
    assert_same_arrays(table, unsharded[0])
    chex.assert_trees_all_equal(results, unsharded[1])
    assert_sharded(table, shape[-1] if axes else mesh.size)
    assert_sharded(table.quantize(), shape[-1] if axes else mesh.size)
    assert_same_arrays(table.quantize(), unsharded[0].quantize())


@pytest.mark.parametrize(("implementation", "devices"), [("numba", 8), ("pallas_interpret", 2)])
def test_against_the_plain_model(implementation, devices):
    options = {"mesh": make_mesh(devices), "implementation": implementation, "num_buckets": 4}
    Harness(POLICIES["ttl"], **options).run(seed=1, steps=25)


def test_a_batch_for_one_shard_loses_nothing():
    table = jml.Table.create(2**15, 1, mesh=make_mesh(8))
    ids = np.array([k for k in range(20_000) if window(table.spec.geometry, k)[0] < 2**12][:2001])
    table, report = table.write(ids, ids[:, None])
    assert report.written.all()
    np.testing.assert_array_equal(table.read(ids).rows[:, 0], ids)
    assert table.read(ids[:0]).rows.shape == (0, 1)


class Model(nnx.Module):
    def __init__(self, capacity=2**14, dim=DIM, **options):
        self.tower = nnx.Linear(DIM, dim, rngs=nnx.Rngs(0))
        self.memory = jml.MemoryLayer(capacity, dim, read="before", **options)
        self.embedding = jml.HashEmbedding(capacity, dim, optimizer=optax.adagrad(0.1), **options)


def loss(model, ids, x):
    return jnp.sin(model.memory(ids, model.tower(x)) + model.embedding(ids)).sum()


def score(model, inputs):
    return (model.memory.read(inputs["item"]).rows + model.embedding(inputs["item"])).sum(axis=1)


def train(batches, mesh=None):
    model, step = Model(mesh=mesh), nnx.jit(jml.value_and_grad(loss), donate_argnums=0)
    for batch in batches:
        if mesh:
            batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
        result = step(model, *batch)
    return model, result


@pytest.fixture(scope="module")
def batches(history):
    # Every device has all of these IDs, and one device owns them: sums take several rounds.
    geometry = Model().embedding.spec.geometry
    skewed = [key for key in range(4000) if window(geometry, key)[0] < 2**11][: BATCH // 8]
    return [batch[:2] for batch in history] + [(jml.int64(skewed * 8), history[0][1])] * 2


@pytest.fixture(scope="module")
def trained(batches):
    return train(batches)


@pytest.mark.parametrize(("shape", "kind"), [((8,), AUTO), ((4, 2), EXPLICIT)])
def test_layers_train_alike_and_publish(batches, trained, tmp_path, shape, kind):
    mesh, (expected, result) = make_mesh(*shape, kind=kind), trained
    with jax.set_mesh(mesh if kind == EXPLICIT else None):
        model, sharded_result = train(batches, mesh)
        serving.publish(tmp_path, model, score, {"item": batches[0][0]})
    chex.assert_trees_all_close(jax.device_get(sharded_result), result, rtol=1e-4, atol=1e-3)
    for name in "memory", "embedding":
        table, other = getattr(model, name).table, getattr(expected, name).table
        assert_sharded(table, 8)
        np.testing.assert_array_equal(table.arrays["keys"], other.arrays["keys"])
        np.testing.assert_allclose(table.arrays["rows"], other.arrays["rows"], atol=1e-5)

    inputs = {"item": batches[0][0]}
    for serving_mesh in None, mesh:
        predictor = serving.Predictor.load(tmp_path, mesh=serving_mesh)
        assert_sharded(predictor.tables["memory"], serving_mesh.size if serving_mesh else 1)
        np.testing.assert_allclose(predictor(inputs), score(expected, inputs), atol=0.05)


@pytest.mark.parametrize("sharded", [False, True])
def test_an_explicitly_sharded_batch_beside_a_replicated_pool(sharded):
    mesh, ids, pool = make_mesh(4, kind=EXPLICIT), np.arange(16).reshape(8, 2), np.arange(50, 54)

    def forward(layer, ids, rows):
        layer.write(pool, jnp.ones((4, 1)))
        return layer(ids, rows)

    with jax.set_mesh(mesh):
        layer = jml.MemoryLayer(4096, 1, optimizer=optax.sgd(0.5), mesh=mesh if sharded else None)
        batch = jax.device_put((jml.int64(ids), ids[..., None] * 1.0), PartitionSpec("data"))
        seen = nnx.jit(jml.committing(forward))(layer, *batch)
        for rows in seen, layer.read(batch[0]).rows:
            assert rows.sharding.spec[0] == "data"
            np.testing.assert_array_equal(np.asarray(rows)[..., 0], ids / 2)
        assert layer.read(pool).found.all()


def test_checkpoints_move_between_meshes(unsharded, tmp_path):
    jml.save(tmp_path / "0", unsharded[0])
    meshes = [make_mesh(3), make_mesh(8, kind=EXPLICIT), make_mesh(5), None]
    for index, mesh in enumerate(meshes):
        table = jml.restore(tmp_path / str(index), mesh=mesh)
        assert_sharded(table, mesh.size if mesh else 1)
        assert_same_arrays(table, unsharded[0])
        jml.save(tmp_path / str(index + 1), table)


@pytest.mark.parametrize(("capacity", "kind"), [(20_000, AUTO), (1000, EXPLICIT)])
def test_resizing_stays_sharded(unsharded, tmp_path, capacity, kind):
    jml.save(tmp_path, unsharded[0])
    options = {"capacity": capacity, "drop_oldest": True}
    table = jml.restore(tmp_path, mesh=make_mesh(4, kind=kind), **options)
    assert_sharded(table, 4)
    assert_same_arrays(table, jml.resize(unsharded[0], **options))


def abstract_step(mesh, implementation, per_device, capacity, dim):
    """A training step on tables that are never allocated."""
    model = nnx.eval_shape(lambda: Model(capacity, dim, implementation=implementation))
    for layer in model.memory, model.embedding:
        spec = dataclasses.replace(layer.spec, placement=Placement.over(mesh, None))
        layer.load(jml.Table(spec.abstract_arrays(), spec))
    graph, state = nnx.split(model)

    def step(state, ids, x):
        model = nnx.merge(graph, state)
        return jml.value_and_grad(loss)(model, ids, x), nnx.state(model)

    split, count = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), per_device * mesh.size
    ids = jml.Int64(jax.ShapeDtypeStruct((count, 2), jnp.uint32, sharding=split))
    x = jax.ShapeDtypeStruct((count, DIM), jnp.float32, sharding=split)
    table_bytes = model.memory.spec.shard_bytes + model.embedding.spec.shard_bytes
    return jax.jit(step, donate_argnums=0), (state, ids, x), table_bytes


@pytest.mark.parametrize("implementation", ["numba", "xla"])
def test_a_sharded_step_is_in_place_and_gathers_nothing(implementation):
    step, arguments, table_bytes = abstract_step(make_mesh(8), implementation, 256, 2**26, DIM)
    compiled = step.lower(*arguments).compile()
    assert_in_place(compiled, table_bytes, 2**26 // 8)
    assert "all-to-all" in compiled.as_text() and "all-gather" not in compiled.as_text()


@pytest.mark.h100_compile
def test_the_pallas_step_compiles_for_eight_h100s():
    h100.require_compiler()
    step, arguments, table_bytes = abstract_step(h100.h100_mesh(8), "pallas", 1024, 2**28, 128)
    report = h100.compile_for_h100(step, *arguments)
    assert report.launches
    assert_in_place(report, table_bytes, 2**28 // 8)
