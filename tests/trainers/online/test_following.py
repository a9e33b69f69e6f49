"""A trainer that follows files, and a predictor that follows it."""

import concurrent.futures
import contextlib
import itertools
import json
import threading
import time

import numpy as np
import pytest

from jmemlayer import serving
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.train import train
from support import brokers, models
from support.brokers import eventually

pytestmark = pytest.mark.slow

SETTINGS = Settings(dim=4, batch_size=8, capacity=256, embedding_capacity=256, timeout=0.05)


@contextlib.contextmanager
def training(data, run, stream):
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        result = threads.submit(train, data, SETTINGS, run, stream=stream, devices=1, stop=stop)

        def wait(condition):
            eventually(lambda: (result.done() and result.result()) or condition(), 120)

        try:
            yield wait
        finally:
            stop.set()
    assert not result.result().metrics["finished"]


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_from_empty_files_through_a_restart(tmp_path):
    events, items, run = tmp_path / "events", tmp_path / "items.csv", tmp_path / "run"
    events.mkdir()
    items.write_text("i,author,from,until\n")
    flags = {"item_time": "from", "retire_time": "until", "follow": True}
    data = Data(events, "u", "i", "t", parse_labels(["y"]), ("tab",), ("author",), items, **flags)

    def metrics():
        return json.loads((run / "metrics.json").read_text())

    with serving.Predictor.follow(run, timeout=None, warm_up=False) as live:

        def ask(*asked):
            return live.predict(live.predictor.encoding.encode({"u": [1], "i": list(asked)}))

        with training(data, run, None) as wait:
            wait(lambda: (run / "metrics.json").exists() and live.wait_until_ready(0.01))
            append(items, "a,1,,\nb,1,,\nlater,2,2999-01-01,\nhal")
            wait(lambda: ask("a", "b")["found"].all())
            assert not ask("later", "hal")["found"].any()
            untrained = ask("a")["scores"].item()
            append(events / "0.csv", "u,i,t,y,tab\n" + "1,a,5,1,x\n" * 11 + "oops\n1,a,5,")
            wait(lambda: ask("a")["scores"].item() > untrained and metrics()["events"] == 11)
            append(items, "f,3,,\nb,1,,2020-01-01\n")
            wait(lambda: ask("b", "half")["found"].tolist() == [False, True])
            steps, started = metrics()["steps"], time.monotonic()
            wait(lambda: metrics()["steps"] > steps)
        # An idle trainer takes a turn at each timeout, and does not spin.
        assert metrics()["steps"] - steps < (time.monotonic() - started + 3) / SETTINGS.timeout
        assert 0.5 < metrics()["dummy_rate"] < 1

        append(events / "0.csv", "0,x\n1,b,6,1,x\n")
        append(items, "c,1,,\n")
        with brokers.broker_for("redis" if brokers.PROGRAM else "folder") as broker:
            with training(data, run, broker and broker.url) as wait:
                wait(lambda: metrics()["events"] == 13 and ask("c")["found"].all())
                deltas = live.stats().deltas
                append(items, "d,1,,\n")
                wait(lambda: ask("d")["found"].all() and live.stats().deltas > deltas)
                assert ask("a", "b", "half", "later")["found"].tolist() == [1, 0, 1, 0]
            assert not broker or broker.client.keys("jmemlayer:*")
    assert (metrics()["events"], metrics()["rejected_records"]) == (13, 1)


def test_an_endless_catalogue_does_not_keep_a_run_from_ending(tmp_path):
    events = [{"u": n, "i": n % 5, "t": n, "y": n % 2} for n in range(50)]
    items = itertools.cycle([{"i": np.arange(50)}])
    data = Data(events, "u", "i", "t", parse_labels(["y"]), items=items, follow=True)
    metrics = train(data, SETTINGS, tmp_path, model=models.load("example"), devices=1).metrics
    assert (metrics["finished"], metrics["events"]) == (True, 50)
