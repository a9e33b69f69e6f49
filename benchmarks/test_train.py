"""`train` beside its jitted steps alone, its memory, streaming's cost, and a request's encoding.

pytest benchmarks/test_train.py --benchmark-json=train.json   # ratios and memory: extra_info
JMEMLAYER_EVENTS=1000000,10000000 pytest benchmarks/test_train.py -k train_on
"""

import os
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest

from jmemlayer import serving
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import train
from support import training

EVENTS = [int(size) for size in os.environ.get("JMEMLAYER_EVENTS", "1000000").split(",")]
# The peak is read from /proc, since getrusage would count the parent's memory before exec.
COMMAND = """
import atexit, pathlib
from jmemlayer.cli.main import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
main()
"""


def run_command(data, out):
    """Returns the peak resident memory in MiB."""
    flags = "--user user_id --item item_id --time time_ms --label click --label like"
    flags += " --context device --always-on author_id --item-time published_ms"
    files = [data.events, "--items", data.items, "--out", out]
    command = [sys.executable, "-c", COMMAND, "train", *flags.split(), *files]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return int(printed.partition("VmHWM:")[2].split()[0]) / 1024


def seconds_in_steps(data):
    """The time of the compiled steps alone, on the same batches, with nothing else running."""
    settings, total = Settings(), 0.0
    with training.read(data, settings) as dataset:
        trainer = training.new_trainer(dataset.schema, settings)
        jax.block_until_ready(trainer.train(next(training.calls(dataset, settings))))
        for batch in map(jax.device_put, training.calls(dataset, settings)):
            start = time.perf_counter()
            jax.block_until_ready(trainer.train(batch))
            total += time.perf_counter() - start
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("events", EVENTS)
def test_train_on_a_feed(benchmark, tmp_path, events):
    data = Feed(events, users=100_000, items=100_000, authors=5_000).write(tmp_path)
    peak = benchmark.pedantic(run_command, (data, tmp_path / "run"), rounds=1)
    steps = seconds_in_steps(data)
    benchmark.extra_info.update(
        peak_mib=peak, steps_seconds=steps, ratio_to_steps=benchmark.stats["mean"] / steps
    )


def events_per_second(data, out):
    """Between the first dispatch and the last, which leaves out reading and compiling."""
    marks = []

    def progress(stage, done, total):
        if stage == "Training" and done:
            marks.append((time.perf_counter(), done))

    train(data, Settings(), out, progress, devices=1)
    return sum(done for _, done in marks[1:]) / (marks[-1][0] - marks[0][0])


def test_the_cost_of_streaming(benchmark, tmp_path):
    data = Feed(EVENTS[0], users=100_000, items=100_000, authors=5_000).write(tmp_path)
    streamed = benchmark.pedantic(events_per_second, (data, tmp_path / "streamed"), rounds=1)
    with mock.patch.object(serving, "Streamer") as streamer:  # It hooks and publishes nothing.
        streamer.return_value.stats.return_value.errors = 0
        alone = events_per_second(data, tmp_path / "alone")
    benchmark.extra_info.update(streamed=streamed, alone=alone, cost=1 - streamed / alone)


@pytest.mark.parametrize("form", ["integers", "digits", "text"])
def test_encode_a_request(benchmark, form):
    always_on = (Feature("author"), Feature("tags", "list", length=3))
    encoding = Encoding("user", "item", (Feature("tab"),), always_on)
    item, author, tags = np.random.default_rng(0).integers([2**62, 500, 50], size=(1000, 3)).T
    request = {"user": np.array([7]), "tab": np.array([1]), "item": item, "author": author}
    request["tags"] = tags
    if form != "integers":
        prefix = "id-" if form == "text" else ""
        request = {name: [f"{prefix}{v}" for v in values] for name, values in request.items()}
        request["tags"] = [f"{tag},{tag}1" for tag in request["tags"]]
    assert benchmark(encoding.encode, request)["item"].shape == (1000,)
