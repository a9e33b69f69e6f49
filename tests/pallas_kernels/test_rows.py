from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jmemlayer.pallas_kernels import gather, gather_dequantized, scatter

COLUMNS = pytest.mark.parametrize(
    ("dtype", "row_shape", "n"),
    [
        ("bool", (), 1),
        ("uint16", (), 530),
        ("uint32", (2,), 530),
        ("uint32", (3, 2), 530),
        ("int8", (17,), 530),
        ("bfloat16", (3,), 33),
        ("float32", (17,), 101),
        ("float32", (64,), 530),
        ("bfloat16", (4104,), 9),  # A row that is wider than a block.
        ("float64", (3,), 33),
    ],
    ids=str,
)


def random_bits(rng, shape, dtype):
    """Any bit pattern, so NaNs with payloads and subnormals are among the floats."""
    dtype = jnp.dtype(dtype)
    raw = rng.integers(0, 2 if dtype == np.bool_ else 256, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype)[..., 0]


def distinct_slots(rng, capacity, n):
    """Slots with both ends of the column and padding of every kind, and which are not padding."""
    edges = [capacity - 1, 0, -1, capacity, -(2**31), 2**31 - 1, -capacity]
    slots = rng.permutation(np.int32([*edges, *(1 + rng.permutation(capacity - 2))][:n]))
    return slots, (slots >= 0) & (slots < capacity)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got.view(np.uint8), expected.view(np.uint8))


@pytest.mark.slow
@COLUMNS
def test_gather(run, dtype, row_shape, n):
    rng = np.random.default_rng(0)
    column = random_bits(rng, (n + 10, *row_shape), dtype)
    slots, live = distinct_slots(rng, len(column), n)
    slots[-1], live[-1] = slots[0], live[0]
    expected = np.zeros_like(column[:n])
    expected[live] = column[slots[live]]
    with jax.enable_x64(column.itemsize == 8):
        assert_same_bits(run(gather, column, slots), expected)


@pytest.mark.slow
@COLUMNS
def test_scatter(run, dtype, row_shape, n):
    rng = np.random.default_rng(0)
    column = random_bits(rng, (n + 10, *row_shape), dtype)
    values = random_bits(rng, (n, *row_shape), dtype)
    slots, live = distinct_slots(rng, len(column), n)
    expected = column.copy()
    expected[slots[live]] = values[live]
    with jax.enable_x64(column.itemsize == 8):
        assert_same_bits(run(scatter, column, slots, values), expected)


@pytest.mark.parametrize(("dim", "x64"), [(1, False), (6, True), (17, False), (64, False)])
def test_gather_dequantized(run, dim, x64):
    rng = np.random.default_rng(0)
    codes = random_bits(rng, (600, dim), "int8")
    scales = rng.normal(size=600).astype(np.float32)
    scales[::9] = 0
    slots, live = distinct_slots(rng, 600, 530)
    expected = np.zeros((530, dim), np.float32)
    expected[live] = codes[slots[live]].astype(np.float32) * scales[slots[live], None]
    with jax.enable_x64(x64):
        assert_same_bits(run(gather_dequantized, codes, scales, slots), expected)


@pytest.mark.parametrize("interpret", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_reads_and_writes_in_loops_under_shard_map(request, interpret):
    device = jax.devices()[0] if interpret else request.getfixturevalue("gpu")

    def add_one(column, slots):
        rows = gather(column, slots, interpret=interpret)
        return scatter(column, slots, rows + 1, interpret=interpret)

    @partial(jax.jit, donate_argnums=0)
    @partial(
        jax.shard_map,
        mesh=jax.sharding.Mesh([device], ("rows",)),
        in_specs=(jax.P("rows"), jax.P()),
        out_specs=jax.P("rows"),
        check_vma=False,
    )
    def step(column, batches):
        column, _ = lax.scan(lambda column, slots: (add_one(column, slots), None), column, batches)
        return lax.while_loop(lambda c: c[0, 0] < 5, lambda c: add_one(c, batches[0]), column)

    column = step(jnp.zeros((4, 3), jnp.float32), np.int32([[0, 1], [1, 3], [-1, 3]]))
    np.testing.assert_array_equal(column, [[5] * 3, [6] * 3, [0] * 3, [2] * 3])


@pytest.mark.gpu
def test_rows_past_32_gib_on_hardware(gpu):
    rows = 2**25 + 8
    if gpu.memory_stats()["bytes_limit"] < (rows + 2**21) * 1024:
        pytest.skip("needs 34 GiB of GPU memory")
    slots, values = np.int32([rows - 1, 2**22 + 1]), np.arange(512, dtype="f").reshape(2, 256)
    column = jax.jit(lambda: jnp.zeros((rows, 256), jnp.float32))()
    column = jax.jit(scatter, donate_argnums=0)(column, slots, values)
    np.testing.assert_array_equal(column[rows - 1], values[0])
    np.testing.assert_array_equal(gather(column, slots), values)


@pytest.mark.parametrize(
    ("function", "types", "message"),
    [
        (gather, [((8, 4), "f"), ((2,), "int16")], r"slots must be int32\[2\]"),
        (gather, [((8, 0), "f"), ((2,), "int32")], "non-empty rows"),
        (gather, [((8,), "int4"), ((2,), "int32")], "whole bytes"),
        (gather, [((8, 2**23 + 1), "int8"), ((2,), "int32")], "a row may take"),
        (gather, [((2**27, 4), "f"), ((2,), "int32")], "under 2 GiB"),
        (scatter, [((8, 4), "f"), ((2,), "int32"), ((2, 4), "bfloat16")], "values must be float32"),
        (scatter, [((8, 4), "f"), ((2,), "int32"), ((1, 4), "f")], r"must be float32\[2, 4\]"),
        (gather_dequantized, [((8, 4), "int8"), ((7,), "f"), ((2,), "int32")], "scales must be"),
    ],
)
def test_bad_arguments_are_refused(function, types, message):
    args = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in types]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(partial(function, interpret=True), *args)
