"""Keeps compiled programs on disk, so that the next process need not compile them again.

JAX makes each program's key, from its text, its options, the version of jaxlib and the device, down
to a CPU's features. Only the store is ours, because JAX's own writes entries in place, never
replaces a damaged one, and bounds its size by making every process wait for one lock.
"""

import contextlib
import contextvars
import hashlib
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
from jax._src import compilation_cache

from jmemlayer.jax_internals import cache_folders

MAX_BYTES = 2**30
_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"

# The last that this thread asked a store for. JAX has no other way to tell a program's key.
last_key = contextvars.ContextVar[str | None]("last_key", default=None)


class Store:
    """A folder with a file for each program, from which the least recently used are removed.

    Any number of processes may share it. Whatever goes wrong costs only the time to compile.
    """

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._room = 0  # Bytes that may be written before the folder is measured again.

    def get(self, key: str) -> bytes | None:
        last_key.set(key)
        # GPU hosts tune kernels together, so one that compiled alone would wait for ever.
        if jax.distributed.is_initialized() and jax.default_backend() != "cpu":
            return None
        with contextlib.suppress(OSError):
            entry = (file := self._file(key)).read_bytes()
            if entry[:4] == _checksum(key, entry[4:]):
                os.utime(file)
                return entry[4:]
        return None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile(dir=self._path, delete_on_close=False) as draft:
                draft.write(_checksum(key, value) + value)
                draft.close()
                Path(draft.name).replace(self._file(key))
            self._room -= len(value)
            if self._room < 0:
                self._trim()

    def _file(self, key: str) -> Path:
        return self._path / hashlib.sha256(key.encode()).hexdigest()  # A key has a function's name.

    def _trim(self) -> None:
        self._room, entries = self._max_bytes // 16, []
        for entry in os.scandir(self._path):
            with contextlib.suppress(FileNotFoundError):  # Another process removed it.
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = self._room
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > self._max_bytes:
                Path(path).unlink(missing_ok=True)


def _checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4)


_lock, _users, _undo = threading.Lock(), 0, contextlib.ExitStack()
_stores: dict[Path, Store] = {}


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Within it, on any thread, programs are cached. JAX's settings are then put back.

    It does nothing if the user has turned JAX's compilation cache off, or has given it a folder.
    """
    global _users
    with _lock:
        if not _users:
            _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def store() -> Store | None:
    """The store that is in use, if programs are being cached in one of ours."""
    return cache if isinstance(cache := compilation_cache._cache, Store) else None


def key_of(ingredients: Iterable[bytes]) -> str:
    """The key of what depends only on `ingredients`, and on JAX and its settings."""
    setting = repr([jax.__version__, sorted(jax.config.values.items())])
    return "".join(hashlib.sha256(part).hexdigest() for part in (setting.encode(), *ingredients))


def remembered(ingredients: Iterable[bytes], make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which may depend only on what `key_of` covers."""
    if (cache := store()) is None:
        return make()
    if (value := cache.get(key := key_of(ingredients))) is None:
        cache.put(key, value := make())
    return value


def _install() -> None:
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    if compilation_cache._cache is None and (folder := cache_folders.private("programs")):
        _undo.callback(setattr, compilation_cache, "_cache", None)
        _undo.callback(jax.config.update, _LEAST_SECONDS, settings[_LEAST_SECONDS])
        compilation_cache._cache = _stores.setdefault(folder, Store(folder))  # type: ignore[assignment]
        jax.config.update(_LEAST_SECONDS, 0)  # A run has dozens of programs that take 30 ms.
