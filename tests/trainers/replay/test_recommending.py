"""Replays a log with only positives, on which each system recommends before each event."""

import numpy as np
import pyarrow as pa
import pytest

from jmemlayer.serving.id_rules import UNKNOWN_USER
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.ranker.model import Ranker
from jmemlayer.trainers.replay.compare import prepare, run_systems
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.replay.requests import Requests
from jmemlayer.trainers.replay.systems import MAIN, System

EVENTS, HALF, START = 500, 250, 1_700_000_000
OLD, NEW = 1100, 200  # More items than a shortlist holds.
SETTINGS = Settings(dim=8, batch_size=16, capacity=4096, embedding_capacity=4096)
DELAYS = Delays(2, 5, 200, checkpoint_age=100, feature_delay=300, new_item_interval=100)
SYSTEMS = [*MAIN, System("predictor", "", "streamed")]
BORN = np.append(np.full(OLD, START - 10_000), START + 15 * np.arange(NEW))


def make_log():
    """Users choose among the newest items, and one in ten is logged out."""
    rng = np.random.default_rng(0)
    time = START + np.sort(rng.integers(15 * NEW, size=EVENTS))
    item = np.searchsorted(BORN, time, side="right") - rng.geometric(0.25, EVENTS)
    user = np.where(rng.random(EVENTS) < 0.1, UNKNOWN_USER, rng.integers(20, size=EVENTS))
    items = np.arange(OLD + NEW)
    return (
        {"t": time, "user": user, "item": item},
        {"item": items, "born": BORN, "author": items % 7, "topic": items % 31},
    )


def read(tables, folder):
    events, items = ([pa.table(columns)] for columns in tables)
    data = Data(events, "user", "item", "t", always_on=("author",), items=items, item_time="born")
    return prepare(data, SETTINGS, Ranker, DELAYS, folder)


def run(experiment, systems, folder):
    """Each system's lists. An item's ID is its position among the keys."""
    outcomes = run_systems(experiment, systems, folder)
    return {system.name: outcome.answers for system, outcome in outcomes.items()}


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return read(make_log(), tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def lists(experiment, tmp_path_factory):
    return run(experiment, SYSTEMS, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def asked(experiment):
    """For each event that should be evaluated: its time, its item, and its user's earlier items."""
    events, cases = experiment.log.events, []
    rows = list(zip((events.time // 10**6).tolist(), events.user, events.item, strict=True))
    for position, (time, user, item) in enumerate(rows[HALF:], HALF):
        past = [(t, i) for t, u, i in rows[:position] if u == user != UNKNOWN_USER]
        if item not in [i for _, i in past]:
            cases.append((time, item, {i for t, i in past if t < time}))
    return cases


def test_repeats_are_left_out_and_a_users_past_is_excluded(experiment, asked):
    log = experiment.log
    assert HALF / 2 < len(asked) == len(log.evaluated) < HALF
    assert (log.events.user[log.evaluated] == UNKNOWN_USER).sum() > 10
    requests = Requests(log, log.dataset.schema)
    for event, (time, item, past) in enumerate(asked):
        request = requests.before(event)
        assert np.asarray(request.inputs["t"]).tolist() == [time * 10**6]
        assert (request.wanted, set(request.excluded)) == (item, past)


def test_a_log_of_nothing_but_repeats_is_refused(tmp_path):
    events, items = make_log()
    with pytest.raises(InputError, match="nothing new to recommend"):
        read(
            (events | {"user": np.ones(EVENTS, int), "item": np.ones(EVENTS, int)}, items), tmp_path
        )


@pytest.mark.slow
def test_the_memory_layer_lists_what_a_predictor_does_after_its_deltas(lists):
    ours, real = lists["memory_layer"], lists["predictor"]
    np.testing.assert_array_equal(ours.found, real.found)
    # The two are compiled apart, so two scores that differ only by rounding may swap.
    assert (ours.items == real.items).all(axis=1).mean() >= 0.98
    assert (ours.items == lists["conventional"].items).all(axis=1).mean() < 0.5


@pytest.mark.slow
def test_each_system_recommends_ten_of_the_items_that_it_holds(lists, asked):
    for name, (items, found) in lists.items():
        served_from = 2 + (np.ceil(BORN / 100) * 100 if name == "conventional" else BORN)
        for (time, item, past), ten, holds in zip(asked, items, found, strict=True):
            assert len(set(ten) - past - {-1}) == 10, name
            assert (served_from[ten] <= time).all(), name
            assert holds == (served_from[item] <= time), name


@pytest.mark.slow
def test_no_list_depends_on_the_future(experiment, lists, asked, tmp_path):
    """The next event's item differs, and after it users, items, times and the catalogue."""
    last = next(n for n in range(100, EVENTS) if asked[n - 1][0] < asked[n][0] < asked[n + 1][0])
    cut, (events, items) = asked[last][0], make_log()
    rng, later, unborn = np.random.default_rng(1), events["t"] > cut, cut < BORN
    events["item"] = np.where(events["t"] >= cut, rng.permutation(OLD)[:EVENTS], events["item"])
    events["user"] = np.where(later, rng.permutation(events["user"]), events["user"])
    events["t"] = events["t"] + later * rng.integers(900, size=EVENTS)
    items["born"] = BORN + 3 * unborn
    items["author"], items["topic"] = (items[name] + unborn for name in ("author", "topic"))
    for name, changed in run(read((events, items), tmp_path), MAIN, tmp_path).items():
        before, after = np.split(lists[name].items, [last + 1])
        np.testing.assert_array_equal(changed.items[: last + 1], before, err_msg=name)
        assert (changed.items[last + 1 : last + 50] != after[:49]).any()
