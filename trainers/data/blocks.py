"""Cuts a block of a growing text file into whole records, which DuckDB then parses."""

import csv
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from jmemlayer.trainers.data import database, files, parts
from jmemlayer.trainers.data.csv_text import MAX_RECORD_BYTES, MAX_TITLE_LINES
from jmemlayer.trainers.data.loaders import Reject
from jmemlayer.trainers.data.records import Columns, Records
from jmemlayer.trainers.errors import InputError

_SHOWN_BYTES = 1000


class BlockParser:
    """Parses the blocks of one CSV or JSON Lines file. Raises `InputError` if it has no header.

    Args:
        file: Names it in records and errors.
        start: The first bytes of its text.
        columns: What is asked of them.
        root: The file, folder or glob that is followed.
        scratch: A folder for the copy that DuckDB reads.
    """

    def __init__(
        self, file: Path, start: bytes, columns: Columns, root: Path, scratch: Path
    ) -> None:
        is_csv = files.format_of(file) == "csv"
        self._file, self._partitions = file, files.partitions(file, root)
        # A block of JSON may lack any key.
        self._columns = columns if is_csv else columns._replace(required=())
        self._csv: parts.Part | None = None
        self._copy = scratch / ("block.csv" if is_csv else "block.jsonl")
        self.header, self._separator = b"", ""  # The header has all the lines above it too.
        if is_csv:
            lines = [line + b"\n" for line in start.split(b"\n", MAX_TITLE_LINES)[:-1]]
            try:
                self._csv = part = self._open(b"".join(lines))
            except InputError as error:
                raise InputError(f"{file}: {self._cause(error)}") from None
            assert part.dialect
            self.header = b"".join(lines[: part.dialect.line])
            self._separator = part.dialect.separator
            self.columns = Records(dataclasses.replace(part.header, file=file), pa.record_batch({}))

    def frame(
        self, block: bytes, has_waited: Callable[[], bool]
    ) -> tuple[list[bytes], list[Reject], int]:
        """The whole records of `block`, and their length. In CSV, quotes may hold line breaks.

        An open quote holds up the lines after it until `has_waited`.
        """
        lines = block.split(b"\n")[:-1]
        records, rejects, index = [], [], 0
        while index < len(lines):
            line, count = lines[index], 1
            if self._separator and line.count(b'"') % 2:
                count = _lines_in_record(lines[index : index + MAX_TITLE_LINES], self._separator)
                # Its wait starts when it comes first, and has a line to hold up.
                is_last = len(lines) == 1 and len(block) < MAX_RECORD_BYTES
                if count < 0 and (index or is_last or not has_waited()):
                    break
            if count <= 0:
                rejects.append(self.reject("a quote is never closed", line))
            elif line.strip():
                records.append(b"\n".join(lines[index : index + count]) + b"\n")
            index += max(count, 1)
        return records, rejects, sum(map(len, lines[:index])) + index

    def parse(
        self, records: list[bytes], screened: bool = False
    ) -> Iterator[tuple[list[Records], list[Reject]]]:
        """The result of each call of DuckDB, which refuses a whole block for some bad records.

        The usual ones are then picked out together, and halving finds any other.
        """
        if not records:
            return
        rejects: list[Reject] = []
        try:
            part = self._open(self.header + b"".join(records))
            source, wanted = str(self._file), self._columns.wanted
            read = list(part.read(wanted, lambda *why: rejects.append(Reject(source, *why))))
        except InputError as error:
            cause = self._cause(error)
        else:
            header = dataclasses.replace(part.header, file=self._file)
            yield [Records(header, each.columns) for each in read], rejects
            return
        if not screened:
            sound = self._are_sound(records)
            cause = "it has a stray quote" if self._separator else "it is not one JSON object"
            yield (
                [],
                [self.reject(cause, r) for r, ok in zip(records, sound, strict=True) if not ok],
            )
            yield from self.parse(list(itertools.compress(records, sound)), True)
        elif half := len(records) // 2:
            yield [], []
            yield from self.parse(records[:half], True)
            yield from self.parse(records[half:], True)
        else:
            yield [], [self.reject(cause, records[0])]

    def reject(self, cause: str, record: bytes) -> Reject:
        shown = record[:_SHOWN_BYTES].decode(errors="replace").rstrip()
        return Reject(str(self._file), cause, shown)

    def _are_sound(self, records: list[bytes]) -> list[bool]:
        if self._separator:
            return [
                b'"' not in record or _lines_in_record([record], self._separator) > 0
                for record in records
            ]
        with database.connect() as connection:
            lines = connection.from_arrow(pa.table({"bytes": pa.array(records, pa.binary())}))
            sound = lines.select("try(json_keys(decode(bytes))) AS names").select(
                "coalesce(len(names) > 0 AND len(names) = list_unique(names), false)"
            )
            return sound.to_arrow_table().column(0).to_pylist()

    def _open(self, text: bytes) -> parts.Part:
        self._copy.write_bytes(text)
        return self._csv or parts.open_part(self._copy, self._columns, self._partitions)

    def _cause(self, error: InputError) -> str:
        return str(error).removeprefix(f"{self._copy}: ")


def _lines_in_record(lines: list[bytes], separator: str) -> int:
    """Of the record that begins `lines`: 0 if its quotes are wrong, -1 if it may yet go on."""
    text = (line.decode(errors="replace").replace(separator, "\x1f") for line in lines)
    reader = csv.reader(itertools.chain(text, [""]), delimiter="\x1f", strict=True)
    try:
        next(reader)
    except csv.Error:
        return -1 if len(lines) < reader.line_num <= MAX_TITLE_LINES else 0
    return reader.line_num
