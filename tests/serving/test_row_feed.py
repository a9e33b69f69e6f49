"""Upserts and deletes keep a plain dict equal to the table."""

import numpy as np
import pytest

import jmemlayer as jml
from jmemlayer import serving
from jmemlayer.deltas import capture
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import versions
from jmemlayer.serving.streaming.row_feed import RowFeed
from support.streaming import Run, open_streamer, train


@pytest.mark.slow
def test_a_dict_stays_equal_through_evictions_backlogs_growth_and_a_rollback(tmp_path, monkeypatch):
    rows, upserted = {}, []

    def upsert(ids, values):
        assert (ids.dtype, values.dtype, len(set(ids))) == (np.int64, np.float32, len(values))
        rows.update(zip(ids.tolist(), values.tolist(), strict=True))
        upserted.extend(ids)

    def stored():
        items = run.model.memory.table.quantize().items()
        return dict(zip(items.ids.tolist(), items.rows.tolist(), strict=True))

    def followed():
        upserted.clear()
        while follower.poll():
            pass
        assert follower.stats().last_error is None
        return rows

    monkeypatch.setattr(capture, "ROW_BYTES_PER_DELTA", 300)  # So that each cut has many parts.
    feed = RowFeed(upsert, lambda ids: [rows.pop(each) for each in ids.tolist()])
    with Run(tmp_path) as run, serving.Follower(tmp_path, feed) as follower:
        assert followed() == {}
        for steps in 1, 1, 6, 6:
            train(run.model, run.rng, steps)
            assert run.streamer.flush(run.model) and followed() == stored()
        earlier, kept = stored(), run.streamer.snapshot(run.model)
        run.advance(2)
        assert followed() == stored() != earlier

        run.streamer.abort()
        run.model.memory.load(jml.resize(run.model.memory.table, 256))
        run.streamer = open_streamer(tmp_path, run.model)
        assert followed() == stored() and follower.stats().loads == 2 and not upserted

        versions.rollback(tmp_path, kept.name)
        assert followed() == earlier
        versions.release(tmp_path)
        assert followed() == stored()
    with pytest.raises(ValueError, match=r"\['memory', 'users'\], not 'items'"):
        RowFeed(upsert, print, "items").load(artifact.Artifact(kept))
