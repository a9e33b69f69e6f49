"""What each operation compiles to on a GPU: its launches, host round trips and temporaries."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax import ShapeDtypeStruct

import jmemlayer as jml
from jmemlayer import deltas
from support import h100

pytestmark = pytest.mark.h100_compile

CAPACITY, BATCH, DIM, MIB = 2**25, 2**20, 128, 2**20


@pytest.fixture(autouse=True)
def compiler():
    h100.require_compiler()


def table(capacity=CAPACITY, **options):
    return jax.eval_shape(lambda: jml.Table.create(capacity, DIM, **options))


def ids(*shape):
    return jml.Int64(ShapeDtypeStruct((*shape, 2), np.uint32))


def rows(count):
    return ShapeDtypeStruct((count, DIM), np.float32)


def kernels_of(operations):
    return re.findall(r"/(\w+)_kernel/", "".join(operations))


def check(report, launches, temporary_bytes):
    assert report.launches > 0  # "auto" chose the Pallas kernels.
    assert len(report.operations) <= launches
    assert not report.round_trips
    assert report.memory.temp_size_in_bytes <= temporary_bytes


def embedding():
    return nnx.split(nnx.eval_shape(lambda: jml.HashEmbedding(2**24, DIM, implementation="pallas")))


@pytest.mark.parametrize(
    ("method", "dtype", "launches"),
    [("locate", "float32", 1), ("read", "float32", 2), ("read", "int8", 2)],
)
def test_lookups(method, dtype, launches):
    report = h100.compile_for_h100(
        jax.jit(getattr(jml.Table, method)), table(dtype=dtype), ids(BATCH)
    )
    check(report, launches, 5 * MIB)


@pytest.mark.parametrize("batch", [4096, BATCH])
def test_a_write(batch):
    write = jax.jit(jml.Table.write, donate_argnums=0)
    report = h100.compile_for_h100(write, table(), ids(batch), rows(batch))
    check(report, 10, 80 * batch)  # A row has 512 bytes.
    assert not re.search(r" sort\(|RadixSort", report.hlo)
    # The second reads only the rows that the first has not stored, which are those of new IDs.
    reading_rows = [line for line in report.operations if re.search(r"%rows\b", line)]
    assert len(reading_rows) == 2 and kernels_of(reading_rows) == ["refresh", "scatter"]


def test_a_write_with_every_option_under_x64_and_strict_promotion():
    def write(table, ids, rows):
        return table.write(ids, rows, feature="a", now=3, background=True)

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        policy = jml.TTL({"a": 1, "b": 2})
        target = table(2**16, eviction=policy, admission=0.9, dtype="bfloat16")
        report = h100.compile_for_h100(jax.jit(write, donate_argnums=0), target, ids(64), rows(64))
    check(report, 25, MIB)


def test_a_search():
    search = jax.jit(lambda table, queries: table.search(queries, 100))
    report = h100.compile_for_h100(search, table(2**22), rows(1))
    check(report, 20, 5 * MIB)
    assert (
        kernels_of(report.operations).count("search") == 2
    )  # All rows, and then the best 100 tiles.


def test_a_pooled_lookup_holds_no_row_for_each_member():
    graph, state = embedding()
    pool = jax.jit(lambda state, ids: nnx.merge(graph, state)(ids, pooling="mean"))
    check(h100.compile_for_h100(pool, state, ids(BATCH // 32, 32)), 6, 24 * BATCH)


def test_an_embedding_step_probes_once():
    graph, state = embedding()

    def step(state, ids):
        layer = nnx.merge(graph, state)
        loss, _ = jml.value_and_grad(lambda layer: (layer(ids, pooling="sum") ** 2).sum())(layer)
        return nnx.state(layer), loss

    report = h100.compile_for_h100(jax.jit(step, donate_argnums=0), state, ids(2**11, 32))
    # The gradients, their sums, and the rows before and after.
    check(report, 50, 4 * 4 * DIM * 2**16)
    reading_tags = [line for line in report.operations if re.search(r"\([^)]*%\w*tags", line)]
    assert kernels_of(reading_tags) == ["locate", "settle"]
    # One sum pools. Two add up the gradients: the long runs in blocks, and then all.
    assert kernels_of(report.operations).count("sum_runs") == 3


def test_a_step_that_returns_its_changes_never_waits_for_the_host():
    layer = jml.MemoryLayer(64, DIM)
    capture = deltas.Capture(layer)  # It hooks the layer, as a Streamer does.
    graph, state = nnx.split(layer)

    def step(state, ids, rows):
        layer = nnx.merge(graph, state)
        with deltas.collect(layer) as changes:
            jml.committing(jml.MemoryLayer.write)(layer, ids, rows)
        return nnx.state(layer), changes

    report = h100.compile_for_h100(jax.jit(step, donate_argnums=0), state, ids(16), rows(16))
    capture.close()
    check(report, 20, MIB)


def test_plain_xla_waits_for_the_host_in_its_loops():
    locate = jax.jit(jml.Table.locate)
    assert h100.compile_for_h100(locate, table(implementation="xla"), ids(16)).round_trips
