"""Logs with positives only: which items are sampled, and the model that they train."""

import numpy as np
import pytest

from jmemlayer import serving
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.catalogue import Catalogue
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.online.negatives import NegativeSampler
from jmemlayer.trainers.train import train
from support import models, training


def catalogue(arrival, retirement=NEVER):
    count = len(arrival)
    times = {"arrival": np.array(arrival), "retirement": np.full(count, retirement)}
    return Catalogue((), {"keys": np.arange(count), "spellings": np.zeros(count, "S1"), **times})


def events_on(items, times):
    count, items = len(items), np.array(items)
    spellings, labels = np.zeros(count, "S1"), np.ones((count, 1), bool)
    return Events(np.broadcast_to(times, count).copy(), 0 * items, items, spellings, labels, {})


@pytest.mark.slow
def test_an_item_is_drawn_as_often_as_its_stated_chance():
    sampler = NegativeSampler(catalogue([0] * 900), negatives=15, seed=0)
    sampler.draw(events_on([7], 1))
    draws = sampler.draw(events_on([7] * 40_000, 2))  # These leave the order of recency as it is.
    keys, firsts, counts = np.unique(draws.keys[:, 1:], return_index=True, return_counts=True)
    chances = np.exp(draws.log_chances[:, 1:].ravel()[firsts])
    assert keys.tolist() == list(range(900)) and chances.sum() == pytest.approx(1, abs=1e-4)
    expected = chances * counts.sum()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected)).all()
    assert chances[7] > chances[899] > 100 * chances[0]


def test_only_items_that_exist_by_then_are_drawn():
    rng = np.random.default_rng(0)
    arrival, times = np.sort(rng.integers(1000, size=300)), np.arange(10, 1010)
    items = np.where(times % 50 == 0, 1000 + times, 0)  # Some are in no catalogue.
    sampler = NegativeSampler(catalogue(arrival), negatives=15, seed=0)
    draws = sampler.draw(events_on(items, times))
    keys, now = draws.keys[:, 1:], times[:, None]
    listed = keys < 300
    assert np.where(listed, arrival[keys % 300] <= now, keys - 1000 < now)[
        draws.exists[:, 1:]
    ].all()
    assert (~listed).any() and (keys == 299).any()
    assert not draws.exists[items > 0, 0].any()  # Nobody could have recommended those.


def test_a_resumed_sampler_draws_the_same_and_retired_items_are_forgotten():
    arrival = np.arange(3000)
    items = catalogue(arrival, arrival + 100)
    parts = [events_on(times, times) for times in np.split(arrival, 30)]
    whole, resumed = (NegativeSampler(items, negatives=4, seed=1) for _ in range(2))
    for part in parts[:20]:
        whole.draw(part)
    resumed.set_state(whole.get_state())
    for part in parts[20:]:
        np.testing.assert_array_equal(whole.draw(part).keys, resumed.draw(part).keys)
    assert len(whole.get_state()["known"]) < 1200


@pytest.mark.slow
@pytest.mark.parametrize("listed", [True, False], ids=["catalogue", "events alone"])
def test_a_model_ranks_new_items_of_the_users_topic(tmp_path, listed):
    rng, count = np.random.default_rng(0), 6000
    user, newest = rng.integers(20, size=count), 10 + np.arange(count) // 20
    item = 4 * (newest - rng.integers(5, size=count)) + user % 4  # One of five, in their topic.
    start, ids = 1_700_000_000, np.arange(4 * newest[-1] + 4)
    events = {"user": user, "item": item, "time": start + 60 * np.arange(count)}
    items = {"item": ids, "topic": ids % 4, "born": start + 1200 * (ids // 4 - 10)}
    if listed:
        data = Data([events], "user", "item", "time", items=[items], item_time="born")
    else:
        data = Data([events | {"topic": item % 4}], "user", "item", "time", always_on=("topic",))
    result = train(data, Settings(dim=8, batch_size=32), tmp_path / "run", devices=1)
    assert list(result.metrics["labels"]) == ["score"] and not result.metrics["gate"]["closures"]

    predictor = serving.Predictor.load(tmp_path / "run")
    for each in range(4):
        best = predictor.recommend(predictor.encoding.encode_request({"user": [each]}), 3)
        assert (best.ids % 4 == each).all() and (best.ids // 4 > newest[-1] - 8).all()
        assert (best.outputs["scores"] > 0.03).all() and (best.outputs["scores"] < 0.6).all()


def test_a_model_gets_its_columns_in_one_order_in_training_and_serving():
    orders = set()

    class Watcher(models.Minimal):
        def logits(self, user, item):
            orders.add(tuple(map(tuple, (user.features, user.history, item.features, item.cached))))
            return super().logits(user, item)

    events = {"user": [1, 2], "item": [3, 4], "time": [5, 6]} | {n: ["x", "w"] for n in "zyba"}
    data = Data([events], "user", "item", "time", context=("z", "y"), always_on=("b", "a"))
    with training.read(data, settings := Settings(dim=2, batch_size=2)) as dataset:
        trainer = training.new_trainer(dataset.schema, settings, Watcher)
        trainer._steps.compiled.jitted.trace(
            *trainer._steps.parts(trainer._leaves), (), *training.calls(dataset, settings)
        )
    assert orders == {(("z", "y"), ("item", "b", "a"), ("b", "a"), ("b", "a"))}
