import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmemlayer as jml
from support.tables import EDGE_IDS, IMPLEMENTATIONS, assert_same_arrays

every_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
IDS = np.array(EDGE_IDS)
ROWS = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)


@every_implementation
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_write_read_and_quantize(implementation, dtype):
    nan_patterns = np.array([0x7FF8000000000001, 0x7FC00001_7F800001, -1, 0] * 2)[:, None]
    empty = jml.Table.create(64, 5, num_features=1, dtype=dtype, implementation=implementation)
    table, report = empty.write(
        IDS.reshape(2, 4), ROWS.reshape(2, 4, 5), nan_patterns.reshape(2, 4, 1)
    )
    chex.assert_shape([report.written, report.slots, report.evicted_ids.words[..., 0]], (2, 4))
    assert report.written.all()
    assert not empty.read(IDS).found.any()  # 0 and -1 are no hits, and the source is unchanged.

    asked, stored = np.append(IDS, 5), np.pad(ROWS.astype(dtype), [(0, 1), (0, 0)])
    frozen = table.quantize()
    for out in table.read(asked), frozen.read(asked):
        assert out.found.tolist() == [True] * 8 + [False]
        assert np.asarray(out.features)[:, 0].tolist() == [*nan_patterns[:, 0], 0]
    np.testing.assert_array_equal(table.read(asked).rows, stored)
    stored = stored.astype(np.float32)
    half_step = np.abs(stored).max(axis=1, keepdims=True) / 254
    assert (np.abs(frozen.read(asked).rows - stored) <= half_step * 1.001).all()
    np.testing.assert_array_equal(frozen.locate(asked), table.locate(asked))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 1, 2)])
def test_ids_of_any_shape(shape):
    ids = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    table, report = jml.Table.create(64, 2).write(ids, np.ones((*shape, 2)))
    out = table.read(ids)
    chex.assert_shape([report.written, out.found, table.locate(ids)], shape)
    chex.assert_shape(out.rows, (*shape, 2))
    assert out.features.shape == (*shape, 0)
    assert (int(table.size), int(table.clock)) == (ids.size, min(ids.size, 1))


def test_a_frozen_table_outlives_its_donated_source():
    table, _ = jml.Table.create(64, 5, num_features=1).write(IDS, ROWS, IDS[:, None])
    frozen = table.quantize()
    table.write(IDS + 9, ROWS, donate=True)
    assert table.arrays["keys"].is_deleted()
    assert np.asarray(frozen.read(IDS).features)[:, 0].tolist() == EDGE_IDS
    with pytest.raises(TypeError, match="read-only"):
        frozen.write(IDS, ROWS)


def test_extreme_rows_quantise_to_finite_ones():
    rows = np.float32([[np.finfo(np.float32).max, -1], [0, 0], [1e-44, 0]])
    out = jml.Table.create(8, 2).write(np.arange(3), rows)[0].quantize().read(np.arange(3))
    np.testing.assert_allclose(out.rows, [[rows[0, 0], 0], [0, 0], [0, 0]], rtol=1e-6)


def test_a_row_that_overflows_bfloat16_is_not_stored():
    _, report = jml.Table.create(8, 1, dtype="bfloat16").write([1], np.float32([[3.4e38]]))
    assert (report.written.tolist(), int(report.metrics.non_finite)) == ([False], 1)


def test_omitted_features_are_kept_but_never_inherited():
    table, _ = jml.Table.create(8, 5, num_features=1).write(IDS, ROWS, np.full((8, 1), 7))
    mixed = np.append(IDS[:4], np.arange(100, 104))
    out = table.write(mixed, ROWS)[0].read(mixed)
    assert out.found.all()
    assert np.asarray(out.features)[:, 0].tolist() == [7] * 4 + [0] * 4


def test_lru_evicts_within_one_tick_and_ignores_reads():
    table = jml.Table.create(8, 1)
    for now, ids in enumerate([np.arange(4), np.arange(4, 8)]):
        table, _ = table.write(ids, np.ones((4, 1)), now=now)
    table.read(np.arange(4))
    table, report = table.write(np.arange(8, 12), np.ones((4, 1)), now=1)
    assert sorted(np.asarray(report.evicted_ids).tolist()) == [0, 1, 2, 3]
    assert table.write(np.arange(12, 16), np.ones((4, 1)), now=1)[1].written.all()


def test_ttl_is_lazy_and_follows_event_time():
    day, start, rows = 86400, 4_000_000_000, np.ones((8, 1))
    table, _ = jml.Table.create(8, 1, eviction=jml.TTL(day)).write(IDS, rows, now=start)
    assert not table.has_room([99], now=start + day)[0]
    table, report = table.write(IDS[:1] + 99, rows[:1], now=start + day + 1)
    assert report.written.all() and report.metrics.eviction_age == day + 1
    assert table.read(IDS).found.sum() == 7
    assert sorted(table.items().last_written.tolist()) == [start] * 7 + [start + day + 1]


def test_admission_is_a_fresh_draw_at_each_write():
    ids, rows = np.arange(4000), np.ones((4000, 1))
    table = jml.Table.create(8000, 1, admission=0.25)
    for writes in 1, 2, 3:
        present = table.read(ids).found
        table, report = table.write(ids, rows, now=5)
        assert report.written[present].all()
        assert int(table.size) == pytest.approx(4000 * (1 - 0.75**writes), abs=120)
        assert (report.metrics.unadmitted, report.metrics.refusals) == (4000 - table.size, 0)


@pytest.mark.parametrize("stride", [1, 64, 1024, 2**20, 2**32, 2**32 + 1, 2**48, 1_000_003])
def test_strided_ids_spread_like_random_ones(stride):
    geometry = jml.Table.create(2**15, 1).spec.geometry
    homes, tags = geometry.address(jnp.asarray(jml.int64(np.arange(2**15) * stride).words))
    counts = np.bincount(np.asarray(homes) // geometry.bucket_size)
    assert len(counts) == geometry.num_buckets == 64
    assert np.abs(counts - 512).max() < 5 * 512**0.5
    assert len(np.unique(homes)) / 2**15 == pytest.approx(1 - np.exp(-1), abs=0.01)
    assert len(np.unique(tags)) / 2**16 == pytest.approx(1 - np.exp(-0.5), abs=0.01)


def test_a_batch_far_larger_than_the_table():
    ids = np.arange(20_000)
    table, report = jml.Table.create(1024, 1).write(ids, ids[:, None])
    items = table.items()
    assert (report.written.sum(), report.metrics.refusals) == (1024, 20_000 - 1024)
    np.testing.assert_array_equal(np.sort(items.ids), ids[np.asarray(report.written)])
    np.testing.assert_array_equal(items.rows[:, 0], items.ids)


@every_implementation
def test_scan_matches_a_loop_and_nothing_retraces(implementation):
    ids = np.random.default_rng(0).integers(0, 40, (6, 8))

    def step(table, ids):
        table, report = table.write(ids, table.read(ids).rows + 1)
        return table, report.written

    chex.clear_trace_counter()
    once = jax.jit(chex.assert_max_traces(step, n=1), donate_argnums=0)
    looped = jml.Table.create(16, 2, implementation=implementation)
    for batch in ids:
        looped, _ = once(looped, jml.int64(batch))
    empty = jml.Table.create(16, 2, implementation=implementation)
    assert_same_arrays(jax.lax.scan(step, empty, jml.int64(ids))[0], looped)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["numba", "xla"])
@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion_and_x64_change_nothing(implementation, x64):
    def run():
        policy = jml.TTL({"a": 1, "b": 2})
        table = jml.Table.create(
            8, 5, eviction=policy, admission=0.9, implementation=implementation
        )
        table, _ = table.write(IDS, ROWS, feature="a", now=jnp.array(3), background=IDS > 0)
        table, _ = table.delete(IDS[:2])
        return table, table.quantize().read(IDS).rows

    expected = run()
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        table, rows = run()
    assert_same_arrays(table, expected[0])
    chex.assert_trees_all_equal(rows, expected[1], strict=True)


def test_put_patches_a_replica():
    source, replica = jml.Table.create(8, 5), jml.Table.create(8, 5)
    for ids in IDS, IDS // 2 + 3:
        source, report = source.write(ids, ROWS)
        replica = replica.put(report.changed_slots, source.take(report.changed_slots))
    source, slots = source.delete(ids[2:4])
    replica = replica.put(slots, source.take(slots))
    assert replica.size == source.size == 6
    chex.assert_trees_all_equal(replica.items(), source.items())


def test_bytes_beyond_rows_and_features():
    table = jml.Table.create(1024, 4, eviction=jml.TTL({"a": 1, "b": 2}))
    for each, most in (table, 16), (table.quantize(), 10):
        extra = [a for k, a in each.arrays.items() if k not in ("rows", "scales") and len(a) > 3]
        assert sum(array.nbytes for array in extra) <= most * 1024


def test_cross_features_count_exact_matches_and_no_misses():
    nan = 0x7FF8000000000001
    table, _ = jml.Table.create(8, 1, num_features=2).write([1], [[0.0]], [[nan, 0]])
    history = jml.int64([[nan, nan, nan + 2**32, 0, 0]])
    mask = np.array([[True, True, True, True, False]])
    for each in table, table.quantize():
        counts = jax.jit(jml.count_overlap)(history, each.read([1, 2]), mask)
        assert counts.tolist() == [[2, 1], [0, 0]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity"),
        ({"capacity": 1e6}, TypeError, "capacity must be an integer"),
        ({"capacity": 2**31}, ValueError, "capacity"),
        ({"capacity": 2**30, "dim": 2**12}, MemoryError, r"needs 17,607,218,429,952 bytes"),
        ({"dim": 0}, ValueError, "dim"),
        ({"dtype": jnp.int16}, ValueError, "float32, bfloat16 or int8"),
        ({"eviction": "lru"}, TypeError, "jml.LRU"),
        ({"admission": 2}, ValueError, "probability"),
        ({"max_probe": 0}, ValueError, "max_probe"),
        ({"implementation": "cuda"}, ValueError, "one of"),
        ({"implementation": "pallas"}, ValueError, "needs a GPU"),
        ({"axes": "x"}, ValueError, "needs mesh"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jml.Table.create(**{"capacity": 8, "dim": 1} | options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rows": ROWS[:, :4]}, ValueError, r"rows must have shape \(8, 5\)"),
        ({"features": IDS}, ValueError, r"features must have shape \(8, 1\)"),
        ({"features": np.zeros((8, 1), np.int32)}, TypeError, "truncated"),
        ({"mask": np.ones(8)}, TypeError, "bool"),
        ({"now": 1_650_812_741_436}, ValueError, "milliseconds"),
        ({"now": 1.5}, TypeError, "integer"),
        ({"feature": "c"}, ValueError, "lifetime for each feature"),
    ],
)
def test_bad_writes(arguments, error, message):
    table = jml.Table.create(8, 5, num_features=1, eviction=jml.TTL({"a": 1, "b": 2}))
    with pytest.raises(error, match=message):
        table.write(**{"ids": IDS, "rows": ROWS, "feature": "a"} | arguments, donate=True)
    assert not table.arrays["rows"].is_deleted()


@pytest.mark.slow
def test_importing_starts_no_backend_and_nothing_heavy_and_threads_may_go_first():
    program = """
import concurrent.futures, sys, jax
from jmemlayer import *
jax.config.update("jax_num_cpu_devices", 2)  # Like jax.distributed, it needs JAX not started.
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda dim: Table.create(8, dim).read([1]), range(1, 5)))
print(sorted({"duckdb", "grain", "starlette", "uvicorn", "tensorflow", "torch"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
