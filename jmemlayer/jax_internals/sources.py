"""Identifies the code that made a cached result, so that other code never uses that result."""

import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path


def digest(packages: Iterable[str], libraries: Iterable[str] = ()) -> str | None:
    """Covers the source in `packages` and below, and the versions of Python and of `libraries`.

    Call it as the code is loaded, since an upgrade may replace the files later. It is None if there
    are no source files, as in a zip file. Nothing should be cached then.
    """
    specs = filter(None, map(importlib.util.find_spec, packages))
    folders = (Path(folder) for spec in specs for folder in spec.submodule_search_locations or ())
    files = {file for folder in folders for file in folder.rglob("*.py")}
    versions = repr([sys.version, *map(importlib.metadata.version, libraries)]).encode()
    contents = b"\0".join([versions, *map(Path.read_bytes, sorted(files))])
    return hashlib.sha256(contents).hexdigest() if files else None
