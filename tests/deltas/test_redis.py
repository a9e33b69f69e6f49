"""Faults of real Redis servers, and of the links to them."""

import contextlib
import tracemalloc

import numpy as np
import pytest

from jmemlayer import deltas, serving
from support.brokers import Broker, Proxy, eventually
from support.streaming import Model, open_streamer, served, train, trained

redis = pytest.importorskip("redis", reason="needs jmemlayer[redis]")


def open_log(url):
    return contextlib.closing(deltas.open_log(url, 1))


def converges(run, streamer, model, **options):
    """For a predictor that starts only now, and so needs all of the log or a new snapshot."""
    with serving.Predictor.follow(run, warm_up=False, **options) as live:
        wanted = trained(model)
        eventually(lambda: streamer.update(model) or served(live.predictor) == wanted, 30)


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_refused_message_is_never_formatted(fault):
    message = np.random.default_rng(0).bytes(2**23)
    with Broker() as broker, Broker() as other, open_log(broker.url) as log:
        if fault == "full":
            broker.client.config_set("maxmemory", 1)
        else:
            broker.client.replicaof("127.0.0.1", other.port)
        tracemalloc.start()
        try:
            with pytest.raises(redis.ResponseError, match=r"maxmemory|read only"):
                log.append(1, message)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 1.5 * len(message)  # As text, it would take several times its size.
        broker.client.config_set("maxmemory", 0)
        broker.client.replicaof("NO", "ONE")
        assert (log.append(1, message), log.read(0)) == (0, [message])


@pytest.mark.slow
def test_a_message_may_take_longer_than_the_timeout(monkeypatch):
    monkeypatch.setattr("jmemlayer.deltas.redis_log._TIMEOUT_SECONDS", 2)
    message = bytes(24 * 10**6)
    with Broker() as broker, Proxy(broker, 5e6) as link, open_log(link.url) as log:
        assert (log.append(1, message), log.head()) == (0, 1)
        assert log.read(0) == [message]


@pytest.mark.parametrize("replicated", [True, False], ids=["whole", "lossy"])
def test_the_sender_follows_a_failover(tmp_path, replicated):
    model, rng = Model(), np.random.default_rng(0)
    with (
        Broker() as old,
        Broker() as new,
        Proxy(old) as address,
        open_streamer(tmp_path, model, stream=address.url) as streamer,
    ):
        if replicated:
            new.client.replicaof("127.0.0.1", old.port)
        train(model, rng)
        assert streamer.flush(model)
        epoch, sequence = streamer.stats().position
        if replicated:
            with contextlib.closing(deltas.open_log(new.url, epoch)) as log:
                eventually(lambda: log.head() == sequence)
        new.client.replicaof("NO", "ONE")
        old.client.replicaof("127.0.0.1", new.port)
        address.target = new
        train(model, rng)
        assert streamer.flush(model, timeout=20)
        converges(tmp_path, streamer, model)
        assert not replicated or streamer.stats().snapshots == 1


@pytest.mark.parametrize("trains_on", [False, True], ids=["idle", "busy"])
def test_a_stream_that_is_evicted_while_its_head_stays_brings_a_snapshot(tmp_path, trains_on):
    model, rng = Model(), np.random.default_rng(0)
    with Broker() as broker, open_streamer(tmp_path, model, stream=broker.url) as streamer:
        train(model, rng)
        assert streamer.flush(model)
        (head,), (stream,) = broker.client.keys("*:head"), broker.client.keys("*:log")
        broker.client.persist(head)  # It decides which of the two the policy picks.
        broker.client.config_set("maxmemory-policy", "volatile-lru")
        broker.client.config_set("maxmemory", 1)
        eventually(lambda: not broker.client.exists(stream))
        broker.client.config_set("maxmemory", 0)
        assert broker.client.exists(head)
        train(model, rng, trains_on)
        converges(tmp_path, streamer, model)
        assert "lost messages" in streamer.stats().last_error


def test_a_password_with_no_colon_works_and_is_not_stored(tmp_path, monkeypatch):
    model = Model()
    with Broker(password="secret") as broker:
        url = f"redis://secret@127.0.0.1:{broker.port}"
        with open_streamer(tmp_path, model, stream=url) as streamer:
            files = (file for file in tmp_path.rglob("*") if file.is_file())
            assert not [file for file in files if b"secret" in file.read_bytes()]
            train(model, np.random.default_rng(0))
            assert streamer.flush(model)
            monkeypatch.setenv("JMEMLAYER_STREAM_PASSWORD", "secret")
            converges(tmp_path, streamer, model)


@pytest.mark.parametrize("form", ["me@{}", "me:@{}", "{}?username=me"])
def test_a_user_goes_with_the_password_in_the_environment(monkeypatch, form):
    with Broker(password="other") as broker:
        broker.client.execute_command("ACL", "SETUSER", "me", "on", ">secret", "~*", "+@all")
        monkeypatch.setenv("JMEMLAYER_STREAM_PASSWORD", "secret")
        with open_log("redis://" + form.format(f"127.0.0.1:{broker.port}")) as log:
            assert (log.append(1, b"a"), log.head()) == (0, 1)
