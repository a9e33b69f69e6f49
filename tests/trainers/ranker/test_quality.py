"""The ranker against the best possible NE. benchmarks/quality.py has larger cases."""

import dataclasses

import numpy as np
import pytest

from support import known_logs
from support.quality import trained

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

EVENTS, ITEMS, USERS, AUTHORS = 30_000, 1500, 100, 30


@pytest.fixture(scope="module")
def truth():
    """Authors have an appeal, and users have a taste in topics."""
    rng = np.random.default_rng(0)
    author, topic = rng.integers([AUTHORS, 4], size=(ITEMS, 2)).T
    return author, topic, rng.normal(size=AUTHORS), rng.normal(size=(USERS, 4))


@pytest.fixture(scope="module")
def log(truth, tmp_path_factory):
    rng, (author, topic, appeal, taste) = np.random.default_rng(1), truth
    user, item = rng.integers(USERS, size=EVENTS), known_logs.arriving(rng, EVENTS, ITEMS)
    return known_logs.write(
        tmp_path_factory.mktemp("log"),
        rng,
        appeal[author[item]] + taste[user, topic[item]],
        {"user": user, "item": item},
        {"author": author, "topic": topic},
    )


@pytest.fixture(scope="module")
def plain(log):
    return trained(log.data, history=0)


@pytest.fixture(scope="module")
def with_always_on(log):
    return trained(dataclasses.replace(log.data, always_on=("author", "topic")), history=0)


def test_always_on_columns_cost_hits_nothing(log, plain, with_always_on):
    assert log.best_ne < plain.ne < 1.06 * log.best_ne
    assert with_always_on.ne == pytest.approx(plain.ne, rel=1e-4)


def test_a_miss_is_scored_from_its_always_on_columns(truth, with_always_on):
    rng, (*_, appeal, taste) = np.random.default_rng(2), truth
    user, author, topic = rng.integers([USERS, AUTHORS, 4], size=(20_000, 3)).T
    logits = appeal[author] + taste[user, topic]
    labels, trainer = rng.logistic(size=len(logits)) < logits, with_always_on.trainer
    columns = {"user": user, "item": ITEMS + user, "author": author, "topic": topic}
    inputs = trainer.harness.schema.encoding.encode(columns)
    served, found = trainer.compiled(trainer.harness.serve)(inputs)
    assert not found.any()
    assert known_logs.ne(served[:, 0], labels) < 1.05 * known_logs.ne(logits, labels)


def test_noise_in_the_items_and_the_context_costs_little(log, plain):
    data = known_logs.with_noise(log.data, "items", "categories", count=24)
    data = known_logs.with_noise(data, "context", "numbers", count=24)
    assert trained(data, history=0).ne < 1.005 * plain.ne


@pytest.mark.parametrize(("deciding", "width"), [("user ID", 384), ("user vector", 16)])
def test_vectors_come_near_the_best_possible(deciding, width, tmp_path):
    log = known_logs.vectors(tmp_path, deciding, width)
    assert log.best_ne < trained(log.data, history=0).ne < 1.1 * log.best_ne


def test_a_new_item_is_scored_by_the_words_of_its_title(tmp_path):
    log = known_logs.titles(tmp_path)
    served = trained(log.data, history=0).logits
    first = np.unique(log.items, return_index=True)[1]  # No event has yet told of these items.
    first = first[first > len(served) // 2]
    ours, best = (known_logs.ne(z[first], log.labels[first]) for z in (served, log.logits))
    assert ours < 1.1 * best < 0.9
