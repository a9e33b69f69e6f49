"""A log in a folder: a file for each message, which appears whole, grouped into segments."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from jmemlayer.deltas.message import MAX_MESSAGE_BYTES

_SEGMENT_MESSAGES = 256  # Keeps listings short.
_READ_BYTES = 2**24
_POLL_SECONDS = 0.01
_REPORTS = "missing"


class FolderLog:
    def __init__(self, root: Path, epoch: int) -> None:
        self._folder = root / str(epoch)

    def path(self, sequence: int) -> Path:
        return self._folder / f"{sequence // _SEGMENT_MESSAGES:010d}" / f"{sequence:012d}"

    def append(self, sequence: int, message: bytes) -> int:
        found = sequence - 1 if self.path(sequence - 1).exists() else self.head()
        path = self.path(sequence)
        path.parent.mkdir(parents=True, exist_ok=True)
        # No fsync: a trainer whose machine crashed starts a new epoch, with a snapshot.
        partial = path.with_name(".partial")
        try:
            partial.write_bytes(message)
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        return found

    def read(self, after: int, timeout: float = 0) -> list[bytes]:
        deadline, first = time.monotonic() + timeout, self.path(after + 1)
        while not first.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        messages: list[bytes] = []
        size = 0
        with contextlib.suppress(FileNotFoundError):
            while size < _READ_BYTES and len(messages) < _SEGMENT_MESSAGES:
                with self.path(after + 1 + len(messages)).open("rb") as file:
                    length = min(os.fstat(file.fileno()).st_size, MAX_MESSAGE_BYTES + 1)
                    messages.append(file.read(length))
                size += length
        return messages

    def head(self) -> int:
        for segment in reversed(_numbered(self._folder)):
            if names := _numbered(self._folder / segment):
                return int(names[-1])
        return 0

    def report(self, sequence: int) -> None:
        (self._folder / _REPORTS).mkdir(exist_ok=True)
        (self._folder / _REPORTS / str(sequence)).touch()

    def reported(self) -> int:
        return max(map(int, _numbered(self._folder / _REPORTS)), default=0)

    def trim(self, before: int) -> None:
        last = self.path(before).parent
        for segment in _numbered(self._folder):
            if int(segment) < int(last.name):
                shutil.rmtree(self._folder / segment)
        for name in _numbered(last):
            if int(name) < before:
                (last / name).unlink()

    def destroy(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder)

    def close(self) -> None:
        """Nothing stays open."""


def _numbered(folder: Path) -> list[str]:
    try:
        return sorted(filter(str.isdecimal, os.listdir(folder)), key=int)  # noqa: PTH208 - faster
    except FileNotFoundError:
        return []
