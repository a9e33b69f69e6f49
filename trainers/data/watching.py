"""Notices which files of a folder or a glob change, in work that old files do not add to.

It polls, since the kernel's notifications miss what other hosts write to a network file system.
"""

import collections
import fnmatch
import glob
import logging
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jmemlayer.trainers.data import files

_RECENT = 64  # Every look checks this many of the files and folders that changed last,
_OTHERS = 64  # and this many of the rest, in turn.
_NAMES_PER_CHECK = 16  # Listing this many names costs about what checking one file does.
_TICK_NANOSECONDS = 20_000_000  # A folder that changes twice within it may keep its time.
_LOGGER = logging.getLogger("jmemlayer")


class Stat(NamedTuple):
    size: int
    modified: int
    inode: int
    changed: int = 0  # It moves when a file is made readable, too.


type Changes = dict[Path, Stat | None]  # None for a file that is gone.


class Watcher:
    """Watches a file, a folder or a glob, and with `rotations` what its files are rotated to."""

    def __init__(self, path: Path, rotations: bool) -> None:
        self._rotations, self._is_folder = rotations, path.is_dir()
        parts = (path := path.absolute()).parts
        if self._is_folder:
            self._root, self._pattern = path, ["**"]
        elif path.is_file() or not files.is_glob(path):
            self._root, self._pattern = path.parent, [glob.escape(path.name)]
        else:
            fixed = next(index for index, part in enumerate(parts) if files.is_glob(part))
            self._root, self._pattern = Path(*parts[:fixed]), list(parts[fixed:])
        self._pattern += ["*"] * (self._pattern[-1] == "**")
        # Files and folders, in the order of their turns.
        self._stats: collections.OrderedDict[Path, Stat | None] = collections.OrderedDict()
        self._listings: dict[Path, set[tuple[str, int]]] = {}  # Each folder's names and inodes.
        self._recent: dict[Path, None] = {}
        self._refused: set[Path] = set()
        self._credit = 0

    def look(self) -> Changes:
        """What changed since the last look. The first one gives every file."""
        changes: Changes = {}
        for path in dict.fromkeys([self._root, *self._recent]):
            self._check(path, changes)
        self._credit = min(self._credit, 0) + _OTHERS
        for _ in range(len(self._stats)):
            if self._credit <= 0 or not self._stats:
                break
            self._stats.move_to_end(path := next(iter(self._stats)))
            self._credit -= 1 + len(self._listings.get(path, ())) // _NAMES_PER_CHECK
            self._check(path, changes, relist=True)
        latest = sorted((found.modified, path) for path, found in changes.items() if found)
        for _, file in latest[-_RECENT:]:
            for path in (file, *file.parents[: len(file.parts) - len(self._root.parts)]):
                self._recent[path] = self._recent.pop(path, None)
        self._recent = dict.fromkeys(list(self._recent)[-_RECENT:])
        return changes

    def names(self, file: Path) -> bool:
        """Whether the user's path stands for this file itself."""
        return self._fits(file, False)

    def _check(self, path: Path, changes: Changes, relist: bool = False) -> None:
        try:
            status = path.stat()
            found = Stat(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
            if not stat.S_ISDIR(status.st_mode):
                if self._stats.get(path) != found and stat.S_ISREG(status.st_mode):
                    self._stats[path] = changes[path] = found
            elif relist or self._stats.get(path) != found:
                settled = abs(time.time_ns() - found.modified) > _TICK_NANOSECONDS
                self._stats[path] = None
                self._list(path, changes)
                self._stats[path] = found if settled else None
        except FileNotFoundError, NotADirectoryError:
            self._forget(path, changes)
        except OSError as error:
            if path not in self._refused:
                self._refused.add(path)
                _LOGGER.warning("%s cannot be watched for now: %s", path, error.strerror)

    def _list(self, folder: Path, changes: Changes) -> None:
        with os.scandir(folder) as entries:
            listing = {(entry.name, entry.inode()) for entry in entries}
        before, self._listings[folder] = self._listings.get(folder, set()), listing
        for path in {folder / name for name, _ in before ^ listing}:
            if path in self._stats or self._is_watched(path):
                self._check(path, changes)

    def _forget(self, path: Path, changes: Changes) -> None:
        if path in self._listings:
            for name, _ in self._listings.pop(path):
                self._forget(path / name, changes)
        elif path in self._stats:
            changes[path] = None
        self._stats.pop(path, None)
        self._recent.pop(path, None)
        # Its name and its inode may both be used again before its folder is next listed.
        if listing := self._listings.get(path.parent):
            listing.add((path.name, -1))

    def _is_watched(self, path: Path) -> bool:
        """Names that start with _ or . are bookkeeping, unless the user spelled them out."""
        is_folder = os.path.isdir(path)  # noqa: PTH112 - this one never raises
        hiding = "." if is_folder and not self._is_folder else "._"
        if path.name[0] in hiding and glob.escape(path.name) not in self._pattern:
            return False
        if is_folder:
            return self._fits(path, True) and not (self._is_folder and path.is_symlink())
        return self.names(path) or (self._rotations and self.names(files.unrotated(path)))

    def _fits(self, path: Path, is_folder: bool) -> bool:
        return _matches(path.parts[len(self._root.parts) :], self._pattern, is_folder)


def _matches(names: Sequence[str], pattern: Sequence[str], partly: bool) -> bool:
    """Whether a path fits a glob; or with `partly`, whether something under it could."""
    if not (names and pattern):
        return not names and bool(pattern) == partly
    if pattern[0] == "**":
        return _matches(names, pattern[1:], partly) or _matches(names[1:], pattern, partly)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:], partly)
