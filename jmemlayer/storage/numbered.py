"""Folders that are named by rising numbers, of which the newest few are kept."""

from pathlib import Path

from jmemlayer.storage import drafts, files, objects
from jmemlayer.storage.drafts import discard as discard
from jmemlayer.storage.paths import Location


def listed(parent: Location) -> list[Location]:
    """All that has a number in `parent`, oldest first. In a store, some may be unfinished."""
    found = (path for path in files.children(parent) if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def folders(parent: Location) -> list[Location]:
    """The numbered folders in `parent` that were finished, oldest first. It need not exist."""
    found = listed(parent)
    unfinished = _leftovers(parent, found)
    return [path for path in found if path not in unfinished]


def next_number(parent: Location) -> int:
    newest = next((path for path in listed(parent)[::-1] if not drafts.is_leftover(path)), None)
    return int(newest.name) + 1 if newest else 0


def tidy(parent: Location) -> list[Location]:
    """Removes what interrupted writes and removals have left, and returns the `folders`.

    One process calls it, while nothing is being written to `parent`.
    """
    found = listed(parent)
    leftovers = _leftovers(parent, found)
    for leftover in leftovers:
        files.remove(leftover) if isinstance(leftover, Path) else discard(leftover)
    return [path for path in found if path not in leftovers]


def keep_newest(parent: Location, count: int) -> None:
    """Removes all but the newest `count` folders, and any leftovers."""
    for folder in tidy(parent)[::-1][count:]:
        discard(folder)


def _leftovers(parent: Location, numbered: list[Location]) -> list[Location]:
    if isinstance(parent, Path):
        return [path for path in files.children(parent) if drafts.is_leftover(path)]
    verdicts = objects.in_parallel(drafts.is_leftover, numbered)
    return [path for path, is_leftover in zip(numbered, verdicts, strict=True) if is_leftover]
