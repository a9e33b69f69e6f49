"""The log's order is that of an independent sort, whichever way its rows come."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from jmemlayer.trainers.data import batching, event_log
from jmemlayer.trainers.data.event_log import EventLog
from jmemlayer.trainers.data.events import Events

SIZE = 6000


def make_events(span):
    """Few users and items, so that many events differ only in their label or their feature."""
    rng = np.random.default_rng(span)
    time, (user, item) = np.sort(rng.integers(-span, span, SIZE)), rng.integers(-2, 2, (2, SIZE))
    text = pa.array(["a", "é", "", None]).take(rng.integers(4, size=SIZE))
    return Events(time, user, item, np.zeros(SIZE, "S1"), rng.random((SIZE, 2)) < 0.5, {"f": text})


def as_rows(events):
    columns = (x.tolist() for x in (events.time, events.user, events.item, events.labels))
    return list(zip(*columns, events.features["f"].to_pylist(), strict=True))


def place_of(row):
    """Runs that were saved part of the way through a log rely on this order never changing."""
    mixed = 0
    for key in row[:3]:
        mixed = (mixed ^ key % 2**64) * 0x9E3779B97F4A7C15 % 2**64
        mixed ^= mixed >> 29
    return row[0], mixed * 0xBF58476D1CE4E5B9 % 2**64, row[3], row[4] is None, row[4] or ""


@pytest.mark.parametrize("span", [3, 1000, 2**62])
@pytest.mark.parametrize("disorder", [0, 20, 10**6])
def test_any_order_of_rows_gives_one_log(tmp_path, monkeypatch, span, disorder):
    monkeypatch.setattr(batching, "BATCH_ROWS", 500)
    monkeypatch.setattr(event_log, "_DISTINCT_ROWS", 500)
    monkeypatch.setattr(event_log, "_SPAN_ROWS", 1000)
    events = make_events(span)
    given = events[np.argsort(np.arange(SIZE) + np.random.default_rng(0).random(SIZE) * disorder)]
    log = EventLog((given[i : i + 300] for i in range(0, SIZE, 300)), 2, ["f"], tmp_path)
    expected = sorted(as_rows(events), key=place_of)
    assert as_rows(log.read(0, SIZE)) == expected
    assert as_rows(log.first(2000).read(1234, SIZE)) == expected[1234:2000]
    assert log.sample("f", 7).to_pylist() == [row[4] for row in expected[::7]]
    assert sorted(np.concatenate(list(log.distinct_users()))) == [-2, -1, 0, 1]
    log.convert("f", pc.binary_length)
    for start, stop in [(0, 10), (990, 1000), (990, 1010), (1500, 1600), (5990, SIZE)]:
        lengths = [None if row[4] is None else len(row[4].encode()) for row in expected[start:stop]]
        assert log.read(start, stop).features["f"].to_pylist() == lengths
    # A log that is nearly in order is written only once.
    assert (tmp_path / "events.arrow").exists() == (disorder < SIZE and span > 3)
    log.close()


def test_a_column_that_is_lists_in_one_part_and_text_in_another_is_text(tmp_path):
    def part(time, cell):
        keys, labels = np.array([time]), np.ones((1, 1), bool)
        return Events(keys, keys, keys, np.zeros(1, "S1"), labels, {"f": pa.array([cell])})

    log = EventLog([part(2, [0.5, 1.5]), part(1, "[2.5, 3.5]")], 1, ["f"], tmp_path)
    assert log.read(0, 2).features["f"].to_pylist() == ["[2.5, 3.5]", "0.5,1.5"]
    log.close()
