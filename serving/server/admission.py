"""Which requests a server takes on: its token, and its limits on bytes and on waiting."""

import asyncio
import contextlib
import hashlib
import hmac
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from jmemlayer.serving.server import protocol
from jmemlayer.serving.server.options import Options
from jmemlayer.serving.server.service import PIECE_ROWS, Abandoned

_BODIES_HELD = 16  # The bytes of this many of the largest requests.
_UPLOAD_SECONDS = 30
_LARGE_BYTES = 2**20


class Admitted(NamedTuple):
    message: protocol.Message
    is_large: bool


class Admission:
    """Used from the event loop alone. Each refusal is an `HTTPException`.

    Large requests may take only half of the places and of the bytes, so small ones find room.
    """

    def __init__(self, options: Options) -> None:
        self._digest = _digest(options.token) if options.token else None
        self._max_body, self._max_queue = options.max_body_mib * 2**20, options.max_queue
        self.queued = self._queued_large = self._held_bytes = 0

    def authorize(self, request: Request) -> None:
        if self._digest is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time taken does not tell the token's either.
        matches = hmac.compare_digest(_digest(token.strip()), self._digest)
        if not matches or scheme.lower() != "bearer":
            message = "this server needs its token, as Authorization: Bearer TOKEN"
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})

    @contextlib.asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[Admitted]:
        """The body, and a place in the queue. A client that is still sending holds no place."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "a request must not be compressed")
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            with _uploading():
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        size += len(chunk)
                        self._held_bytes += len(chunk)
                        self._check_size(size)
            json_length = request.headers.get(protocol.JSON_LENGTH_HEADER)
            message = protocol.Message(b"".join(chunks), json_length)
            chunks.clear()
            is_large = size > _LARGE_BYTES or protocol.has_more_rows(message, PIECE_ROWS)
            if is_large and self._queued_large >= self._max_queue / 2:
                raise _too_many("large requests")
            self.queued += 1
            self._queued_large += is_large
            try:
                yield Admitted(message, is_large)
            finally:
                self.queued -= 1
                self._queued_large -= is_large
        finally:
            self._held_bytes -= size

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise HTTPException(413, f"a request may have {self._max_body:,} bytes")
        room = _BODIES_HELD * self._max_body // (2 if size > _LARGE_BYTES else 1)
        if self.queued >= self._max_queue or self._held_bytes > room:
            raise _too_many("requests")


def _too_many(what: str) -> HTTPException:
    return HTTPException(503, f"too many {what} are waiting", {"retry-after": "1"})


@contextlib.contextmanager
def _uploading() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        message = f"the body took more than {_UPLOAD_SECONDS} s to arrive"
        raise HTTPException(408, message, {"connection": "close"}) from None
    except ClientDisconnect:
        raise Abandoned from None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
