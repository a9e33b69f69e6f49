"""A streamer with a check of the user's own, or paused; and its heartbeat."""

import time

import jax.numpy as jnp
import numpy as np
import pytest

from jmemlayer import serving
from jmemlayer.serving.inspection import inspect
from jmemlayer.serving.streaming.gate import HeldBackError
from support.brokers import eventually
from support.streaming import Run, open_streamer, served, train, trained


def small_bias(model):
    return bool(jnp.abs(model.head.bias[0]) < 50) or "the bias is huge"


def shift_bias(run, by):
    run.model.head.bias[...] += by
    train(run.model, run.rng)


@pytest.mark.slow
def test_predictors_keep_the_last_state_that_passed_through_a_restart_and_the_end(tmp_path, caplog):
    with Run(tmp_path, check=small_bias, interval=0.01) as run:
        run.advance()
        train(run.model, run.rng)
        time.sleep(0.1)
        assert not run.agrees()  # Nothing goes out unchecked.
        eventually(lambda: run.streamer.update(run.model) or run.agrees())

        good = trained(run.model)
        shift_bias(run, 100)
        assert not run.streamer.flush(run.model)
        with pytest.raises(HeldBackError, match="the bias is huge"):
            run.streamer.snapshot(run.model)
        eventually(lambda: run.follow().gate == "closed")
        assert served(run.replica.predictor) == good
        assert run.streamer.stats().gate_reason == "the bias is huge"
        assert inspect(tmp_path)["trainer"]["gate_reason"] == "the bias is huge"
        assert "The gate is closed: the bias is huge" in caplog.text

        shift_bias(run, -100)
        eventually(lambda: run.streamer.update(run.model) or run.agrees())
        eventually(lambda: run.follow().gate == "open")
        assert run.follower.stats().loads == 1

        run.advance()
        good = trained(run.model)
        shift_bias(run, 100)
        run.streamer.abort()
        run.streamer = open_streamer(tmp_path, run.model, check=small_bias)
        train(run.model, run.rng)
        run.streamer.close(run.model)
        assert run.follow().trainer == "stopped"
        assert served(run.replica.predictor) == served(serving.Predictor.load(tmp_path)) == good


def test_a_state_that_passed_goes_out_even_if_the_next_fails_before_any_cut(tmp_path):
    verdicts = [True]
    with Run(tmp_path, check=lambda _: verdicts[-1], parameter_interval=1e-6) as run:
        for verdict in True, False:
            good = trained(run.model)
            verdicts.append(verdict)
            train(run.model, run.rng)
            run.streamer.update(run.model)
        eventually(lambda: run.follow().deltas == 1)
        assert served(run.replica.predictor) == good
        assert run.streamer.stats().gate_reason == "the model fails its check"

        verdicts.append(None)
        with pytest.raises(TypeError, match="returned None"):
            run.streamer.flush(run.model)

        # A trainer that starts with a bad model publishes as soon as it has a good one.
        verdicts.append(False)
        run.streamer.abort()
        run.streamer = open_streamer(tmp_path, run.model, check=lambda _: np.bool_(verdicts[-1]))
        assert run.streamer.stats().snapshots == 0
        verdicts.append(True)
        eventually(lambda: run.streamer.update(run.model) or run.agrees())


def test_a_pause_holds_everything_back_and_only_a_dead_trainer_stops_beating(tmp_path):
    with Run(tmp_path, interval=0.01, snapshot_interval=0.01) as run:
        run.advance()
        good = trained(run.model)
        run.streamer.pause()
        for _ in range(3):
            train(run.model, run.rng)
            run.streamer.update(run.model)
        assert not run.streamer.flush(run.model)
        eventually(lambda: run.follow().gate == "paused")
        assert served(run.replica.predictor) == good
        run.streamer.resume()
        eventually(run.agrees)

        eventually(lambda: (stats := run.follow()).update_age > stats.heartbeat_age + 1)
        run.streamer.abort()
        eventually(lambda: run.follow().heartbeat_age > 1.5)
        assert run.follower.stats().trainer == "running"
