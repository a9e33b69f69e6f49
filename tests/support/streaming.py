"""A small model whose tables overflow, and ways to compare a replica with it."""

import contextlib
import hashlib

import jax
import numpy as np
from flax import nnx

import jmemlayer as jml
from jmemlayer import deltas, serving

BATCH = 16
EXAMPLE = {"item": jml.int64([1, 2]), "user": jml.int64([1, 2])}


class Model(nnx.Module):
    def __init__(self, mesh=None, dtype="float32"):
        rngs = nnx.Rngs(0)
        self.tower = nnx.Linear(3, 8, rngs=rngs)
        self.memory = jml.MemoryLayer(
            64, 8, num_features=1, max_probe=8, num_buckets=4, mesh=mesh, dtype=dtype
        )
        self.users = jml.HashEmbedding(32, 8, max_probe=8, init_scale=1.0)
        self.head = nnx.Linear(8, 1, rngs=rngs)


def score(model, inputs):
    item = model.memory.read(inputs["item"])
    scores = model.head(item.rows * model.users(inputs["user"]))
    return {"scores": scores, "found": item.found, "rows": item.rows}


def make_batch(rng, *leading):
    shape = (*leading, BATCH)
    items = rng.integers(-100, 100, shape) * 2**40
    return {
        "item": jml.int64(items),
        "author": jml.int64(items[..., None] + 1),
        "user": jml.int64(rng.integers(0, 60, shape)),
        "x": rng.normal(size=(*shape, 3)).astype(np.float32),
        "retired": jml.int64(items[..., :2]),
    }


def _loss(model, batch):
    rows = model.memory(batch["item"], model.tower(batch["x"]), batch["author"])
    return ((model.head(rows * model.users(batch["user"])) - 1) ** 2).mean()


def step(model, batch):
    """Inserts, evicts, trains and deletes."""
    _, grads = jml.value_and_grad(_loss)(model, batch)
    nnx.update(model, jax.tree.map(lambda p, g: p - 0.01 * g, nnx.state(model, nnx.Param), grads))
    model.memory.delete(batch["retired"])


def train(model, rng, steps=1):
    """With no jit of its own, so that all tests share the compiled programs."""
    for _ in range(steps):
        step(model, make_batch(rng))


def open_streamer(run, model, **options):
    return serving.Streamer(run, model, score, EXAMPLE, **{"interval": 0.01} | options)


def digest(parameters, tables):
    """Of every bit of each dense parameter and each column."""
    arrays = {f"parameter {index}": value for index, value in enumerate(parameters)}
    for path, table in tables.items():
        arrays[f"{path} size"] = table.size
        for name, _, _ in table.spec.columns:
            arrays[f"{path} {name}"] = np.array(table.arrays[name])[: table.capacity]
    return {k: hashlib.sha256(np.array(v).tobytes()).hexdigest()[:16] for k, v in arrays.items()}


def trained(model):
    tables = {"memory": model.memory.table.quantize(), "users": model.users.table.quantize()}
    return digest([model.head.bias[...], model.head.kernel[...]], tables)


def served(predictor):
    with predictor.reading() as state:
        return digest(*state)


class Run:
    """A trainer, and a follower that moves only when it is told to."""

    def __init__(self, path, broker=None, model=None, **options):
        self.path, self.broker, self.stream = path, broker, broker and broker.url
        self.model, self.rng = model or Model(), np.random.default_rng(0)
        self.streamer = open_streamer(
            path, self.model, stream=self.stream, **{"interval": 1000} | options
        )
        self.replica = serving.Predictor.replica(warm_up=False)
        self.follower = serving.Follower(path, self.replica)
        assert self.follower.poll()

    def advance(self, steps=1):
        """Each step makes three messages: cache rows, embedding rows and dense parameters."""
        for _ in range(steps):
            train(self.model, self.rng)
            assert self.streamer.flush(self.model)

    def follow(self):
        while self.follower.poll():
            pass
        return self.follower.stats()

    def agrees(self):
        self.follow()
        return served(self.replica.predictor) == trained(self.model)

    def log(self, epoch=None):
        epoch = epoch or self.streamer.stats().position.epoch
        return contextlib.closing(deltas.open_log(self.stream or self.path / "log", epoch))

    def rewrite_log(self, change):
        with self.log() as log:
            messages = log.read(0)
            change(messages)
            log.destroy()
            for sequence, message in enumerate(messages, 1):
                if message is not None:
                    log.append(sequence, message)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.follower.close()
        self.streamer.abort()
