"""Writes a sample of each stored format.

    PYTHONPATH=tests python tests/formats/write_samples.py NEW

Run it into a new folder when a format's version rises, and keep the sample of that format. Never
write over an old sample.
"""

import shutil
import sys
import tempfile
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jmemlayer as jml
from jmemlayer import deltas, serving
from jmemlayer.trainers.train import train
from support.runs import small_run, small_timed_run


def score(model, inputs):
    item = model["cache"].read(inputs["item"])
    return {"scores": item.rows * model["gain"][...], "found": item.found}


def main(folder):
    folder.mkdir()
    policy = jml.TTL({"post": 10, "owner": 20})
    embedding = jml.HashEmbedding(64, 2, optimizer=optax.adam(0.5), init_scale=0, eviction=policy)
    ids = jml.int64([0, -1, 2**40 + 5, 7])
    jml.value_and_grad(lambda layer: layer(ids, feature="owner").sum(), now=100)(embedding)
    embedding.delete(jml.int64([7]))
    jml.save(folder / "table", embedding.table)

    def write(item, row):
        arguments = jml.int64([item]), np.float32([row]), jml.int64([[~item]])
        jml.committing(lambda model: model["cache"].write(*arguments))(model)

    model = nnx.Dict(cache=jml.MemoryLayer(64, 2, num_features=1), gain=nnx.Param(jnp.float32(2)))
    write(2**62, [127, -3])
    publisher = serving.Publisher(model, score, {"item": ids})
    publisher.write(folder / "artifact", publisher.freeze(model))

    capture = deltas.Capture(model, parameters=publisher.parameters(model))
    write(-5, [1, 127])
    model["gain"][...] = 3
    capture.observe(model, publisher.parameters(model))
    for sequence, delta in enumerate(capture.cut(), 1):
        message = deltas.encode(deltas.Position(1, sequence), delta)
        (folder / f"delta{sequence}").write_bytes(message)


def write_run(folder, arguments):
    """A training run that is stopped after the first of its two dispatches."""
    stop = threading.Event()

    def progress(stage, done, total):
        if stage == "Training":
            stop.set()

    with tempfile.TemporaryDirectory() as inputs:
        train(*arguments(Path(inputs)), folder, progress, devices=1, stop=stop)
    for regenerated in ("snapshots", "log", "tensorboard"):
        shutil.rmtree(folder / regenerated, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    write_run(Path(sys.argv[1], "run"), small_run)
    write_run(Path(sys.argv[1], "timed_run"), small_timed_run)
