"""Remembers how far each file was read, and knows its content again under any other name."""

import collections
import contextlib
import itertools
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from jmemlayer.trainers.data import files
from jmemlayer.trainers.data.watching import Stat

EDGE_BYTES = 4096
_OPENING_LINES, _DIGITS = 16, 8
_MOST_ALIKE = 64  # Of the files that begin alike, the latest are compared.
# The marks of content that has left its name are kept, since it may turn up under another.
_MAX_DEPARTED, _DEPARTED_SECONDS = 1000, 600.0
_DEPARTED = "//"  # It follows the name in the key of such a mark, and is in no path.
_LOGGER = logging.getLogger("jmemlayer")


class Mark(NamedTuple):
    """How far a file has been read. A compressed file's text is what it unpacks to."""

    offset: int = 0  # In the text.
    digest: str = ""  # Of the first and the last bytes before `offset`.
    rows: int = 0  # Those after `offset` that were read, as Parquet has no text.
    opening: str = ""  # A short digest of each of the first records before `offset`.
    whole: str = ""  # The digest of a Parquet or compressed file's own bytes.
    stat: tuple[int, ...] = ()  # The file's, when nothing more could be read from it.


class Marks:
    """The marks of a source, by the names of its files.

    Args:
        position: What `advance` made of the `changes` of an earlier one, or None.
        rereads: A file that is written anew is new, even if its content is the same.
    """

    def __init__(self, position: Any, rereads: bool) -> None:
        self._rereads = rereads
        self._marks: dict[str, Mark] = {}
        self._changes: dict[str, Mark | None] = {}
        self._alike: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self._departures: dict[str, float] = {}
        for key, stored in (position or {}).get("files", {}).items():
            self._set(key, _from_json(key, stored))
        self._changes.clear()
        for offset, digest, rows in (position or {}).get("departed", ()):  # As 0.1.0 kept them.
            self._set(_DEPARTED + digest, Mark(offset, digest, rows, "", digest, (offset, 0, 0)))

    @property
    def files(self) -> list[Path]:
        return [Path(key) for key in self._marks if _DEPARTED not in key]

    def get(self, file: Path) -> Mark | None:
        return self._marks.get(str(file))

    def put(self, file: Path, mark: Mark) -> None:
        if (before := self.get(file)) and not mark.opening.startswith(before.opening):
            self._depart(file)
        if before != mark:
            self._set(str(file), mark)

    def changes(self) -> dict[str, Mark | None]:
        """Those since the last call, so that a chunk's position is small."""
        changes, self._changes = self._changes, {}
        return changes

    def release(self, file: Path, stat: Stat | None) -> bool:
        """Takes its mark from a file that no longer holds what was read, and says if it did."""
        if (mark := self.get(file)) is None:
            return False
        if stat and not (mark.offset or mark.whole):
            return False
        rewritten = self._rereads and stat and mark.stat and not _has_grown(mark, stat)
        if stat and not rewritten and _holds(file, mark):
            return False
        self._depart(file)
        return bool(mark.offset or mark.rows)

    def of_whole(self, file: Path, whole: str) -> Mark:
        """The mark of a Parquet or compressed file, under this name or an earlier one."""
        known = [(key, mark) for key, mark in self._find(file, [whole]) if mark.whole == whole]
        if not known:
            own = self.get(file)  # That of 0.1.0 has no digest until the file's end.
            return own if own and not own.whole else Mark()
        key, mark = max(known, key=lambda pair: (bool(pair[1].stat), pair[1]))
        self._report_repeat(file, key)
        return mark

    def furthest(self, file: Path, text: BinaryIO, end: int, opening: str) -> Mark:
        """Where to go on in a `text` whose last line ends at `end`."""
        prefixes = [opening[:length] for length in range(0, len(opening) + 1, _DIGITS)]
        alike = [
            (key, mark)
            for key, mark in self._find(file, prefixes)
            if mark.offset
            and (opening.startswith(mark.opening) or mark.opening.startswith(opening))
        ]
        alike.sort(key=lambda pair: pair[1].offset, reverse=True)
        for key, mark in alike:
            if mark.offset <= end and digest_at(text, mark.offset) == mark.digest:
                self._report_repeat(file, key)
                return mark
            if mark.offset > end and opening and mark.opening:
                short = Mark(end, digest_at(text, end), 0, opening)
                # If the original is still there, it can say for certain.
                certain = _DEPARTED not in key and not mark.whole
                if not certain or _holds(Path(key), short) or not _holds(Path(key), mark):
                    self._report_repeat(file, key, is_certain=False)
                    return short
        was_its_own = all(key.startswith(f"{file}{_DEPARTED}") for key, _ in alike)
        if alike and was_its_own and len(alike[0][1].opening) == _OPENING_LINES * _DIGITS:
            text.seek(alike[0][1].offset - 1)
            offset = min(alike[0][1].offset - 1 + len(text.readline()), end)
            _LOGGER.warning(
                "%s was edited before byte %d, to which it had been read. Reading goes on from "
                "there, so events may be missed or repeated. Only append to a followed file.",
                file,
                offset,
            )
            return Mark(offset, digest_at(text, offset))
        return Mark()

    def _report_repeat(self, file: Path, key: str, is_certain: bool = True) -> None:
        """Says once that a file is not read from its start. Plain rotation is no warning."""
        if not ((own := self.get(file)) and (own.offset or own.rows)):
            known = Path(key.partition(_DEPARTED)[0])
            level = logging.INFO if is_certain and _is_rotation(known, file) else logging.WARNING
            message = "%s begins with what was read from %s, which is not read again."
            _LOGGER.log(level, message, file, known)

    def _find(self, file: Path, labels: list[str]) -> Iterator[tuple[str, Mark]]:
        """The file's own mark, and those with one of these labels that it may have taken over."""
        latest = (itertools.islice(reversed(self._alike.get(x, {})), _MOST_ALIKE) for x in labels)
        for key in dict.fromkeys(itertools.chain([str(file)], *latest)):
            if (mark := self._marks.get(key)) is None:
                continue
            name, departed, _ = key.partition(_DEPARTED)
            if name == str(file):
                related = not (departed and self._rereads)
            else:
                # Small files may be equal by chance, and so may the parts of two partitions.
                large = mark.offset >= EDGE_BYTES
                related = bool(departed) or large or _is_other_name(Path(name), file)
            if related:
                yield key, mark

    def _depart(self, file: Path) -> None:
        mark = self._marks[str(file)]
        self._set(str(file), None)
        if mark.offset or mark.rows:
            self._set(f"{file}{_DEPARTED}{mark.whole or mark.digest}", mark)
        while len(self._departures) > _MAX_DEPARTED:
            key, since = next(iter(self._departures.items()))
            if time.monotonic() - since < _DEPARTED_SECONDS:
                break
            self._set(key, None)

    def _set(self, key: str, mark: Mark | None) -> None:
        if before := self._marks.pop(key, None):
            self._departures.pop(key, None)
            for label in _labels(key, before):
                del self._alike[label][key]
                if not self._alike[label]:
                    del self._alike[label]
        self._changes[key] = mark
        if mark:
            self._marks[key] = mark
            if _DEPARTED in key:
                self._departures[key] = time.monotonic()
            for label in _labels(key, mark):
                self._alike[label][key] = None


def advance(position: Any, step: dict[str, Any]) -> Any:
    """Where a source of files stands after a chunk whose position is `step`. It reuses the old."""
    marks = position["files"] if position else {}
    for key, mark in step["files"].items():
        marks.pop(key, None)
        if mark is not None:
            marks[key] = mark
    return {**(position or {}), **step, "files": marks, "departed": []}


def opening_of(start: bytes, header: bytes) -> str:
    """Of a text that begins with `start`. The header counts as a part of the first record."""
    lines = start[len(header) :].split(b"\n", _OPENING_LINES)[:-1]
    lines[:1] = [header + line for line in lines[:1]]
    return "".join(map(xxhash.xxh32_hexdigest, lines))


def edges(stream: BinaryIO, offset: int) -> tuple[bytes, bytes]:
    """The first and the last bytes before `offset`."""
    stream.seek(0)
    first = stream.read(min(offset, EDGE_BYTES))
    stream.seek(max(offset - EDGE_BYTES, 0))
    return first, stream.read(min(offset, EDGE_BYTES))


def digest_of(first: bytes, last: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(first[:EDGE_BYTES] + last[-EDGE_BYTES:])


def digest_at(stream: BinaryIO, offset: int) -> str:
    return digest_of(*edges(stream, offset))


def _from_json(key: str, stored: list[Any]) -> Mark:
    offset, digest, rows, *rest = stored
    if rest:
        return Mark(offset, digest, rows, rest[0], rest[1], tuple(rest[2]))
    if files.is_plain_text(Path(key)):  # As 0.1.0 kept it.
        return Mark(offset, digest)
    return Mark(rows=rows, whole=digest, stat=(offset, 0, 0) if offset else ())


def _labels(key: str, mark: Mark) -> set[str]:
    """What a mark is found by. A departed one that has no opening is tried on every text."""
    labels = {mark.opening, mark.opening[:_DIGITS], mark.whole} - {""}
    return labels | {""} if _DEPARTED in key and mark.offset and not mark.opening else labels


def _holds(file: Path, mark: Mark) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        if mark.whole:
            return digest_at(stream, stream.seek(0, 2)) == mark.whole
        return digest_at(stream, mark.offset) == mark.digest
    return False


def _has_grown(mark: Mark, stat: Stat) -> bool:
    before = Stat(*mark.stat)
    return stat.inode == before.inode and stat.size > before.size


def _is_rotation(known: Path, file: Path) -> bool:
    """Whether the two are named as a log and its rotated files are."""
    shorter, longer = sorted((known.name, file.name), key=len)
    stem = re.escape(files.unrotated(Path(shorter)).stem)
    return shorter != longer and bool(re.match(stem + "[-._]", longer))


def _is_other_name(known: Path, file: Path) -> bool:
    """Whether `known` was rotated to `file`, is a link to it, or has moved."""
    try:
        return _is_rotation(known, file) or known.samefile(file)
    except OSError:
        return True
