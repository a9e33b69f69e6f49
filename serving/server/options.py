"""A server's settings, which are checked before anything is bound or loaded."""

import dataclasses
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

TOKEN_VARIABLE = "JMEMLAYER_TOKEN"


class OptionError(ValueError):
    """A setting that a server cannot start with."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The settings of a server, which are the flags of `jmemlayer serve`.

    Args:
        host: The address to listen on. Any but loopback needs a token.
        port: The port to listen on. With 0 the system picks one, which is logged.
        token: What clients must send as `Authorization: Bearer`, and a front sends to its shards.
        stream: Where the run's delta log is, if it is not where the snapshots say.
        mesh: Whether to shard every table over this host's devices.
        shard: `(index, count)`, to serve that part of the rows in place of scores.
        shard_urls: The URLs of the shards, in order, to be their front.
        tables: The tables whose rows are on shards. By default, the `MemoryLayer`s.
        shard_deadline: How many seconds a front waits for its shards.
        max_body_mib: The size of the largest request.
        max_queue: The most requests that may be running or waiting in each worker.
        drain_seconds: How long it goes on answering after SIGTERM, while reporting not ready.
        workers: How many processes answer requests. Each has its own copy of the model.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = dataclasses.field(default=None, repr=False)
    stream: str | Path | None = dataclasses.field(default=None, repr=False)
    mesh: bool = False
    shard: tuple[int, int] | None = None
    shard_urls: Sequence[str] = ()
    tables: Sequence[str] = ()
    shard_deadline: float = 0.25
    max_body_mib: int = 64
    max_queue: int = 256
    drain_seconds: int = 1
    workers: int = 1

    def __post_init__(self) -> None:
        _check(0 <= self.port < 2**16, "the port must be from 0 to 65535")
        _check(
            self.token is None or re.fullmatch("[!-~]+", self.token),
            "the token must be printable ASCII with no spaces, and not empty",
        )
        _check(min(self.max_body_mib, self.max_queue) >= 1, "limits must be at least 1")
        _check(1 <= self.workers <= 256, "there must be from 1 to 256 workers")
        _check(0 < self.shard_deadline <= 3600, "the shards' deadline must be from 0 to 3600 s")
        _check(self.drain_seconds >= 0, "the time to drain cannot be negative")
        if self.shard:
            _check(0 <= self.shard[0] < self.shard[1], "shard I/N needs an I from 0 to N - 1")
            _check(not self.shard_urls, "a server is a shard or a front, not both")
            _check(not self.mesh, "a shard keeps its rows in the host's memory, not on a mesh")
        _check(not self.tables or self.shard or self.shard_urls, "only row shards take a table")
        _check(
            all(map(_is_plain_url, self.shard_urls)),
            "a shard's URL is like http://host:8001, with no password or query",
        )

    def address(self) -> tuple[socket.AddressFamily, Any]:
        """What to bind. Raises `OptionError` if other hosts could reach it without a token."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise OptionError(f"the host {self.host!r} is not an address: {error}") from None
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4, if it has both.
        _check(
            self.token or ipaddress.ip_address(address[0]).is_loopback,
            f"{self.host} is not loopback, so it needs a token: set {TOKEN_VARIABLE} or give"
            " --token-file",
        )
        return family, address


def read_token(file: Path | None) -> str | None:
    """From `file`, or else from the environment: a command line is visible to every user."""
    text = file.read_text("utf-8-sig", "replace") if file else os.environ.get(TOKEN_VARIABLE)
    return None if text is None else text.strip()


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match:
        raise OptionError(f"a shard is written I/N, as in 0/2; not {text!r}")
    return int(match[1]), int(match[2])


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        addressed = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return addressed and not set(url) & set("@?#")


def _check(condition: object, message: str) -> None:
    if not condition:
        raise OptionError(message)
