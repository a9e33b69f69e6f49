"""A catalogue against a plain dict of every record."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from jmemlayer.serving.encoding.features import Feature
from jmemlayer.trainers.data import catalogue
from jmemlayer.trainers.data.catalogue import Catalogue, record_name, tower_columns
from jmemlayer.trainers.data.feature_stores import encode_column
from jmemlayer.trainers.data.times import ALWAYS, NEVER

FEATURES = (Feature("a"), Feature("b", "vector", length=2), Feature("c", "list", length=3))


def columns_of(contents):
    """Three columns that each tell the same small integer. None is unknown."""
    forms = (str, lambda n: f"[{n}, 1.5]", lambda n: "|".join(map(str, range(n))))
    return [
        pa.array([None if n is None else form(n) for n in contents], pa.string()) for form in forms
    ]


def parsed(keys, times, contents):
    records = {"keys": np.array(keys, np.int64), "arrival": np.array(times, np.int64)}
    records |= {"retirement": np.full(len(keys), NEVER), "spellings": np.zeros(len(keys), "S1")}
    for number, column in enumerate(columns_of(contents)):
        records |= encode_column(FEATURES[number], number, column)
    return records


def assert_reads(items, keys, at, contents):
    keys = np.asarray(keys)
    columns = tower_columns(FEATURES, items.tower_tokens(keys, items.rows_of(keys), at))
    for feature, cells in zip(FEATURES, columns_of(contents), strict=True):
        expected = feature.encode(cells)
        assert columns[feature.name].keys() == expected.keys()
        for part, array in expected.items():
            np.testing.assert_array_equal(columns[feature.name][part], array)


@pytest.mark.parametrize("times", [[ALWAYS], [10, 20, 30, 40], [ALWAYS, 10, 20, 30]])
def test_updates_match_a_dict(monkeypatch, times):
    monkeypatch.setattr(catalogue, "_MIN_RECENT_KEYS", 8)
    rng, items, model = np.random.default_rng(0), Catalogue(FEATURES), {}
    universe = [*rng.integers(-(2**63), 2**63, 60).tolist(), 0, -1]
    for _ in range(40):
        size, before = rng.integers(12), {key: dict(own) for key, own in model.items()}
        update = [rng.choice(values, size).tolist() for values in (universe, times, range(1, 5))]
        for key, time, content in zip(*update, strict=True):
            own = model.setdefault(key, {})
            own[max(own, default=ALWAYS) if time == ALWAYS else time] = content
        changed = items.update(parsed(*update))
        assert set(items.keys[changed]) == {key for key in model if model[key] != before.get(key)}
        assert items.keys.tolist() == list(model)
        assert items.arrival.tolist() == [min(own) for own in model.values()]

        at, histories = rng.integers(50, size=len(universe)), [model.get(k, {}) for k in universe]
        since = [
            max((t for t in own if t <= time), default=min(own, default=0))
            for own, time in zip(histories, at, strict=True)
        ]
        assert_reads(items, universe, at, [o.get(t) for o, t in zip(histories, since, strict=True)])
        assert_reads(items, universe, None, [own.get(max(own, default=0)) for own in histories])
        assert items.record_times(items.rows_of(np.array(universe)), at).tolist() == since
        moments, rows = items.changes(after=10, until=30)
        assert list(moments) == sorted(moments)
        assert set(zip(items.keys[rows], moments, strict=True)) == {
            (key, t) for key, own in model.items() for t in sorted(own)[1:] if 10 < t <= 30
        }
    assert Catalogue(FEATURES, items.records()).describe() == items.describe()


def test_an_item_that_keeps_changing_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(catalogue, "_MIN_PAST_RECORDS", 8)
    items = Catalogue(FEATURES)
    for time in range(100):
        items.update(parsed([7], [time], [1 + time % 5]))
        items.forget(time - 3 + 86_400 * 10**6)
    assert len(items.records()["keys"]) < 16 and items.arrival.tolist() == [0]
    # An event that is too late gets the first record, and never one from its future.
    assert_reads(items, [7] * 5, np.array([52, 96, 97, 98, 99]), [1, 2, 3, 4, 5])


def test_a_redefined_feature_keeps_each_record_apart():
    items = Catalogue(FEATURES, parsed([7, 7, 8], [1, 2, 1], [4, 2, 3]))
    rows, at = np.array([0, 0, 1]), np.array([1, 2, 2])
    text = Feature("a", "text", length=2)
    items.redefine(text, {record_name(7, 1): "old town", record_name(7, 2): "new town"})
    expected, _ = text.tokenize(["old town", "new town", None])
    np.testing.assert_array_equal(items.tokens(text, rows, at)[0], expected)

    items.redefine(longer := dataclasses.replace(FEATURES[2], length=8), {})
    assert np.count_nonzero(items.tokens(longer, rows, at)[1], axis=1).tolist() == [4, 2, 3]


def test_padded_lists_of_an_earlier_checkpoint_are_read():
    records = parsed([7, 8], [1, 1], [3, 1])
    del records["tokens2"], records["counts2"]
    records["ids2"], records["weights2"] = FEATURES[2].tokenize(columns_of([3, 1])[2])
    assert_reads(Catalogue(FEATURES, records), [8, 7], None, [1, 3])
