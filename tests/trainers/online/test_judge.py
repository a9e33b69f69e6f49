"""The gate's rule, on a model whose skill is known and whose bias is learned online."""

import numpy as np
import pyarrow as pa
import pytest

from jmemlayer.storage import processes
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.judge import Judge
from jmemlayer.trainers.online.metrics import Predictions, log_losses

BATCH = 256
APPEAL = np.random.default_rng(0).normal(0, 1.3, (1000, 2)) + np.array([-0.7, -4.5])


class World:
    def __init__(self, check_every=4):
        self.judge, self.rng = Judge(["click", "like"], ["tab"]), np.random.default_rng(1)
        self.bias = self.served_bias = np.zeros(2)
        self.skill, self.retired = APPEAL, np.zeros(len(APPEAL), bool)
        self.shown = ~self.retired
        self._check_every, self._steps, self.worst = check_every, 0, 0

    def score(self, items):
        found = ~self.retired[items]
        return np.where(found[:, None], self.skill[items], 3) + self.bias, found

    def train(self, events, shift=0.0):
        """Returns the verdicts."""
        verdicts = []
        for _ in range(events // BATCH):
            items = self.rng.choice(np.flatnonzero(self.shown & ~self.retired), BATCH)
            labels = self.rng.logistic(size=(BATCH, 2)) < APPEAL[items] + shift
            logits, found = self.score(items)
            tabs = {"tab": pa.array(["x"] * BATCH)}
            batch = Events(items, items, items, items.astype("S"), labels, tabs)
            self.judge.add(batch, Predictions(logits, logits, found))
            self.bias = self.bias + 0.5 * (labels - 1 / (1 + np.exp(-logits))).mean(axis=0)
            self._steps += 1
            if self._steps % self._check_every == 0:
                verdicts.append(self.judge.verdict(lambda sample: self.score(sample.events.item)))
                self.served_bias = self.bias if verdicts[-1] is True else self.served_bias
                self.worst = max(self.worst, self.live_loss())
        return verdicts

    def live_loss(self):
        """Expected, of the served model, over that of a perfect one."""
        rate = 1 / (1 + np.exp(-APPEAL))
        served, best = (
            (rate * log_losses(np.True_, z) + (1 - rate) * log_losses(np.False_, z)).sum(axis=0)
            for z in (APPEAL + self.served_bias, APPEAL)
        )
        return (served / best).max()


@pytest.mark.parametrize("check_every", [2, 7, 40])
@pytest.mark.parametrize("fault", [np.inf, -np.inf])
def test_a_burst_is_held_back_and_the_gate_reopens(check_every, fault):
    world = World(check_every)
    assert set(world.train(60_000)) == {True}
    verdicts = world.train(5_000, fault) + world.train(80_000)
    assert verdicts[-1] is True and world.worst < 1.1
    assert world.judge.closures == 1 or check_every == 40


@pytest.mark.parametrize("before", [100_000, 110_000, 120_000])
def test_a_burst_that_the_model_learns_at_once_is_not_a_lasting_change(before):
    world = World(check_every=1)
    world.train(before)
    world.bias = world.bias + 20
    assert True not in world.train(10_000, np.inf)


@pytest.mark.parametrize("shift", [-1.5, 1.5, [0, 2.5]])
def test_a_lasting_change_of_rate_gets_through_and_becomes_the_standard(shift):
    world = World()
    world.train(60_000)
    assert world.train(15_000, shift)[-1] is not True
    assert world.train(30_000, shift)[-1] is True  # It must first learn the rare label's new rate.
    assert set(world.train(60_000, shift)) == {True}
    np.testing.assert_allclose(world.served_bias, np.broadcast_to(shift, 2), atol=0.4)
    assert world.train(3_000, np.inf)[-1] is not True


def test_a_slow_drift_and_retired_items_never_close_it():
    world = World()
    for step in range(30):
        world.retired[: 30 * step] = True
        assert set(world.train(10_000, 0.04 * step)) == {True}


def test_a_label_that_is_stuck_never_gets_through_even_after_a_restart():
    world = World(check_every=16)
    world.train(30_000)
    world.train(50_000, np.inf)
    state = processes.unpack(processes.pack(world.judge.get_state()))
    world.judge = Judge(["click", "like"], ["tab"])
    world.judge.set_state(state)
    assert True not in world.train(250_000, np.inf)
    assert world.judge.events_held_back > 290_000


@pytest.mark.parametrize(
    ("skill", "reason"), [(APPEAL[::-1], "loss for"), (APPEAL * np.nan, "not finite")]
)
def test_a_model_that_breaks_with_no_fault_in_the_events_is_held_back_by_an_heir_too(skill, reason):
    world = World()
    world.train(20_000)
    heir = Judge(["click", "like"], ["new"])
    heir.set_state(world.judge.get_state(), inherited=True)
    assert heir.sample.events[:1].features["new"].to_pylist() == [None]
    for judge in world.judge, heir:
        assert judge.verdict(lambda sample: world.score(sample.events.item)) is True
    world.skill = skill
    for judge in world.judge, heir:
        assert reason in judge.verdict(lambda sample: world.score(sample.events.item))


@pytest.mark.parametrize("check_every", [2, 100])
def test_items_that_go_stale_never_close_it_but_a_burst_among_them_does(check_every):
    world = World(check_every)
    for step in range(40):
        world.skill = np.where(world.shown[:, None], APPEAL, APPEAL - 1.5)
        world.shown[: 20 * step] = False
        world.train(3_000)
    assert world.judge.closures == 0
    assert world.train(30_000, np.inf)[-1] is not True
