"""One input of a run as a stream of records. A finite input is a stream that ends."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding.features import canonical_name
from jmemlayer.trainers.data import files, marks, parts
from jmemlayer.trainers.data.batching import ahead
from jmemlayer.trainers.data.dates import Dates
from jmemlayer.trainers.data.journal import Journal
from jmemlayer.trainers.data.loaders import Chunk, Loader, iterate
from jmemlayer.trainers.data.python_sources import as_batches, elements_of
from jmemlayer.trainers.data.records import Columns, Header, Records, Wanted, among
from jmemlayer.trainers.data.rejects import Rejects
from jmemlayer.trainers.data.tail import Tail
from jmemlayer.trainers.errors import BadCellsError, InputError

_INDEX_COLUMNS = ("", "unnamed:_0", "_index_level_0_")  # As pandas writes them.
_OPENING_SECONDS = 1.0  # How long a followed Python source gets for its first records.
# A source's first records tell whether the flags fit it. Fewer than these may be bad by chance.
_TELLING_RECORDS = 20

Parsed = TypeVar("Parsed")


class Layout(NamedTuple):
    """What the user has said of how a source is written."""

    header: Sequence[str] = ()  # The names of the columns, for CSV files that have no header.
    header_flag: str = ""  # The flag that gives them, for messages.
    time_format: str | None = None


class Source:
    """Files or a Python iterable, read once to the end. A bad record is an error.

    Args:
        given: A file, folder or glob; or an iterable of records, dicts of columns or tables.
        role: Names an iterable in errors.
        required: The columns that it must have.
        wanted: Chooses the columns to read.
        layout: How it is written, where that cannot be told from the files.
    """

    followed = False

    def __init__(
        self,
        given: Path | Iterable[Any],
        role: str,
        required: Sequence[str],
        wanted: Wanted,
        layout: Layout = Layout(),  # noqa: B008 - it is immutable
    ) -> None:
        self.is_files = isinstance(given, Path)
        self.path = given if isinstance(given, Path) else Path(f"<{role}>")
        self.may_have_decimal_commas = False
        self._names: dict[str, str] = {}
        self._columns = Columns(required, wanted, layout.header, layout.header_flag)
        self.dates = Dates(layout.time_format, self._scan)
        self._open(given)

    @property
    def names(self) -> list[str]:
        """The columns shown so far, in an order that does not depend on the files' own."""
        return [self._names[key] for key in sorted(self._names) if key not in _INDEX_COLUMNS]

    def has(self, name: str) -> bool:
        return canonical_name(name) in self._names

    def opening(self, rows: float = 0, wait_for_columns: bool = False) -> Iterable[Records]:
        """What the source holds at the start. For a finite one, that is everything."""
        return map(self._dated, self._records)

    def sift(
        self, stream: Iterable[Records], parse: Callable[[Records], Parsed]
    ) -> Iterator[Parsed]:
        """Parses the records that can be parsed."""
        return map(parse, filter(len, stream))

    def _open(self, given: Any) -> None:
        self._records: Iterator[Records]
        if isinstance(given, Path):
            opened = parts.open_parts(given, self._columns)
            for part in opened:
                self._show(part.header)
            wanted = self._columns.wanted
            self._records = ahead(records for part in opened for records in part.read(wanted))
            return
        self._records = self._numbered(elements_of(given))
        if (first := next(self._records, None)) is None:
            raise InputError(f"{self.path}: yields no records")
        first.header.require(self._columns.required)
        self._show(first.header)
        self._records = itertools.chain([first], self._records)

    def _dated(self, records: Records) -> Records:
        return dataclasses.replace(records, dates=self.dates)

    def _scan(self, name: str) -> Iterator[pa.Array]:
        """Reads one column of every file again. A fault is left for the reading proper to find."""
        for file in files.find_files(self.path) if self.is_files else ():
            with contextlib.suppress(InputError, OSError):
                part = parts.open_part(file, self._columns, files.partitions(file, self.path))
                yield from (records[name] for records in part.read(among([name]), lambda *_: None))

    def _numbered(self, elements: Iterable[Any]) -> Iterator[Records]:
        first_row = 0
        for columns in as_batches(self.path, elements):
            yield Records.of(self.path, columns, first_row)
            first_row += len(columns)

    def _show(self, header: Header) -> None:
        self._names |= {canonical_name(name): name.strip() for name in header.names}
        self.may_have_decimal_commas |= header.separator != ","


class Following(NamedTuple):
    """What the followed sources of a run share."""

    scratch: Path
    journal: Path  # Unlike `scratch`, it outlasts a crash.
    rejects: Rejects
    changed: threading.Condition  # It is notified of every arrival.
    stop: threading.Event


class FollowedSource(Source):
    """A source that is read on a thread as it grows. A bad record is set aside.

    `position` is that of an earlier one, to go on after what was taken from it.
    """

    followed = True

    def __init__(
        self,
        given: Path | Iterable[Any],
        role: str,
        required: Sequence[str],
        wanted: Wanted,
        following: Following,
        position: Any,
        layout: Layout = Layout(),  # noqa: B008
    ) -> None:
        self.position, self._role, self._following = position, role, following
        # The columns that the flags name, and that it has yet to show.
        self.expected = [] if position else list(required)
        self._seen = 0
        # Until a record is good, the number that were not.
        self._bad_start: int | None = None if position else 0
        # By column: the records since it last showed, and how many are worth a warning.
        self._absences: dict[str, tuple[int, int]] = {}
        super().__init__(given, role, required, wanted, layout)

    def opening(self, rows: float = 0, wait_for_columns: bool = False) -> list[Records]:
        """About the first `rows` that it has now, which may be none."""
        taken: list[Records] = []
        deadline, count = time.monotonic() + _OPENING_SECONDS, 0
        while count < rows and not self.loader.ended:
            self.wait(_OPENING_SECONDS / 20)
            taken += (new := self.take())
            count += sum(map(len, new))
            if wait_for_columns and not taken:
                if self._following.stop.is_set():
                    raise InputError(f"{self.path}: stopped before its first record")
            elif self.loader.caught_up or (not self.is_files and time.monotonic() > deadline):
                break
        return taken

    def wait(self, seconds: float) -> None:
        """Returns early if there is something to take."""
        with self._following.changed:
            self._following.changed.wait_for(lambda: self.loader.ready, seconds)

    def take(self) -> list[Records]:
        """All that has arrived."""
        chunks = self.loader.take()
        taken = [element for chunk in chunks for element in chunk.elements]
        if not self.is_files:
            taken = [Records.of(self.path, columns) for columns in as_batches(self.path, taken)]
        for chunk in chunks:
            step = chunk.position
            self.position = marks.advance(self.position, step) if self.is_files else step
        self._following.rejects.add([reject for chunk in chunks for reject in chunk.rejects])
        for records in taken:
            self._show(records.header)
            self._seen += _TELLING_RECORDS if records.header.complete else len(records)
        self.expect(self.expected)
        return list(map(self._dated, taken))

    def expect(self, names: Sequence[str]) -> None:
        """Raises for a column that is missing, now or as soon as enough has arrived to tell."""
        self.expected = [name for name in names if not self.has(name)]
        if self._seen >= _TELLING_RECORDS or (self._seen and self.loader.ended):
            Header(self.path, tuple(self.names)).require(self.expected)

    def report_missing(self, stream: Iterable[Records], names: Sequence[str]) -> None:
        """Warns of a column that no longer comes, as when it is renamed upstream.

        JSON may leave a key out, so each warning that proves false makes the next ten times slower.
        """
        for records, name in itertools.product(filter(len, stream), names):
            header = records.header
            before, limit = self._absences.get(name, (0, _TELLING_RECORDS))
            if canonical_name(name) in map(canonical_name, header.names):
                self._absences[name] = 0, limit * 10 if before >= limit else limit
                continue
            absent = before + (limit if header.complete else len(records))
            self._absences[name] = absent, limit
            if before < limit <= absent and name not in self.expected:
                shown = ", ".join(repr(each[:40]) for each in header.names[:40])
                self._following.rejects.warn(
                    records.file,
                    f"column {name!r} no longer comes, so it is taken to be empty. If it was "
                    f"renamed, give it its name back. The columns are now {shown}",
                )

    def warn(self, cause: str) -> None:
        """Logs a fault for which no record is set aside, and keeps it beside those that are."""
        self._following.rejects.warn(self.path, cause)

    def sift(
        self, stream: Iterable[Records], parse: Callable[[Records], Parsed]
    ) -> Iterator[Parsed]:
        """Parses all but the bad rows. Each kind of fault costs one more try."""
        for records in stream:
            places, parsed = np.arange(len(records)), None
            left, last_error = records, None
            while len(left) and parsed is None:
                try:
                    parsed = parse(left)
                except InputError as error:
                    bad = np.zeros(len(left), bool)
                    bad[error.rows if isinstance(error, BadCellsError) else slice(None)] = True
                    self._following.rejects.add_rows(left.where(bad), error)
                    left, places, last_error = left.where(~bad), places[~bad], error
            if self._bad_start is not None:
                self._bad_start += int(places[0]) if len(left) else len(records)
                if last_error and self._bad_start >= _TELLING_RECORDS:
                    raise last_error
                self._bad_start = None if len(left) else self._bad_start
            if parsed is not None:
                yield parsed

    def save(self) -> Any:
        """The position after all that was taken, for a checkpoint."""
        if self.is_files:
            self._journal.saving(self.position)
        return self.position

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.loader.close(wait=self.is_files)
        # The user will now mend the files, and must not be given the same records again.
        is_starting = self.expected or self._bad_start is not None
        if self.is_files and isinstance(error, InputError) and is_starting:
            self._journal.discard()

    def _open(self, given: Any) -> None:
        chunks: Iterable[Chunk | None]
        if self.is_files:
            self._journal = Journal(self._following.journal / self._role, self.position)
            if not (self.position or given.exists() or files.is_glob(given)):
                raise InputError(f"{given}: no such file")
            if given.exists() and not given.is_dir():
                files.find_files(given)  # It refuses a pipe.
            (scratch := self._following.scratch / self._role).mkdir()
            rereads = self._role == "items"
            chunks = self._journal.chunks(
                lambda position: Tail(given, self._columns, scratch, position, rereads)
            )
        else:
            chunks = iterate(given, self.path, self.position)
        self.loader = Loader(iter(chunks), self._following.changed)
