"""A program that runs on one implementation runs on the others, and a table may change devices."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer.kernels.quantization import quantize_rows
from support import h100
from support.tables import IMPLEMENTATIONS

NUMBERS = np.arange(24).reshape(4, 6)
IDS, ROWS = jml.int64(NUMBERS << 40), np.stack([NUMBERS, NUMBERS * 0 + 127], -1, dtype=np.float32)
STORED = NUMBERS % 3 > 0


def create(implementation="auto"):
    return jml.Table.create(64, 2, implementation=implementation)


def filled(implementation="auto"):
    return create(implementation).write(IDS, ROWS, mask=STORED)[0]


def look_up(table, ids):
    return table.read(ids).rows, table.quantize().read(ids).rows, table.locate(ids) >= 0


def under_vmap(table, ids, rows):
    return jax.vmap(jax.vmap(look_up, (None, 0)), (None, 1), 1)(table, ids)


def under_vmap_of_tables(table, ids, rows):
    """Each of four copies of the table is emptied, and then stores and reads a part of the IDs."""

    def one(part, rows, mask):
        return look_up(table.delete(ids)[0].write(part, rows, mask=mask)[0], part)

    return jax.vmap(one)(ids, rows, STORED)


def in_a_shard_map(table, ids, rows, mesh=None):
    mesh = mesh or jax.sharding.Mesh(jax.devices()[:2], ("gpu",))
    split = jax.P("gpu")
    return jax.shard_map(look_up, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)(table, ids)


def writing_in_a_shard_map(table, ids, rows):
    """Each device writes its part of the IDs to its own copy of the table."""

    def one(table, part, rows, mask):
        return look_up(table.delete(part)[0].write(part, rows, mask=mask)[0], part)

    mesh, split = jax.sharding.Mesh(jax.devices()[:2], ("gpu",)), jax.P("gpu")
    mapped = jax.shard_map(one, mesh=mesh, in_specs=(jax.P(), *[split] * 3), out_specs=split)
    return mapped(table, ids, rows, STORED)


PROGRAMS = [under_vmap, under_vmap_of_tables, in_a_shard_map, writing_in_a_shard_map]


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_transformed_programs(implementation, program):
    rows, quantized, found = jax.jit(program)(filled(implementation), IDS, ROWS)
    np.testing.assert_array_equal(found, STORED)
    np.testing.assert_array_equal(rows, ROWS * STORED[..., None])
    np.testing.assert_allclose(quantized, rows, rtol=1e-6)


@pytest.mark.h100_compile
@pytest.mark.parametrize("program", [under_vmap, in_a_shard_map])
def test_transformed_lookups_compile_for_an_h100(program):
    mesh = h100.h100_mesh(2 if program is in_a_shard_map else 1)
    options = {"mesh": mesh} if program is in_a_shard_map else {}
    table = jax.eval_shape(lambda: create("pallas"))
    rows = jax.ShapeDtypeStruct(ROWS.shape, ROWS.dtype, sharding=jax.NamedSharding(mesh, jax.P()))
    report = h100.compile_for_h100(jax.jit(lambda *a: program(*a, **options)), table, IDS, rows)
    assert report.launches >= 3 and " while(" not in report.hlo  # One launch serves all of a vmap.


@pytest.mark.slow
@pytest.mark.h100_compile
def test_one_traced_step_takes_the_kernels_of_each_device():
    layer = jml.HashEmbedding(64, 2, optimizer=optax.sgd(1.0))
    graph, state = nnx.split(layer)

    @jax.jit
    def step(state, ids):
        layer = nnx.merge(graph, state)
        jml.value_and_grad(lambda layer: layer(ids).sum())(layer)
        return nnx.state(layer), layer.table.quantize().read(ids)

    on_cpu, on_gpu = step.lower(state, IDS).as_text(), h100.compile_for_h100(step, state, IDS)
    assert "@jmemlayer_locate" in on_cpu and "stablehlo.sort" not in on_cpu
    assert on_gpu.launches and 'custom_call_target="jmemlayer_' not in on_gpu.hlo
    assert " sort(" in on_gpu.hlo  # Or a GPU would add up gradients in no fixed order.


@pytest.mark.h100_compile
def test_a_gpu_before_ampere_gets_the_xla_kernels():
    mesh = h100.h100_mesh(capability=(7, 5))
    ids = jax.ShapeDtypeStruct((6, 2), np.uint32, sharding=jax.NamedSharding(mesh, jax.P()))
    report = h100.compile_for_h100(jax.jit(look_up), filled(), jml.Int64(ids))
    assert "custom-call" not in report.hlo


@pytest.mark.h100_compile
def test_kernels_asked_for_by_name_refuse_another_device():
    with pytest.raises(ValueError, match=r"'numba' needs a CPU.*implementation='auto'"):
        h100.compile_for_h100(jax.jit(look_up), create("numba"), IDS)
    with pytest.raises(ValueError, match=r"'pallas' needs a GPU.*implementation='auto'"):
        jax.jit(look_up).lower(jax.eval_shape(lambda: create("pallas")), IDS)


@pytest.mark.slow
@pytest.mark.h100_compile
def test_a_sharded_table_moves_to_a_mesh_of_the_same_shape_and_no_other():
    table = jml.Table.create(
        64, 2, num_buckets=2, mesh=jax.sharding.Mesh(jax.devices()[:2], ("gpu",))
    )

    def move(array):
        sharding = jax.NamedSharding(h100.h100_mesh(2), array.sharding.spec)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    assert h100.compile_for_h100(jax.jit(jml.Table.read), jax.tree.map(move, table), IDS).launches
    with pytest.raises(ValueError, match=r"sharded over 2 devices is used on 1.*jml.restore"):
        jax.device_put(table, jax.devices()[0]).read(IDS)


def test_a_table_names_its_kernels_even_once_it_is_donated():
    table = create()
    table.write(IDS, ROWS, donate=True)
    assert table.implementation == "numba"


def test_an_export_takes_the_portable_kernels():
    table = filled()
    export = jax.export.export(jax.jit(look_up), platforms=("cpu", "cuda"))(table, IDS)
    chex.assert_trees_all_equal(export.call(table, IDS), look_up(table, IDS))


@pytest.mark.gpu
def test_a_table_moves_between_a_gpu_and_the_cpu():
    table, used = create(), []
    for part, device in enumerate([jax.devices("cpu")[0], jax.devices()[0]] * 2):
        table = jax.device_put(table, device)
        table, _ = table.write(NUMBERS[part] << 40, ROWS[part])
        used.append(table.implementation == "numba")
    assert used == [True, False] * 2
    assert jnp.array_equal(table.read(IDS).rows, ROWS)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_device_quantises_alike(platform):
    """Deltas are quantised on the host, and snapshots on the device. These rows lie near ties."""
    rng = np.random.default_rng(0)
    largest = rng.uniform(0.01, 100, (4000, 1)).astype(np.float32)
    scales = largest * np.float32(1 / 127)
    below = rng.integers(-127, 127, (4000, 63))
    ties = (below + 0.5).astype(np.float32) * scales
    nudges = rng.integers(-2, 3, ties.shape, np.int32)
    rows = (ties.view(np.int32) + nudges).view(np.float32)
    expected = below + np.where(nudges == 0, below % 2, rows > ties)
    on_device = jax.device_put(np.hstack([largest, rows]), jax.devices(platform)[0])
    np.testing.assert_array_equal(jax.jit(quantize_rows)(on_device)[0][:, 1:], expected)
