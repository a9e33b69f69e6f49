"""Real processes, killed at seeded moments. Each serves both logs, since starting one is slow."""

import contextlib
import time

import numpy as np
import pytest

from jmemlayer import serving
from jmemlayer.serving.artifacts import artifact
from support.brokers import PROGRAM, Broker, eventually, free_port
from support.streaming import served
from support.streaming_processes import Process

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("logs", [("folder", "redis") if PROGRAM else ("folder",)], ids="+".join)
def test_predictors_converge_after_kills_and_a_full_disk(tmp_path, logs):
    rng = np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(Broker()) if "redis" in logs else None
        streams = {str(tmp_path / log): broker.url if log == "redis" else None for log in logs}
        options = {"streams": streams, "checkpoint": str(tmp_path / "checkpoint")}
        trainer, second_trainer = (
            stack.enter_context(Process("trainer", seed=seed, **options)) for seed in range(2)
        )
        predictor, second_predictor = (
            stack.enter_context(Process("predictor", runs=list(streams))) for _ in range(2)
        )
        trainer.ask("start")
        predictor.ask("start")

        def a_moment():
            time.sleep(rng.uniform(0.05, 0.4))

        def converges():
            a_moment()
            wanted = trainer.ask("pause")
            eventually(lambda: predictor.ask("digest") == wanted)
            trainer.ask("resume")

        def all_runs(key, above):
            return all(s[key] > above[run][key] for run, s in trainer.ask("stats").items())

        converges()
        trainer.ask("save")
        a_moment()
        predictor.kill()
        predictor = second_predictor
        predictor.ask("start")
        converges()

        if broker:
            a_moment()
            broker.kill()
            a_moment()
            broker.start()
            converges()
            # Only the snapshot that the loss brings can serve a reader that starts now.
            eventually(lambda: trainer.ask("stats")[str(tmp_path / "redis")]["snapshots"] > 1)

        before = trainer.ask("fill")
        if broker:  # Also makes a snapshot due, which cannot be written.
            broker.client.flushall()
            eventually(lambda: all_runs("errors", before))
            broker.client.config_set("maxmemory", 1)
        eventually(lambda: all_runs("errors", before))
        time.sleep(1.2)
        stuck = trainer.ask("stats")
        assert all(stats["unsent_messages"] and stats["pending_rows"] for stats in stuck.values())
        assert all(s["snapshots"] == before[run]["snapshots"] for run, s in stuck.items())
        trainer.ask("free")
        if broker:
            broker.client.config_set("maxmemory", 0)
        converges()

        a_moment()
        trainer.kill()
        trainer = second_trainer
        trainer.ask("start")
        converges()


def test_two_processes_stream_one_sharded_table(tmp_path):
    options = {"run": str(tmp_path), "port": free_port()}
    with (
        Process("distributed", index=0, **options) as first,
        Process("distributed", index=1, **options) as second,
    ):
        (wanted, stats), (_, other) = first.answer(), second.answer()
    assert stats["snapshots"] == other["snapshots"] > 1 and stats["gate"] == "closed"
    assert (stats["errors"], other["messages"]) == (0, 0)
    assert served(serving.Predictor.load(tmp_path)) == wanted
    for later in artifact.snapshots(tmp_path)[1:]:
        later.rename(tmp_path / later.name)
    replica = serving.Predictor.replica(warm_up=False)
    with serving.Follower(tmp_path, replica) as follower:
        while follower.poll():
            pass
    assert served(replica.predictor) == wanted
