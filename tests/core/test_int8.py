"""Tables and layers that quantise as they write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import linen
from support.tables import IMPLEMENTATIONS, assert_in_place, assert_same_arrays

OPTIONS = {"capacity": 64, "dim": 5, "num_features": 1, "max_probe": 4}
IDS = jml.int64(np.arange(6) << 40)
ROWS = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)


@jax.jit
def step(table, ids, rows):
    table, report = table.write(ids, rows, ids.reshape(-1, 1))
    return table.delete(ids[:2])[0], report


def churned(**options):
    """A table after repeated IDs, evictions, deletions, and rows of every size, NaN included."""
    table, rng, evictions = jml.Table.create(**OPTIONS | options), np.random.default_rng(1), 0
    for _ in range(6):
        sizes = rng.choice([0, 1e-30, 1, 1, 1, 1e30, np.nan, np.inf], (32, 1))
        rows = (rng.normal(size=(32, 5)) * sizes).astype(np.float32)
        table, report = step(table, jml.int64(rng.integers(0, 150, 32)), rows)
        evictions += report.metrics.evictions
    assert evictions
    return table


@pytest.fixture(scope="module")
def floats():
    return churned()


@pytest.fixture(scope="module")
def codes():
    return churned(dtype="int8")


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_writing_in_int8_equals_quantising_afterwards(implementation, floats):
    table = churned(dtype="int8", implementation=implementation)
    assert_same_arrays(table, floats.quantize(writable=True))
    assert_same_arrays(table.quantize(), floats.quantize())


@pytest.mark.slow
def test_on_a_mesh(codes):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    assert_same_arrays(churned(dtype=jnp.int8, mesh=mesh), codes)


def test_reads_and_items_are_within_half_a_step_of_what_was_written(floats, codes):
    written, items = floats.items(), codes.items()
    half_step = np.abs(written.rows).max(axis=1, keepdims=True) / 254
    assert (np.abs(items.rows - written.rows) <= half_step * 1.0001).all()
    np.testing.assert_array_equal(items.last_written, written.last_written)
    np.testing.assert_array_equal(codes.read(items.ids).rows, items.rows)


def test_a_checkpoint_stays_writable_and_a_resize_moves_the_codes(codes, tmp_path):
    jml.save(tmp_path / "writable", codes)
    jml.save(tmp_path / "frozen", codes.quantize())
    assert jml.restore(tmp_path / "frozen").spec == codes.quantize().spec
    restored = jml.restore(tmp_path / "writable")
    assert restored.spec == codes.spec
    assert_same_arrays(restored, codes)
    larger, ids = jml.resize(restored, 1024), codes.items().ids
    for name in "rows", "scales", "stamps", "features":
        before, after = (table.take(table.locate(ids))[name] for table in (codes, larger))
        np.testing.assert_array_equal(before, after)


def test_an_int8_layer_converts_a_float_table(floats, codes):
    layer = jml.MemoryLayer(**OPTIONS, dtype="int8")
    layer.load(floats)
    assert layer.spec == codes.spec
    assert_same_arrays(layer.table, codes)
    with pytest.raises(ValueError, match="this layer holds float32"):
        jml.MemoryLayer(**OPTIONS).load(codes)
    with pytest.raises(TypeError, match="read-only"):
        floats.quantize().quantize(writable=True)


def test_training_sees_what_serving_will_and_the_gradient_goes_straight_through():
    class Model(nnx.Module):
        def __init__(self):
            self.rows, self.memory = nnx.Param(ROWS), jml.MemoryLayer(64, 5, dtype="int8")

    def loss(model):
        seen = model.memory(IDS, model.rows[...])
        return (seen**2).sum() / 2, seen

    model = Model()
    (_, seen), grads = nnx.jit(jml.value_and_grad(loss, has_aux=True))(model)
    assert 0 < np.abs(seen - ROWS).max() < 0.02
    np.testing.assert_array_equal(grads["rows"][...], seen)
    np.testing.assert_array_equal(model.memory.table.quantize().read(IDS).rows, seen)
    with jml.as_served():
        np.testing.assert_array_equal(model.memory.read(IDS).rows, seen)


def test_linen_in_place_and_with_a_row_that_overflowed():
    layer, rows = linen.MemoryLayer(2**20, 5, dtype="int8"), ROWS.copy()
    rows[0, 0] = np.inf
    variables = layer.init(jax.random.key(0), IDS, rows)
    write = jax.jit(linen.committing(layer.apply), donate_argnums=0)
    compiled = write.lower(variables, IDS, rows).compile()
    assert_in_place(compiled, variables["tables"]["layer"].spec.shard_bytes, 2**20)
    seen, variables = compiled(variables, IDS, rows)
    stored = layer.apply(variables, IDS, method="read")
    assert seen[0, 0] == np.inf and stored.found.tolist() == [False, *[True] * 5]
    np.testing.assert_array_equal(stored.rows[1:], seen[1:])


@pytest.mark.parametrize("kind", [jml.MemoryLayer, jml.HashEmbedding])
def test_an_optimizer_is_refused(kind):
    with pytest.raises(ValueError, match="cannot train int8 rows"):
        kind(64, 5, dtype="int8", optimizer=optax.sgd(0.1))
