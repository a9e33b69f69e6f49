"""A streamer and a follower in one process, over both logs."""

import logging
import shutil
import signal
import threading
import time

import jax
import numpy as np
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import deltas, serving
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import schedule, streamer
from support.brokers import Broker, broker_for, eventually
from support.streaming import EXAMPLE, Model, Run, open_streamer, score, served, train, trained

both_logs = pytest.mark.parametrize("run", ["folder", "redis"], indirect=True)


@pytest.fixture
def run(request, tmp_path):
    with (
        broker_for(getattr(request, "param", "folder")) as broker,
        Run(tmp_path / "run", broker, keep=2) as run,
    ):
        yield run


@both_logs
def test_a_follower_needs_only_the_log_and_a_finished_run_only_its_snapshot(run):
    run.advance(8)
    assert run.agrees()
    stats, sent = run.follower.stats(), run.streamer.stats()
    assert (stats.position, stats.deltas, stats.rows) == (sent.position, 24, sent.rows)
    assert (stats.lag, stats.caught_up, stats.errors, sent.errors) == (0, True, 0, 0)
    assert 0 < stats.time_to_serve < stats.snapshot_age
    train(run.model, run.rng)
    run.streamer.close()
    assert served(serving.Predictor.load(run.path)) == trained(run.model)
    assert run.agrees() and run.follower.stats().loads == 1


@both_logs
def test_bad_messages_are_never_applied(run):
    def duplicate_and_shuffle(messages):
        other = deltas.encode(deltas.Position(1, 2), deltas.decode(messages[0])[1])
        messages += [messages[0], messages[3], other]
        run.rng.shuffle(messages)

    run.advance(2)
    run.rewrite_log(duplicate_and_shuffle)
    assert run.agrees() and run.follower.stats().loads == 1
    with run.log() as log:
        log.destroy()

    def wrong_slot(data):
        position, delta = deltas.decode(data)
        rows = delta.tables["memory"]
        return deltas.encode(
            position, delta._replace(tables={"memory": rows._replace(slots=rows.slots + 64)})
        )

    faults = [lambda m: None, lambda m: m[:-9], lambda m: m[:99] + b"?" + m[100:], wrong_slot]
    for number, fault in enumerate(faults):
        before, start = trained(run.model), run.follower.stats().position.sequence
        run.advance(2)
        with run.log() as log:
            first, *others = log.read(start)
            log.destroy()
            for sequence, message in enumerate([fault(first), *others], start + 1):
                if message is not None:
                    log.append(sequence, message)
        stats = run.follow()
        assert (stats.lag, stats.caught_up, stats.rejected_messages) == (6, False, number)
        assert served(run.replica.predictor) == before
        run.streamer.snapshot(run.model)
        run.advance()
        assert run.agrees() and run.follower.stats().loads == number + 2


@both_logs
def test_old_snapshots_and_messages_are_pruned_and_a_reader_left_behind_recovers(run):
    for _ in range(3):
        run.advance()
        run.streamer.snapshot(run.model)
    run.advance()
    assert [path.name for path in artifact.snapshots(run.path)] == ["00000002", "00000003"]
    with run.log() as log:
        eventually(lambda: all(deltas.decode(m)[0].sequence >= 6 for m in log.read(4)))
    assert run.agrees() and run.follower.stats().loads == 2


@both_logs
def test_a_trainer_that_restarts_from_an_older_checkpoint_takes_predictors_with_it(run):
    run.advance()
    checkpoint, old = nnx.state(nnx.clone(run.model)), run.streamer.stats().position
    run.advance(3)
    assert run.agrees()
    with pytest.raises(serving.RunInUseError):
        open_streamer(run.path, Model())
    run.streamer.abort()
    nnx.update(run.model, checkpoint)
    run.streamer = open_streamer(run.path, run.model, stream=run.stream)
    run.advance()
    assert run.agrees() and run.follower.stats().position.epoch > old.epoch
    with run.log(old.epoch) as log:
        eventually(lambda: log.head() == 0)


@both_logs
def test_a_reader_that_meets_a_gap_says_so_and_gets_a_snapshot_at_once(run, caplog):
    run.advance(2)
    run.rewrite_log(lambda messages: messages.__setitem__(3, None if run.broker else b"damaged"))
    run.follow()
    assert run.follow().gaps == 1 and not run.agrees()
    assert f"Delta {run.streamer.stats().position.epoch}.4 is missing or damaged" in caplog.text
    # The periodic one is a minute away.
    eventually(lambda: run.streamer.update(run.model) or run.agrees(), 30)
    assert "message 4 missing" in run.streamer.stats().last_error
    run.advance()
    assert run.agrees() and (run.follower.stats().gaps, run.streamer.stats().snapshots) == (1, 2)


@pytest.mark.slow
def test_the_deltas_of_an_int8_table_add_up_to_it(tmp_path):
    with Run(tmp_path, model=Model(dtype="int8")) as run:
        run.advance(3)
        assert run.agrees() and run.follower.stats().loads == 1
        run.streamer.snapshot(run.model)  # Its audit would find any difference.
        assert run.streamer.stats().errors == 0


def test_a_table_that_is_rewound_under_the_streamer_opens_a_new_epoch(run):
    earlier = run.model.memory.table
    run.advance(2)
    run.follow()
    run.model.memory.load(earlier)
    train(run.model, run.rng, 3)
    assert not run.streamer.flush(run.model)
    eventually(lambda: run.streamer.update(run.model) or run.agrees())
    assert "new epoch" in run.streamer.stats().last_error
    run.advance()
    assert run.agrees()


def test_a_snapshot_never_replaces_a_fresher_row(run):
    train(run.model, run.rng)
    late = run.streamer.snapshot(run.model)
    hidden = late.rename(run.path / "still-being-written")
    run.advance()
    assert run.agrees()
    shutil.rmtree(run.path / "log")
    hidden.rename(late)
    assert run.agrees() and run.follower.stats().loads == 1


def test_a_damaged_snapshot_is_rejected_while_the_last_good_one_serves(run):
    run.advance()
    damaged = run.streamer.snapshot(run.model)
    max(
        (f for f in damaged.glob("checkpoint/**/*") if f.is_file()), key=lambda f: f.stat().st_size
    ).write_bytes(b"")
    run.advance()
    with serving.Predictor.follow(run.path, warm_up=False) as live:
        stats = live.stats()
        assert served(live.predictor) == trained(run.model)
    assert (stats.snapshot.name, stats.rejected_snapshots) == ("00000000", 1)
    assert "damaged" in stats.last_error


@both_logs
def test_with_the_log_away_snapshots_serve_and_nothing_is_lost(run):
    if run.broker:
        run.broker.process.send_signal(signal.SIGSTOP)  # It neither answers nor refuses.
    else:
        (run.path / "log").touch()
    for _ in range(12):
        train(run.model, run.rng)
        run.streamer.update(run.model)
        assert not run.streamer.flush(run.model, timeout=0)
    stats = run.streamer.stats()
    assert stats.unsent_messages == 3 and 60 < stats.pending_rows <= 64 + 32
    if run.broker:
        run.broker.process.send_signal(signal.SIGCONT)
    else:
        for _ in range(2):  # The second is at the same position, but fresher.
            train(run.model, run.rng)
            run.streamer.snapshot(run.model)
            assert run.agrees()
        assert run.streamer.stats().errors and not run.follower.stats().caught_up
        (run.path / "log").unlink()
    run.advance()
    assert run.agrees() and run.follower.stats().loads == (1 if run.broker else 3)


def test_rows_go_out_with_no_further_call_and_a_long_log_brings_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_LOG_BYTES", 1)
    model, rng, seen = Model(), np.random.default_rng(0), []
    live = serving.Predictor.follow(
        tmp_path, timeout=None, warm_up=False, on_delta=lambda delta, _: seen.extend(delta.tables)
    )
    with live, open_streamer(tmp_path, model) as sending:
        assert live.wait_until_ready(60)
        train(model, rng, 5)
        eventually(lambda: {"memory", "users"} <= set(seen))
        eventually(
            lambda: sending.update(lambda: nnx.state(model)) or sending.stats().snapshots > 1
        )
        assert sending.flush(model) and live.wait_for(sending.stats().position, 60)
        assert served(live.predictor) == trained(model)


def test_no_password_is_stored(tmp_path):
    model = Model()
    with (
        Broker(password="secret") as broker,
        open_streamer(tmp_path, model, stream=broker.url) as s,
    ):
        train(model, np.random.default_rng(0))
        assert s.flush(model)
        with serving.Predictor.follow(tmp_path, warm_up=False) as live:
            assert "Authentication" in live.stats().last_error
        with serving.Predictor.follow(tmp_path, warm_up=False, stream=broker.url) as live:
            assert served(live.predictor) == trained(model)
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"secret" in f.read_bytes()]


@pytest.mark.slow
def test_requests_see_whole_deltas_applied_in_place_and_nothing_compiles(tmp_path, caplog):
    layer, ids = jml.MemoryLayer(40_000, 4), jml.int64(np.arange(17_000))  # Several parts each.

    def fill(value):
        rows = np.full((len(ids), 4), value, np.float32)
        jml.committing(lambda layer: layer.write(ids, rows))(layer)

    fill(0)
    serving.publish(tmp_path, layer, lambda m, x: m.read(x["item"]).rows, {"item": ids})
    capture = deltas.Capture(layer)
    cuts = [fill(value) or capture.cut() for value in range(1, 16)]
    done, seen = threading.Event(), []

    def ask():
        while not done.is_set():
            seen.append(tuple(np.unique(live.predict({"item": ids})).round().tolist()))

    with serving.Predictor.follow(tmp_path) as live:
        predictor, threads = live.predictor, [threading.Thread(target=ask) for _ in range(3)]
        buffers = set()
        with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
            for thread in threads:
                thread.start()
            for (delta,) in cuts:
                predictor.apply(delta)
                buffers.add(predictor.tables[""].arrays["rows"].unsafe_buffer_pointer())
                time.sleep(0.01)
            done.set()
            for thread in threads:
                thread.join()
            assert live.predict({"item": ids[:3]}).round().tolist() == [[15] * 4] * 3
            assert "compilation" not in caplog.text
            jax.jit(lambda x: x + 1)(1)
            assert "compilation" in caplog.text
    assert len(buffers) == 1 and len(set(seen)) > 2 and {len(values) for values in seen} == {1}


@pytest.mark.slow
def test_a_predictor_on_a_mesh_follows_a_trainer_that_has_none(run):
    run.replica = serving.Predictor.replica(mesh=jax.make_mesh((2,), ("devices",)), warm_up=False)
    run.follower = serving.Follower(run.path, run.replica)
    run.follow()
    run.advance(2)
    assert run.agrees()
    inputs = {"item": jml.int64(run.model.memory.table.items().ids[:2]), "user": EXAMPLE["user"]}
    with jml.as_served():
        expected = score(run.model, inputs)["scores"]
    np.testing.assert_allclose(run.replica.predictor(inputs)["scores"], expected, atol=1e-6)


def test_a_delta_of_another_model_changes_nothing(run):
    before = trained(run.model)
    run.advance()
    with run.log() as log:
        good = deltas.decode(log.read(0)[0])[1]
    for dense in {"head/bias": np.zeros(2, np.float32)}, {"unknown": np.zeros(1, np.float32)}:
        with pytest.raises(jml.FormatError, match=next(iter(dense))):
            run.replica.predictor.apply(good._replace(parameters=dense))
    assert served(run.replica.predictor) == before


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(streamer, "MAX_PARAMETER_BYTES", 8)
    for options, cause in [
        ({"interval": 0}, "interval"),
        ({"keep": 0}, "keep"),
        ({"stream": "kafka://127.0.0.1"}, "redis://"),
        ({}, "36 bytes of dense parameters"),
    ]:
        with pytest.raises(ValueError, match=cause):
            open_streamer(tmp_path, Model(), **options)
    with pytest.raises(TimeoutError, match="no snapshot yet"):
        serving.Predictor.follow(tmp_path, timeout=0.01)
    assert not list(tmp_path.iterdir())
