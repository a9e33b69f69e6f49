"""A run that goes on: its tables grow, its checkpoints get damaged, and tomorrow's data comes."""

import dataclasses
import json
import logging
import queue
import shutil
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import expit
from sklearn import metrics as reference
from tensorboardX.proto.event_pb2 import Event

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.storage import numbered
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data import sizing
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.online import growth, metrics
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.checkpoints import Checkpoint
from jmemlayer.trainers.online.clocks import Arrivals
from jmemlayer.trainers.online.loop import Loop
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import train
from support import training
from support.brokers import eventually
from support.models import Minimal

pytestmark = pytest.mark.optimized

SETTINGS = Settings(dim=4, batch_size=64, learning_rate=0.05, timeout=0.01)


def events(start, stop):
    """Each is on a new item."""
    numbers = np.arange(start, stop)
    return {"u": numbers % 7, "i": numbers, "t": numbers, "y": numbers % 2}


def log(source, follow=False):
    return Data(source, "u", "i", "t", parse_labels(["y"]), follow=follow)


def found(predictor, items):
    return predictor.predict(predictor.encoding.encode({"u": [0], "i": items}))["found"]


def curves(run):
    """The last value of each, read from TensorBoard's records: a length, a checksum, an event."""
    (file,) = (run / "tensorboard").iterdir()
    data, values = file.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        values |= {value.tag: value.simple_value for value in event.summary.value}
    return values


def test_tables_grow_under_a_predictor_until_memory_is_short(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "_MIN_FOLLOWED_IDS", 1)
    caplog.set_level(logging.INFO, "jmemlayer")
    source, asked = queue.Queue(), []
    with (
        ThreadPoolExecutor() as threads,
        serving.Predictor.follow(tmp_path, timeout=None, warm_up=False) as live,
    ):
        data = log(iter(source.get, None), follow=True)
        run = threads.submit(train, data, SETTINGS, tmp_path, model=Minimal, devices=1)

        def send(stop):
            def served():
                assert not run.done() or run.result()
                asked.append(found(live.predictor, np.arange(stop)))
                return asked[-1][-64:].all()

            source.put(events(stop - 300, stop))
            eventually(served, 120)

        try:
            assert live.wait_until_ready(120)
            for stop in range(300, 1201, 300):
                send(stop)
            assert asked[-1].all() and live.predictor.tables["item_memory"].capacity > 2000
            assert "item_memory grew to" in caplog.text and "evicts" not in caplog.text
            monkeypatch.setattr(growth, "MEMORY_SHARE", 0)
            for stop in range(1500, 6001, 300):
                send(stop)
            assert "item_memory cannot grow past" in caplog.text
            assert "item_memory is full at" in caplog.text
        finally:
            source.put(None)
    assert all(answer[: len(answer) - 300].all() for answer in asked if len(answer) <= 1200)
    recent = run.result().metrics["recent"]
    assert recent["events"] == 6000 and recent["occupancy"]["item_memory"] > 0.99
    assert (
        json.loads((tmp_path / "metrics.json").read_text())["recent"]["labels"] == recent["labels"]
    )
    assert curves(tmp_path)["served_ne/y"] == pytest.approx(recent["labels"]["y"]["served_ne"])


def test_a_run_falls_back_to_a_whole_checkpoint_and_never_starts_afresh(tmp_path, caplog):
    data, stop = log(events(0, 40_000)), threading.Event()
    stop.set()  # Each call saves after 8,192 more events.

    def resume(capacity=30_000):
        settings = dataclasses.replace(SETTINGS, capacity=capacity)
        return train(data, settings, tmp_path, model=Minimal, devices=1, stop=stop).metrics[
            "events"
        ]

    def flip_a_bit(checkpoint):
        file = max(
            (f for f in checkpoint.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size
        )
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)

    saved = tmp_path / "unfinished/checkpoints"
    assert [resume(), resume()] == [8192, 16_384]
    flip_a_bit(numbered.folders(saved)[-1])
    with pytest.raises(InputError, match=r"holds 8,192 rows.*Resume with"):
        resume(capacity=1000)
    assert resume(capacity=100_000) == 16_384
    assert "is damaged" in caplog.text
    predictor = serving.Predictor.load(tmp_path)
    assert predictor.tables["item_memory"].capacity >= 100_000
    assert found(predictor, np.arange(16_384)).all()

    snapshots = numbered.folders(tmp_path / "snapshots")
    for checkpoint in numbered.folders(saved)[::2]:
        flip_a_bit(checkpoint)
    with pytest.raises(jml.FormatError, match="is damaged"):
        resume()
    shutil.rmtree(saved)
    with pytest.raises(InputError, match="would serve an untrained model"):
        resume()
    assert numbered.folders(tmp_path / "snapshots") == snapshots


def test_two_halves_train_as_well_as_the_whole(tmp_path):
    data = Feed(events=32_768, users=200, items=300).write(tmp_path)
    table, settings = pq.read_table(data.events), Settings(dim=8)

    def run(name, events, context=("device",), settings=settings, **options):
        part = dataclasses.replace(data, events=events, context=context)
        return train(part, settings, tmp_path / name, devices=1, **options)

    run("first", table[:8192])
    run("whole", table[:24_576])
    second = run("second", table[8192:24_576], start_from=tmp_path / "first")
    assert second.notes == () and second.metrics["events"] == 16_384

    def held_out_loss(name):
        predictor, rest = serving.Predictor.load(tmp_path / name), table[24_576:]
        columns = {name: rest[name] for name in ("user_id", "item_id", "device")}
        scores = predictor.predict(predictor.encoding.encode(columns))["scores"]
        return reference.log_loss(rest["click"], scores[:, 0])

    assert held_out_loss("second") == pytest.approx(held_out_loss("whole"), rel=1e-3)
    assert held_out_loss("second") < 0.99 * held_out_loss("first")

    more = table[8192:16_384].append_column("hour", [np.arange(8192) % 24])
    changed = Settings(dim=8, learning_rate=0.001, capacity=5000)
    added = run("added", more, ("device", "hour"), changed, start_from=tmp_path / "first")
    assert "start afresh: head.unknown_user, the optimizer." in added.notes[0]
    assert held_out_loss("added") < held_out_loss("first")
    with pytest.raises(InputError, match="--from needs the same model, dim and labels"):
        run("wider", more, settings=Settings(dim=16), start_from=tmp_path / "first")
    with pytest.raises(InputError, match="holds no checkpoint"):
        run("orphan", more, start_from=tmp_path / "wider")


def test_columns_that_were_empty_at_the_start_get_the_kinds_of_their_values(tmp_path):
    rng, size = np.random.default_rng(0), 12_000
    tags, price, items = (
        rng.integers(20, size=(size, 3)),
        rng.uniform(10, 14, size),
        np.arange(1500),
    )
    columns = events(0, size) | {"i": rng.choice(items, size), "price": price}
    columns["tags"] = ["|".join(map(str, row)) for row in tags]
    logit = 2 * (price - 12) + 2 * (tags % 2).sum(axis=1) - 3 + 3 * (columns["i"] % 2) - 1.5
    columns["y"] = (rng.logistic(size=size) < logit).astype(int)
    listing = {"i": items, "genres": [f"g{i % 5}|odd{i % 2}" for i in items]}
    data = dataclasses.replace(log(columns), context=("price", "tags"), items=listing)
    settings = Settings(dim=4, batch_size=128, timeout=0.01)
    finite = train(data, settings, tmp_path / "finite", devices=1)

    late_events, late_items = queue.Queue(), queue.Queue()
    late_items.put({"i": 0, "genres": None})
    sources = {"events": iter(late_events.get, None), "items": iter(late_items.get, None)}

    def send(stage, done, total):
        if stage == "Following" and not late_events.unfinished_tasks:
            assert found(serving.Predictor.load(tmp_path / "followed"), [0])  # Before any step.
            for source, element in ((late_items, listing), (late_events, columns)):
                source.put(element), source.put(None)

    followed = dataclasses.replace(data, follow=True, **sources)
    result = train(followed, settings, tmp_path / "followed", send, devices=1)
    assert result.metrics["events"] == size
    schemas = [
        Checkpoint.newest(tmp_path / name / "checkpoint").schema for name in ("finite", "followed")
    ]
    assert [f.kind for f in (*schemas[1].encoding.context, *schemas[1].item_features)] == [
        "number",
        "list",
        "list",
    ]
    # A followed run leaves room for longer lists, and otherwise reads its columns in the same way.
    of_finite, of_followed = ((*s.encoding.features, *s.item_features) for s in schemas)
    for exact, roomy in zip(of_finite, of_followed, strict=True):
        assert dataclasses.replace(roomy, length=exact.length) == exact
        assert roomy.length >= exact.length

    def loss(name):
        predictor = serving.Predictor.load(tmp_path / name)
        inputs = predictor.encoding.encode({k: columns[k] for k in predictor.encoding.columns})
        return reference.log_loss(columns["y"], predictor.predict(inputs)["scores"])

    assert finite.metrics["labels"]["y"]["served_ne"] < 0.65
    assert loss("followed") == pytest.approx(loss("finite"), rel=0.02)


@pytest.mark.parametrize("events_a_turn", [1, 16])
def test_the_pool_keeps_its_pace_however_few_events_come(events_a_turn):
    data = dataclasses.replace(log(events(0, 1000)), items={"i": np.arange(24_000)})
    settings = dataclasses.replace(SETTINGS, batch_size=16)
    with training.read(data, settings) as dataset:
        arriving = dataset.log.read(0, events_a_turn)

    class Ticking:
        live, steps_per_call, timeout, now, ended = True, 1, 100, 0, False

        def take(self, backlog):
            self.now += self.timeout
            return Arrivals(arriving, {})

    batcher = Batcher(dataset.schema, dataset.items, dataset.users, 16, start=0)
    trainer = training.new_trainer(dataset.schema, settings, Minimal)
    loop = Loop(Ticking(), batcher, trainer, metrics.Tally(["y"]), len, len)
    for _ in range(30):  # A tenth of the 300 timeouts that a lap may take.
        loop.turn()
    assert int(trainer.model.item_memory.table.size) == pytest.approx(2400, abs=32)


def test_a_column_keeps_the_bins_of_an_earlier_run_and_its_lists_may_lengthen():
    def data(prices, tags):
        columns = events(0, 100) | {"price": prices, "tags": [tags] * 100}
        return dataclasses.replace(log(columns), context=("price", "tags"))

    with training.read(data(np.arange(100) / 8, "a|b"), SETTINGS) as first:
        pass
    with training.read(data(np.arange(100) * 9, "a|b|c"), SETTINGS, earlier=first.schema) as second:
        price, tags = second.schema.encoding.context
    assert (price, tags.length) == (first.schema.encoding.context[0], 3)


def test_the_window_covers_the_last_events_alone(monkeypatch):
    monkeypatch.setattr(metrics, "WINDOW_EVENTS", 100)
    rng, window = np.random.default_rng(0), metrics.Window(["y"])
    logits, hits = rng.normal(size=(500, 1)).astype("f4"), rng.random(500) < 0.7
    labels = rng.logistic(size=(500, 1)) < logits + 1
    for start, stop in ((0, 30), (30, 330), (330, 330), (330, 390), (390, 470)):
        window.add(
            labels[start:stop], metrics.Predictions(None, logits[start:stop], hits[start:stop])
        )
        last = slice(max(stop - 100, 0), stop)
        truth, scores, figures = labels[last, 0], expit(logits[last, 0]), window.to_json()
        constant = reference.log_loss(truth, np.full(len(truth), truth.mean()))
        expected = {
            "served_ne": reference.log_loss(truth, scores) / constant,
            "calibration": scores.sum() / truth.sum(),
        }
        assert figures["labels"]["y"] == pytest.approx(expected, rel=1e-5)
        assert figures["hit_rate"] == hits[last].mean()
