"""Replays a small log whose times are whole seconds, so that events fall on every boundary."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jmemlayer as jml
from jmemlayer.kernels.quantization import round_trip
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.labels import parse_labels
from jmemlayer.trainers.online.harness import Variant
from jmemlayer.trainers.ranker.model import Ranker
from jmemlayer.trainers.replay import clock
from jmemlayer.trainers.replay import run as replay
from jmemlayer.trainers.replay.compare import prepare, run_systems
from jmemlayer.trainers.replay.conventional import Rebuilt
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.replay.servers import Direct, Scored
from jmemlayer.trainers.replay.systems import ABLATIONS, MAIN, System, Training

pytestmark = pytest.mark.slow

EVENTS, HALF, BATCH, LISTED, START = 3000, 1500, 64, 300, 1_700_000_000
CHANGES_AFTER = 70
SETTINGS = Settings(dim=8, batch_size=BATCH)
DELAYS = Delays(5, 20, 200, checkpoint_age=100, feature_delay=300, new_item_interval=50)
SHARING = [system for system in MAIN + ABLATIONS if system.training == Training()]
SHARING += [System("predictor", "", "streamed"), System("float", "", "float")]
STRIPPED = System(
    "stripped", "", training=Training(Variant("before", l2_rate=0.5), always_on=False, pool=False)
)


def make_log():
    rng = np.random.default_rng(0)
    born = START + 10 * np.arange(LISTED) - 200
    time = START + np.sort(rng.integers(2500, size=EVENTS))
    newest = np.searchsorted(born, time, side="right")
    item = newest - 1 - (newest * rng.random(EVENTS) ** 3).astype(int)
    unlisted = rng.random(EVENTS) < 0.05
    item[unlisted] = LISTED + rng.integers(100, size=unlisted.sum())
    user = rng.integers(50, size=EVENTS)
    click = rng.logistic(size=EVENTS) < 3 * (item % 2) + user % 2 - 2
    # Every tenth item gets a second record, with another size.
    items, users = np.append(np.arange(LISTED), np.arange(0, LISTED, 10)), np.arange(50)
    born, size = np.append(born, born[::10] + CHANGES_AFTER), items % 2 + rng.random(len(items))
    size[LISTED:] += 1
    return (
        {"t": time, "user": user, "item": item, "hour": rng.random(EVENTS), "click": click},
        {"item": items, "born": born, "author": items % 7, "size": size},
        {"user": users, "plan": users % 2},
    )


def read(tables, folder):
    paths = [folder / f"{name}.parquet" for name in ("e", "i", "u")]
    for path, columns in zip(paths, tables, strict=True):
        pq.write_table(pa.table(columns), path)
    labels = parse_labels(["click"])
    data = Data(paths[0], "user", "item", "t", labels, ("hour",), ("author",), *paths[1:], "born")
    return prepare(data, SETTINGS, Ranker, DELAYS, folder)


class Bulk(Direct):
    """The conventional cache the slow way: all rows of both records, after every step."""

    def __init__(self, learner, delays):
        super().__init__(learner, delays)
        self.tower = learner.trainer.compiled(lambda m, t: self.harness.embed(m, "item", t))
        items, self.rows = np.arange(len(self.log.keys)), {}
        self.records = [self.log.item_tokens(items, time) for time in (0, 2**62)]

    def advance(self, now):
        if self.learner.steps not in self.rows:
            self.rows[self.learner.steps] = [self.tower(tokens) for tokens in self.records]

    def gather(self, pairs):
        now, born = pairs.times // 10**6 - 5, self.log.arrival[pairs.items] // 10**6
        rebuild, job = now // 200 * 200, -(-born // 50) * 50
        rebuilt = born <= rebuild - 300
        checkpoint = np.where(rebuilt, rebuild, job // 200 * 200) - 100
        changed = np.where(rebuilt, np.maximum(rebuild - 300, job), job) >= born + CHANGES_AFTER
        step_times = self.learner.experiment.schedule.step_times // 10**6
        steps = np.minimum((step_times <= checkpoint[:, None]).sum(axis=1), self.learner.steps)
        where = zip(steps.tolist(), changed.tolist(), pairs.items, strict=True)
        return np.stack([self.rows[s][c][item] for s, c, item in where]), pairs.user_tokens

    def traced(self, model, inputs, gathered):
        rows, users = round_trip(gathered[0]), self.user_rows(model, gathered[1])
        with jml.as_served():
            return Scored.of(self.harness.score_rows(model, inputs, rows, users), rows[:, 0] < 1e9)


def run(experiment, systems, folder):
    outcomes = run_systems(experiment, systems, folder)
    return {system.name: outcome for system, outcome in outcomes.items()}


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return read(make_log(), tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def outcomes(experiment, tmp_path_factory):
    prompt = Delays(5, 20, 0.001, checkpoint_age=0, feature_delay=0, new_item_interval=0.001)
    systems = [
        *SHARING,
        System("prompt_rebuilds", "", "prompt"),
        System("bulk", "", "bulk"),
        STRIPPED,
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(replay._DIRECT, "bulk", Bulk)
        patch.setitem(replay._DIRECT, "prompt", lambda learner, _: Rebuilt(learner, prompt))
        return run(experiment, systems, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def facts(experiment):
    """Each evaluated event's time, its item's arrival, and when that was first trained on."""
    times, items = (
        (experiment.log.events.time // 10**6).tolist(),
        experiment.log.events.item.tolist(),
    )
    arrivals, trained = dict(enumerate(make_log()[1]["born"][:LISTED].tolist())), {}
    for time, item, step in zip(times, items, trained_at(experiment), strict=True):
        arrivals.setdefault(item, time)
        trained.setdefault(item, step)
    return np.array([times, [arrivals[i] for i in items], [trained[i] for i in items]])[:, HALF:]


def trained_at(experiment):
    return experiment.schedule.trained_at(np.arange(EVENTS)) // 10**6


@pytest.mark.parametrize("batch_size", [4, BATCH])
def test_an_event_is_trained_on_within_the_timeout_and_no_batch_overflows(experiment, batch_size):
    schedule = clock.plan(experiment.log, batch_size, DELAYS)
    times, offline = experiment.log.events.time, schedule.offline * batch_size
    assert 0 < offline < HALF and times[offline - 1] <= times[HALF] - (5 + 800) * 10**6
    waits = (schedule.trained_at(np.arange(EVENTS)) - times)[offline:]
    assert waits.min() == 0 and waits.max() <= 20 * 10**6
    sizes = np.diff(schedule.ends, prepend=0)
    assert sizes.sum() == EVENTS and sizes.min() >= 0 and sizes.max() <= batch_size
    assert (sizes[: schedule.offline] == batch_size).all()
    assert batch_size == 4 or waits.max() > 15 * 10**6


def test_each_system_finds_an_item_exactly_when_it_should(experiment, outcomes, facts):
    time, arrival, trained = facts
    expected = {
        "memory_layer": arrival,
        "predictor": arrival,
        "conventional": np.ceil(arrival / 50) * 50,
        "no_streaming": arrival // 200 * 200 + 200,
        "stripped": trained,
    }
    for name, written in expected.items():
        found = outcomes[name].answers.found
        assert (time == written + 4).any() and (time == written + 5).any()
        np.testing.assert_array_equal(found, time >= written + 5, err_msg=name)
        np.testing.assert_array_equal(outcomes[name].scored, found | (name != "conventional"))
    assert outcomes["upper_bound"].answers.found.all()
    np.testing.assert_array_equal(replay.evaluated(experiment).unseen, time < trained + 5)


def test_a_conventional_miss_gets_the_rate_so_far(experiment, outcomes, facts):
    _, logits, found = outcomes["conventional"].answers
    times, labels = experiment.log.events.time // 10**6, experiment.log.events.labels[:, 0]
    rates = [labels[times <= time - 5].mean() for time in facts[0][~found]]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits[~found, 0])), rates, atol=1e-4)


def test_conventional_rows_are_of_an_older_checkpoint_and_an_older_record(outcomes):
    _, logits, found = outcomes["conventional"].answers
    np.testing.assert_allclose(logits[found], outcomes["bulk"].answers[1][found], atol=1e-3)
    assert np.abs(logits - outcomes["memory_layer"].answers[1])[found].max() > 0.05


def test_rows_are_as_stale_as_the_delays_say(experiment, outcomes, facts):
    def seconds(name, kept=True):
        return outcomes[name].staleness[outcomes[name].answers.found & kept, 0]

    age = facts[0] - facts[1]
    rebuilt = seconds("conventional", age > 505)
    assert (rebuilt.min(), rebuilt.max()) == (105, 304)
    assert 304 < seconds("conventional").max() < 105 + 300 + 2 * 200
    # The pool takes 64 of at most 400 rows every 20 seconds, and more beside each batch.
    listed = experiment.log.events.item[HALF:] < LISTED
    pooled = seconds("memory_layer", listed)
    assert 5 == pooled.min() < pooled.max() < 5 + 7 * 20
    assert 200 < seconds("no_streaming", listed).max() < 5 + 7 * 20 + 200
    # As in `train`, only its own events refresh an item that the catalogue lacks.
    assert seconds("memory_layer", ~listed).max() > 1000


def test_the_memory_layer_scores_as_a_predictor_does_after_its_deltas(outcomes):
    ours, real, exact = (
        outcomes[name].answers.served_logits for name in ("memory_layer", "predictor", "float")
    )
    np.testing.assert_allclose(ours, real, atol=2e-5)
    assert 1e-4 < np.abs(ours - exact).max() < 0.05


def test_the_systems_differ_from_training_only_by_their_delays(experiment, outcomes):
    times = experiment.log.events.time
    steps = np.unique(trained_at(experiment))
    previous_step = steps[np.searchsorted(steps, trained_at(experiment)[HALF:]) - 1]
    caught_up = times[HALF:] // 10**6 >= previous_step + 5

    trained, best, _ = outcomes["upper_bound"].answers
    kept = outcomes["conventional"].answers.found & caught_up
    # Training rounds its rows to int8, and has seen the earlier events of its own batch.
    assert np.median(np.abs(best - trained)[kept]) < 0.003
    errors = [
        np.abs(outcomes[name].answers.served_logits - best)[kept].mean()
        for name in ("prompt_rebuilds", "memory_layer", "conventional")
    ]
    assert errors == sorted(errors)


def test_a_conventional_cache_with_no_delays_is_the_upper_bound_in_int8(outcomes):
    _, logits, found = outcomes["prompt_rebuilds"].answers
    np.testing.assert_array_equal(found, outcomes["memory_layer"].answers.found)
    assert 1e-4 < np.abs(logits - outcomes["upper_bound"].answers[1])[found].max() < 0.05


def test_no_system_sees_the_future(experiment, outcomes, tmp_path):
    """After the cut, all differs: labels, IDs, times, columns' kinds, and the catalogue."""
    cut = experiment.log.events.time[2100] // 10**6  # Inside a batch, and a page.
    events, items, users = make_log()
    rng, later = np.random.default_rng(1), events["t"] > cut
    changes = {"t": rng.integers(900, size=EVENTS), "user": np.arange(EVENTS), "hour": 7.5}
    for name, change in (changes | {"item": 1000 * rng.integers(900, size=EVENTS)}).items():
        events[name] = events[name] + later * change
    events["click"] = events["click"] ^ later
    unborn = items["born"] > cut
    items["born"] = items["born"] + 3 * unborn
    items["size"] = np.where(unborn, "1;2;3", items["size"].astype(str))
    changed = read((events, items, users), tmp_path)
    # The first are those of the hashing trick, on whose predictions a size has an effect.
    hashed = [
        dataclasses.replace(e.log.warm_up_capacities, user_memory=0) for e in (changed, experiment)
    ]
    assert hashed[0] == hashed[1]
    assert changed.log.dataset.schema.capacities != experiment.log.dataset.schema.capacities

    same = EVENTS - later.sum() - HALF
    # Arrivals share a step if no request could tell, so the last steps depend on later requests.
    trained = (trained_at(experiment)[HALF:] <= cut - 5).sum()
    assert same - 30 < trained < same
    for name, outcome in run(changed, SHARING, tmp_path).items():
        sizes = trained, same, same
        for ours, theirs, size in zip(outcome.answers, outcomes[name].answers, sizes, strict=True):
            np.testing.assert_array_equal(ours[:size], theirs[:size], err_msg=name)
        assert (outcome.answers[1][same:] != outcomes[name].answers[1][same:]).any()


def test_each_ablation_changes_one_thing():
    def flat(system):
        training = dataclasses.asdict(system.training)
        serving = "int8" if system.serving == "float" else system.serving  # It follows the variant.
        return {"serving": serving, **training.pop("variant"), **training}.items()

    changes = [tuple(flat(system) - flat(MAIN[1])) for system in ABLATIONS]
    assert {len(change) for change in changes} == {1}
    assert len(set(changes)) == 7
