"""Reads CSV, Parquet and JSON Lines files through DuckDB, as Arrow batches of named columns."""

import contextlib
import csv
import dataclasses
import glob
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from jmemlayer.serving.encoding.features import canonical_name
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.reading import csv_text

BATCH_ROWS = 65_536
_MAX_REJECTS = 100_000
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_UNREAD = (".xlsx", ".xls", ".zip")
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}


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
class Batch:
    """Rows of one file. Text formats give text, and Parquet its own types."""

    file: Path
    first_row: int | None
    columns: pa.RecordBatch


@dataclasses.dataclass(frozen=True)
class Part:
    """One file, and the DuckDB call that reads it."""

    path: Path
    names: tuple[str, ...]
    function: str
    options: dict[str, Any]
    header: csv_text.Header | None = dataclasses.field(default=None, kw_only=True)

    def find(self, name: str) -> int | None:
        """The position of a column, whatever its letter case and spacing."""
        found = [i for i, n in enumerate(self.names) if canonical_name(n) == canonical_name(name)]
        if len(found) > 1:
            found = [i for i in found if self.names[i] == name] or found
        if len(found) > 1:
            raise InputError(f"{self.path}: column {name!r} appears {len(found)} times")
        return found[0] if found else None

    def batches(
        self, names: Sequence[str], on_reject: Callable[[str, str], None] | None = None
    ) -> Iterator[Batch]:
        """Every row that is not blank. A column that this file lacks is null.

        A malformed CSV row is an error, unless `on_reject` takes its cause and its text.
        """
        aliases = [f"c{i}" for i in range(len(self.names))]
        selected = ("NULL::VARCHAR" if i is None else aliases[i] for i in map(self.find, names))
        options = "".join(f", {key} = ${key}" for key in self.options)
        query = f"SELECT {', '.join(selected)} FROM {self.function}($path{options})"
        query += f" AS part({', '.join(aliases)})"
        if self.header:
            query += " WHERE " + " OR ".join(f"trim({alias}) <> ''" for alias in aliases)
        opened = (
            csv_text.rows_below(self.path, self.header)
            if self.header
            else contextlib.nullcontext(literal_path(self.path))
        )
        try:
            with opened as path, connect() as database:
                rows = database.sql(query, params={"path": path, **self.options})
                # One batch is held back, so that a small file's faults come before its rows.
                held, first_row = None, 0
                for columns in rows.to_arrow_reader(BATCH_ROWS):
                    if held:
                        yield held
                    held = Batch(self.path, first_row, columns.rename_columns(list(names)))
                    first_row += len(columns)
                rejects = _rejects(database, self.header.line) if self.header else []
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise _unreadable(self.path, error) from None
        for line, kind, message, text, truncated in rejects:
            cause = "is not UTF-8 text: save it as UTF-8" if "ENCODING" in kind else message
            cause = " ".join(cause.split())
            if on_reject is None or truncated:
                raise InputError(f"{self.path}: line {line}: {cause}")
            on_reject(cause, text.strip())
        if held:
            yield held


@dataclasses.dataclass(frozen=True)
class Source:
    """A file, a folder or a glob of parts, each of which holds the required columns."""

    path: Path
    parts: tuple[Part, ...]

    @classmethod
    def open(cls, path: Path, required: Sequence[str], root: Path | None = None) -> "Source":
        """`root` is the folder or glob in which `path` was found, if any."""
        files = find_files(path)
        if not files:
            raise InputError(f"{path}: {'holds no files' if path.is_dir() else 'no such file'}")
        if len(files) > 1:  # Distributed jobs leave empty parts.
            files = [file for file in files if file.stat().st_size] or files
        alone = (root or path).absolute()
        parts = tuple(_open_part(file, required, file.absolute() != alone) for file in files)
        return cls.of_parts(path, parts, required)

    @classmethod
    def of_parts(cls, path: Path, parts: tuple[Part, ...], required: Sequence[str]) -> "Source":
        for part, name in itertools.product(parts, required):
            if part.find(name) is None:
                shown = ", ".join(repr(n[:40]) for n in part.names[:40])
                raise InputError(f"{part.path}: column {name!r} is missing; it has {shown}")
        return cls(path, parts)

    @property
    def names(self) -> list[str]:
        """The named columns of all parts, in an order that does not depend on the files' own."""
        names = {canonical_name(n): n.strip() for part in self.parts for n in part.names}
        index_columns = ("", "unnamed:_0", "_index_level_0_")  # As pandas writes them.
        return [names[key] for key in sorted(names) if key not in index_columns]

    @property
    def may_have_decimal_commas(self) -> bool:
        return any(part.options.get("sep", ",") != "," for part in self.parts)

    def has(self, name: str) -> bool:
        return any(part.find(name) is not None for part in self.parts)

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        for part in self.parts:
            yield from part.batches(names)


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


def is_plain_text(path: Path) -> bool:
    """Whether a part of the file can be read without the rest."""
    suffix = path.suffix.lower()
    return suffix not in (*_COMPRESSIONS, *_UNREAD) and _FORMATS.get(suffix) != "parquet"


def is_csv(path: Path) -> bool:
    return _FORMATS.get(path.suffix.lower(), "csv") == "csv"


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


def _open_part(path: Path, required: Sequence[str], partitioned: bool) -> Part:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if compression else path).suffix.lower()
    if suffix in _UNREAD:
        raise InputError(f"{path}: {suffix} files are not read: use CSV, Parquet or JSON Lines")
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty")
    try:
        match _FORMATS.get(suffix, "csv"):
            case "parquet":
                return _open_parquet(path, partitioned)
            case "json":
                return _open_json(path, compression)
            case _:
                return _open_csv(path, compression, required)
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 text: save it as UTF-8") from None
    except (duckdb.Error, pa.ArrowException, csv.Error, OSError) as error:
        raise _unreadable(path, error) from None


def _open_parquet(path: Path, partitioned: bool) -> Part:
    with connect() as database:
        described = database.execute(
            "DESCRIBE FROM read_parquet(?, hive_partitioning = ?)",
            [literal_path(path), partitioned],
        )
        names = tuple(row[0] for row in described.fetchall())
    return Part(path, names, "read_parquet", {"hive_partitioning": partitioned})


def _open_json(path: Path, compression: str | None) -> Part:
    options = {"compression": compression or "uncompressed", "hive_partitioning": False}
    with connect() as database:
        keys = database.execute(
            """SELECT DISTINCT unnest(json_keys(json)) AS key FROM read_ndjson_objects($path,
            compression = $compression, hive_partitioning = $hive_partitioning) ORDER BY key""",
            {"path": literal_path(path), **options},
        )
        names = tuple(key for (key,) in keys.fetchall() if key)
    if not names:
        raise InputError(f"{path}: holds no JSON objects; JSON Lines has one on each line")
    columns = dict.fromkeys(names, "VARCHAR")
    return Part(
        path, names, "read_json", {**options, "format": "newline_delimited", "columns": columns}
    )


def _open_csv(path: Path, compression: str | None, required: Sequence[str]) -> Part:
    """DuckDB's own detection drops rows and rounds IDs without a word, so it is turned off."""
    header = csv_text.find_header(path, compression, required)
    options = {
        "auto_detect": False,
        "header": False,
        "sep": header.separator,
        "quote": '"',
        "escape": '"',
        "comment": "",
        "columns": {f"c{i}": "VARCHAR" for i in range(len(header.names))},
        "hive_partitioning": False,
        "max_line_size": csv_text.MAX_RECORD_BYTES,
        "store_rejects": True,
        "rejects_limit": _MAX_REJECTS,
    }
    return Part(path, header.names, "read_csv", options, header=header)
