import contextlib
import threading

import pytest

from jmemlayer.deltas import logs
from support.brokers import Broker, broker_for


@pytest.fixture(params=["folder", "redis"])
def open_log(request, tmp_path):
    with broker_for(request.param) as broker, contextlib.ExitStack() as stack:
        location = broker.url if broker else tmp_path
        yield lambda epoch: stack.enter_context(contextlib.closing(logs.open_log(location, epoch)))


def read_all(log, after):
    messages = []
    while more := log.read(after + len(messages)):
        messages += more
    return messages


def test_messages_come_back_in_order_until_they_are_trimmed(open_log):
    log, messages = open_log(1), [b"%d" % number for number in range(1, 601)]
    assert (log.head(), log.read(0)) == (0, [])
    assert [log.append(int(message), message) for message in messages] == list(range(600))
    assert (read_all(open_log(1), 0), read_all(open_log(2), 0)) == (messages, [])
    log.trim(300)
    assert (log.head(), read_all(log, 299)) == (600, messages[299:])
    assert b"1" not in log.read(0) and b"299" not in log.read(298)


def test_an_append_may_be_repeated(open_log):
    log = open_log(1)
    log.append(1, b"a")
    log.append(1, b"a")
    assert (log.append(2, b"b"), log.read(0)) == (1, [b"a", b"b"])


def test_an_append_reveals_that_the_log_was_lost(open_log):
    log, other = open_log(1), open_log(2)
    log.append(1, b"a")
    other.append(1, b"kept")
    log.destroy()
    assert (log.append(2, b"b"), other.read(0)) == (0, [b"kept"])


def test_a_reader_waits_for_the_next_message(open_log):
    writer = threading.Timer(0.05, open_log(1).append, [1, b"a"])
    writer.start()
    assert open_log(1).read(0, timeout=4) == [b"a"]
    writer.join()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:secret@127.0.0.1:1/2", "redis://127.0.0.1:1/2"),
        ("redis://secret@127.0.0.1:1", "redis://127.0.0.1:1"),
        ("rediss://me:se@cret@[::1]:1?db=3", "rediss://me@[::1]:1?db=3"),
        ("redis://127.0.0.1?password=secret&ssl_password=secret&db=1", "redis://127.0.0.1?db=1"),
    ],
)
def test_passwords_are_removed(url, shown):
    assert logs.without_password(url) == shown


@pytest.mark.parametrize("url", ["redis://:secret/x@127.0.0.1", "kafka://:secret@127.0.0.1"])
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ValueError, match="URL") as raised:
        logs.open_log(url, 1)
    assert "secret" not in str(raised.value)


def test_the_password_may_come_from_the_environment(monkeypatch):
    with Broker(password="secret") as broker:
        monkeypatch.setenv("JMEMLAYER_STREAM_PASSWORD", "secret")
        with contextlib.closing(logs.open_log(logs.without_password(broker.url), 1)) as log:
            assert (log.append(1, b"a"), log.head()) == (0, 1)
