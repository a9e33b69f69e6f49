import socket

import pytest

from jmemlayer.serving import server
from jmemlayer.serving.server.options import read_token


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_only_loopback_is_bound_without_a_token(host, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it was bound"))
    with pytest.raises(server.OptionError, match="needs a token"):
        server.serve(tmp_path, server.Options(host=host, port=0))
    assert server.Options(host=host, token="t").address()[1][0] == host


def test_the_default_is_loopback():
    assert server.Options().address()[1][0] == "127.0.0.1"


def test_a_token_comes_from_a_file_or_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("JMEMLAYER_TOKEN", "first")
    (tmp_path / "token").write_text("\ufeffsecond\r\n", "utf-8")
    assert (read_token(None), read_token(tmp_path / "token")) == ("first", "second")


def test_secrets_are_not_shown():
    assert "s3cret" not in repr(server.Options(token="s3cret", stream="redis://:s3cret@host"))
    for bad in {"token": "s3cret é"}, {"shard_urls": ["http://u:s3cret@host"]}:
        with pytest.raises(server.OptionError) as raised:
            server.Options(**bad)
        assert "s3cret" not in str(raised.value)
