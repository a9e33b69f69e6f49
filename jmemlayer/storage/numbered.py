"""Folders that are named by rising numbers, of which the newest few are kept."""

import contextlib
import shutil
from pathlib import Path


def folders(parent: Path) -> list[Path]:
    """The numbered folders in `parent`, oldest first. It need not exist."""
    found = (path for path in parent.glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def next_number(parent: Path) -> int:
    return max((int(path.name) for path in folders(parent)), default=-1) + 1


def keep_newest(parent: Path, count: int) -> None:
    """Removes the older folders, and what interrupted writes and removals have left.

    One process calls it, while nothing is being written to `parent`.
    """
    for leftover in [*parent.glob(".*.old"), *parent.glob(".*.partial")]:
        shutil.rmtree(leftover, ignore_errors=True)
    for folder in folders(parent)[::-1][count:]:
        discard(folder)


def discard(folder: Path) -> None:
    """Hides `folder` before removing it, so that a reader sees all of it or none."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")), ignore_errors=True)
