"""Reads a file, folder or glob as it grows. Only whole records go to DuckDB, which parses them."""

import contextlib
import csv
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import xxhash

from jmemlayer.trainers.data import files
from jmemlayer.trainers.data.csv_text import MAX_RECORD_BYTES, MAX_TITLE_LINES
from jmemlayer.trainers.data.loaders import Chunk, Reject
from jmemlayer.trainers.data.records import Records, Wanted
from jmemlayer.trainers.errors import InputError

_DIGEST_BYTES = 4096
_MAX_DEPARTED = 1000
_QUOTE_SECONDS = 0.5  # How long an open quote holds up the whole lines after it.
_UNREADABLE_SECONDS = 60.0  # How long a file that cannot be read may still be being written.
_SHOWN_BYTES = 1000


class Mark(NamedTuple):
    """How far a file has been read."""

    offset: int = 0
    digest: str = ""  # Of the first and the last bytes before `offset`.
    rows: int = 0  # For Parquet and compressed files, whose offset moves only at their end.


class Tail:
    """Yields a `Chunk`, or None when there is nothing new. Files are read in order of name.

    Args:
        path: A file, a folder or a glob. The last two may be empty.
        required: The columns by which a CSV file's header is found.
        wanted: Chooses the columns to read.
        scratch: A folder of its own.
        position: That of a chunk, to go on after it.
        rereads: A file whose content is replaced is read again. Otherwise that is an error.
    """

    def __init__(
        self,
        path: Path,
        required: Sequence[str],
        wanted: Wanted,
        scratch: Path,
        position: Any,
        rereads: bool,
    ) -> None:
        self._path, self._required, self._wanted = path, required, wanted
        self._scratch, self._rereads = scratch, rereads
        position = position or {"files": {}, "departed": []}
        self._marks = {name: Mark(*mark) for name, mark in position["files"].items()}
        self._departed = [Mark(*mark) for mark in position["departed"]]  # They may be renamed.
        self._seen: dict[Path, tuple[int, ...]] = {}  # As each was when nothing more could be read.
        self._waiting: dict[Path, tuple[Any, float]] = {}
        self._headers: dict[Path, tuple[bytes, str]] = {}
        if not path.exists() and not any(character in str(path) for character in "*?["):
            raise InputError(f"{path}: no such file")
        self._changed_files()  # Other data is refused now.

    def __iter__(self) -> Iterator[Chunk | None]:
        while True:
            idle = True
            for file, stat in self._changed_files().items():
                with contextlib.suppress(FileNotFoundError):
                    read = self._lines if files.is_plain_text(file) else self._whole
                    for chunk in read(file, stat[0]):
                        idle = False
                        yield chunk
                    if file not in self._waiting:
                        self._seen[file] = stat
            if idle:
                yield None

    def _changed_files(self) -> dict[Path, tuple[int, ...]]:
        """Also moves each mark to the file that now holds what it has read."""
        stats: dict[Path, tuple[int, ...]] = {}
        for file in files.find_files(self._path):
            with contextlib.suppress(FileNotFoundError):
                stat = file.stat()
                stats[file.absolute()] = (stat.st_size, stat.st_mtime_ns, stat.st_ino)
        changed = {file: stat for file, stat in stats.items() if self._seen.get(file) != stat}
        replaced = {}
        for name, mark in list(self._marks.items()):
            file = Path(name)
            if file not in stats or (file in changed and not _holds(file, mark)):
                self._departed.append(self._marks.pop(name))
                for known in (self._seen, self._waiting, self._headers):
                    known.pop(file, None)
                if file in stats:
                    replaced[name] = mark
        for file in (file for file in changed if str(file) not in self._marks):
            held = [mark for mark in self._departed if mark.offset and _holds(file, mark)]
            if held:
                self._departed.remove(mark := max(held))
                self._marks[str(file)] = mark
        for name, mark in replaced.items():
            if mark in self._departed and not self._rereads:
                raise InputError(
                    f"{name}: no longer begins with the {mark.offset:,} bytes that were trained on."
                    " Only append to a followed file; to rotate it, follow its folder"
                )
        del self._departed[:-_MAX_DEPARTED]
        return changed

    def _chunk(
        self, file: Path, mark: Mark, records: list[Records], rejects: Sequence[Reject] = ()
    ) -> Chunk:
        self._marks[str(file)] = mark
        position = {"files": dict(self._marks), "departed": list(self._departed)}
        return Chunk(records, position, rejects)

    def _has_waited(self, file: Path, reason: Any, seconds: float) -> bool:
        if self._waiting.get(file, (None,))[0] != reason:
            self._waiting[file] = reason, time.monotonic()
        return time.monotonic() - self._waiting[file][1] >= seconds

    def _lines(self, file: Path, size: int) -> Iterator[Chunk]:
        """A block of a text file at a time, as far as `size`, so that other files get a turn."""
        with file.open("rb") as stream:
            offset = self._marks.get(str(file), Mark()).offset
            header, separator = self._header(file, stream) if files.is_csv(file) else (b"", ",")
            if header is None:
                return
            if offset < len(header):
                offset = len(header)
                empty, _ = self._parse(file, header, [])
                yield self._chunk(file, _mark(stream, offset), empty)
            while offset < size:
                stream.seek(offset)
                block = stream.read(MAX_RECORD_BYTES)
                if b"\n" in block:
                    records, rejects, used = self._frame(file, block, offset, header and separator)
                else:
                    records, used = [], _line_length(stream, block)
                    cause = f"a record is longer than {MAX_RECORD_BYTES:,} bytes"
                    rejects = [_reject(file, cause, block)]
                if not used:
                    return
                self._waiting.pop(file, None)
                offset += used
                batches, unparsed = self._parse(file, header, records) if records else ([], [])
                mark = _mark(stream, offset)
                yield self._chunk(file, mark, batches, rejects + unparsed)

    def _header(self, file: Path, stream: BinaryIO) -> tuple[bytes | None, str]:
        """The lines up to and including the header, once they have been written."""
        if file not in self._headers:
            lines = stream.read(MAX_RECORD_BYTES).split(b"\n", MAX_TITLE_LINES)[:-1]
            try:
                dialect = self._open(file, b"".join(line + b"\n" for line in lines)).dialect
            except InputError as error:
                if sum(bool(line.strip()) for line in lines) < 2:  # It may be a title.
                    return None, ","
                raise InputError(f"{file}: {self._cause(error)}") from None
            assert dialect
            header = b"".join(line + b"\n" for line in lines[: dialect.line])
            self._headers[file] = header, dialect.separator
        return self._headers[file]

    def _frame(
        self, file: Path, block: bytes, offset: int, separator: str | bytes
    ) -> tuple[list[bytes], list[Reject], int]:
        """The whole records of `block`, and their length. In CSV, quotes may hold line breaks."""
        lines = block.split(b"\n")[:-1]
        records, rejects, index = [], [], 0
        while index < len(lines):
            line, count = lines[index], 1
            if isinstance(separator, str) and line.count(b'"') % 2:
                count = _lines_in_record(lines[index : index + MAX_TITLE_LINES], separator)
                if (
                    count < 0
                    and index == len(lines) - 1
                    and (index or len(block) < MAX_RECORD_BYTES)
                ):
                    break
                if count < 0 and not self._has_waited(file, offset, _QUOTE_SECONDS):
                    break
                if count < 0 and index:
                    break  # Its own wait starts when it comes first.
            if count <= 0:
                rejects.append(_reject(file, "a quote is never closed", line))
            elif line.strip():
                records.append(b"\n".join(lines[index : index + count]) + b"\n")
            index += max(count, 1)
        return records, rejects, sum(map(len, lines[:index])) + index

    def _parse(
        self, file: Path, header: bytes, records: list[bytes]
    ) -> tuple[list[Records], list[Reject]]:
        """Where DuckDB cannot name the bad record, halving finds it."""
        rejects: list[Reject] = []
        try:
            part = self._open(file, header + b"".join(records))
            read = part.read(self._wanted, lambda *why: rejects.append(Reject(str(file), *why)))
            shown = dataclasses.replace(part.header, file=file)
            blocks = [each.columns for each in read] or [pa.record_batch({})]
            return [Records(shown, columns) for columns in blocks], rejects
        except InputError as error:
            if not records:
                raise InputError(f"{file}: {self._cause(error)}") from None
            if len(records) == 1:
                return [], [_reject(file, self._cause(error), records[0])]
        half = len(records) // 2
        first, second = (self._parse(file, header, r) for r in (records[:half], records[half:]))
        return first[0] + second[0], first[1] + second[1]

    def _open(self, file: Path, text: bytes) -> files.Part:
        copy = self._scratch / ("block.csv" if files.is_csv(file) else "block.jsonl")
        copy.write_bytes(text)
        return files.open_part(copy, self._required if files.is_csv(file) else (), copy)

    def _cause(self, error: InputError) -> str:
        return str(error).removeprefix(str(self._scratch)).partition(": ")[2]

    def _whole(self, file: Path, size: int) -> Iterator[Chunk]:
        """A file that can be read only when it is complete."""
        mark, rejects = self._marks.get(str(file), Mark()), []
        if size == mark.offset or (file in self._waiting and not self._is_worth_a_try(file, size)):
            return
        try:
            part, end = files.open_part(file, self._required, self._path), 0
            on_reject = lambda *why: rejects.append(Reject(str(file), *why))  # noqa: E731
            for read in part.read(self._wanted, on_reject):
                if (end := end + len(read)) > mark.rows:
                    unread = Records(read.header, read.columns[mark.rows - end :])
                    mark = mark._replace(rows=end)
                    yield self._chunk(file, mark, [unread])
        except InputError as error:
            if not self._has_waited(file, size, _UNREADABLE_SECONDS):
                return
            rejects = [Reject(str(file), str(error), None)]
        self._waiting.pop(file, None)
        with file.open("rb") as stream:
            yield self._chunk(file, _mark(stream, size)._replace(rows=mark.rows), [], rejects)

    def _is_worth_a_try(self, file: Path, size: int) -> bool:
        return self._waiting[file][0] != size or self._has_waited(file, size, _UNREADABLE_SECONDS)


def _mark(stream: BinaryIO, offset: int) -> Mark:
    digest = xxhash.xxh3_64()
    for start in (0, max(offset - _DIGEST_BYTES, 0)):
        stream.seek(start)
        digest.update(stream.read(min(offset, _DIGEST_BYTES)))
    return Mark(offset, digest.hexdigest())


def _holds(file: Path, mark: Mark) -> bool:
    try:
        with file.open("rb") as stream:
            return not mark.offset or _mark(stream, mark.offset).digest == mark.digest
    except FileNotFoundError:
        return False


def _line_length(stream: BinaryIO, start: bytes) -> int:
    """Of an overlong line whose `start` was just read; 0 if it is not overlong, or has no end."""
    length = len(start)
    while length >= MAX_RECORD_BYTES and (rest := stream.readline(MAX_RECORD_BYTES)):
        length += len(rest)
        if rest.endswith(b"\n"):
            return length
    return 0


def _lines_in_record(lines: list[bytes], separator: str) -> int:
    """Of the record that begins `lines`: 0 if its quotes are wrong, -1 if it may yet go on."""
    text = (line.decode(errors="replace").replace(separator, "\x1f") for line in lines)
    reader = csv.reader(itertools.chain(text, [""]), delimiter="\x1f", strict=True)
    try:
        next(reader)
    except csv.Error:
        return -1 if len(lines) < reader.line_num <= MAX_TITLE_LINES else 0
    return reader.line_num


def _reject(file: Path, cause: str, record: bytes) -> Reject:
    return Reject(str(file), cause, record[:_SHOWN_BYTES].decode(errors="replace").rstrip())
