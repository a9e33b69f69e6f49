"""Reads CSV, Parquet and JSON Lines files through DuckDB, as Arrow batches of named columns."""

import contextlib
import csv
import dataclasses
import glob
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from jmemlayer.trainers.data import csv_text
from jmemlayer.trainers.data.records import Header, Records, Wanted
from jmemlayer.trainers.errors import InputError

BATCH_ROWS = 65_536
_MAX_REJECTS = 100_000
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_UNREAD = (".xlsx", ".xls", ".zip")
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
# What rotation adds after the extension: a number, a date, or a word for an old file.
_ROTATED = re.compile(r"(?i)(.+\.[a-z]+?)([-._][0-9][-._:0-9TZ]*|\.old|\.bak)")


def connect(spill: Path | None = None) -> duckdb.DuckDBPyConnection:
    """A database of bounded memory that downloads nothing and writes only under `spill`."""
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "memory_limit": "256MB",
            "threads": 2,  # Each thread needs its share of that memory.
            "temp_directory": str(spill or ""),
        }
    )
    database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return database


@dataclasses.dataclass(frozen=True)
class Part:
    """One file, and the DuckDB call that reads it."""

    header: Header
    function: str
    options: dict[str, Any]
    dialect: csv_text.Dialect | None = None

    def read(
        self, wanted: Wanted, on_reject: Callable[[str, str], None] | None = None
    ) -> Iterator[Records]:
        """Every row that is not blank.

        A malformed CSV row is an error, unless `on_reject` takes its cause and its text.
        """
        file, every = self.header.file, self.header.names
        aliases = [f"c{i}" for i in range(len(every))]
        chosen = [i for i, name in enumerate(every) if wanted(name)] or range(len(every))
        names, selected = [every[i] for i in chosen], [aliases[i] for i in chosen]
        options = "".join(f", {key} = ${key}" for key in self.options)
        query = f"SELECT {', '.join(selected)} FROM {self.function}($path{options})"
        query += f" AS part({', '.join(aliases)})"
        if self.dialect:
            query += " WHERE " + " OR ".join(f"trim({alias}) <> ''" for alias in aliases)
        opened = (
            csv_text.rows_below(file, self.dialect)
            if self.dialect
            else contextlib.nullcontext(literal_path(file))
        )
        try:
            with opened as path, connect() as database:
                rows = database.sql(query, params={"path": path, **self.options})
                # One batch is held back, so that a small file's faults come before its rows.
                held, first_row = None, 0
                for columns in rows.to_arrow_reader(BATCH_ROWS):
                    if held:
                        yield held
                    held = Records(self.header, columns.rename_columns(names), first_row)
                    first_row += len(columns)
                rejects = _rejects(database, self.dialect.line) if self.dialect else []
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise _unreadable(file, error) from None
        for line, kind, message, text, truncated in rejects:
            cause = "is not UTF-8 text: save it as UTF-8" if "ENCODING" in kind else message
            cause = " ".join(cause.split())
            if on_reject is None or truncated:
                raise InputError(f"{file}: line {line}: {cause}")
            on_reject(cause, text.strip())
        if held:
            yield held


def open_parts(path: Path, required: Sequence[str]) -> list[Part]:
    """The files of a folder or a glob, or one file. Each must have the `required` columns."""
    files = find_files(path)
    if not files:
        raise InputError(f"{path}: {'holds no files' if path.is_dir() else 'no such file'}")
    if len(files) > 1:  # Distributed jobs leave empty parts.
        files = [file for file in files if file.stat().st_size] or files
    return [open_part(file, required, path) for file in files]


def open_part(file: Path, required: Sequence[str], root: Path) -> Part:
    """`root` is the folder or glob in which `file` was found, or else `file` itself."""
    compression, suffix = compression_of(file), unrotated(file).suffix.lower()
    if suffix in _UNREAD:
        raise InputError(f"{file}: {suffix} files are not read: use CSV, Parquet or JSON Lines")
    if not file.stat().st_size:
        raise InputError(f"{file}: the file is empty")
    try:
        match format_of(file):
            case "parquet":
                part = _open_parquet(file, partitioned=file.absolute() != root.absolute())
            case "json":
                part = _open_json(file, compression)
            case _:
                part = _open_csv(file, compression, required)
    except UnicodeError:
        raise InputError(f"{file}: is not UTF-8 text: save it as UTF-8") from None
    except (duckdb.Error, pa.ArrowException, csv.Error, OSError) as error:
        raise _unreadable(file, error) from None
    part.header.require(required)
    return part


def find_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        # Names that start with _ or . are bookkeeping, such as Spark's _SUCCESS and checksums.
        files = [
            file
            for file in path.rglob("*")
            if not any(name[0] in "._" for name in file.relative_to(path).parts)
        ]
    elif path.exists():
        raise InputError(f"{path}: is a pipe or a device; save its contents to a file")
    else:
        files = [Path(file) for file in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        files = [file for file in files if file.name[0] not in "._"]
    return sorted(file for file in files if file.is_file())


def is_glob(path: Path | str) -> bool:
    return any(character in str(path) for character in "*?[")


def compression_of(file: Path) -> str | None:
    return _COMPRESSIONS.get(file.suffix.lower())


def unrotated(file: Path) -> Path:
    """`events.jsonl` for `events.jsonl.1`, `events.jsonl.gz` or `events.jsonl-20241231.zst`."""
    file = file.with_suffix("") if compression_of(file) else file
    rotated = _ROTATED.fullmatch(file.name)
    return file.with_name(rotated[1]) if rotated else file


def reading_order(file: Path) -> tuple[Path, bool, int, Path]:
    """By name, but a log's rotated files come before it, and `.2` before `.1`."""
    log = unrotated(file)
    number = re.fullmatch(r"\.([0-9]{1,3})(\.[a-z]+)?", file.name.removeprefix(log.name))
    return log, log == file, -int(number[1]) if number else 0, file


def format_of(file: Path) -> str:
    return _FORMATS.get(unrotated(file).suffix.lower(), "csv")


def is_named_as_table(file: Path) -> bool:
    """A file that ends in `.txt`, or in nothing known, may as well be a note."""
    return unrotated(file).suffix.lower() in _FORMATS.keys() - {".txt"}


def is_plain_text(file: Path) -> bool:
    """Whether a part of the file can be read without the rest."""
    packed = compression_of(file) or file.suffix.lower() in _UNREAD
    return not packed and format_of(file) != "parquet"


def literal_path(path: Path) -> str:
    """DuckDB takes every path for a glob, or for a URL."""
    return glob.escape(str(path.absolute()))


def _rejects(database: duckdb.DuckDBPyConnection, lines_above: int) -> list[tuple[Any, ...]]:
    return database.execute(
        r"""SELECT DISTINCT ON (line) line + $above, error_type, error_message,
        left(csv_line, 1000), (FROM reject_errors SELECT count(*)) >= $limit AS truncated
        FROM reject_errors WHERE NOT regexp_full_match(csv_line, '[\s,;:|]*') OR truncated
        ORDER BY line, error_message DESC""",
        {"limit": _MAX_REJECTS, "above": lines_above},
    ).fetchall()


def _unreadable(path: Path, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    if "state machine reached an invalid state" in cause:
        cause = "it has a stray quote"
    return InputError(f"{path}: cannot be read: {cause}")


def _open_parquet(path: Path, partitioned: bool) -> Part:
    with connect() as database:
        described = database.execute(
            "DESCRIBE FROM read_parquet(?, hive_partitioning = ?)",
            [literal_path(path), partitioned],
        )
        names = tuple(row[0] for row in described.fetchall())
    return Part(
        Header(path, names, complete=True), "read_parquet", {"hive_partitioning": partitioned}
    )


def _open_json(path: Path, compression: str | None) -> Part:
    options: dict[str, Any] = {
        "compression": compression or "uncompressed",
        "hive_partitioning": False,
    }
    with connect() as database:
        keys = database.execute(
            """SELECT DISTINCT unnest(json_keys(json)) AS key FROM read_ndjson_objects($path,
            compression = $compression, hive_partitioning = $hive_partitioning) ORDER BY key""",
            {"path": literal_path(path), **options},
        )
        names = tuple(key for (key,) in keys.fetchall() if key)
    if not names:
        raise InputError(f"{path}: holds no JSON objects; JSON Lines has one on each line")
    options |= {"format": "newline_delimited", "columns": dict.fromkeys(names, "VARCHAR")}
    return Part(Header(path, names), "read_json", options)


def _open_csv(path: Path, compression: str | None, required: Sequence[str]) -> Part:
    """DuckDB's own detection drops rows and rounds IDs without a word, so it is turned off."""
    dialect = csv_text.find_dialect(path, compression, required)
    options = {
        "auto_detect": False,
        "header": False,
        "sep": dialect.separator,
        "quote": '"',
        "escape": '"',
        "comment": "",
        "columns": {f"c{i}": "VARCHAR" for i in range(len(dialect.names))},
        "hive_partitioning": False,
        "max_line_size": csv_text.MAX_RECORD_BYTES,
        "store_rejects": True,
        "rejects_limit": _MAX_REJECTS,
    }
    header = Header(path, dialect.names, dialect.separator, complete=True)
    return Part(header, "read_csv", options, dialect)
