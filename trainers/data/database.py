"""Connections to DuckDB, which parses files and dates, and sorts what does not fit in memory."""

import functools
import glob
from pathlib import Path
from typing import Any

import duckdb


def connect() -> duckdb.DuckDBPyConnection:
    """Returns a connection for queries that stream their rows, and so need no limit on memory."""
    return _shared().cursor()


def connect_with_spill(folder: Path, memory_bytes: int) -> duckdb.DuckDBPyConnection:
    """Returns a database that keeps what exceeds `memory_bytes` in files under `folder`."""
    return _open(temp_directory=str(folder), memory_limit=f"{memory_bytes}B")


def literal_path(path: Path) -> str:
    """DuckDB takes every path for a glob, or for a URL."""
    return glob.escape(str(path.absolute()))


@functools.cache
def _shared() -> duckdb.DuckDBPyConnection:
    return _open(temp_directory="")  # Opening a database takes far longer than a small query.


def _open(**config: Any) -> duckdb.DuckDBPyConnection:
    # Each thread holds a row group of a Parquet file, so more of them would take more memory.
    config |= {"threads": 2, "autoinstall_known_extensions": False}
    database = duckdb.connect(config=config | {"enable_external_file_cache": False})
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return database
