"""`publish` beside copying the bytes of the same table's checkpoint."""

import itertools
import os
import shutil

import jax
import numpy as np
import ours
import pytest

import jmemlayer as jml
from jmemlayer import serving

DIM = 128


@pytest.fixture(scope="module", params=[2**20, 2**23], ids=lambda rows: f"{rows >> 20}M rows")
def layer(request):
    layer = jml.MemoryLayer(8, DIM)
    layer.load(ours.fill(jml.Table.create(request.param, DIM), np.arange(request.param * 3 // 4)))
    return layer


def run(benchmark, layer, side, write, tmp_path):
    benchmark.group = f"publish: {layer.table.capacity >> 20}M x {DIM}"
    benchmark.extra_info.update(side=side, ids=layer.table.capacity)
    paths = (tmp_path / str(number) for number in itertools.count())

    def target():
        for old in tmp_path.glob("[0-9]*"):
            shutil.rmtree(old)
        jax.clear_caches()  # Each publication pays for its own tracing and compilation.
        return (next(paths),), {}

    benchmark.pedantic(write, setup=target, rounds=3)
    return next(tmp_path.glob("[0-9]*"))


def test_copy(benchmark, layer, tmp_path):
    def copy(path):
        shutil.copytree(tmp_path / "checkpoint", path)
        os.sync()  # `publish` returns once its files are on the disk.

    jml.save(tmp_path / "checkpoint", layer.table)
    assert jml.restore(run(benchmark, layer, "copy", copy, tmp_path)).size == layer.table.size
    shutil.rmtree(tmp_path)


def test_publish(benchmark, layer, tmp_path):
    def score(layer, inputs):
        return layer.read(inputs["item"]).rows[:, 0]

    inputs = {"item": jml.int64([128])}
    path = run(
        benchmark, layer, "publish", lambda p: serving.publish(p, layer, score, inputs), tmp_path
    )
    assert serving.Predictor.load(path).predict(inputs) == pytest.approx([0.5], abs=0.005)
    shutil.rmtree(tmp_path)
