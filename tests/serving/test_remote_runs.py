"""Publishing and streaming through a real S3 server and a real Redis."""

import contextlib
import socket

import numpy as np
import pytest

from jmemlayer import serving
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.inspection import inspect
from jmemlayer.serving.streaming import versions
from jmemlayer.storage import paths, watching
from support.brokers import Broker, eventually
from support.object_store import shared_server
from support.streaming import EXAMPLE, Model, Run, open_streamer, score, served, train, trained


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setattr(watching, "_ASKING_SECONDS", 0.05)
    with shared_server() as server:
        yield server


@pytest.mark.slow
def test_an_artifact_is_published_once_and_loaded(s3):
    url, model = s3.new_url(), Model()
    train(model, np.random.default_rng(0))
    serving.publish(url, model, score, EXAMPLE)
    assert served(serving.Predictor.load(url)) == trained(model)
    with pytest.raises(FileExistsError, match=url):
        serving.publish(url, model, score, EXAMPLE)
    with pytest.raises(ValueError, match="redis://"):
        open_streamer(s3.new_url(), model)


def has_heard_of(follower, count):
    with contextlib.suppress(paths.StoreError):
        return len(follower._snapshots()) == count


@pytest.mark.slow
def test_deltas_flow_while_the_store_is_away_and_snapshots_resume(s3):
    url = s3.new_url()
    with Broker() as broker, Run(url, broker, keep=2) as run:
        run.advance()
        with s3.away():
            with pytest.raises(paths.StoreError, match="no answer"):
                run.streamer.snapshot(run.model)
            eventually(lambda: run.follow().errors)
            run.advance()
            assert run.agrees() and not run.follow().rejected_snapshots
        run.streamer.snapshot(run.model)
        earlier = trained(run.model)
        # The store stalls just after the follower has heard of that snapshot.
        eventually(lambda: has_heard_of(run.follower, 2))
        with socket.create_server(("127.0.0.1", 0)) as silent, s3.replaced_by(silent):
            run.advance()
            assert run.agrees()
            assert not all(fetch.done() for fetch in run.follower._streams.values())
        run.advance()
        run.streamer.snapshot(run.model)
        assert [path.name for path in artifact.snapshots(url)] == ["00000001", "00000002"]
        report = inspect(url, id=7)
        assert report["snapshots"][-1]["bytes"] == sum(
            s3.objects(f"{url}/snapshots/00000002").values()
        )

        versions.rollback(url, 1)
        eventually(lambda: run.follow().rolled_back)
        assert served(run.replica.predictor) == earlier
        versions.release(url)
        eventually(run.agrees)
