"""Finds the files of a source, and tells from their names how each is to be read."""

import glob
import itertools
import re
import urllib.parse
from pathlib import Path

import pyarrow as pa

from jmemlayer.trainers.errors import InputError

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_UNREAD = (".xlsx", ".xls", ".zip")
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
# What rotation adds after the extension: a number, a date, or a word for an old file.
_ROTATED = re.compile(r"(?i)(.+\.[a-z]+?)([-._][0-9][-._:0-9TZ]*|\.old|\.bak)")
_PARTITION = re.compile(r"([^=]+)=(.*)")
_JSON_DOCUMENT = re.compile(rb'\s*(\[\s*[{\]]|\{\r?\n\s*")')
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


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


def partitions(file: Path, root: Path) -> dict[str, str | None]:
    """Returns the columns that folders such as `day=3/` give to a `file` found under `root`.

    The folders above a source are no part of it, unless the source is itself one partition.

    >>> partitions(Path("id=7/events/day=3/part.parquet"), Path("id=7/events"))
    {'day': '3'}
    """
    if file.absolute() == root.absolute():
        return {}
    given = root.absolute().parts
    if not root.is_dir():
        given = tuple(itertools.takewhile(lambda name: not is_glob(name), given))
    above = len(given) - len(list(itertools.takewhile(_PARTITION.fullmatch, reversed(given))))
    named = filter(None, map(_PARTITION.fullmatch, file.absolute().parts[above:-1]))
    pairs = (map(urllib.parse.unquote, match.groups()) for match in named)
    return {name: None if value == _NO_PARTITION else value for name, value in pairs}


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


def is_unreadable(file: Path) -> bool:
    """Whether it is a workbook or an archive."""
    return unrotated(file).suffix.lower() in _UNREAD


def is_plain_text(file: Path) -> bool:
    """Whether its name is that of a text, a part of which can be read without the rest."""
    return not (compression_of(file) or is_unreadable(file)) and format_of(file) != "parquet"


def is_json_document(file: Path) -> bool:
    """Whether it holds a JSON array or indented objects, and not a record on each line."""
    if format_of(file) != "json":
        return False
    try:
        with pa.input_stream(file, compression_of(file)) as stream:
            start = stream.read(1024)
    except OSError, pa.ArrowException:
        return False  # Reading it will say what is wrong.
    return bool(_JSON_DOCUMENT.match(start))
