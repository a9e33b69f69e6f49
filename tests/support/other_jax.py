"""Publishes or serves a model under whichever jax runs it: `publish RUN`, or `serve RUN...`."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.artifacts import artifact

ITEMS = np.arange(6) * 2**40 - 1
REQUEST = {"item": jml.int64(ITEMS), "history": jml.int64(ITEMS[None, :4])}


class Model(nnx.Module):
    """It has the operations that rankers commonly use, and a table on a mesh."""

    def __init__(self):
        rngs, mesh = nnx.Rngs(0), jax.sharding.Mesh(jax.devices(), ("devices",))
        self.memory = jml.MemoryLayer(64, 8, num_buckets=2, mesh=mesh)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.cell = nnx.Linear(8, 8, dtype=jnp.bfloat16, rngs=rngs)
        self.conv = nnx.Conv(8, 8, 2, rngs=rngs)
        self.norm = nnx.LayerNorm(8, rngs=rngs)


def score(model, inputs):
    item, history = (model.memory.read(inputs[name]).rows for name in ("item", "history"))
    seen = model.attention(item[None], model.conv(history))[0]
    state, _ = jax.lax.scan(lambda state, x: (jnp.tanh(state + x), None), item[0] * 0, history[0])
    hidden = jax.nn.gelu(model.norm(seen + item + state), approximate=False)
    hidden += jnp.sort(hidden).cumsum(-1) + jnp.arcsinh(hidden) + jnp.tan(hidden / 10)
    best = jnp.take_along_axis(hidden, hidden.argmax(-1, keepdims=True), -1)
    scores = jax.nn.log_softmax(jax.lax.top_k(hidden, 3)[0]) + jax.nn.softplus(best)
    return {"scores": scores, "coarse": model.cell(hidden).astype(jnp.float32)}


def publish(run):
    """Leaves a run whose rows are all in its log, and the outputs that it should give."""
    model = Model()
    streamer = serving.Streamer(run, model, score, REQUEST, per_request=["history"])
    rows = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
    jml.committing(lambda model: model.memory.write(jml.int64(ITEMS[:5]), rows))(model)
    assert streamer.flush(model, 60)
    streamer.abort()
    with jml.as_served():
        np.savez(run / "expected.npz", **nnx.jit(score)(model, REQUEST))


def serve(run):
    expected = np.load(run / "expected.npz")
    with serving.Predictor.follow(run, timeout=120, warm_up=False) as live:
        outputs, predictor = live.predict(REQUEST), live.predictor
    np.testing.assert_allclose(outputs["scores"], expected["scores"], atol=1e-3)
    np.testing.assert_allclose(outputs["coarse"], expected["coarse"], atol=0.2)
    portable = artifact.Artifact(predictor.path).function(artifact.PORTABLE)
    tables = {path: table.arrays for path, table in predictor.tables.items()}
    inputs = tuple(REQUEST[name].words[None] for name in sorted(REQUEST))
    _, scores = portable.call(predictor.parameters, tables, inputs)
    np.testing.assert_allclose(scores[0], expected["scores"], atol=1e-3)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for run in sys.argv[2:]:
        {"publish": publish, "serve": serve}[sys.argv[1]](Path(run))
