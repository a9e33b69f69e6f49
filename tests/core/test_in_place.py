"""The cost of a step follows the batch: no program copies a table, or holds one as a temporary."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmemlayer as jml
from support import h100
from support.tables import COMPILED_IMPLEMENTATIONS, assert_in_place

CAPACITY, DIM = 2**23, 8
IDS, ROWS = jml.int64(np.arange(64)), np.ones((64, DIM), np.float32)
every_implementation = pytest.mark.parametrize(
    "implementation",
    [
        *COMPILED_IMPLEMENTATIONS,
        *(
            pytest.param(name, marks=pytest.mark.h100_compile, id=f"{name}-h100")
            for name in ("xla", "pallas")
        ),
    ],
)


@pytest.fixture
def compile_step(request):
    """Compiles a jitted function for this machine, or for an H100 if the case is marked so."""
    if request.node.get_closest_marker("h100_compile"):
        h100.require_compiler()
        return h100.compile_for_h100
    return lambda step, *args: step.lower(*args).compile()


def read_then_write(table, ids, rows):
    seen = table.read(ids[::-1]).rows
    table, report = table.write(ids, rows, feature="a")
    return table, (seen * report.written[:, None]).sum()


def read_under_grad(table, ids, rows):
    grads = jax.grad(lambda rows: (table.read(ids[::-1]).rows * rows**2).sum())(rows)
    return table.write(ids, rows, feature="a")[0], grads


def read_under_remat(table, ids, rows):
    loss = jax.checkpoint(lambda rows: (table.read(ids[::-1]).rows * rows**2).sum())
    result = jax.value_and_grad(loss)(rows)
    return table.write(ids, rows, feature="a", after=result)[0], result


def inside_scan(table, ids, rows):
    return jax.lax.scan(lambda t, x: read_then_write(t, ids, rows * x), table, jnp.ones(3))


def read_then_delete(table, ids, rows):
    seen = table.read(ids)
    return table.delete(ids)[0], seen


def take_then_put(table, ids, rows):
    slots = table.locate(ids)
    return table.put(slots[::-1], table.take(slots)), slots


def abstract_table(implementation):
    policy = jml.TTL({"a": 1, "b": 2})
    options = {"num_features": 1, "eviction": policy, "implementation": implementation}
    return jax.eval_shape(lambda: jml.Table.create(CAPACITY, DIM, **options))


@pytest.mark.slow
@every_implementation
@pytest.mark.parametrize(
    "step",
    [
        read_then_write,
        read_under_grad,
        read_under_remat,
        inside_scan,
        read_then_delete,
        take_then_put,
    ],
)
def test_table_steps(compile_step, implementation, step):
    table = abstract_table(implementation)
    compiled = compile_step(jax.jit(step, donate_argnums=0), table, IDS, ROWS)
    assert_in_place(compiled, table.spec.shard_bytes, CAPACITY)


class Model(nnx.Module):
    def __init__(self, read="after", l2=None, capacity=CAPACITY, dim=DIM, **options):
        self.tower = nnx.Linear(DIM, dim, rngs=nnx.Rngs(0))
        self.memory = jml.MemoryLayer(capacity, dim, read=read, optimizer=l2, **options)
        self.embedding = jml.HashEmbedding(capacity, dim, optimizer=optax.adam(0.1), **options)


def loss(model, ids, x):
    return (model.memory(ids, model.tower(x)) * model.embedding(ids)).sum()


def training_step(model, loss_fn=loss, **options):
    graph, state = nnx.split(model)

    def step(state, ids, x):
        model = nnx.merge(graph, state)
        served = (model.memory.read(ids[::-1]).rows * model.embedding(ids[::-1])).sum(axis=1)
        value, grads = jml.value_and_grad(loss_fn, **options)(model, ids, x)
        return nnx.state(model), value, grads, served

    table_bytes = model.memory.spec.shard_bytes + model.embedding.spec.shard_bytes
    return jax.jit(step, donate_argnums=0), state, table_bytes


@pytest.mark.slow
@every_implementation
@pytest.mark.parametrize(
    ("layer_options", "step_options"),
    [
        ({}, {}),
        ({"read": "before"}, {"loss_fn": nnx.remat(loss)}),
        ({"l2": optax.adagrad(0.5)}, {"microbatches": 2}),
    ],
    ids=["plain", "remat", "l2-microbatches"],
)
def test_layer_steps(compile_step, implementation, layer_options, step_options):
    model = nnx.eval_shape(lambda: Model(implementation=implementation, **layer_options))
    step, state, table_bytes = training_step(model, **step_options)
    assert_in_place(compile_step(step, state, IDS, ROWS), table_bytes, CAPACITY)


def test_a_step_that_the_cpu_takes_in_chunks():
    capacity, batch = 2**26, 2**16
    model = nnx.eval_shape(lambda: Model(l2=optax.adagrad(0.5), capacity=capacity))
    step, state, table_bytes = training_step(model)
    compiled = step.lower(state, jml.int64(np.arange(batch)), ROWS.repeat(1024, axis=0)).compile()
    assert_in_place(compiled, table_bytes, capacity)


def test_a_copy_for_want_of_donation_is_reported():
    table, model = abstract_table("xla"), nnx.eval_shape(Model)
    step, state, _ = training_step(model)
    with pytest.warns(jml.TableCopyWarning, match="donate_argnums"):
        jax.jit(inside_scan).lower(table, IDS, ROWS)
    with pytest.warns(jml.TableCopyWarning):
        jax.jit(step).lower(state, IDS, ROWS)  # Only the outermost jit can donate.
    with warnings.catch_warnings(action="error"):
        jax.jit(inside_scan, donate_argnums=0).lower(table, IDS, ROWS)
        step.lower(state, IDS, ROWS)


def test_an_eager_copy_is_reported_unless_it_is_small():
    with pytest.warns(jml.TableCopyWarning, match="donate=True"):
        table, _ = jml.Table.create(2**19, DIM).write(IDS, ROWS)
    with warnings.catch_warnings(action="error"):
        table.write(IDS, ROWS, donate=True)
        jml.Table.create(1000, DIM).write(IDS, ROWS)
