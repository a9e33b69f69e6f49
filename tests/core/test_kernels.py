"""The kernels of each implementation against NumPy, on contents that no table would hold."""

import concurrent.futures

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmemlayer as jml
from jmemlayer import kernels
from jmemlayer.kernels import hashing, quantization, xla
from jmemlayer.table import grouping
from support.tables import COMPILED_IMPLEMENTATIONS, IMPLEMENTATIONS

every_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
OUTSIDE = [-1, -(2**31), 2**31 - 1]


def windows(homes, size, bucket_size, max_probe):
    for home in homes.tolist():
        start = home - home % bucket_size
        distances = range(max_probe if 0 <= home < size else 0)
        yield [start + (home + distance) % bucket_size for distance in distances]


@every_implementation
@pytest.mark.parametrize(
    ("buckets", "bucket_size", "max_probe", "empty"),
    [(1, 8, 8, 0.1), (3, 72, 72, 0.0), (2, 200, 131, 0.01), (4, 16, 1, 0.3)],
)
def test_windows(implementation, buckets, bucket_size, max_probe, empty):
    rng, size = np.random.default_rng(0), buckets * bucket_size
    # Few tags and few words, so that tags collide and keys half match.
    tags = rng.choice(np.uint16([1, 2, 0x8000, 0xFFFF]), size) * (rng.random(size) >= empty)
    keys = rng.choice(rng.integers(0, 2**32, 9, np.uint32), (size, 2))
    stamps = rng.choice(np.uint32([1, 7, 2**31, 2**32 - 1]), size, p=[0.01, 0.1, 0.4, 0.49])
    stamps *= tags != 0
    homes = np.int32([*range(size), size, *OUTSIDE])
    query_keys = rng.choice(keys, len(homes))
    query_tags = rng.choice(np.uint32([2, 0x8000, 0xFFFF]), len(homes))

    found, oldest = [], []
    for slots, tag, key in zip(
        windows(homes, size, bucket_size, max_probe), query_tags, query_keys, strict=True
    ):
        stops = [s for s in slots if tags[s] == 0 or (tags[s] == tag and (keys[s] == key).all())]
        found.append(stops[0] if stops and tags[stops[0]] else -1)
        oldest.append(min(slots, key=stamps.__getitem__, default=-1))

    run, window = (
        kernels.Kernels(implementation),
        {"bucket_size": bucket_size, "max_probe": max_probe},
    )
    probe = jax.jit(lambda *arrays: run.probe(*arrays, **window))
    assert probe(tags, keys, query_tags, query_keys, homes).tolist() == found
    slots, lowest = jax.jit(lambda *arrays: run.oldest(*arrays, **window))(stamps, homes)
    assert slots.tolist() == oldest
    assert lowest.tolist() == [stamps[slot] if slot >= 0 else 2**32 - 1 for slot in oldest]


@every_implementation
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("uint8", ()), ("uint16", ()), ("uint32", (3, 2)), ("bfloat16", (17,)), ("float32", (600,))],
)
def test_rows(implementation, dtype, shape):
    rng, run = np.random.default_rng(0), kernels.Kernels(implementation)
    column, values = ((rng.random((n, *shape)) * 200).astype(jnp.dtype(dtype)) for n in (100, 64))
    slots = np.int32([*rng.permutation(np.arange(1, 99))[:58], 0, 99, 100, *OUTSIDE])
    gathered, scattered = np.zeros_like(values), column.copy()
    gathered[:60], scattered[slots[:60]] = column[slots[:60]], values[:60]
    np.testing.assert_array_equal(jax.jit(run.gather)(column, slots), gathered)
    np.testing.assert_array_equal(jax.jit(run.scatter)(column, slots, values), scattered)


@pytest.mark.parametrize("dim", [48, 50])
def test_rows_of_a_column_beyond_the_cpus_cache(dim):
    rng, size = np.random.default_rng(0), 200_000
    slots = np.int32([*rng.permutation(size - 2)[:5000] + 1, 0, size - 1, size, *OUTSIDE])
    values, expected = rng.random((len(slots), dim), np.float32), np.ones((size, dim), np.float32)
    scattered = jax.jit(kernels.Kernels("numba").scatter)(expected.copy(), slots, values)
    expected[slots[:5002]] = values[:5002]
    np.testing.assert_array_equal(scattered, expected)


@every_implementation
@pytest.mark.parametrize("dim", [1, 67])
def test_dequantized_rows(implementation, dim):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(-127, 128, (50, dim), np.int8), rng.random(50, np.float32)
    slots = np.int32([*range(50), 50, *OUTSIDE])
    rows = jax.jit(kernels.Kernels(implementation).gather_dequantized)(codes, scales, slots)
    np.testing.assert_array_equal(rows, np.pad(codes * scales[:, None], [(0, 4), (0, 0)]))


@pytest.mark.parametrize("implementation", COMPILED_IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("count", "values", "words"), [(1, 1, 2), (2000, 1, 2), (2000, 30, 1), (40_000, 300, 2)]
)
def test_leaders_are_the_last_preferred_occurrence(implementation, count, values, words):
    rng = np.random.default_rng(values)
    # Few words, so that keys half match.
    keys = rng.choice(rng.integers(0, 2**32, values, np.uint32), (count, words))
    live, preferred = rng.random((2, count)) < 0.8
    best = {}
    for i in sorted(np.flatnonzero(live), key=preferred.__getitem__):
        best[tuple(keys[i])] = i
    expected = [best[tuple(key)] if alive else -1 for key, alive in zip(keys, live, strict=True)]
    find = jax.jit(grouping.find_leaders, static_argnums=0)
    assert find(implementation, keys, live, preferred).tolist() == expected


@pytest.mark.parametrize("add", [xla.sum_to_leaders, xla.sorted_sums])
def test_sums(add):
    values = np.float32([[1, 2], [np.nan, 0], [10, 20], [100, 200], [5, 5]])
    sums = jax.jit(add)(values, np.int32([3, -1, 2, 3, -1]))
    assert sums.tolist() == [[0, 0], [0, 0], [10, 20], [101, 202], [0, 0]]


@pytest.mark.parametrize("implementation", COMPILED_IMPLEMENTATIONS)
def test_the_kernels_around_an_optimizer(implementation):
    run, leaders = kernels.Kernels(implementation), np.int32([3, -1, 2, 3, 3, -1])
    rows = np.float32([[1, 2], [np.nan, 0], [0, -0.0], [100, 200], [10, 20], [-np.inf, 5]])
    heads, live = np.int32([2, -1, 3]), np.array([True] * 5 + [False])
    shares = xla.Shares(np.int32([4, 1, 0, 0, 3, 1]), np.float32([2, 1, 3, 1, 0.5, 1]))
    keys = np.random.default_rng(0).integers(0, 2**32, (6, 2), np.uint32)
    initial = hashing.InitialValues.of(7, 0.5, "float32")

    @jax.jit
    def everything(rows):
        return (
            [run.sum_chains(rows, run.chain(leaders), heads, each) for each in (None, shares)],
            run.inspect_rows(rows, live),
            run.compact(leaders >= 0),
            run.keep_finite([rows, rows[:, 1]], [jnp.ones((6, 2)), jnp.zeros(6)]),
            run.initialize(rows, keys, leaders < 0, initial),
        )

    sums, flags, compact, kept, started = jax.tree.map(lambda x: x.tolist(), everything(rows))
    assert sums == [[[0, 0], [0, 0], [111, 222]], [[3, 6], [0, 0], [71, 142]]]
    assert flags == [[1, 0, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0]]
    assert compact == [[0, 2, 3, 4, -1, -1], 4]
    assert kept[0] == [[1, 2], [1, 1], [0, 0], [100, 200], [10, 20], [1, 1]]
    assert kept[1:] == [[2, 0, 0, 200, 20, 0], [1, 0, 1, 1, 1, 0]]
    new = initial(keys[:, :1], keys[:, 1:], np.arange(2, dtype=np.uint32))
    assert started == np.where((leaders < 0)[:, None], new, rows).tolist()


@pytest.mark.parametrize("bound", [1, 1000, 65536, 65537, 2**31 - 8])
def test_scale_to(bound):
    words = np.uint32([0, 2**32 - 1, *np.random.default_rng(0).integers(0, 2**32, 500)])
    expected = [word * bound >> 32 for word in words.tolist()]
    assert hashing.scale_to(jnp.asarray(words), bound).tolist() == expected


@pytest.mark.slow
def test_large_batches_from_several_threads_at_once():
    """They are divided among XLA's threads, which these callers compete for."""
    ids = np.random.default_rng(0).integers(2**63, size=50_001)
    rows = np.repeat(ids[:, None] % 127, 40, axis=1)

    def run(implementation):
        table = jml.Table.create(2**16, 40, max_probe=256, implementation=implementation)
        table, report = table.write(ids, rows)
        frozen = table.quantize()
        return jax.device_get([report, table.read(ids), *(frozen.read(ids) for _ in range(5))])

    expected = run("xla")
    np.testing.assert_array_equal(expected[1].rows, rows)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        chex.assert_trees_all_equal(expected, *pool.map(run, ["numba"] * 4))


@pytest.mark.optimized
@pytest.mark.parametrize("dim", [1, 33, 128])
def test_the_cpu_rounds_rows_as_the_quantiser_does(dim):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(4000, dim)) * 10.0 ** rng.integers(-37, 38, (4000, 1))
    ties = (rng.integers(-127, 127, (1000, dim)) + 0.5) * (steps := rng.random((1000, 1)))
    ties[:, :1] = 127 * steps
    rows = np.float32(np.vstack([rows, ties]))
    rows[:5, -1], rows[5] = [np.nan, np.inf, -np.inf, np.finfo("f4").max, 1e-42], 0
    ours = jax.jit(kernels.Kernels("numba").round_trip)(rows)
    np.testing.assert_array_equal(ours, jax.jit(quantization.round_trip)(rows))
