"""A log in Redis or Valkey Streams, in which a message's ID is its sequence number."""

import os
from typing import Any

import redis

PASSWORD_VARIABLE = "JMEMLAYER_STREAM_PASSWORD"

_TIMEOUT_SECONDS = 5
_LIFETIME_SECONDS = 24 * 3600  # After the last append, so that a finished run frees its memory.
_READ_MESSAGES = 16
_FIELD = b"delta"


class RedisLog:
    def __init__(self, url: str, epoch: int) -> None:
        self.key = f"jmemlayer:{{{epoch}}}:log"
        self._head = f"jmemlayer:{{{epoch}}}:head"  # XINFO would send whole messages back.
        self._client: Any = redis.Redis.from_url(
            url,
            password=os.environ.get(PASSWORD_VARIABLE),  # One in the URL comes first.
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            protocol=2,
        )

    def append(self, sequence: int, message: bytes) -> int:
        transaction = self._client.pipeline()
        transaction.set(self._head, sequence, ex=_LIFETIME_SECONDS, get=True)
        transaction.xadd(self.key, {_FIELD: message}, id=f"{sequence}-0")
        transaction.expire(self.key, _LIFETIME_SECONDS)
        found, added, _ = transaction.execute(raise_on_error=False)
        # The ID is refused if an earlier attempt got through and only its reply was lost.
        if isinstance(added, Exception) and "equal or smaller" not in str(added):
            raise added
        return int(found or 0)

    def read(self, after: int, timeout: float = 0) -> list[bytes]:
        block = round(1000 * timeout) or None  # 0 would wait for ever.
        streams = self._client.xread({self.key: f"{after}-{2**64 - 1}"}, _READ_MESSAGES, block)
        return [fields.get(_FIELD, b"") for _, entries in streams for _, fields in entries]

    def head(self) -> int:
        return int(self._client.get(self._head) or 0)

    def trim(self, before: int) -> None:
        self._client.xtrim(self.key, minid=before, approximate=False)

    def destroy(self) -> None:
        self._client.unlink(self.key, self._head)

    def close(self) -> None:
        self._client.close()
