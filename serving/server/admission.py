"""Which requests a server takes on: its token, and its limits on bytes and on waiting."""

import asyncio
import contextlib
import hashlib
import hmac
from collections.abc import AsyncIterator, Iterator

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from jmemlayer.serving.server.options import Options

_BODIES_HELD = 8  # The bytes of this many of the largest requests.
_UPLOAD_SECONDS = 30


class Admission:
    """Used from the event loop alone. Each refusal is an `HTTPException`."""

    def __init__(self, options: Options) -> None:
        self._digest = _digest(options.token) if options.token else None
        self._max_body, self._max_queue = options.max_body_mib * 2**20, options.max_queue
        self.queued = self._held_bytes = 0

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
    async def admit(self, request: Request) -> AsyncIterator[bytes]:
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
            body = b"".join(chunks)
            chunks.clear()
            self.queued += 1
            try:
                yield body
            finally:
                self.queued -= 1
        finally:
            self._held_bytes -= size

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise HTTPException(413, f"a request may have {self._max_body:,} bytes")
        if self.queued >= self._max_queue or self._held_bytes > _BODIES_HELD * self._max_body:
            raise HTTPException(503, "too many requests are waiting", {"retry-after": "1"})


@contextlib.contextmanager
def _uploading() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        message = f"the body took more than {_UPLOAD_SECONDS} s to arrive"
        raise HTTPException(408, message, {"connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
