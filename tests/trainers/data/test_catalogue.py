import numpy as np
import pytest

from jmemlayer.trainers.data import catalogue
from jmemlayer.trainers.data.catalogue import Catalogue


@pytest.mark.parametrize("seed", range(3))
def test_updates_match_a_dict(monkeypatch, seed):
    monkeypatch.setattr(catalogue, "_MIN_RECENT_KEYS", 16)
    rng, items, model = np.random.default_rng(seed), Catalogue(), {}
    universe = np.append(rng.integers(-(2**63), 2**63, 300), [0, -1])
    for _ in range(60):
        keys = rng.choice(universe, rng.integers(20))
        arrival, before = rng.integers(3, size=len(keys)), dict(model)
        model.update(zip(keys.tolist(), arrival.tolist(), strict=True))
        changed = items.update({"keys": keys, "arrival": arrival, "retirement": 0 * arrival})
        assert set(items.keys[changed]) == {key for key, _ in model.items() - before.items()}
        assert list(zip(items.keys, items.arrival, strict=True)) == list(model.items())
        rows = {key: row for row, key in enumerate(model)}
        assert items.rows_of(universe).tolist() == [rows.get(key, -1) for key in universe]
    assert Catalogue((), items.records()).describe() == items.describe()
