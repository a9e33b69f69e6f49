"""Reads a file, folder or glob as it grows, and each record once, however its files are rotated."""

import errno
import glob
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from jmemlayer.trainers.data import files, marks, parts
from jmemlayer.trainers.data.blocks import BlockParser
from jmemlayer.trainers.data.csv_text import MAX_RECORD_BYTES
from jmemlayer.trainers.data.loaders import Chunk, Reject
from jmemlayer.trainers.data.marks import EDGE_BYTES, Mark, Marks
from jmemlayer.trainers.data.records import Columns, Records
from jmemlayer.trainers.data.watching import Stat, Watcher
from jmemlayer.trainers.errors import InputError

_QUOTE_SECONDS = 0.5  # How long an open quote holds up the whole lines after it.
_UNFINISHED_SECONDS = 60.0  # How long a file that does not change may still be being written.
_UNPACKED_BYTES = 2**24  # Between two chances to stop.
_TEMPORARY = re.compile(r"(?i)(\.(te?mp|part(ial)?|inprogress|crdownload|_copying_)|~)$")
_LOGGER = logging.getLogger("jmemlayer")


class _UnfinishedError(InputError):
    """A fault of a file that its writer may yet mend."""


class _WrongFlagsError(InputError):
    """The first table of a source lacks a column, so the flags are more likely wrong than it."""


class Tail:
    """Yields a `Chunk`, or None when there is nothing new.

    A chunk's position is a step, which `marks.advance` adds to the steps before it.

    Args:
        path: A file, a folder or a glob. The last two may be empty.
        columns: What is asked of them.
        scratch: A folder of its own.
        position: Where to go on from, or None.
        rereads: The files are a catalogue's, so one that is written anew is read again.
    """

    def __init__(
        self,
        path: Path,
        columns: Columns,
        scratch: Path,
        position: Any,
        rereads: bool,
    ) -> None:
        self._path, self._columns = path, columns
        self._scratch, self._rereads = scratch, rereads
        self._marks, self._watcher = Marks(position, rereads), Watcher(path, not rereads)
        self._has_read = bool(position and position.get("has_read", True))
        # The rotated files that `path` does not name, and that were there before the run.
        self._earlier: list[str] | None = (position or {}).get("earlier")
        self._waiting: dict[Path, tuple[Stat, Any, float]] = {}  # For what, and until when.
        self._replaced: set[Path] = set()

    def __iter__(self) -> Iterator[Chunk | None]:
        changes = dict.fromkeys(self._marks.files) | self._watcher.look()
        if self._earlier is None:
            unnamed = (f for f, stat in changes.items() if stat and not self._watcher.names(f))
            self._earlier = list(map(_first_bytes, unnamed))
        while True:
            idle = True
            for file, stat in self._to_read(changes):
                for chunk in self._read(file, stat):
                    idle = False
                    yield chunk
            if idle:
                yield None
            now = time.monotonic()
            due = {file: stat for file, (stat, _, until) in self._waiting.items() if until <= now}
            changes = due | self._watcher.look()

    def _to_read(self, changes: dict[Path, Stat | None]) -> list[tuple[Path, Stat]]:
        """Also frees the marks of content that has left its name, for the file that has it now."""
        unread = []
        for file, stat in changes.items():
            if (mark := self._marks.get(file)) and mark.stat == stat and file not in self._waiting:
                continue
            if self._marks.release(file, stat):
                self._replaced.add(file)
            if stat and stat.size:
                unread.append((file, stat))
            else:
                self._waiting.pop(file, None)
            if not stat:
                self._replaced.discard(file)
        return sorted(unread, key=lambda pair: files.reading_order(pair[0]))

    def _read(self, file: Path, stat: Stat) -> Iterator[Chunk]:
        """What is new in a file, as far as it had grown, so that other files get a turn."""
        waited, started = self._waiting.get(file), time.monotonic()
        try:
            if _TEMPORARY.search(file.name) and file != self._path.absolute():
                raise _UnfinishedError("it is named as a temporary file: rename it to have it read")
            with _open(file) as stream:
                if files.is_plain_text(file) and not files.is_json_document(file):
                    yield from self._text(file, stream, stat.size, stat)
                else:
                    yield from self._whole(file, stream, stat)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # Deleted, here or by another host.
                raise
        except _WrongFlagsError:
            raise
        except InputError as error:
            if not isinstance(error, _UnfinishedError) or self._has_waited(file, stat, stat):
                yield self._set_aside(file, stat, error)
        if waited and self._waiting.get(file) is waited and waited[2] <= started:
            del self._waiting[file]

    def _set_aside(self, file: Path, stat: Stat, error: InputError) -> Chunk:
        """It is reported once, and tried again whenever it changes."""
        before = self._marks.get(file)
        is_known = before == Mark(stat=before.stat) if before else False
        self._marks.put(file, (before or Mark())._replace(stat=stat))
        self._waiting.pop(file, None)
        reject = Reject(str(file), str(error).removeprefix(f"{file}: "), None)
        return self._chunk([], [] if is_known else [reject])

    def _whole(self, file: Path, stream: BinaryIO, stat: Stat) -> Iterator[Chunk]:
        """A file that can be read only when it is complete."""
        # Unpacking a large file whenever it grows would hold up the others.
        growing = stat.size > _UNPACKED_BYTES and abs(time.time() - stat.modified / 1e9) < 1
        if growing and not self._has_waited(file, stat, ("rest", stat), 1):
            return
        whole = marks.digest_at(stream, stat.size)
        mark = self._marks.of_whole(file, whole)
        if mark.whole and mark.stat:
            self._marks.put(file, mark._replace(stat=stat))
            return
        if files.format_of(file) == "parquet" or files.is_json_document(file):
            yield from self._rows(file, stat, Mark(rows=mark.rows, whole=whole))
            return
        if not (compression := files.compression_of(file)):
            raise InputError(f"{file.suffix} files are not read: use CSV, Parquet or JSON")
        (copy := self._scratch / "unpacked").touch()
        with copy.open("r+b") as text:
            copy.unlink()
            last = b"\n"
            for last in _unpacked(stream, compression):
                if text.write(last) == _UNPACKED_BYTES:
                    yield self._chunk([])
            text.write(b"" if last.endswith(b"\n") else b"\n")
            yield from self._text(file, text, text.tell(), stat, whole, mark.rows)

    def _rows(self, file: Path, stat: Stat, mark: Mark) -> Iterator[Chunk]:
        """A file that has no lines to go by, so that its mark counts rows."""
        self._check_new(file, mark)
        try:
            part, end = parts.open_part(file, self._columns, files.partitions(file, self._path)), 0
            if file.stat().st_size != stat.size:
                return  # It was finished just now, so `mark` has the digest of only a part of it.
            for read in part.read(self._columns.wanted):
                if (end := end + len(read)) > mark.rows:
                    unread = Records(read.header, read.columns[mark.rows - end :])
                    self._marks.put(file, mark := mark._replace(rows=end))
                    yield self._chunk([unread])
        except InputError as error:
            raise _UnfinishedError(str(error)) from None
        self._marks.put(file, mark._replace(stat=stat))
        yield self._chunk([])

    def _text(
        self, file: Path, text: BinaryIO, size: int, stat: Stat, whole: str = "", skipped: int = 0
    ) -> Iterator[Chunk]:
        """The lines of a text, less `skipped` rows, by which 0.1.0 counted in compressed files."""
        text.seek(0)
        start = text.read(min(size, MAX_RECORD_BYTES))
        parser, end = self._parser(file, start), _last_line_end(text, size)
        header = parser.header
        mark = self._marks.furthest(file, text, end, marks.opening_of(start, header))
        self._check_new(file, mark)
        offset = max(mark.offset, len(header))
        first, last = marks.edges(text, offset)
        moved = offset == mark.offset > 0 and marks.digest_of(first, last) != mark.digest
        if moved or not start.startswith(first):
            return  # It was truncated just now.

        def put(offset: int) -> None:
            read = Mark(rows=skipped, whole=whole, stat=stat if offset >= end else ())
            if offset > len(header):
                digest = marks.digest_of(start[: min(offset, EDGE_BYTES)], last)
                opening = marks.opening_of(start[:offset], header)
                read = read._replace(offset=offset, digest=digest, opening=opening)
            self._marks.put(file, read)

        def has_waited() -> bool:
            return bool(whole) or self._has_waited(file, stat, offset, _QUOTE_SECONDS)

        put(offset)
        if header and not mark.offset:
            yield self._chunk([parser.columns])
        while offset < end:
            text.seek(offset - len(last))
            block = text.read(len(last) + min(MAX_RECORD_BYTES, end - offset))
            if not block.startswith(last):
                return
            records, rejects, used = _frame(parser, text, block[len(last) :], has_waited)
            if not used:
                break
            batches = []
            for count, (parsed, refused) in enumerate(parser.parse(records)):
                for each in parsed:
                    batches.append(Records(each.header, each.columns[skipped:]))
                    skipped = max(skipped - len(each), 0)
                rejects += refused
                if count:
                    yield self._chunk([])  # A chance to stop.
            offset += used
            overlong = used > MAX_RECORD_BYTES
            last = marks.edges(text, offset)[1] if overlong else block[: len(last) + used]
            last = last[-EDGE_BYTES:]
            put(offset)
            yield self._chunk(batches, rejects)
        if offset == end < size and self._has_waited(file, stat, stat):
            _LOGGER.warning("%s: its last line is not read, since it has no line break.", file)
        elif offset < end and whole:
            self._marks.put(file, (self._marks.get(file) or Mark())._replace(stat=stat))
            yield self._chunk([], [parser.reject("a quote is never closed", block[len(last) :])])

    def _parser(self, file: Path, start: bytes) -> BlockParser:
        try:
            return BlockParser(file, start, self._columns, self._path, self._scratch)
        except InputError as error:
            is_table = files.is_named_as_table(file) or file == self._path.absolute()
            lines = sum(bool(line.strip()) for line in start.split(b"\n")[:-1])
            if lines <= (is_table and not self._columns.header):  # It may be a title.
                raise _UnfinishedError(str(error)) from None
            if is_table and not self._has_read:
                raise _WrongFlagsError(str(error)) from None
            raise

    def _check_new(self, file: Path, mark: Mark) -> None:
        """Refuses a file from before the run, and says if one begins anew under an old name."""
        replaced = file in self._replaced
        self._replaced.discard(file)
        if mark.offset or mark.rows:
            return
        if not self._watcher.names(file) and _first_bytes(file) in (self._earlier or ()):
            raise InputError("it was rotated before the run began: follow the folder to read it")
        if replaced and (self._rereads or not _is_rotated(file)):
            kept = " An item that it leaves out is still served, until it is retired."
            _LOGGER.warning("%s begins anew, and is read from there.%s", file, kept * self._rereads)

    def _chunk(self, records: list[Records], rejects: Sequence[Reject] = ()) -> Chunk:
        self._has_read |= bool(records)
        step = {"files": self._marks.changes(), "earlier": self._earlier}
        return Chunk(records, step | {"has_read": self._has_read}, rejects)

    def _has_waited(
        self, file: Path, stat: Stat, reason: Any, seconds: float | None = None
    ) -> bool:
        """If not, the file is tried again when it has."""
        before = self._waiting.get(file)
        until = time.monotonic() + (_UNFINISHED_SECONDS if seconds is None else seconds)
        until = before[2] if before and before[1] == reason else until
        if time.monotonic() >= until:
            self._waiting.pop(file, None)
            return True
        self._waiting[file] = stat, reason, until
        return False


def _is_rotated(file: Path) -> bool:
    """Whether a log has several files, in which case it is usual for each to begin anew."""
    log = files.unrotated(file)
    return file != log or any(file.parent.glob(f"{glob.escape(log.name)}[-._]*"))


def _open(file: Path) -> BinaryIO:
    try:
        return file.open("rb")
    except PermissionError as error:
        raise _UnfinishedError(f"it cannot be read: {error.strerror}") from None


def _unpacked(stream: BinaryIO, compression: str) -> Iterator[bytes]:
    stream.seek(0)
    try:
        with pa.input_stream(stream, compression) as unpacked:
            while block := unpacked.read(_UNPACKED_BYTES):
                yield block
    except (OSError, pa.ArrowException) as error:
        raise _UnfinishedError(f"it cannot be unpacked: {error}") from None


def _first_bytes(file: Path) -> str:
    """A digest of how a file's text begins, whether or not it is compressed."""
    try:
        with pa.input_stream(file, files.compression_of(file)) as text:
            return marks.digest_of(text.read(EDGE_BYTES), b"")
    except OSError, pa.ArrowException:
        return ""


def _last_line_end(text: BinaryIO, size: int) -> int:
    for stop in range(size, 0, -EDGE_BYTES):
        start = text.seek(max(stop - EDGE_BYTES, 0))
        if length := text.read(stop - start).rfind(b"\n") + 1:
            return start + length
    return 0


def _frame(
    parser: BlockParser, text: BinaryIO, block: bytes, has_waited: Callable[[], bool]
) -> tuple[list[bytes], list[Reject], int]:
    """As `parser.frame`, but a line that is too long for a `block` is read past, in `text`."""
    if b"\n" in block or len(block) < MAX_RECORD_BYTES:
        return parser.frame(block, has_waited)
    length, rest = len(block), block
    while rest and not rest.endswith(b"\n"):
        length += len(rest := text.readline(MAX_RECORD_BYTES))
    return [], [parser.reject(f"a record is longer than {MAX_RECORD_BYTES:,} bytes", block)], length
