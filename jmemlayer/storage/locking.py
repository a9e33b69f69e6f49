"""Lets one job at a time write to a folder."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jmemlayer.storage import processes
from jmemlayer.storage.objects import ObjectPath
from jmemlayer.storage.paths import Location

LEASE_SECONDS = 15.0
_RENEWALS = 3  # In the length of a lease.
_TOKEN_BYTES = 32


@contextlib.contextmanager
def hold(path: Location, if_taken: Exception) -> Iterator[Callable[[], None]]:
    """Locks the file `path`, which it creates, until the block ends or the process dies.

    Every process of a job calls it. The first takes the lock, and all of them raise `if_taken`
    when another job has it. In a store, another job may take over from one that has been out of
    touch for `LEASE_SECONDS`. Call the yielded function often: it raises `if_taken` after that.
    """
    lost = threading.Event()

    def lock() -> processes.Arrays:
        holding = _flock(path) if isinstance(path, Path) else _Lease(path, lost).hold()
        return {"held": np.array(stack.enter_context(holding))}

    def check() -> None:
        if lost.is_set():
            raise if_taken

    with contextlib.ExitStack() as stack:
        if not processes.from_first(lock)["held"]:
            raise if_taken
        yield check


@contextlib.contextmanager
def _flock(path: Path) -> Iterator[bool]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = path.exists()  # It is gone if its last holder has just finished and removed it.
        except BlockingIOError:
            held = False
        yield held


class _Lease:
    """A lock in a store: an object that its holder keeps rewriting, with conditional writes."""

    def __init__(self, path: ObjectPath, lost: threading.Event) -> None:
        self._path, self._lost = path, lost
        self._token, self._released = uuid.uuid4().hex.encode(), threading.Event()

    @contextlib.contextmanager
    def hold(self) -> Iterator[bool]:
        if not self._take():
            yield False
            return
        renewing = threading.Thread(target=self._keep, name="jmemlayer-lease", daemon=True)
        renewing.start()
        try:
            yield True
        finally:
            self._released.set()
            renewing.join()
            with contextlib.suppress(OSError):  # It then runs out by itself.
                if self._read()[0] == self._token:
                    self._path.delete()

    def _take(self) -> bool:
        """Waits until the present holder renews, lets go, or runs out of time."""
        if stat := self._path.stat():
            deadline = time.monotonic() + LEASE_SECONDS - self._age(stat.modified)
            while (now := self._path.stat()) == stat and time.monotonic() < deadline:
                time.sleep(LEASE_SECONDS / 30)
            if now not in (None, stat):
                return False
            stat = now
        return self._write(stat.version if stat else "create")

    def _age(self, modified: float) -> float:
        """A lower bound on the seconds since `modified`, by the store's clock and not ours."""
        probe = self._path.parent / f"{self._path.name}.clock"
        probe.put(b"")
        stat = probe.stat()
        probe.delete()
        return max(0, stat.modified - modified - 1) if stat else 0

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS):
            with contextlib.suppress(OSError):  # The store is away, and is tried again.
                holder, mode = self._read()
                if holder not in (None, self._token):
                    self._lost.set()
                    return
                self._write(mode)

    def _read(self) -> tuple[bytes | None, object]:
        """The holder's token, and the mode of a write that replaces just this."""
        try:
            content, stat = self._path.get()
        except FileNotFoundError:
            return None, "create"
        return content[:_TOKEN_BYTES], stat.version

    def _write(self, mode: object) -> bool:
        try:
            # A store may derive the version from the content, so make each write different.
            self._path.put(self._token + uuid.uuid4().hex.encode(), mode)
        except FileExistsError:
            return self._read()[0] == self._token  # Our own retry may have written it.
        return True
