"""Keeps what was read from followed files until checkpoints cover it, so they may be deleted."""

import collections
import copy
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from jmemlayer.trainers.data import marks
from jmemlayer.trainers.data.loaders import Chunk, Reject
from jmemlayer.trainers.data.records import Header, Records

# A run may fall back to an older checkpoint, and the newest may still be being written.
_CHECKPOINTS = 4
_DIGEST_BYTES = 8
_PACKED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_LOGGER = logging.getLogger("jmemlayer")


class Journal:
    """A folder with a numbered file for each chunk. A position counts the chunks before it.

    Nothing is synced to the disk: a killed process loses no write, and after a power cut the
    followed files are read from where the journal breaks off.
    """

    def __init__(self, folder: Path, position: Any) -> None:
        self._folder, self._position = folder, copy.deepcopy(position)
        folder.mkdir(parents=True, exist_ok=True)
        self._next = _count(position)
        self._saved = collections.deque([0, self._next], _CHECKPOINTS)

    def chunks(self, read: Callable[[Any], Iterable[Chunk | None]]) -> Iterator[Chunk | None]:
        """Those that were kept after the position, and then what `read` gives from their end."""
        position = self._position
        while chunk := self._load(self._next):
            self._next, position = self._next + 1, marks.advance(position, chunk.position)
            yield chunk
        if self._remove(lambda number: number >= self._next):
            _LOGGER.warning(
                "%s lacks some of what was read after the checkpoint, so the files are read again "
                "from there. The records of any that were deleted since then are lost.",
                self._folder,
            )
        for chunk in read(position):
            if chunk and (chunk.elements or chunk.rejects or chunk.position["files"]):
                chunk = chunk._replace(position=chunk.position | {"chunks": self._next + 1})
                self._store(self._next, chunk)
                self._next += 1
            yield chunk

    def saving(self, position: Any) -> None:
        """Told of each checkpoint, it drops the chunks that even the oldest one covers."""
        self._saved.append(_count(position))
        self._remove(lambda number: number < self._saved[0])

    def discard(self) -> None:
        self._remove(lambda _: True)

    def _remove(self, is_unwanted: Callable[[int], bool]) -> bool:
        kept = (file for file in self._folder.iterdir() if file.name.isdecimal())
        unwanted = [file for file in kept if is_unwanted(int(file.name))]
        for file in unwanted:
            file.unlink(missing_ok=True)
        return bool(unwanted)

    def _store(self, number: int, chunk: Chunk) -> None:
        headers, batches = [], []
        for records in chunk.elements:
            header, sink = records.header, pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, records.columns.schema, options=_PACKED) as writer:
                writer.write_batch(records.columns)
            headers.append([str(header.file), header.names, header.separator, header.complete])
            batches.append(memoryview(sink.getvalue()))
        # Only JSON can hold a file's name that is not UTF-8.
        described = json.dumps([headers, chunk.position, chunk.rejects])
        content = msgspec.msgpack.encode([described, *batches])
        (partial := self._folder / "partial").write_bytes(xxhash.xxh3_64_digest(content) + content)
        partial.replace(self._folder / f"{number:012d}")

    def _load(self, number: int) -> Chunk | None:
        if not (file := self._folder / f"{number:012d}").exists():
            return None
        stored = file.read_bytes()
        if xxhash.xxh3_64_digest(stored[_DIGEST_BYTES:]) != stored[:_DIGEST_BYTES]:
            return None
        described, *batches = msgspec.msgpack.decode(stored[_DIGEST_BYTES:])
        headers, step, rejects = json.loads(described)
        records = [
            Records(Header(Path(name), tuple(names), *rest), next(iter(pa.ipc.open_stream(batch))))
            for (name, names, *rest), batch in zip(headers, batches, strict=True)
        ]
        return Chunk(records, step, [Reject(*reject) for reject in rejects])


def _count(position: Any) -> int:
    return (position or {}).get("chunks", 0)
