import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmemlayer as jml
from jmemlayer import deltas
from jmemlayer.deltas import capture as capture_module
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.table.spec import WRITES
from support.streaming import Model, digest, make_batch, step, train


class Mirror:
    """Quantised tables that only deltas change."""

    def __init__(self, model):
        self.tables = quantized(model)

    def apply(self, cut):
        for delta in cut:
            _, delta = deltas.decode(deltas.encode(deltas.Position(1, 1), delta))
            for path, rows in delta.tables.items():
                patcher = deltas.Patcher(self.tables[path].spec)
                self.tables[path] = patcher.apply(self.tables[path], patcher.prepare(rows))
        return digest([], self.tables)


def quantized(model):
    return {path: layer.table.quantize() for path, layer in table_layers(model).items()}


def write(layer, ids, value=1.0):
    rows = np.full((len(ids), layer.spec.dim), value, np.float32)
    jml.committing(lambda layer: layer.write(jml.int64(ids), rows))(layer)


@pytest.mark.slow
@pytest.mark.parametrize("returned", [False, True], ids=["callback", "returned"])
def test_deltas_add_up_to_the_tables_under_scan_and_donation(returned):
    model, rng = Model(), np.random.default_rng(0)
    mirror, capture = Mirror(model), deltas.Capture(model)
    graph, state = nnx.split(model)

    def body(state, batch):
        model = nnx.merge(graph, state)
        with deltas.collect() if returned else contextlib.nullcontext([]) as changes:
            step(model, batch)
        return nnx.state(model), changes

    @jax.jit(donate_argnums=0)
    def steps(state, batches):
        with deltas.collect() as outside:  # The scan is out of its reach.
            result = jax.lax.scan(body, state, batches)
        assert not outside
        return result

    for _ in range(3):
        for _ in range(5):
            state, changes = steps(state, make_batch(rng, 4))
            assert len(changes) == 3 * returned
            capture.add(changes)
        model = nnx.merge(graph, state)
        capture.observe(model)
        cut = capture.cut()
        assert [(d.channel, list(d.tables)) for d in cut] == [(0, ["memory"]), (1, ["users"])]
        assert mirror.apply(cut) == digest([], quantized(model))
    assert model.memory.metrics.evictions > 0
    assert (capture.cut(), capture.broken) == ([], None)


@pytest.mark.slow
@pytest.mark.parametrize("tables", [None, ["memory"]])
def test_a_step_that_names_its_model_may_be_compiled_before_the_capture_exists(tables):
    rng = np.random.default_rng(0)
    graph, state = nnx.split(Model())

    @jax.jit(donate_argnums=0)
    def change(state, batch, retired):
        model = nnx.merge(graph, state)
        with deltas.collect(model, tables) as changes:
            step(model, batch)
            model.memory.delete(retired)
        return nnx.state(model), changes

    state, changes = change(state, make_batch(rng), jml.int64([0]))
    assert {record.path for record in changes} == set(tables or table_layers(Model()))
    model = nnx.merge(graph, state)
    mirror, capture = Mirror(model), deltas.Capture(model, ["memory"])
    for _ in range(5):
        retired = nnx.merge(graph, state).memory.table.items().ids[:1]
        state, changes = change(state, make_batch(rng), jml.int64(retired))
        capture.add(changes)
    model = nnx.merge(graph, state)
    capture.audit(model)
    mirror.apply(capture.cut())
    assert digest([], {"": mirror.tables["memory"]}) == digest([], quantized(model.memory))
    assert capture.broken is None


def test_a_change_that_is_collected_does_not_reach_the_hook_too():
    model = Model()
    capture = deltas.Capture(model, ["memory"])
    with deltas.collect(model) as changes:
        write(model.memory, [1])
        write(jml.MemoryLayer(64, 4), [1])  # It is no part of the model.
    assert ([record.path for record in changes], capture.num_records) == (["memory"], 0)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table(axis_type):
    mesh = jax.make_mesh((3,), ("devices",), (axis_type,))
    layer = jml.MemoryLayer(64, 4, max_probe=8, num_buckets=4, mesh=mesh, dtype=jnp.bfloat16)
    mirror, capture, rng = Mirror(layer), deltas.Capture(layer), np.random.default_rng(0)

    @nnx.jit(donate_argnums=0)
    def change(layer, ids, rows):
        jml.committing(lambda layer: layer.write(ids, rows))(layer)
        with deltas.collect() as changes:
            layer.delete(ids[:3])
        return changes

    for _ in range(10):
        ids = jml.int64(rng.integers(0, 200, 12))
        capture.add(change(layer, ids, rng.normal(size=(12, 4)).astype(np.float32)))
    capture.observe(layer)
    assert mirror.apply(capture.cut()) == digest([], quantized(layer))
    assert layer.table.size > 40 and capture.broken is None


@pytest.mark.parametrize("jitted_callback", [False, True], ids=["returned", "callback"])
def test_capturing_copies_no_table(jitted_callback):
    layer = jml.MemoryLayer(2**17, 8)
    deltas.Capture(layer)
    graph, state = nnx.split(layer)

    def change(state, ids, rows):
        layer = nnx.merge(graph, state)
        with contextlib.nullcontext([]) if jitted_callback else deltas.collect() as changes:
            jml.committing(lambda layer: layer.write(ids, rows))(layer)
            layer.delete(ids[:1])
        return nnx.state(layer), changes

    arguments = state, jml.int64([1, 2]), np.ones((2, 8), np.float32)
    compiled = jax.jit(change, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**17


def test_any_order_of_arrival_gives_the_same_tables_even_as_the_counter_wraps():
    model, rng = Model(), np.random.default_rng(1)
    counters = model.memory.arrays[model.memory.spec.counters_name]
    counters.set_value(counters[...].at[WRITES].set(np.uint32(2**32 - 5)))
    mirror, capture = Mirror(model), deltas.Capture(model)
    with deltas.collect() as changes:
        train(model, rng, 12)
    for index in rng.permutation(len(changes)):
        capture.add([changes[index]])
        if index % 4 == 0:
            mirror.apply(capture.cut())
    assert mirror.apply(capture.cut()) == digest([], quantized(model))
    capture.observe(model)
    assert (capture.cut(), capture.broken) == ([], None)


def test_a_backlog_is_bounded_by_the_table_and_divided(monkeypatch):
    monkeypatch.setattr(capture_module, "_MAX_QUEUED_BYTES", 2000)
    monkeypatch.setattr(capture_module, "ROW_BYTES_PER_DELTA", 500)
    model, rng = Model(), np.random.default_rng(2)
    mirror, capture = Mirror(model), deltas.Capture(model)
    for _ in range(15):
        train(model, rng)
        capture.add([])
    assert 60 < capture.pending_rows <= 64 + 32
    cut = capture.cut()
    assert len(cut) > 4 and mirror.apply(cut) == digest([], quantized(model))


def test_only_dense_parameters_that_changed_are_sent_and_they_are_copies():
    layer, values = jml.MemoryLayer(64, 4), {"same": jnp.ones(2), "other": jnp.ones(2)}
    capture = deltas.Capture(layer, parameters=values, clock=lambda: 5.0)
    values["other"] += 1
    capture.observe(layer, values)
    values["other"].delete()
    (delta,) = capture.cut()
    assert {k: v.tolist() for k, v in delta.parameters.items()} == {"other": [2, 2]}
    assert (delta.channel, delta.changed_at) == (deltas.Channel.PARAMETERS, 5.0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("rewound", "went back"), ("retrained", "was replaced"), ("dropped", "not captured")],
)
def test_a_break_in_the_history_is_noticed(fault, cause):
    layer = jml.MemoryLayer(64, 4)
    capture, earlier = deltas.Capture(layer), layer.table
    with deltas.collect() if fault == "dropped" else contextlib.nullcontext():
        write(layer, [1])
    write(layer, [2])
    if fault != "dropped":
        layer.load(earlier)
    for item in range(3 * (fault == "retrained")):
        write(layer, [item])
    capture.observe(layer)
    capture.coalesce()
    assert cause in capture.broken
    capture.reset(layer)
    assert (capture.cut(), capture.broken) == ([], None)


def test_misuse_is_named():
    layer = jml.MemoryLayer(64, 4)
    capture = deltas.Capture(layer)
    with pytest.raises(RuntimeError, match="already streamed"):
        deltas.Capture(layer)
    with pytest.raises(ValueError, match="no tables"), deltas.collect(layer, ["items"]):
        pass
    layer.load(jml.Table.create(128, 4))
    with pytest.raises(ValueError, match="changed its capacity"):
        capture.observe(layer)
    capture.close()
    assert layer.on_change is None
