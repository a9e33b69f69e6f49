"""Runs that are killed, stopped or spread over processes end as an undisturbed one does."""

import contextlib
import dataclasses
import functools
import json
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmemlayer import serving
from jmemlayer.serving.artifacts import artifact
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import Interrupted
from jmemlayer.trainers.train import train as train_model
from support import models
from support.brokers import eventually, free_port
from support.source import ROOT

pytestmark = pytest.mark.slow

FEED = Feed(events=30_000, users=200, items=700)  # Four dispatches.
# Few steps, since each has dozens of collectives.
SETTINGS = Settings(dim=4, batch_size=2048)
FLAGS = """--user user_id --item item_id --time time_ms --label click --label like --context device
--always-on author_id --item-time published_ms --retire-time until --config run.toml
--context history --dim 4 --batch-size 2048 --items items.parquet events.parquet"""
# The command, with a kill -9 once it has trained on so many events. The first dispatch is saved.
COMMAND = """
import contextlib, glob, os, signal, sys, time
from jmemlayer.cli import display, main
left = float(sys.argv.pop(1))
def progress(stage, done, total):
    global left
    left -= done * (stage == "Training")
    if left < 0:
        while not glob.glob(f"{sys.argv[-1]}/unfinished/checkpoints/0*"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
display.progress_bar = lambda: contextlib.nullcontext(progress)
main.main()
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    data = models.with_history(FEED.write(tmp_path_factory.mktemp("feed")))
    items = pq.read_table(data.items)
    until = items["published_ms"].to_numpy() + 3 * 24 * 3600 * 1000
    until = pa.array(until, mask=np.arange(FEED.items) % 2 == 0)
    pq.write_table(items.append_column("until", until), data.items)
    (data.items.parent / "run.toml").write_text("checkpoint_interval = 1e-3\n")
    return dataclasses.replace(data, retire_time="until")


@pytest.fixture(scope="module", params=models.MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def train(name):
    return functools.partial(train_model, model=models.load(name))


@pytest.fixture(scope="module")
def undisturbed(data, name, train):
    train(data, SETTINGS, data.events.parent / name, devices=1)
    return data.events.parent / name


@contextlib.contextmanager
def job(data, name, out, *kill_after):
    """A process for each of `kill_after`."""
    address = f"127.0.0.1:{free_port()}"
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address}
    environment["PYTHONPATH"] = str(ROOT / "tests")
    if len(kill_after) == 1:  # XLA's threads, and so its rounding, follow the number of devices.
        environment["JAX_NUM_CPU_DEVICES"] = str(jax.device_count())
    with contextlib.ExitStack() as stack:
        processes = []
        for index, events in enumerate(kill_after):
            line = f"{events} train {FLAGS} --devices 1"
            if len(kill_after) > 1:
                line += f" --coordinator {address} --num-processes 2 --process-id {index}"
            command = [sys.executable, "-c", COMMAND, *line.split()]
            command += ["--model", models.MODELS[name]] if models.MODELS[name] else []
            command += ["--out", out]
            process = subprocess.Popen(command, cwd=data.events.parent, env=environment)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def contents(run):
    parameters, tables = artifact.Artifact(artifact.snapshots(run)[-1]).load()
    metrics = json.loads((run / "metrics.json").read_text())
    return (
        metrics,
        list(map(np.asarray, parameters)),
        {name: table.items() for name, table in tables.items()},
    )


def assert_close(run, expected_run):
    (metrics, _, tables), (expected, _, expected_tables) = map(contents, (run, expected_run))
    for name, figures in expected.pop("labels").items():
        for key in ("rate", "train_ne", "served_ne"):
            assert metrics["labels"][name][key] == pytest.approx(figures[key], rel=1e-4)
    assert metrics.items() >= expected.items()
    for name, items in expected_tables.items():
        np.testing.assert_equal((tables[name].ids, tables[name].slots), (items.ids, items.slots))
        int8_step = np.abs(items.rows).max(axis=1, keepdims=True) / 127
        # Training reads int8 caches, so a sum in another order now and then changes a rounding.
        excess = np.abs(tables[name].rows - items.rows) - int8_step
        assert np.quantile(excess, 0.99) <= 1e-3 and excess.max() <= 0.02


def test_the_last_snapshot_holds_the_items_that_are_not_retired(data, undisturbed):
    until = pq.read_table(data.items)["until"].to_numpy()
    retired = until <= pq.read_table(data.events)["time_ms"].to_numpy().max()
    assert 0 < retired.sum() < FEED.items / 2
    cached = contents(undisturbed)[2]["item_memory"].ids
    assert sorted(cached) == np.flatnonzero(~retired).tolist()


def test_a_run_that_is_killed_and_then_stopped_ends_bit_for_bit_the_same(
    data, name, train, undisturbed, tmp_path
):
    run = tmp_path / "run"
    with job(data, name, run, 10_000) as (process,):
        eventually(lambda: artifact.snapshots(run), 200)
        with pytest.raises(InputError, match="another trainer"):
            train(data, SETTINGS, run)
        assert process.wait(200) == -signal.SIGKILL

    with pytest.raises(InputError, match="dim was 4 and is 8"):
        train(data, dataclasses.replace(SETTINGS, dim=8), run)
    other = dataclasses.replace(data, events=pq.read_table(data.events)[1:])
    with pytest.raises(InputError, match=r"the events was \"30,000 events.* is \"29,999"):
        train(other, SETTINGS, run)

    seen = []

    def interrupt(stage, done, total):
        seen.extend([done] * (stage == "Training"))
        if stage == "Training" and len(seen) == 1:
            signal.raise_signal(signal.SIGTERM)

    with serving.Predictor.follow(run, warm_up=False) as live:
        with pytest.raises(Interrupted) as stopped:
            train(data, SETTINGS, run, interrupt, devices=1)
        assert seen[0] in (8192, 16_384)
        assert stopped.value.result.metrics["events"] == sum(seen) < FEED.events
        seen, saved = [0, 0], sum(seen)
        train(data, SETTINGS, run, interrupt, devices=1)
        assert seen[2] == saved
        np.testing.assert_equal(contents(run), contents(undisturbed))
        first, *_, last = artifact.snapshots(run)
        assert artifact.Artifact(first).stream.metrics["events"]  # The untrained one is gone.
        assert live.wait_for(artifact.Artifact(last).stream.position, 60)
        final = serving.Predictor.load(undisturbed)
        request = final.encoding.encode({"user_id": [0], "item_id": np.arange(FEED.items)})
        eventually(
            lambda: np.array_equal(live(request)["scores"], final.predict(request)["scores"])
        )
    assert sorted(path.name for path in run.iterdir()) == [
        "checkpoint",
        "metrics.json",
        "snapshots",
        "tensorboard",
    ]
    with pytest.raises(InputError, match="not empty"):
        train(data, SETTINGS, run)


def test_two_processes_match_one(data, name, undisturbed, tmp_path):
    with job(data, name, tmp_path, "inf", "inf") as processes:
        assert [process.wait(900) for process in processes] == [0, 0]
    assert_close(tmp_path, undisturbed)


@pytest.mark.parametrize("name", ["attention"], indirect=True)
def test_one_of_two_processes_is_killed_and_one_resumes(data, name, train, undisturbed, tmp_path):
    with job(data, name, tmp_path, "inf", 10_000) as (_, second):
        assert second.wait(900) == -signal.SIGKILL
    seen = []
    train(data, SETTINGS, tmp_path, lambda *call: seen.append(call), devices=1)
    assert next(done for stage, done, _ in seen if stage == "Training") in (8192, 16_384)
    assert_close(tmp_path, undisturbed)
