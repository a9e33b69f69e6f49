"""The same few operations on a disk and in an object store."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from jmemlayer.storage.objects import ObjectPath
from jmemlayer.storage.paths import Location

_DOWNLOAD_BYTES = 2**24


def read(path: Location) -> bytes | None:
    """The file's content, or None if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_range(path: Location, start: int, length: int) -> memoryview:
    """Reads `length` bytes from `start`, or fewer if the file ends first."""
    if isinstance(path, ObjectPath):
        return path.read_range(start, length)
    with path.open("rb") as file:
        file.seek(start)
        return memoryview(file.read(length))


def write(path: Location, data: bytes) -> None:
    """Creates or replaces a file. A reader gets the old content or the new, even after a crash."""
    if isinstance(path, ObjectPath):
        path.put(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.new")
    try:
        partial.write_bytes(data)
        _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def move(source: Path, target: Location) -> None:
    """Moves a local file, of any size, to its own disk or to a store."""
    if isinstance(target, ObjectPath):
        target.put(source)
        source.unlink()
    else:
        _sync(source.rename(target))


def download(source: ObjectPath, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        while file.write(source.read_range(file.tell(), _DOWNLOAD_BYTES)) == _DOWNLOAD_BYTES:
            pass


def remove(path: Location) -> None:
    """Removes a file, or a folder with all that is in it. It need not exist."""
    if isinstance(path, ObjectPath):
        if path.is_file():
            path.delete()
        else:
            path.delete(sizes(path))
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def children(folder: Location) -> list[Location]:
    """What lies directly in `folder`, which need not exist."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return list(folder.iterdir())
    return []


def modified(path: Location) -> float | None:
    """The Unix time at which a file was written, or None if there is no such file."""
    if isinstance(path, ObjectPath):
        return stat.modified if (stat := path.stat()) else None
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return path.stat().st_mtime
    return None


def sizes(folder: Location) -> dict[str, int]:
    """The size of each file in `folder`, at any depth, by its relative name."""
    if isinstance(folder, ObjectPath):
        return {name: stat.size for name, stat in folder.walk()}
    found = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in found}


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
