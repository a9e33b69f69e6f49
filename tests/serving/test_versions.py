"""A run's history, and going back in it."""

import json
import logging
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from jmemlayer import serving
from jmemlayer.cli.main import app
from jmemlayer.deltas import Position
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import versions
from jmemlayer.serving.streaming.snapshots import Snapshots
from jmemlayer.serving.streaming.thinning import DAY, HOUR, MINUTE
from jmemlayer.storage import paths
from support.brokers import broker_for, eventually
from support.object_store import shared_server
from support.streaming import Run, open_streamer, served, trained


def jmemlayer(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture(params=["folder", "s3"])
def run(request, tmp_path):
    if request.param == "folder":
        with Run(tmp_path, keep=3, metrics=lambda: {"ne": np.float32(0.5)}) as run:
            yield run
        return
    with (
        shared_server() as s3,
        broker_for("redis") as broker,
        Run(paths.locate(s3.new_url()), broker, keep=3, metrics=lambda: {"ne": 0.5}) as run,
    ):
        yield run


@pytest.mark.slow
def test_a_rollback_holds_across_pruning_and_restarts_until_it_is_released(run, caplog):
    def comes_to(state, follower=run.follower, replica=run.replica):
        eventually(
            lambda: [follower.poll()] and replica.predictor and served(replica.predictor) == state
        )

    caplog.set_level(logging.INFO, "jmemlayer")
    states = [trained(run.model)]
    for _ in range(2):
        run.advance()
        run.streamer.snapshot(run.model)
        states.append(trained(run.model))
    run.advance()
    assert run.agrees()
    live = run.follower.version
    eventually(lambda: run.follow().trainer)
    eventually(
        lambda: json.loads(jmemlayer("inspect", run.path).stdout)["trainer"]["version"] == live
    )

    for earlier in 2, 1:
        assert '"ne": 0.5' in jmemlayer("rollback", run.path).stdout
        comes_to(states[earlier])
    report = json.loads(jmemlayer("inspect", run.path).stdout)
    listed = report["snapshots"][1]
    assert report["rollback"]["version"] == listed["version"] == run.follower.version != live
    assert listed["metrics"] == {"ne": 0.5} and run.follower.stats().rolled_back
    assert (
        f"Serving version {listed['version']}, from {listed['path']} (rolled back)" in caplog.text
    )
    eventually(lambda: run.streamer.stats().rolled_back)

    run.streamer.abort()
    run.streamer = open_streamer(run.path, run.model, stream=run.stream, keep=1)
    run.advance()
    assert [int(path.name) for path in artifact.snapshots(run.path)] == [1, 3]
    replica = serving.Predictor.replica(warm_up=False)
    with serving.Follower(run.path, replica) as restarted:
        comes_to(states[1], restarted, replica)
        assert restarted.wait_until_ready(0) and restarted.version == run.follower.version
    run.follow()
    assert served(run.replica.predictor) == served(serving.Predictor.load(run.path)) == states[1]

    assert "Released" in jmemlayer("release", run.path).stdout
    eventually(run.agrees)
    assert not run.follower.stats().rolled_back and "(released)" in caplog.text
    assert "not rolled back" in jmemlayer("release", run.path).stdout

    run.streamer.abort()  # No trainer is needed. The version is one that a response gave.
    assert jmemlayer("rollback", run.path, "--to", live).exit_code == 0
    comes_to(states[1])


def test_what_cannot_be_rolled_back_to_is_refused_and_changes_nothing(tmp_path):
    with Run(tmp_path) as run:
        run.advance()
        run.streamer.close()
        assert versions.rollback(tmp_path).path.name == "00000000"
        shutil.rmtree(artifact.snapshot_path(tmp_path, 1) / "checkpoint")
        for words, cause in [
            ([tmp_path], "no snapshot earlier"),
            ([tmp_path, "--to", 7], "It has: 0 ("),
            ([tmp_path, "--to", "9" * 18 + ".1"], "keeps no snapshot for"),
            ([tmp_path, "--to", "yesterday"], "neither"),
            ([tmp_path, "--to", 1], "damaged"),
            ([tmp_path / "absent"], "does not exist"),
            ([artifact.snapshot_path(tmp_path, 0)], "is not a run"),
        ]:
            result = jmemlayer("rollback", *words)
            assert result.exit_code == 1 and cause in result.stderr
        assert artifact.held(tmp_path).name == "00000000"

        # A hold that cannot be read must not let the newest model out.
        assert run.follow().rolled_back
        (tmp_path / "snapshots/hold.json").write_text("{")
        assert run.follow().rolled_back and "hold.json" in run.follower.stats().last_error
        with serving.Follower(tmp_path, run.replica) as restarted:
            assert not restarted.poll()
        assert versions.release(tmp_path)


def test_the_history_is_bounded_and_reaches_back_minutes_hours_and_days(tmp_path):
    snapshots, times = Snapshots(tmp_path, keep=None), {}
    epoch, now = snapshots.new_epoch(), 1_800_000_000
    for number, wait in enumerate([37 * MINUTE] * 500 + [MINUTE + 1] * 200):
        now += wait
        (path := artifact.snapshot_path(tmp_path, number)).mkdir(parents=True)
        times[path] = now
        needed, _ = snapshots.added(path, artifact.Stream(Position(epoch, number), False, "", now))
        assert needed == max(0, number - 1) and len(artifact.snapshots(tmp_path)) <= 23
    ages = [now - times[path] for path in artifact.snapshots(tmp_path)]
    for age in MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY, 3 * DAY:
        assert any(age <= each <= 2.1 * age for each in ages), age
    assert 7 * DAY <= max(ages) <= 8 * DAY
