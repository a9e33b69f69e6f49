"""Finds a CSV file's header, and hands the text below it to DuckDB."""

import contextlib
import csv
import io
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from jmemlayer.serving.encoding.features import canonical_name
from jmemlayer.trainers.data.records import Columns
from jmemlayer.trainers.errors import InputError

MAX_TITLE_LINES = 100
MAX_RECORD_BYTES = 2_000_000
_SEPARATORS = (",", ";", "\t", "::", "|")
_BLOCK = 2**20


class Dialect(NamedTuple):
    """How a CSV file is written: its header, and where that stands."""

    names: tuple[str, ...]
    separator: str
    line: int  # From 1; or 0 if the file has none.
    compression: str | None


def find_dialect(path: Path, compression: str | None, columns: Columns) -> Dialect:
    """The header is the first line that holds the required columns, or else the most of them."""
    with _open(path, compression) as text:
        lines = text.read(MAX_RECORD_BYTES).split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]
    if not any(line.strip() for line in lines):
        raise InputError(f"{path}: the file is empty")
    if columns.header:
        return _given_dialect(path, compression, columns, lines)
    wanted = set(map(canonical_name, columns.required))

    def fit(header: Dialect) -> tuple[int, bool, int, int]:
        held = len(wanted.intersection(map(canonical_name, header.names)))
        return held, held > 0 or len(header.names) > 1, -header.line, len(header.names)

    candidates = itertools.product(enumerate(lines, 1), _SEPARATORS)
    header = max(
        (
            Dialect(_split(line, sep), sep, number, compression)
            for (number, line), sep in candidates
        ),
        key=fit,
    )
    "".join(header.names).encode()  # Raises for a header that is not UTF-8. DuckDB checks the rows.
    return header


def _given_dialect(
    path: Path, compression: str | None, columns: Columns, lines: list[str]
) -> Dialect:
    """The separator is the one that cuts the most lines into as many fields as there are names."""
    names, filled = tuple(columns.header), [line for line in lines if line.strip()]
    fitting = {s: sum(len(_split(line, s)) == len(names) for line in filled) for s in _SEPARATORS}
    separator = max(fitting, key=fitting.__getitem__)
    if not fitting[separator]:
        fields = max(len(_split(filled[0], each)) for each in _SEPARATORS)
        cause = f"{columns.header_flag} names {len(names)} columns, and the first row has {fields}"
        raise InputError(f"{path}: {cause}")
    # Among the parts of a source, some may have the header and others not.
    has_one = [*map(canonical_name, _split(lines[0], separator))] == [*map(canonical_name, names)]
    return Dialect(names, separator, int(has_one), compression)


def is_simple(path: Path, header: Dialect) -> bool:
    """Whether each line is one row, so that DuckDB can safely read several parts of it at once."""
    if header.compression or header.line > 1:
        return False
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BLOCK), b"")
        return not any(b'"' in block or b"\r" in block for block in blocks)


@contextlib.contextmanager
def rows_below(path: Path, header: Dialect) -> Iterator[str]:
    """The name of a pipe with the rest of the file, in which every line ends alike.

    Given a file of mixed line endings, DuckDB fails, or skips rows along with the header.
    """
    reader, writer = os.pipe()
    failures: list[Exception] = []

    def pump() -> None:
        # The pipe breaks if the rows are no longer wanted.
        with contextlib.suppress(BrokenPipeError), os.fdopen(writer, "wb") as pipe:
            try:
                with _open(path, header.compression) as text:
                    for _ in range(header.line):
                        text.readline()
                    while block := text.read(_BLOCK):
                        pipe.write(block.encode(errors="surrogateescape"))
            except Exception as error:
                failures.append(error)  # Before DuckDB takes the pipe's end for the file's.

    threading.Thread(target=pump, name="jmemlayer-csv", daemon=True).start()
    try:
        yield f"/dev/fd/{reader}"
        if failures:
            raise failures[0]
    finally:
        os.close(reader)


def _open(path: Path, compression: str | None) -> io.TextIOWrapper:
    stream = pa.input_stream(path, compression)
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _split(line: str, separator: str) -> tuple[str, ...]:
    # The csv module takes separators of one character only.
    line = line.replace(separator, "\x1f")[: csv.field_size_limit()]
    names = next(csv.reader([line], delimiter="\x1f", skipinitialspace=True))
    return tuple(name.replace("\x1f", separator) for name in names)
