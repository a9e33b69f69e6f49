"""Finds a folder for machine code, which no other user must be able to change."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path


def private(name: str, chosen: str | None = None) -> Path | None:
    """Makes `jmemlayer-UID/name` in the first place that this user can write and no other can.

    The places are `chosen`, the user's cache folder and the temporary folder. Returns None if none
    of them will do.
    """
    places: list[Callable[[], str | Path]] = [
        lambda: Path(chosen).absolute() if chosen else "",
        lambda: os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
        tempfile.gettempdir,
    ]
    for place in places:
        with contextlib.suppress(OSError, RuntimeError):  # There is no such place.
            if (base := Path(place())).is_absolute():
                return _make(base.resolve() / f"jmemlayer-{os.geteuid()}" / name)
    return None


def _make(folder: Path) -> Path:
    """Raises `OSError` if `folder` is read-only, or if another user could change it."""
    for each in (*reversed(folder.parents), folder):
        if not each.exists():
            each.mkdir(0o700, exist_ok=True)
        status = each.lstat()  # A link looks writable by all, and so is refused.
        # In a sticky folder such as /tmp, others can add entries but cannot replace ours.
        sticky = status.st_mode & stat.S_ISVTX and each != folder
        shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not sticky
        if shared or status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"another user can write to {each}")
    folder.chmod(0o700)  # Numba makes its own folders inside with whatever the umask allows.
    tempfile.TemporaryFile(dir=folder).close()
    return folder
