"""How a folder appears, and disappears, all at once.

On a disk it is renamed. An object store cannot rename, so there a folder exists for as long as its
manifest does, which is written last and removed first. While it is being written or removed, it
also holds a marker file, so that what a crash leaves is never confused with a user's own files.
"""

import contextlib
import shutil
from pathlib import Path

from jmemlayer.storage import files
from jmemlayer.storage.objects import ObjectPath
from jmemlayer.storage.paths import Location

MANIFEST = "manifest.json"
_MARKER = ".jmemlayer-partial"


def place(path: Location) -> Location:
    """Where the contents of `path` are written, between `begin` and `commit`."""
    return path if isinstance(path, ObjectPath) else path.with_name(f".{path.name}.partial")


def is_vacant(path: Location) -> bool:
    """Whether nothing is at `path` but, at most, an unfinished write or removal."""
    if isinstance(path, Path):
        return not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if (path / MANIFEST).is_file():
        return False
    return (path / _MARKER).is_file() or not path.exists()


def begin(path: Location) -> None:
    """Makes a vacant `path` ready to be written."""
    if isinstance(draft := place(path), Path):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    else:
        _empty(draft)


def commit(path: Location, manifest: bytes) -> None:
    if isinstance(draft := place(path), Path):
        files.write(draft / MANIFEST, manifest)
        draft.rename(draft.with_name(path.name))
        return
    try:
        (draft / MANIFEST).put(manifest, "create")
    except FileExistsError:
        if files.read(draft / MANIFEST) != manifest:  # If equal, our own retry wrote it.
            raise
    with contextlib.suppress(OSError):  # A marker beside a manifest is harmless.
        (draft / _MARKER).delete()


def abandon(path: Location) -> None:
    """Removes what was written since `begin`. What it cannot remove, the next `begin` will."""
    with contextlib.suppress(OSError):
        if isinstance(draft := place(path), Path):
            files.remove(draft)
        elif is_vacant(draft):
            discard(draft)


def discard(path: Location) -> None:
    """Removes a folder so that a reader finds all of it or none. It need not exist."""
    if isinstance(path, Path):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")), ignore_errors=True)
    elif path.exists():
        _empty(path)
        (path / _MARKER).delete()


def is_leftover(path: Location) -> bool:
    """Whether an interrupted write or removal left `path`."""
    if isinstance(path, Path):
        return path.match(".*.old") or path.match(".*.partial")
    return is_vacant(path)


def _empty(path: ObjectPath) -> None:
    (path / _MARKER).put(b"")
    if (names := files.sizes(path).keys() - {_MARKER}) >= {MANIFEST}:
        (path / MANIFEST).delete()
    path.delete(names - {MANIFEST})
