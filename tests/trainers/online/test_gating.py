"""A real model under `train`, with a logging fault that makes every event positive."""

import concurrent.futures
import contextlib
import dataclasses
import json
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmemlayer import serving
from jmemlayer.serving.inspection import inspect
from jmemlayer.serving.streaming import versions
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online import checkpoints
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.synthetic import Feed
from jmemlayer.trainers.train import _starting_point, train
from support.brokers import eventually

pytestmark = pytest.mark.slow

# It keeps every version: which ones the default history keeps depends on the time of day.
SETTINGS = Settings(dim=8, capacity=1024, embedding_capacity=2048, keep=100)
GOOD, BURST = 40_000, 5_000


def test_a_burst_never_reaches_predictors_through_a_restart_and_an_heir(tmp_path):
    data = Feed(110_000, users=300, items=300, authors=30).write(tmp_path)
    events, items = pq.read_table(data.events), pq.read_table(data.items)
    events = events.take(np.random.default_rng(0).permutation(len(events)))
    unseen, run, log = events[100_000:], tmp_path / "run", tmp_path / "log"
    log.mkdir()
    burst = events[GOOD : GOOD + BURST]
    for label in "click", "like":
        burst = burst.set_column(burst.column_names.index(label), label, pa.array([True] * BURST))
    followed = dataclasses.replace(data, events=log, follow=True)

    def loss(predictor, now=None):
        columns = {name: unseen[name] for name in ("user_id", "item_id", "device")}
        columns["author_id"] = items["author_id"].take(unseen["item_id"])
        encoding = dataclasses.replace(predictor.encoding, default_time=now)
        scores = predictor.predict(encoding.encode(columns))["scores"][:, 0]
        return -np.log(np.where(unseen["click"].to_numpy(), scores, 1 - scores)).mean()

    @contextlib.contextmanager
    def training():
        def feed(part, total):
            pq.write_table(part, log / ".part")
            (log / ".part").rename(log / f"{total:06d}.parquet")
            eventually(
                lambda: (result.done() and result.result()) or metrics()["events"] == total, 300
            )

        stop = threading.Event()
        with concurrent.futures.ThreadPoolExecutor() as threads:
            result = threads.submit(train, followed, SETTINGS, run, devices=1, stop=stop)
            try:
                yield feed
            finally:
                stop.set()
        result.result()

    def metrics():
        path = run / "metrics.json"
        return json.loads(path.read_text()) if path.exists() else {"events": 0}

    pq.write_table(events[:2000], log / "000000.parquet")
    losses = []
    with serving.Predictor.follow(
        run,
        timeout=None,
        warm_up=False,
        on_delta=lambda *_: losses and losses.append(loss(live.predictor)),
    ) as live:
        with training() as feed:
            feed(events[2000:GOOD], GOOD)
            eventually(lambda: live.stats().caught_up and live.stats().deltas)
            losses.append(loss(live.predictor))
            feed(burst, GOOD + BURST)
            eventually(lambda: live.stats().gate == "closed")
            assert metrics()["gate"]["reason"] == inspect(run)["trainer"]["gate_reason"]
        now = time.time_ns() // 1000  # Scores depend on ages, so both are asked at one moment.
        eventually(lambda: live.version == inspect(run)["snapshots"][-1]["version"])
        assert loss(serving.Predictor.load(run), now) == loss(live.predictor, now)

        # A finite run that goes on from the ruined model has nothing fit to publish.
        poisoned = dataclasses.replace(data, events=pa.concat_tables([events[:100], burst]))
        heir = train(poisoned, SETTINGS, tmp_path / "heir", start_from=run, devices=1)
        assert any("nothing was published" in note for note in heir.notes)

        with training() as feed:
            feed(events[GOOD + BURST : GOOD + BURST + 256], GOOD + BURST + 256)
            assert metrics()["gate"]["state"] == "closed" and live.stats().loads == 1
            feed(events[GOOD + BURST + 256 : 100_000], 100_000)
            eventually(lambda: live.stats().gate == "open" and live.stats().loads == 2)
        losses.append(loss(live.predictor))
    assert max(losses) < 1.1 * losses[0] and losses[-1] != losses[0]
    assert metrics()["gate"]["closures"] == 1

    kept = checkpoints.history(RunFolder(run))
    assert [each["gate"] for each in kept if each["events"] == GOOD + BURST][-1:] == ["closed"]
    assert str(_starting_point(kept[0]["path"], data).folder.path) == kept[0]["path"]
    held = versions.rollback(run, 1).stream.metrics["events"]
    assert _starting_point(run, data).folder.about["label"]["events"] <= held < GOOD + BURST
    versions.rollback(run, 0)
    with pytest.raises(InputError, match="rolled back to before all its checkpoints"):
        _starting_point(run, data)
