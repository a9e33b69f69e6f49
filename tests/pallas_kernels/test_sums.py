"""The kernels that add, and the search. Small integers keep every sum exact, in any order."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmemlayer.pallas_kernels import search, sum_runs, sum_to_leaders, tally

pytestmark = pytest.mark.slow


def integers(rng, shape, dtype="float32"):
    return rng.integers(-9, 10, shape).astype(jnp.dtype(dtype))


def missing(low, high, element):
    value = ((low + 2 * high + element) & 255).astype(jnp.float32) * 0.25001  # Rounds to quarters.
    return value.astype(jnp.bfloat16).astype(jnp.float32)


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 12), ("bfloat16", 6), ("int8", 3)])
def test_sum_runs(run, dtype, dim):
    rng, n = np.random.default_rng(0), 200
    rows, members = integers(rng, (50, dim), dtype), rng.integers(-5, 55, n, np.int32)
    starts = np.int32([0, 7, 7, 30, 190, -1, *rng.integers(0, n, 60)])
    ends = np.int32([7, 7, 30, 20, 300, 5, *starts[6:] + rng.integers(0, 12, 60)])
    extras = {"weights": integers(rng, n), "keys": rng.integers(0, 50, (n, 2), np.uint32)}
    values = np.float32(0.25) * (extras["keys"] @ [[1], [2]] + np.arange(dim))
    scales = np.ones(50, np.float32)
    if dtype == "int8":
        scales = extras["scales"] = integers(rng, 50)
    inside = (members >= 0) & (members < 50)
    values[inside] = (rows.astype(np.float32) * scales[:, None])[members[inside]]
    values *= extras["weights"][:, None]
    expected = [values[start:end].sum(axis=0) for start, end in zip(starts, ends, strict=True)]

    def call(*args, **options):
        return sum_runs(*args[:4], **args[4], missing=missing, **options)

    np.testing.assert_array_equal(run(call, rows, members, starts, ends, extras), expected)


def test_sum_to_leaders(run):
    rng, n = np.random.default_rng(0), 600
    leaders = rng.choice(np.int32([-1, 599, 3, 250, 17]), n, p=[0.25, 0.6, 0.1, 0.04, 0.01])
    values, expected = integers(rng, (n, 2)), np.zeros((n, 2), np.float32)
    values[leaders < 0] = np.nan
    np.add.at(expected, leaders[leaders >= 0], values[leaders >= 0])
    np.testing.assert_array_equal(run(sum_to_leaders, values, leaders), expected)


def conclude(counters, shared, sums):
    mean = sums[1] / sums[0].astype(jnp.float32)
    return [counters[1], counters[0] + shared[0]], [sums[0], mean]


def test_tally(run):
    arrays = [np.arange(1000, dtype=np.int32) - 600, np.full(1000, 201, np.float32)]
    options = {"conclude": conclude, "dtypes": ("int32", "float32")}
    got = run(tally, np.uint32([5, 2**31]), [np.uint32(7)], arrays, **options)
    chex.assert_trees_all_equal(got, [np.uint32([2**31, 12]), np.int32(-100_500), np.float32(-2)])


@pytest.mark.parametrize(
    ("dtype", "dim", "count", "masks", "span", "k", "x64"),
    [
        ("float32", 20, 5, 5, 2200, 2, False),
        ("int8", 32, 1, 1, 40, 50, True),
        ("bfloat16", 3, 2, 1, 1000, 7, False),
    ],
)
def test_search(run, dtype, dim, count, masks, span, k, x64):
    rng, start = np.random.default_rng(0), 16
    rows = rng.choice(integers(rng, (30, dim), dtype), span + 24)  # Scores tie.
    scales = integers(rng, len(rows) if dtype == "int8" else 0)
    queries, allowed = integers(rng, (count, dim)), rng.random((masks, span)) < 0.7
    if dtype == "float32":
        rows[rng.random(len(rows)) < 0.1, 0] = np.nan
    scores = queries @ rows.astype(np.float32).T * (scales if len(scales) else 1)
    scores = scores[:, start : start + span]
    scores = np.where(allowed & ~np.isnan(scores), scores, -np.inf)
    scores = np.pad(scores, [(0, 0), (0, k)], constant_values=-np.inf)
    places = np.argsort(-scores, axis=1, stable=True)[:, :k]
    best = np.take_along_axis(scores, places, axis=1)
    with jax.enable_x64(x64):
        got = run(search, rows, scales, allowed, np.int32(start), queries, k=k)
    chex.assert_trees_all_equal(got, (best, np.where(best > -np.inf, start + places, -1)))
