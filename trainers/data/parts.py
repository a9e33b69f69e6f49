"""Reads one CSV, Parquet or JSON file through DuckDB, as Arrow batches of named columns.

A nested field becomes a column of its own, named as in `user.city`.
"""

import contextlib
import csv
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa

from jmemlayer.serving.encoding.features import canonical_name
from jmemlayer.trainers.data import csv_text, files
from jmemlayer.trainers.data.batching import PIECE_ROWS, gathered
from jmemlayer.trainers.data.database import connect, literal_path
from jmemlayer.trainers.data.records import Columns, Header, Records, Wanted
from jmemlayer.trainers.errors import InputError

_MAX_REJECTS = 100_000
_MAX_FIELDS = 256  # A JSON object with more keys than these is a map, and stays one column.


@dataclasses.dataclass(frozen=True)
class Part:
    """One file, and the DuckDB call that reads it."""

    header: Header
    function: str
    options: dict[str, Any]
    width: int  # The columns that the function gives, which the SQL calls c0, c1 and so on.
    expressions: tuple[str, ...]  # The SQL for each of the header's names.
    dialect: csv_text.Dialect | None = None

    def with_partitions(self, values: Mapping[str, str | None]) -> Self:
        """Adds the columns that the names of its folders give. The file's own come first."""
        own = set(map(canonical_name, self.header.names))
        added = {name: value for name, value in values.items() if canonical_name(name) not in own}
        header = dataclasses.replace(self.header, names=(*self.header.names, *added))
        constants = (f"{_literal(value)}::VARCHAR" for value in added.values())
        return dataclasses.replace(self, header=header, expressions=(*self.expressions, *constants))

    def read(
        self, wanted: Wanted, on_reject: Callable[[str, str], None] | None = None
    ) -> Iterator[Records]:
        """Yields every row that is not blank.

        A malformed CSV row is an error, unless `on_reject` takes its cause and its text.
        """
        file, every = self.header.file, self.header.names
        chosen = [i for i, name in enumerate(every) if wanted(name)] or range(len(every))
        names, aliases = [every[i] for i in chosen], [f"c{i}" for i in range(self.width)]
        arguments = "".join(f", {key} = ${key}" for key in self.options)
        query = f"SELECT {', '.join(self.expressions[i] for i in chosen)}"
        query += f" FROM {self.function}($path{arguments}) AS part({', '.join(aliases)})"
        if self.dialect:
            query += " WHERE " + " OR ".join(f"trim({alias}) <> ''" for alias in aliases)
        try:
            with self._opened() as (path, options, lines_above), connect() as database:
                rows = database.sql(query, params={"path": path, **options})
                # Yield one batch late, so that a small file's errors are raised before its rows.
                held, first_row = None, 0
                for columns in gathered(rows.to_arrow_reader(PIECE_ROWS)):
                    if held:
                        yield held
                    held = Records(self.header, columns.rename_columns(names), first_row)
                    first_row += len(columns)
                rejects = _rejects(database, lines_above) if self.dialect else []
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

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[str, dict[str, Any], int]]:
        """The path and the options for DuckDB, and how many of the first lines it never sees."""
        file, dialect = self.header.file, self.dialect
        if dialect is None:
            yield literal_path(file), self.options, 0
        elif csv_text.is_simple(file, dialect):
            yield literal_path(file), self.options | {"skip": dialect.line}, 0
        else:
            with csv_text.rows_below(file, dialect) as pipe:
                yield pipe, self.options, dialect.line


def open_parts(path: Path, columns: Columns) -> list[Part]:
    """Opens the files of a folder or a glob, or one file."""
    found = files.find_files(path)
    if not found:
        raise InputError(f"{path}: {'holds no files' if path.is_dir() else 'no such file'}")
    if len(found) > 1:  # Distributed jobs leave empty parts.
        found = [file for file in found if file.stat().st_size] or found
    return [open_part(file, columns, files.partitions(file, path)) for file in found]


def open_part(file: Path, columns: Columns, partitions: Mapping[str, str | None]) -> Part:
    """Opens a file, which with its `partitions` must have the required columns."""
    if files.is_unreadable(file):
        suffix = files.unrotated(file).suffix.lower()
        raise InputError(f"{file}: {suffix} files are not read: use CSV, Parquet or JSON")
    if not file.stat().st_size:
        raise InputError(f"{file}: the file is empty")
    try:
        match files.format_of(file):
            case "parquet":
                part = _open_parquet(file)
            case "json":
                part = _open_json(file)
            case _:
                part = _open_csv(file, columns)
    except UnicodeError:
        raise InputError(f"{file}: is not UTF-8 text: save it as UTF-8") from None
    except (duckdb.Error, pa.ArrowException, csv.Error, OSError) as error:
        raise _unreadable(file, error) from None
    part = part.with_partitions(partitions)
    part.header.require(columns.required, _header_advice(part, columns))
    return part


def _header_advice(part: Part, columns: Columns) -> str:
    if not part.dialect or not columns.header_flag:
        return ""
    if columns.header:
        return f". Those are the names that {columns.header_flag} gives"
    if any(part.header.find(name) is not None for name in columns.required):
        return ""
    return f". If the file has no header, name its columns with {columns.header_flag}"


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


def _literal(text: str | None) -> str:
    return str(duckdb.ConstantExpression(text))


def _open_parquet(path: Path) -> Part:
    def fields(name: str, kind: Any, sql: str) -> Iterator[tuple[str, str]]:
        if kind.id != "struct":
            yield name, sql
            return
        for position, (field, inner) in enumerate(kind.children, 1):
            yield from fields(f"{name}.{field}", inner, f"struct_extract_at({sql}, {position})")

    with connect() as database:
        query = "FROM read_parquet(?, hive_partitioning = false) LIMIT 0"
        top = database.execute(query, [literal_path(path)]).description
    leaves = (leaf for i, each in enumerate(top) for leaf in fields(each[0], each[1], f"c{i}"))
    names, expressions = zip(*leaves, strict=True)
    header = Header(path, names, complete=True)
    return Part(header, "read_parquet", {"hive_partitioning": False}, len(top), expressions)


def _open_json(path: Path) -> Part:
    options: dict[str, Any] = {
        "compression": files.compression_of(path) or "uncompressed",
        "format": "auto" if files.is_json_document(path) else "newline_delimited",
        "hive_partitioning": False,
    }
    with connect() as database:
        shapes = database.execute(
            """SELECT DISTINCT json_structure(json) FROM read_json_objects($path, format = $format,
            compression = $compression, hive_partitioning = $hive_partitioning)""",
            {"path": literal_path(path), **options},
        ).fetchall()
    paths = _json_paths([json.loads(shape or "null") for (shape,) in shapes])
    if not paths:
        raise InputError(f"{path}: holds no JSON objects: give one on each line, or an array")
    parents = {keys[0] for keys in paths if len(keys) > 1}
    top = {keys[0]: "JSON" if keys[0] in parents else "VARCHAR" for keys in paths}
    aliases = {name: f"c{i}" for i, name in enumerate(top)}

    def extract(name: str, *below: str) -> str:
        pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in below)
        nested = f"json_extract_string({aliases[name]}, {_literal(pointer or '$')})"
        return nested if name in parents else aliases[name]

    header = Header(path, tuple(map(".".join, paths)))
    expressions = tuple(extract(*keys) for keys in paths)
    return Part(header, "read_json", options | {"columns": top}, len(top), expressions)


def _json_paths(shapes: list[Any]) -> list[tuple[str, ...]]:
    """The keys that lead to each value, in any of the objects among `shapes`."""
    by_key: dict[str, list[Any]] = {}
    for shape in shapes:
        for key, inner in shape.items() if isinstance(shape, dict) else ():
            by_key.setdefault(key, []).append(inner)
    paths: list[tuple[str, ...]] = []
    for key in sorted(filter(None, by_key)):
        below = _json_paths(by_key[key])
        is_map = len({keys[0] for keys in below}) > _MAX_FIELDS
        # DuckDB writes an empty object's shape as "JSON".
        has_values = any(not isinstance(x, dict) and x not in ("NULL", "JSON") for x in by_key[key])
        paths += [(key,)] if is_map or has_values or not below else []
        paths += [] if is_map else [(key, *keys) for keys in below]
    return paths


def _open_csv(path: Path, columns: Columns) -> Part:
    """DuckDB's own detection drops rows and rounds IDs without a word, so it is turned off."""
    dialect = csv_text.find_dialect(path, files.compression_of(path), columns)
    aliases = tuple(f"c{i}" for i in range(len(dialect.names)))
    options = {
        "auto_detect": False,
        "header": False,
        "skip": 0,
        "sep": dialect.separator,
        "quote": '"',
        "escape": '"',
        "comment": "",
        "columns": dict.fromkeys(aliases, "VARCHAR"),
        "hive_partitioning": False,
        "max_line_size": csv_text.MAX_RECORD_BYTES,
        "store_rejects": True,
        "rejects_limit": _MAX_REJECTS,
    }
    header = Header(path, dialect.names, dialect.separator, complete=True)
    return Part(header, "read_csv", options, len(aliases), aliases, dialect)
