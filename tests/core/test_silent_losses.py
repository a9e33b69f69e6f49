"""Nothing that a layer holds is lost, changed or misreported without an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

import jmemlayer as jml
from support.tables import assert_same_arrays

IDS, OTHERS = jml.int64(np.arange(8) + 2**40), jml.int64(np.arange(100, 108))
ROWS = np.ones((8, 2), np.float32)
MILLISECONDS = np.int64(1_700_000_000_000)


class Model(nnx.Module):
    def __init__(self, capacity=64, **options):
        self.head = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.tags = jml.HashEmbedding(capacity, 2, init_scale=1.0, **options)
        self.memory = jml.MemoryLayer(2 * capacity, 2)


def loss(model, ids):
    return (model.head(model.tags(ids)) ** 2).sum()


def test_eval_freezes_an_embedding_and_train_thaws_it():
    model, step = Model(), nnx.jit(jml.value_and_grad(loss))
    step(model, IDS)
    before, both = model.tags.table, jml.concatenate([IDS, OTHERS])
    model.eval()
    value, grads = step(model, both)
    assert_same_arrays(model.tags.table, before)
    np.testing.assert_allclose(value, loss(model, both), rtol=1e-6)
    assert grads["head"]["kernel"][...].all()
    model.train()
    step(model, both)
    assert model.tags.table.size == 16


@pytest.mark.parametrize(
    ("wrt", "trains_head", "trains_tags"),
    [
        (nnx.Param, True, True),
        (nnx.All(nnx.Param, nnx.PathContains("head")), True, False),
        (nnx.All(nnx.Param, nnx.Not(nnx.PathContains("tags"))), True, False),
        (lambda path, _: path[0] == "head", True, False),
        (nnx.PathContains("tags"), False, True),
    ],
)
def test_wrt_selects_an_embedding_as_it_would_a_parameter(wrt, trains_head, trains_tags):
    model = Model()
    _, grads = nnx.jit(jml.value_and_grad(loss, wrt=wrt))(model, IDS)
    assert (list(grads), model.tags.table.size) == (["head"] * trains_head, 8 * trains_tags)


def pool_apart(model, events, pool):
    model.memory.write(pool, model.head(model.tags(pool)), background=True)
    return (model.memory(events, model.head(model.tags(events))) ** 2).sum()


def pool_in_one_call(model, events, pool):
    ids = jml.concatenate([events, pool])
    in_pool = jnp.arange(len(ids)) >= len(events)
    rows = model.memory(ids, model.head(model.tags(ids)), background=in_pool)
    return (rows**2 * ~in_pool[:, None]).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("with_pool", "eviction"),
    [(pool_apart, jml.LRU()), (pool_in_one_call, jml.TTL(1)), (pool_apart, None)],
)
def test_a_pool_leaves_an_embedding_as_the_events_alone_would(with_pool, eviction):
    pooled, alone = (Model(optimizer=optax.adam(0.1), eviction=eviction) for _ in range(2))
    steps = nnx.jit(jml.value_and_grad(with_pool)), nnx.jit(jml.value_and_grad(loss))
    for index in range(6):
        # The pool has IDs that were trained, that are being trained, and more than there are slots.
        events, strangers = IDS if index < 2 else OTHERS, np.arange(80) + 1000 * (index + 1)
        steps[0](pooled, events, jml.concatenate([IDS, OTHERS, jml.int64(strangers)]))
        steps[1](alone, events)
    got, expected = pooled.tags.table.items(), alone.tags.table.items()
    assert got.ids.tolist() == expected.ids.tolist() and len(got.ids) == 16
    assert got.last_written.tolist() == expected.last_written.tolist()
    np.testing.assert_allclose(got.rows, expected.rows, atol=1e-5)


@pytest.mark.slow
def test_a_pool_item_is_cached_from_its_initial_rows_by_either_kind_of_step():
    trained, committed, event = Model(), Model(), Model()
    nnx.jit(jml.value_and_grad(pool_apart))(trained, IDS, OTHERS)
    nnx.jit(jml.committing(pool_apart))(committed, IDS, OTHERS)
    nnx.jit(jml.value_and_grad(pool_apart))(event, OTHERS, IDS)
    expected = event.memory.read(OTHERS).rows
    assert np.unique(expected, axis=0).shape == (8, 2)
    for model in trained, committed:
        np.testing.assert_allclose(model.memory.read(OTHERS).rows, expected, atol=1e-6)


def write(model):
    model.memory.write(IDS, ROWS)


def returning_the_old_state(model):
    graph, state = nnx.split(model)

    def step(state):
        jml.committing(write)(nnx.merge(graph, state, copy=True))
        return state

    return jax.jit(step)(state)


def in_a_scan(model):
    def body(model, _):
        jml.committing(write)(model)
        return model, None

    jax.lax.scan(body, model, length=2)


@pytest.mark.parametrize(
    "drop",
    [
        jax.jit(jml.committing(write)),
        jax.jit(nnx.jit(jml.committing(write))),
        jax.jit(jml.committing(write), keep_unused=True),
        jax.jit(in_a_scan),
        jax.jit(lambda model: model.memory.delete(IDS)),
        jax.jit(lambda model: (model.memory.delete(IDS), None)[1]),
        jax.jit(lambda model: model.memory.load(model.memory.table.write(IDS, ROWS)[0])),
        returning_the_old_state,
    ],
    ids=["none", "nested", "keep_unused", "scan", "delete", "delete-none", "load", "old_state"],
)
def test_a_jit_that_drops_a_change_raises(drop):
    model = Model()
    for _ in range(2):
        with pytest.raises(jml.DroppedWriteError, match="does not return it"):
            drop(model)


def test_a_jit_that_returns_the_change_does_not_raise():
    model = Model()
    nnx.jit(jml.committing(write))(model)
    model = jax.jit(lambda model: (model.memory.delete(IDS[:3]), model)[1])(model)
    assert model.memory.table.size == 5


@pytest.mark.parametrize("jit", [nnx.jit, jax.jit, lambda f: nnx.jit(nnx.remat(f))])
def test_another_autodiff_raises_though_the_forward_pass_was_traced_before(jit):
    model, forward = Model(), jit(loss)
    forward(model, IDS)
    for differentiate in nnx.grad(forward), nnx.jit(nnx.grad(forward)):
        with pytest.raises(jml.DroppedWriteError, match="never be trained"):
            differentiate(model, IDS)


def test_a_partial_restore_into_another_capacity_raises_on_any_use(tmp_path):
    small, model = Model(), Model(capacity=256)
    jml.committing(write)(small)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.to_pure_dict(nnx.state(small)))
        target = nnx.to_pure_dict(nnx.state(model))
        arguments = ocp.args.PyTreeRestore(target, partial_restore=True)
        nnx.update(model, checkpointer.restore(tmp_path / "state", arguments))
    table = model.memory.table
    for use in (
        lambda: model.memory.read(IDS),
        lambda: model.memory.delete(IDS),
        lambda: nnx.jit(jml.committing(write))(model),
        lambda: nnx.jit(jml.value_and_grad(loss))(model, IDS),
        lambda: jml.metrics(model),
        lambda: table.size,
        table.items,
        table.quantize,
        lambda: jml.resize(table, 1024),
        lambda: jml.save(tmp_path / "table", table),
        lambda: small.memory.load(table),
    ):
        with pytest.raises(ValueError, match=r"another capacity.*jml\.resize"):
            use()


POLICIES = [jml.LRU(), None, jml.TTL(100), jml.TTL({"a": 10, "b": 1000})]


@pytest.mark.parametrize("theirs", POLICIES)
@pytest.mark.parametrize("ours", POLICIES)
def test_load_keeps_the_layers_policies_and_each_ids_age(ours, theirs):
    def filled(eviction):
        table = jml.Table.create(16, 2, eviction=eviction)
        table, _ = table.write(IDS[:4], ROWS[:4], now=5, feature="b")
        table, _ = table.write(IDS[4:], ROWS[4:], now=50, feature="b")
        return table.write(OTHERS[:4], ROWS[:4], now=60, feature="b", background=True)[0]

    layer = jml.MemoryLayer(64, 2, eviction=ours, admission=0.5)
    for table in filled(theirs), filled(theirs).quantize(), filled(theirs):
        layer.load(table)
        assert table.spec.frozen or (layer.spec.eviction, layer.spec.admission) == (ours, 0.5)
    for name in "stamps", "keys", "rows":
        np.testing.assert_array_equal(layer.table.arrays[name], filled(ours).arrays[name])
    assert layer.table.items().last_written.tolist() == filled(ours).items().last_written.tolist()


def decay(step):
    return 0.1 * step


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.chain(optax.add_decayed_weights(decay), optax.sgd(1.0)), 1 - 1 - decay(3)),
        (optax.conditionally_transform(optax.sgd(decay), lambda step: step >= 2), 1 - decay(3)),
    ],
    ids=["weight_decay", "conditional"],
)
def test_every_schedule_follows_the_tables_steps(optimizer, expected):
    layer = jml.HashEmbedding(64, 2, optimizer=optimizer)
    step = nnx.jit(jml.value_and_grad(lambda layer, ids: layer(ids).sum()))
    layer.load(layer.table.write(IDS, ROWS)[0])
    for ids in OTHERS, OTHERS, IDS:  # The fourth write is these rows' first step.
        step(layer, ids)
    np.testing.assert_allclose(layer.read(IDS).rows, expected, rtol=1e-6)


def test_a_layer_that_the_last_step_left_alone_reports_zeros():
    model = Model()
    nnx.jit(jml.value_and_grad(loss))(model, IDS)
    nnx.jit(jml.committing(write))(model)
    metrics = jml.metrics(model)
    assert metrics["memory"].inserts == 8
    assert metrics["tags"] == jml.Metrics(0, 0, 0, 0, 0, 0, occupancy=8 / 64, eviction_age=0)


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_milliseconds_that_jit_made_negative_are_refused(axis_type):
    devices = jax.devices("cpu")[:2]
    mesh = axis_type and jax.make_mesh((2,), ("x",), (axis_type,), devices=devices)
    table = jml.Table.create(16, 2, eviction=jml.TTL(10), mesh=mesh)
    step = jax.jit(lambda table, now: table.write(IDS, ROWS, now=now)[0])
    with jax.set_mesh(mesh):
        assert step(table, MILLISECONDS // 1000).clock == 1_700_000_000
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="milliseconds"):
            jax.block_until_ready(step(table, MILLISECONDS))


def test_only_a_time_that_may_have_been_truncated_is_checked_at_run_time():
    table = jml.Table.create(16, 2, implementation="xla")
    step = jax.jit(lambda table, now: table.write(IDS, ROWS, now=now)[0])
    times = np.int64(5), np.uint32(5), 5
    assert ["callback" in step.lower(table, now).as_text() for now in times] == [True, False, False]
    with pytest.raises(ValueError, match="milliseconds"):
        table.write(IDS, ROWS, now=jnp.asarray(MILLISECONDS))


def test_the_defaults_lose_no_id_at_the_documented_load():
    table, lost = jml.Table.create(2**22, 1), 0
    for ids in np.random.default_rng(0).integers(2**63, size=(48, 2**16)):
        table, report = table.write(ids, np.zeros((2**16, 1), np.float32), donate=True)
        lost += int(report.metrics.evictions + report.metrics.refusals)
    assert (lost, table.size) == (0, 3 * 2**20)


def test_a_model_checkpoint_at_a_probe_depth_of_128_loads_into_the_default(tmp_path):
    shallow, default = jml.MemoryLayer(4096, 2, max_probe=128), jml.MemoryLayer(4096, 2)
    ids = np.arange(5000)
    jml.committing(lambda layer: layer.write(ids, ids[:, None].repeat(2, 1) * 1.0))(shallow)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.to_pure_dict(nnx.state(shallow)))
        checkpointer.wait_until_finished()
        target = nnx.to_pure_dict(nnx.state(default))
        nnx.update(default, checkpointer.restore(tmp_path / "state", target))
    np.testing.assert_array_equal(default.read(ids).rows, shallow.read(ids).rows)
    jml.save(tmp_path / "table", shallow.table)
    assert jml.restore(tmp_path / "table").spec.geometry.max_probe == 128
