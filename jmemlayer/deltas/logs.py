"""What carries one epoch's messages from a trainer to its readers."""

import os
from pathlib import Path
from typing import Protocol
from urllib.parse import parse_qsl, urlencode, urlsplit

from jmemlayer.deltas.folder_log import FolderLog
from jmemlayer.storage import paths

_REDIS_SCHEMES = ("redis", "rediss")


class Log(Protocol):
    """Carries messages from a trainer to its predictors. `open_log` makes one.

    Messages are numbered from 1. Any method may raise while the log is out of reach.
    """

    def append(self, sequence: int, message: bytes) -> int:
        """Adds a message. It is safe to repeat a call that may have failed.

        Args:
            sequence: The message's number.
            message: What `encode` returned.

        Returns:
            The highest number that the log held before.
        """

    def read(self, after: int, timeout: float = 0) -> list[bytes]:
        """Returns some of the next messages, in order.

        Args:
            after: The number of the last message that the reader has.
            timeout: The seconds to wait if there is none yet.
        """

    def head(self) -> int:
        """The highest sequence number, or 0."""

    def report(self, sequence: int) -> None:
        """Tells the writer that the message numbered `sequence` is missing or damaged."""

    def reported(self) -> int:
        """The highest sequence number that a reader has reported, or 0."""

    def trim(self, before: int) -> None:
        """Removes the messages whose numbers are lower than `before`."""

    def destroy(self) -> None:
        """Removes the whole epoch."""

    def close(self) -> None:
        """Releases the log's connection, if it has one."""


def open_log(location: str | Path, epoch: int) -> Log:
    """Opens the log of one epoch of a run. It connects on first use.

    Args:
        location: A folder, or a `redis://` URL.
        epoch: Each start of a trainer opens a new one.

    Example:
        >>> log = open_log("deltas", epoch=1)
        >>> _ = log.append(1, b"a message")
        >>> log.read(after=0)
        [b'a message']
    """
    if not is_url(location):
        return FolderLog(paths.local(location), epoch)
    without_password(str(location))  # Refuses a URL whose password redis-py's errors would show.
    try:
        from jmemlayer.deltas.redis_log import RedisLog
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "a redis:// stream needs redis-py: pip install 'jmemlayer[redis]'"
        ) from error
    return RedisLog(str(location), epoch)


def is_url(location: str | Path) -> bool:
    scheme, separator, _ = os.fspath(location).partition("://")
    if separator and scheme not in _REDIS_SCHEMES:
        raise ValueError(f"a stream is a folder, or a redis:// or rediss:// URL; not {scheme}://")
    return bool(separator)


def without_password(url: str) -> str:
    parts = urlsplit(url)
    if "@" in parts.path + parts.query + parts.fragment:
        raise ValueError("in a stream's URL, percent-encode any /, ?, # or @ of the password")
    # With no colon, as in redis://secret@host, what precedes the @ may be the password.
    user = f"{parts.username}@" if parts.username and parts.password is not None else ""
    options = [(key, value) for key, value in parse_qsl(parts.query) if "password" not in key]
    host = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=user + host, query=urlencode(options)).geturl()
