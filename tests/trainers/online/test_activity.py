"""Age, recent engagement and history, against a plain count over the events before each one."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.serving.id_rules import UNKNOWN_USER
from jmemlayer.trainers import HALF_LIVES, Model, id_salt
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.schema import Capacities, Schema
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.online.activity import RecordLayout
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.train import train

AUTHOR, DEPTH, START = Feature("author"), 3, 1_700_000_000 * 10**6
ENCODING = Encoding("user", "item", (), (AUTHOR,), ("click",), time="time")
SCHEMA = Schema(
    ENCODING, (), (), Capacities(64, 0, 64, 64), (0.5,), history=DEPTH, crossed=("author",)
)


def faded(times, now):
    ages = (now - times[:, None]) / 1e6
    return (0.5 ** (ages / np.array(HALF_LIVES))).sum(axis=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("timeout", [1, 60 * 10**6])
def test_each_event_sees_exactly_the_events_of_an_earlier_time(seed, timeout):
    rng, count = np.random.default_rng(seed), 120
    # Gaps of none, seconds, hours and weeks. The calls are cut between different times.
    time = START + rng.choice([0, 0, 3 * 10**6, 10**10, 10**12], count).cumsum()
    user = rng.choice([0, -1, 2**40, UNKNOWN_USER], count)
    item, click = rng.integers(-1, 5, count), rng.random(count) < 0.6
    authors = pa.array([f"a{each % 2}" for each in item])
    events = Events(time, user, item, np.zeros(count, "S1"), click[:, None], {"author": authors})
    layouts = {role: RecordLayout.of(SCHEMA, role) for role in ("item", "user")}
    tables, batcher = {"item": {}, "user": {}}, Batcher(SCHEMA, Catalogue(), Catalogue(), 128, 0)

    def recall(keys):
        return {
            role: np.array([tables[role].get(k, [0] * layouts[role].width) for k in ids.tolist()])
            for role, ids in keys.items()
        }

    cuts, seen = (
        np.sort(rng.choice(np.flatnonzero(np.diff(time // timeout)) + 1, 3, replace=False)),
        [],
    )
    for rows in np.split(np.arange(count), cuts):
        rows = rng.permutation(rows) if seed % 2 else rows  # A followed log may be out of order.
        records, written = batcher.stack(events[rows], 1).happenings.apply(recall, timeout)
        seen += zip(rows, records.item[:, 0], records.user, strict=True)
        for role, each in written.items():
            tables[role] |= dict(zip(each.ids.tolist(), each.records, strict=True))
    order, *records = map(np.array, zip(*seen, strict=True))
    now, trained_in = jml.int64(time[order]), np.argsort(order)
    (of_item, _), (of_user, history) = (
        layout.describe(jml.int64(each), now)
        for layout, each in zip(layouts.values(), records, strict=True)
    )

    for place, event in enumerate(order):
        before = time // timeout < time[event] // timeout
        same_user = before & (user == user[event]) & (user != UNKNOWN_USER)
        for activity, own in ((of_item, before & (item == item[event])), (of_user, same_user)):
            waits = (time[event] - time[own]) / 1e6
            expected = max(waits, default=math.inf), min(waits, default=math.inf)
            assert (activity.age[place], activity.idle[place]) == pytest.approx(expected, rel=1e-5)
            for counts, which in ((activity.events, own), (activity.positives, own & click)):
                found = np.ravel(counts[place])
                np.testing.assert_allclose(found, faded(time[which], time[event]), 1e-4, 1e-6)
        recent = sorted(np.flatnonzero(same_user & click), key=lambda e: (time[e], trained_in[e]))
        recent = recent[::-1][:DEPTH]
        kept = np.asarray(history["item"]["weights"][place]) > 0
        assert (np.asarray(history["item"]["ids"][place])[kept] ^ id_salt("item")).tolist() == [
            item[e] for e in recent
        ]
        tokens = AUTHOR.tokenize(authors)[0][recent, 0]
        assert np.asarray(history["author"]["ids"][place])[kept].tolist() == tokens.tolist()


class Reporter(Model):
    """Its logits are figures of the activity, so that a predictor's scores give them back."""

    def __init__(self, setup, rngs):
        self.dim, self.unused = setup.settings.dim, nnx.Param(jnp.zeros(()))

    def embed_items(self, features):
        return jnp.zeros((features["author"]["weights"].shape[0], self.dim))

    def logits(self, user, item):
        past, author = user.history["author"], item.cached["author"]
        same_author = ((past["ids"] == author["ids"]) * past["weights"]).sum(axis=1)
        figures = jnp.minimum(item.activity.age, 1e4) / 1e4, item.activity.events[:, 0], same_author
        return jnp.stack(jnp.broadcast_arrays(*figures), axis=1) / 10


@pytest.mark.slow
def test_a_predictor_has_the_activity_that_training_would(tmp_path):
    start = START // 10**6
    items = [{"item": f"i{n}", "author": f"a{n % 2}", "born": start + 100 * n} for n in range(4)]
    clicks = [("ann", "i0", 500), ("ann", "i2", 1100), ("bo", "i2", 1700), ("ann", "i1", 1700)]
    events = [
        {"user": u, "item": i, "time": start + t, "a": 1, "b": 0, "c": 0} for u, i, t in clicks
    ]
    events.append({"user": "ann", "item": "i1", "time": start + 1700, "a": 0, "b": 0, "c": 0})
    labels = parse_labels(["a", "b", "c"])
    data = Data(events, "user", "item", "time", labels, items=items, item_time="born")
    train(data, Settings(dim=2, batch_size=2), tmp_path / "run", model=Reporter, devices=1)
    predictor = serving.Predictor.load(tmp_path / "run")

    def figures(**request):
        request |= {"user": ["ann"], "item": ["i2", "i3", "unknown"]}
        scores = predictor.predict(predictor.encoding.encode(request))["scores"].astype(float)
        return 10 * np.log(scores / (1 - scores))

    # With no time, a request is at the end of the log. A count halves in ten minutes.
    at_end = [[0.15, 1.5, 2], [0.14, 0, 1], [1, 0, 0]]
    np.testing.assert_allclose(figures(), at_end, atol=1e-4)
    later = [[0.21, 0.75, 2], [0.2, 0, 1], [1, 0, 0]]
    np.testing.assert_allclose(figures(time=[start + 2300]), later, atol=1e-4)


@pytest.mark.slow
def test_the_ranker_learns_from_the_authors_in_a_history(tmp_path):
    """A user clicks on the author whom they clicked last, and moves on too often to be learned."""
    rng, count = np.random.default_rng(0), 12_000
    user, item, last = rng.integers(2000, size=count), rng.integers(400, size=count), {}
    click = np.zeros(count, bool)
    for n in range(count):
        if user[n] in last and rng.random() < 0.5:
            item[n] = item[n] // 100 * 100 + last[user[n]]
        click[n] = rng.random() < (0.9 if last.get(user[n]) == item[n] % 100 else 0.2)
        if click[n]:
            last[user[n]] = item[n] % 100
    events = [{"user": user, "item": item, "time": np.arange(count), "click": click}]
    items = [{"item": np.arange(400), "author_id": np.arange(400) % 100}]
    data = Data(events, "user", "item", "time", parse_labels(["click"]), items=items)

    def served_ne(settings):
        metrics = train(data, settings, tmp_path / str(settings.history), devices=1).metrics
        return metrics["labels"]["click"]["served_ne"]

    settings = Settings(dim=8, batch_size=64)
    assert served_ne(settings) < 0.75
    assert served_ne(dataclasses.replace(settings, history=0)) > 0.85
