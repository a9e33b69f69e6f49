"""A log in Redis or Valkey Streams, in which a message's ID is its sequence number."""

import os
from typing import Any
from urllib.parse import unquote, urlsplit

import redis

PASSWORD_VARIABLE = "JMEMLAYER_STREAM_PASSWORD"

_TIMEOUT_SECONDS = 5
_PIECE_BYTES = 2**18  # The timeout applies to each piece that is sent, and not to a whole message.
_BUFFERED_BYTES = 2**24  # At most this much has been sent and has yet to arrive.
_SLOWEST_BYTES_PER_SECOND = 2**19
_LIFETIME_SECONDS = 24 * 3600  # After the last append, so that a finished run frees its memory.
_READ_MESSAGES = 16
_FIELD = b"delta"


class RedisLog:
    def __init__(self, url: str, epoch: int) -> None:
        self.key = f"jmemlayer:{{{epoch}}}:log"
        self._head = f"jmemlayer:{{{epoch}}}:head"  # XINFO would send whole messages back.
        self._reports = f"jmemlayer:{{{epoch}}}:missing"
        password, parts = os.environ.get(PASSWORD_VARIABLE), urlsplit(url)
        if parts.username and parts.password is None and not password:
            # As for redis-cli, redis://secret@host gives a password and no user.
            password = unquote(parts.username)
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._client: Any = redis.Redis.from_url(
            url,
            password=password,  # One in the URL comes first.
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            protocol=2,
        )

    def append(self, sequence: int, message: bytes) -> int:
        kept, found, added, _ = self._transact(
            ("EXISTS", self.key),
            ("SET", self._head, sequence, "EX", _LIFETIME_SECONDS, "GET"),
            ("XADD", self.key, f"{sequence}-0", _FIELD, message),
            ("EXPIRE", self.key, _LIFETIME_SECONDS),
        )
        # The ID is refused if an earlier attempt got through and only its reply was lost.
        if isinstance(added, Exception) and "equal or smaller" not in str(added):
            raise added
        return int(found or 0) if kept else 0

    def read(self, after: int, timeout: float = 0) -> list[bytes]:
        block = round(1000 * timeout) or None  # 0 would wait for ever.
        streams = self._client.xread({self.key: f"{after}-{2**64 - 1}"}, _READ_MESSAGES, block)
        return [fields.get(_FIELD, b"") for _, entries in streams for _, fields in entries]

    def head(self) -> int:
        # A server that is short of memory may evict the stream and keep its head.
        kept, found = self._transact(("EXISTS", self.key), ("GET", self._head))
        return int(found or 0) if kept else 0

    def report(self, sequence: int) -> None:
        self._transact(
            ("ZADD", self._reports, "GT", sequence, _FIELD),
            ("EXPIRE", self._reports, _LIFETIME_SECONDS),
        )

    def reported(self) -> int:
        return int(self._client.zscore(self._reports, _FIELD) or 0)

    def trim(self, before: int) -> None:
        self._transact(("XTRIM", self.key, "MINID", before))

    def destroy(self) -> None:
        self._transact(("UNLINK", self.key, self._head, self._reports))

    def close(self) -> None:
        self._client.close()

    def _transact(self, *commands: tuple[Any, ...]) -> list[Any]:
        """The replies to `commands`, which run as one. Raises if the server refuses any.

        redis-py's own pipeline formats a refused command into its error, payload and all, which
        holds the GIL for seconds.
        """
        pool = self._client.connection_pool
        connection = pool.get_connection()
        try:
            pieces = [
                memoryview(part)[start : start + _PIECE_BYTES]
                for part in connection.pack_commands([("MULTI",), *commands, ("EXEC",)])
                for start in range(0, len(part), _PIECE_BYTES)
            ]
            connection.send_packed_command(pieces)
            unarrived = min(sum(map(len, pieces)), _BUFFERED_BYTES)
            timeout = _TIMEOUT_SECONDS + unarrived / _SLOWEST_BYTES_PER_SECOND
            return [connection.read_response(timeout=timeout) for _ in range(len(commands) + 2)][-1]
        except BaseException:
            # After a failover, only a new connection reaches the new primary.
            connection.disconnect()
            raise
        finally:
            pool.release(connection)
