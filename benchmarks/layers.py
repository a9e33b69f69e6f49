"""What the layers cost inside a model: compiling many of them, small steps, and padded lists.

    python benchmarks/layers.py [compile] [steps]

The peer is `nnx.Embed` with the same optimizer, whose gradient is as large as its table.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jmemlayer as jml

TABLES, BATCH, DIM, STEPS = 32, 256, 32, 32
RNG = np.random.default_rng(0)


def seconds_to_compile(embedding, ids):
    """For tables that all differ in size, since equal ones would share most of the work."""
    layers = nnx.List([embedding(10_000 + 4000 * index, index) for index in range(TABLES)])
    model = nnx.Dict(layers=layers, head=nnx.Linear(DIM * TABLES, 1, rngs=nnx.Rngs(0)))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adagrad(0.1), wrt=nnx.Param)))

    def loss(model, ids):
        rows = [layer(each) for layer, each in zip(model["layers"], ids, strict=True)]
        return jnp.square(model["head"](jnp.hstack(rows)) - 1).mean()

    def step(state, ids):
        model, optimizer = nnx.merge(graph, state)
        value, grads = jml.value_and_grad(loss)(model, ids)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), value

    start = time.perf_counter()
    traced = jax.jit(step, donate_argnums=0).trace(state, [ids] * TABLES)
    middle = time.perf_counter()
    lowered = traced.lower()
    last = time.perf_counter()
    lowered.compile()
    parts = np.diff([start, middle, last, time.perf_counter()])
    return "{:.1f} s: tracing {:.1f}, lowering {:.1f}, compiling {:.1f}".format(sum(parts), *parts)


def compiling():
    ids = np.arange(BATCH)
    ours = seconds_to_compile(lambda n, seed: jml.HashEmbedding(n, DIM, seed=seed), jml.int64(ids))
    print(f"{TABLES} HashEmbeddings: {ours}")
    theirs = seconds_to_compile(lambda n, seed: nnx.Embed(n, DIM, rngs=nnx.Rngs(seed)), ids)
    print(f"{TABLES} nnx.Embeds: {theirs}")


def microseconds_a_step(layer, loss, shape, live):
    """Inside a `scan`, as `train` runs its steps. A share `live` of the IDs is not padding."""
    graph, state = nnx.split(layer)

    def step(state, batch):
        layer = nnx.merge(graph, state)
        value, _ = jml.value_and_grad(loss)(layer, *batch)
        return nnx.state(layer), value

    run = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches), donate_argnums=0)
    times = []
    for _ in range(9):
        mask = RNG.random((STEPS, *shape)) < live
        ids = RNG.integers(50_000, size=mask.shape) * mask
        rows = RNG.random((STEPS, BATCH, DIM), np.float32)
        batches = jax.block_until_ready(jax.device_put((jml.int64(ids), mask, rows)))
        start = time.perf_counter()
        state, _ = jax.block_until_ready(run(state, batches))
        times.append(time.perf_counter() - start)
    return 1e6 * np.median(times) / STEPS


def steps():
    def cached(layer, ids, mask, rows):
        return layer(ids, rows, mask=mask).sum()

    def embedded(layer, ids, mask, rows):
        return (layer(ids, mask, pooling="sum" if ids.ndim > 1 else None) * rows).sum()

    for name, loss, shape, shares in [
        ("MemoryLayer", cached, (BATCH,), (1, 0.01)),
        ("HashEmbedding", embedded, (BATCH,), (1, 0.01)),
        ("HashEmbedding", embedded, (BATCH, 128), (1, 0.02)),
    ]:
        for live in shares:
            taken = microseconds_a_step(getattr(jml, name)(100_000, DIM), loss, shape, live)
            print(f"{name}, IDs {list(shape)}, {live:.0%} not padding: {taken:,.0f} µs a step")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["compile", "steps"]:
        {"compile": compiling, "steps": steps}[part]()
