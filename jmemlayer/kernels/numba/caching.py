"""Compiles the CPU kernels, and keeps their machine code on disk where that is safe.

Left to itself, Numba raises if it finds no writable folder, trusts any folder that it does find,
and notices only a change to a compiled function's own file.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba

from jmemlayer.jax_internals import ffi_layout

# All that a kernel can call. It is read at import, so that it describes the code that is loaded.
_SOURCES = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(ffi_layout.__file__)]
_VERSION = hashlib.sha256(
    repr([numba.__version__, llvmlite.__version__]).encode()
    + b"".join(source.read_bytes() for source in _SOURCES if source.is_file())
).hexdigest()[:16]


@functools.cache  # Also keeps the machine code alive.
def compiled(function: Callable[..., Any], signature: str) -> Any:
    """`function` as a C function. The caller keeps other threads out."""
    build = functools.partial(numba.cfunc, signature, error_model="numpy")
    if folder := _folder():
        # Numba has no such option for a single function, so the user's own setting is put back.
        users, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            return build(cache=True)(function)
        except (OSError, EOFError, pickle.UnpicklingError):
            pass  # A full disk or a damaged cache costs only the time to compile.
        finally:
            numba.config.CACHE_DIR = users
    return build()(function)


@functools.cache
def _folder() -> Path | None:
    """The first usual place that this user can write, and that no other user can."""
    if not Path(__file__).with_suffix(".py").is_file():
        return None  # Without the sources, as in a zip file, no change to them could be noticed.
    places: list[Callable[[], str | Path]] = [
        lambda: os.environ["NUMBA_CACHE_DIR"],
        lambda: os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
        tempfile.gettempdir,
    ]
    for place in places:
        with contextlib.suppress(KeyError, OSError, RuntimeError):  # There is no such place.
            if (base := Path(place())).is_absolute() or place is places[0]:
                return _private_folder(base.resolve() / f"jmemlayer-{os.geteuid()}" / _VERSION)
    return None


def _private_folder(folder: Path) -> Path:
    """Makes `folder`. Raises `OSError` if it is read-only, or if another user could change it."""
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
