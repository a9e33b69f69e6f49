"""Lets a reader poll files and folders cheaply.

A disk is asked on every call. A store is slow and bills each request, so after the first call it is
asked once a second, on a thread, and calls return its last answer.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from jmemlayer.storage import files, numbered, objects
from jmemlayer.storage.drafts import MANIFEST
from jmemlayer.storage.paths import Location

_ASKING_SECONDS = 1.0
_LISTING_SECONDS = 30.0  # A listing costs as much as a dozen other requests.


class Stamp(NamedTuple):
    """Identifies a folder, even if another had the same name before it."""

    path: Location
    modified: float


def stamp(path: Location) -> Stamp | None:
    """Returns the folder's stamp, or None if it does not exist."""
    modified = files.modified(path if isinstance(path, Path) else path / MANIFEST)
    return None if modified is None else Stamp(path, modified)


def file(path: Location) -> Callable[[], bytes | None]:
    """A function that gives the file's content, or None while there is no such file."""
    look = functools.partial(files.read, path)
    return look if isinstance(path, Path) else _InBackground(look)


def numbered_folders(parent: Location, itself: Location | None = None) -> Callable[[], list[Stamp]]:
    """A function that gives the folders in `parent`, oldest first; or `itself`, if that is one.

    In a store, a folder that is gone may be given for another `_LISTING_SECONDS`.
    """
    if isinstance(parent, Path):
        return lambda: [s for s in map(stamp, _candidates(parent, itself)) if s]
    return _InBackground(_StoreListing(parent, itself))


def fetch[T](path: Location, read: Callable[[Location], T]) -> Future[T]:
    """`read(path)`: done at once on a disk, and on a thread for a store."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(read(path))
        except Exception as error:
            future.set_exception(error)

    if isinstance(path, Path):
        run()
    else:  # An executor would make the process wait for a stalled store before it exits.
        threading.Thread(target=run, name="jmemlayer-watch", daemon=True).start()
    return future


def _candidates(parent: Location, itself: Location | None) -> list[Location]:
    return [itself] if itself and (itself / MANIFEST).is_file() else numbered.listed(parent)


class _StoreListing:
    """Asks whether the next number has appeared, and lists only if so, or now and then."""

    def __init__(self, parent: Location, itself: Location | None) -> None:
        self._parent, self._itself = parent, itself
        self._stamps: list[Stamp] = []
        self._list_at = 0.0

    def __call__(self) -> list[Stamp]:
        if time.monotonic() >= self._list_at or self._has_grown():
            # Folders never change, so while the newest is the same, the run was not emptied.
            intact = self._stamps and stamp(self._stamps[-1].path) == self._stamps[-1]
            known = {each.path: each for each in self._stamps if intact}
            found = _candidates(self._parent, self._itself)
            stamps = objects.in_parallel(lambda path: known.get(path) or stamp(path), found)
            self._stamps = [each for each in stamps if each]
            self._list_at = time.monotonic() + _LISTING_SECONDS
        return self._stamps

    def _has_grown(self) -> bool:
        if not self._stamps:
            return True
        if (newest := self._stamps[-1].path) == self._itself:
            return False
        return stamp(self._parent / str(int(newest.name) + 1).zfill(len(newest.name))) is not None


class _InBackground[T]:
    """Gives the last answer of `look` at once, and has a thread renew it. Only the first waits.

    A failure is raised once, or for as long as there is no answer to give.
    """

    def __init__(self, look: Callable[[], T]) -> None:
        self._look, self._due = look, 0.0
        self._answer: tuple[T] | None = None
        self._error: OSError | None = None

    def __call__(self) -> T:
        if time.monotonic() >= self._due:
            self._due = math.inf
            if self._answer:
                threading.Thread(target=self._renew, name="jmemlayer-watch", daemon=True).start()
            else:
                self._renew()
        if error := self._error:
            self._error = None if self._answer else error
            raise error.with_traceback(None)
        assert self._answer
        return self._answer[0]

    def _renew(self) -> None:
        due = time.monotonic() + _ASKING_SECONDS
        try:
            self._answer, self._error = (self._look(),), None
        except OSError as error:
            self._error = error
        finally:
            self._due = due
