import numpy as np
import pytest

from jmemlayer.trainers.data.times import NEVER
from jmemlayer.trainers.online.pool import Pool


def test_new_rows_jump_the_queue_and_the_cycle_goes_on():
    pool = Pool(np.array([0] * 10 + [6, 5, 7, 7, 9]), start=0)
    assert pool.turn(0, 4).rows.tolist() == [0, 1, 2, 3]
    turn = pool.turn(8, 4)
    assert (turn.rows.tolist(), turn.new) == ([11, 10, 12, 4], 3)
    assert pool.turn(8, 4).rows.tolist() == [13, 5, 6, 7]


def test_rows_can_be_added_changed_and_retired():
    pool = Pool(np.zeros(0), start=5)
    pool.schedule(np.arange(3), np.array([0, 0, 8]), np.full(3, NEVER))
    assert pool.turn(5, 8).rows.tolist() == [0, 1]
    pool.schedule(np.array([0]), np.array([0]), np.array([1]))
    turn = pool.turn(8, 8)
    assert (turn.rows.tolist(), turn.new, turn.retired.tolist()) == ([2, 1], 1, [0])
    assert not pool.urgent


@pytest.mark.parametrize("seed", range(3))
def test_only_what_exists_is_written_and_none_waits_long(seed):
    rng = np.random.default_rng(seed)
    arrival = rng.integers(-50, 200, 300)
    retirement = np.where(rng.random(300) < 0.5, arrival + rng.integers(1, 99, 300), NEVER)
    pool, written, retired = Pool(arrival, retirement, start=0), np.maximum(arrival, 0), []
    for now in range(300):
        resumed = Pool(arrival, retirement)
        resumed.set_state(pool.get_state())
        turn = pool.turn(now, 16)
        np.testing.assert_equal(resumed.turn(now, 16), turn)
        exists = (arrival <= now) & (now < retirement)
        assert exists[turn.rows].all() and pool.size == resumed.size == exists.sum()
        assert set(turn.rows[: turn.new]) == set(np.flatnonzero((arrival == now) & (now > 0)))
        written[turn.rows] = now
        assert (now - written[exists]).max() <= 300 // 12
        retired += turn.retired.tolist()
    assert sorted(retired) == np.flatnonzero((retirement > 0) & (retirement < 300)).tolist()
