"""The HTTP client with which a front calls a shard. It uses the server's own parser."""

import asyncio
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

import httptools

from jmemlayer.serving.server import protocol

_READ_BYTES = 2**20


class Client:
    """Posts messages to one server from one event loop, over connections that it keeps open."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        self._url = urlsplit(url.rstrip("/"))
        self._headers = {"host": self._url.netloc.encode("idna").decode(), **(headers or {})}
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, message: protocol.Message) -> tuple[int, protocol.Message]:
        """Returns the status and the reply. Raises `OSError` or `ProtocolError` if none comes."""
        headers = self._headers | message.headers | {"content-length": str(len(message.body))}
        lines = [f"POST {quote(self._url.path, '/%')}{path} HTTP/1.1"]
        lines += [*map(": ".join, headers.items()), "", ""]
        reader, writer = await self._connection()
        try:
            writer.writelines(["\r\n".join(lines).encode(), message.body])
            reply = await _Reply().read(reader)
        except BaseException:  # After a timeout too, or the late reply would answer the next call.
            writer.transport.abort()
            raise
        if reply.keeps_alive:
            self._idle.append((reader, writer))
        else:
            writer.close()
        return reply.status, protocol.Message(b"".join(reply.chunks), reply.json_length)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].transport.abort()

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while self._idle:
            reader, writer = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        secure = self._url.scheme == "https"
        port = self._url.port or (443 if secure else 80)
        return await asyncio.open_connection(
            self._url.hostname, port, ssl=secure or None, limit=_READ_BYTES
        )


class _Reply:
    """One response. The parser calls the methods whose names begin with `on_`."""

    def __init__(self) -> None:
        self.status, self.keeps_alive, self._complete = 0, False, False
        self.chunks: list[bytes] = []
        self.json_length: str | None = None
        self._parser = httptools.HttpResponseParser(self)

    async def read(self, reader: asyncio.StreamReader) -> "_Reply":
        try:
            while not self._complete:
                if not (data := await reader.read(_READ_BYTES)):
                    raise ConnectionError("it closed the connection")
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise protocol.ProtocolError(f"its answer is not HTTP: {error}") from None
        finally:
            del self._parser  # Their cycle would keep the body until the next collection.
        return self

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == protocol.JSON_LENGTH_HEADER.encode():
            self.json_length = value.decode("latin-1")

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.status, self._complete = self._parser.get_status_code(), True
        self.keeps_alive = self._parser.should_keep_alive()
