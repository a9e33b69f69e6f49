"""`Table.search` on every implementation, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jmemlayer as jml
from jmemlayer.table import searching
from support.tables import COMPILED_IMPLEMENTATIONS, EDGE_IDS, IMPLEMENTATIONS

DTYPES = ["float32", "bfloat16", "int8"]
COMPILED = [pytest.param(x) if isinstance(x, str) else x for x in COMPILED_IMPLEMENTATIONS]
REGION, ARRIVAL = 0, 1
TIMES = np.array([-(2**63), -(2**32), -1, 0, 2**31, 2**32 - 1, 2**32, 2**40 + 1, 2**63 - 1])


def holding(ids, rows, features, slots, dtype="float32", **options):
    """A table with these entries at these slots. It needs no write, which is slow to compile."""
    capacity = options.pop("capacity")
    table = jml.Table.create(
        capacity, rows.shape[1], num_features=2, dtype=dtype.replace("int8", "float32"), **options
    )
    keys = jml.int64(ids).words
    entries = {
        "tags": table.spec.geometry.address(keys)[1],
        "keys": keys,
        "rows": rows,
        "features": jml.int64(features).words,
    }
    arrays = dict(table.arrays)
    for name, values in entries.items():
        column = np.array(arrays[name])
        column[slots] = values
        arrays[name] = jax.device_put(column, arrays[name].sharding)
    table = jml.Table(arrays, table.spec)
    return table.quantize() if dtype == "int8" else table


@functools.cache
def written(capacity):
    """The IDs and slots that remain after a write and a deletion, and the deleted slots."""
    ids = np.array([*EDGE_IDS, *range(7, 7 + capacity * 3 // 4 * 2**31, 2**31)])
    table = jml.Table.create(capacity, 1, max_probe=32).write(ids, np.ones((len(ids), 1)))[0]
    table, deleted = table.delete(ids[10::7])
    items = table.items()
    return items.ids, items.slots, np.asarray(deleted)


def make_table(dtype="float32", capacity=1500, dim=5, rows=None, **options):
    """By default its rows are small integers, so that scores are exact, and many are equal."""
    ids, slots, deleted = written(capacity)
    rng = np.random.default_rng(0)
    rows = rng.integers(-2, 3, (len(ids), dim)) if rows is None else rows(rng, (len(ids), dim))
    features = np.stack([rng.integers(0, 4, len(ids)), rng.choice(TIMES, len(ids))], axis=1)
    table = holding(ids, rows, features, slots, dtype, capacity=capacity, max_probe=32, **options)
    tags = np.array(table.arrays["tags"])
    tags[deleted[deleted >= 0]] = 1
    tags = jax.device_put(tags, table.arrays["tags"].sharding)
    return jml.Table(table.arrays | {"tags": tags}, table.spec)


def make_queries(*shape):
    return np.random.default_rng(1).integers(-3, 4, shape).astype(np.float32)


def all_scores(table, queries):
    """float64 [queries, items], and the sum of the sizes of each score's terms."""
    slots = table.items().slots
    rows = np.asarray(table.arrays["rows"])[slots].astype(np.float64)
    scales = np.asarray(table.arrays["scales"])[slots] if "scales" in table.arrays else 1
    return queries @ rows.T * scales, np.abs(queries) @ np.abs(rows.T) * scales


def expected(table, queries, k, allowed=True):
    items, scores = table.items(), all_scores(table, queries)[0].astype(np.float32)
    scores = np.where(allowed & ~np.isnan(scores), scores, -np.inf)
    scores = np.pad(scores, ((0, 0), (0, k)), constant_values=-np.inf)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    scores = np.take_along_axis(scores, order, axis=1)
    found = scores > -np.inf
    ids, slots = (column.take(order, mode="clip") for column in (items.ids, items.slots))
    return jml.Matches(np.where(found, ids, 0), scores, found, np.where(found, slots, -1))


def assert_matches(actual, wanted):
    for name, value in actual._asdict().items():
        np.testing.assert_array_equal(np.asarray(value), np.asarray(getattr(wanted, name)), name)


def limited(table, queries, k=20):
    """A search with every kind of limit under `jit`, and what it should return."""
    items, rng, count = table.items(), np.random.default_rng(2), len(queries)
    regions, since = rng.integers(0, 4, count), rng.choice(TIMES, count)
    allowed = items.features[:, REGION] == regions[:, None]
    allowed &= (since[:, None] <= items.features[:, ARRIVAL]) & (
        items.features[:, ARRIVAL] <= 2**32
    )
    exclude = expected(table, queries, 8, allowed).ids
    exclude[:, 1], exclude[:, 2] = exclude[:, 0], 12345  # A repeated ID, and an absent one.
    mask = rng.random(exclude.shape) < 0.7
    allowed &= ~((items.ids[:, None] == exclude[:, None]) & mask[:, None]).any(axis=-1)

    def search(table, queries, exclude, mask, where):
        return table.search(queries, k, exclude=exclude, exclude_mask=mask, where=where)

    where = {REGION: jml.int64(regions), ARRIVAL: jml.Between(jml.int64(since), jml.int64(2**32))}
    arguments = table, queries, jml.int64(exclude), mask, where
    return jax.jit(search), arguments, expected(table, queries, k, allowed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        *(pytest.param(*each.values, d, marks=each.marks) for each in COMPILED for d in DTYPES),
        ("pallas_interpret", "float32"),
    ],
)
def test_ties_go_to_the_lower_slot(implementation, dtype):
    table, queries = make_table(dtype, implementation=implementation), make_queries(9, 5)
    queries[0], queries[1, 2] = 0, np.nan  # Every row ties, as 0.0 or -0.0; and none has a score.
    assert_matches(table.search(queries, 30), expected(table, queries, 30))


@pytest.mark.parametrize("implementation", COMPILED_IMPLEMENTATIONS)
def test_empty_and_deleted_slots_are_never_returned(implementation):
    table = make_table(
        implementation=implementation, rows=lambda rng, shape: rng.integers(1, 9, shape)
    )
    queries = -np.ones((1, 5))  # An empty slot's zeros would beat every row.
    best = table.search(queries, 2000)
    assert best.found.sum() == len(table.items().ids) < table.capacity < 2000
    assert_matches(best, expected(table, queries, 2000))
    assert not jml.Table.empty(table.spec).search(queries, 2000).found.any()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_exclusions_and_filters_for_each_query(implementation):
    table = make_table("int8", implementation=implementation)
    search, arguments, wanted = limited(table, make_queries(40, 5))
    assert wanted.found.any() and not wanted.found.all()
    assert_matches(search(*arguments), wanted)


def test_limits_that_queries_of_any_shape_share():
    table, queries = make_table(), make_queries(6, 5)
    items, exclude = table.items(), expected(table, queries, 5).ids.ravel()
    allowed = ~np.isin(items.ids, exclude) & (items.features >= [1, -(2**63)]).all(axis=1)
    wanted = expected(table, queries, 9, allowed & (items.features[:, ARRIVAL] < 2**32))
    where = {REGION: jml.Between(low=1), ARRIVAL: jml.Between(high=2**32 - 1)}
    best = table.search(queries.reshape(2, 3, 5), 9, exclude=exclude, where=where)
    assert_matches(best, jax.tree.map(lambda array: array.reshape(2, 3, 9), wanted))
    alone = table.search(queries[0], 9, exclude=[])
    assert_matches(alone, jax.tree.map(lambda array: array[0], expected(table, queries, 9)))
    by_slot = searching.Request(
        queries, excluded_slots=np.append(table.locate(exclude), np.int32(-1))
    )
    wanted = expected(table, queries, 9, ~np.isin(items.ids, exclude))
    assert_matches(searching.search(table.spec, table.arrays, by_slot, 9), wanted)
    assert table.search(queries[:0], 9).ids.shape == (0, 9)


@pytest.mark.parametrize("implementation", COMPILED_IMPLEMENTATIONS)
def test_a_table_of_several_spans(implementation, monkeypatch):
    monkeypatch.setattr(searching, "_MASK_BYTES", 0)
    monkeypatch.setattr(searching, "_SHORTEST_SPAN", 320)
    table = make_table(dim=3000, implementation=implementation)  # A span has several chunks too.
    assert table.capacity % searching._span(table.capacity, 3)
    search, arguments, wanted = limited(table, make_queries(3, 3000), k=300)
    assert_matches(search(*arguments), wanted)


def wide_ranging(rng, shape):
    """Rows of very different sizes, with a large part in common, which only float32 tells apart."""
    rows = rng.normal(size=shape[1]) + rng.normal(size=shape) * 1e-3
    return rows * rng.choice([1e-20, 1e-3, 1, 1, 1, -1e9], (shape[0], 1))


@pytest.mark.parametrize("implementation", COMPILED_IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "dim"), [(1, 64), (37, 83)])
def test_scores_have_the_precision_of_float32(implementation, dtype, count, dim):
    table = make_table(dtype, 20_000, dim, wide_ranging, implementation=implementation)
    queries = np.random.default_rng(3).normal(size=(count, dim)).astype(np.float32)
    scores, sizes = all_scores(table, queries)
    best = jax.device_get(table.search(queries, 50))
    places = np.searchsorted(table.items().slots, best.slots)
    error = 8 * 2.0**-24 * sizes
    exact, allowance = (np.take_along_axis(array, places, axis=1) for array in (scores, error))
    assert (np.abs(best.scores - exact) <= allowance).all()
    assert (np.diff(best.scores) <= 0).all() and (np.diff(np.sort(best.slots)) > 0).all()
    np.put_along_axis(scores, places, -np.inf, axis=1)
    assert (scores - error <= best.scores[:, -1:]).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_the_bounds_of_the_cpu_kernel_lose_no_row(dtype, size):
    """The top 50, among many queries or few, is the head of the list in which all are scored."""
    table = make_table(dtype, 20_000, 83, lambda *args: wide_ranging(*args) * size)
    queries = np.random.default_rng(5).normal(size=(37, 83)).astype(np.float32)
    queries[:3] *= np.float32([[0], [1e-25], [1]])
    everything = table.search(queries[:3], table.capacity)
    for count in 3, 37:
        best = table.search(queries[:count], 50)
        assert_matches(
            jax.tree.map(lambda a: a[:3], best), jax.tree.map(lambda a: a[:, :50], everything)
        )


@pytest.mark.parametrize("count", [1, 9])
def test_the_smallest_table(count):
    ids = np.arange(8)
    table = holding(ids, ids[:, None] - 3, np.stack([ids, ids], 1), ids, capacity=8)
    queries = make_queries(count, 1)
    assert_matches(table.search(queries, 9), expected(table, queries, 9))


@pytest.mark.parametrize("implementation", ["numba", "xla"])
@pytest.mark.parametrize(
    ("shape", "kind", "axes"),
    [((3,), AxisType.Auto, None), ((2, 2), AxisType.Explicit, ("model", "data"))],
)
def test_every_mesh_gives_the_same_bits(implementation, shape, kind, axes):
    names, devices = ("data", "model")[: len(shape)], jax.devices("cpu")[: np.prod(shape)]
    mesh = jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices)

    def few_distinct(rng, shape):
        return rng.choice(rng.normal(size=(10, shape[1])), shape[0])

    options = {"dim": 19, "rows": few_distinct, "implementation": implementation}
    queries = np.random.default_rng(4).normal(size=(4, 19)).astype(np.float32)
    search, arguments, wanted = limited(make_table(**options), queries)
    sharded = search(make_table(mesh=mesh, axes=axes, **options), *arguments[1:])
    assert_matches(sharded, search(*arguments))
    np.testing.assert_array_equal(sharded.slots, wanted.slots)


def test_an_export_takes_any_number_of_queries():
    search, arguments, wanted = limited(make_table("int8"), make_queries(7, 5))
    (count,) = jax.export.symbolic_shape("count")
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct([count if n == 7 else n for n in a.shape], a.dtype),
        arguments,
    )
    assert_matches(jax.export.export(search)(*shapes).call(*arguments), wanted)


def test_under_vmap_and_grad_and_in_a_shard_map():
    table, queries = make_table(), make_queries(4, 5)
    mesh, split = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",)), jax.P("data")

    def search(table, queries):
        def loss(query):
            best = table.search(query, 3)
            return table.read(best.ids).rows[0] @ query, best

        return jax.vmap(jax.grad(loss, has_aux=True))(queries)

    mapped = jax.shard_map(search, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)
    grads, best = jax.jit(mapped)(jax.device_get(table), queries)
    assert_matches(best, expected(table, queries, 3))
    np.testing.assert_array_equal(grads, table.read(np.asarray(best.ids)[:, 0]).rows)


@pytest.mark.parametrize("implementation", COMPILED_IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_temporary_grows_with_the_table(implementation, dtype):
    def create():
        table = jml.Table.create(
            2**27,
            16,
            num_features=2,
            dtype=dtype.replace("int8", "float32"),
            implementation=implementation,
        )
        return table.quantize() if dtype == "int8" else table

    search, (_, *arguments), _ = limited(make_table(dim=16), make_queries(8, 16))
    compiled = search.lower(jax.eval_shape(create), *arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**25


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": np.ones((2, 4))}, ValueError, r"shape \[..., 5\]"),
        ({"queries": np.ones((2, 5), complex)}, TypeError, "real numbers"),
        ({"k": 0}, ValueError, "k must be from 1"),
        ({"k": 1.5}, TypeError, "k must be an integer"),
        ({"exclude": np.ones((3, 2), np.int64)}, ValueError, "exclude must have shape"),
        ({"exclude": jnp.ones(2, jnp.int32)}, TypeError, "truncated"),
        ({"exclude": [1], "exclude_mask": [True] * 2}, ValueError, "exclude_mask must have"),
        ({"exclude_mask": [True]}, ValueError, "needs exclude="),
        ({"where": [1]}, TypeError, "where must be like"),
        ({"where": {2: 1}}, ValueError, "from 0 to 1"),
        ({"where": {0: 1.5}}, TypeError, "must be integers"),
        ({"where": {0: (1, 2)}}, TypeError, "jml.Between"),
        ({"where": {0: [1, 2, 3]}}, ValueError, "one for each query"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        jml.Table.create(8, 5, num_features=2).search(
            **{"queries": np.ones((2, 5)), "k": 1} | change
        )
