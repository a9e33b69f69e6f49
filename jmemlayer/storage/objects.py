"""Paths in an object store. Every request goes through here, and so through obstore."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

SCHEMES = ("s3", "gs")
REQUESTS_AT_ONCE = 8
# obstore would retry for three minutes. Whoever must outlast an outage tries again anyway.
_RETRIES: Any = {"max_retries": 5, "retry_timeout": datetime.timedelta(seconds=40)}


class StoreError(OSError):
    """An object store is out of reach, or refused a request. It says nothing about the data."""


class Stat(NamedTuple):
    size: int
    modified: float  # Unix time, by the store's clock.
    version: dict[str, str]  # For a conditional `put`.


@dataclasses.dataclass(frozen=True, order=True, repr=False)
class ObjectPath:
    """A `pathlib.Path` for a store: one object, or the folder of all keys with this prefix."""

    scheme: str
    bucket: str
    key: str = ""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __repr__(self) -> str:
        return f"ObjectPath({str(self)!r})"

    def __truediv__(self, name: str) -> ObjectPath:
        return self._at(f"{self.key}/{name}".removeprefix("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> ObjectPath:
        return self._at(self.key.rpartition("/")[0])

    def exists(self) -> bool:
        return self.is_file() or next(self.walk(), None) is not None

    def is_file(self) -> bool:
        return bool(self.key and self.stat())

    def stat(self) -> Stat | None:
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            return _stat(store.head(self.key))
        return None

    def iterdir(self) -> Iterator[ObjectPath]:
        """Lists the folder. Some stores list a subfolder for a while after it was emptied."""
        with self._store() as store:
            found = store.list_with_delimiter(self.key)
        keys = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return (self._at(key) for key in keys if key != self.key)

    def walk(self) -> Iterator[tuple[str, Stat]]:
        """Every object in the folder, at any depth, with its name relative to that."""
        with self._store() as store:
            for page in store.list(self.key):
                for each in page:
                    if name := each["path"].removeprefix(self.key).removeprefix("/"):
                        yield name, _stat(each)

    def get(self) -> tuple[bytes, Stat]:
        with self._store() as store:
            result = store.get(self.key)
            stat = _stat(result.meta)
            return bytes(result.bytes()), stat

    def read_bytes(self) -> bytes:
        return self.get()[0]

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def read_range(self, start: int, length: int) -> memoryview:
        """Reads `length` bytes from `start`, or fewer if the object ends first."""
        with contextlib.suppress(EOFError), self._store() as store:
            return memoryview(store.get_range(self.key, start=start, length=length))
        return memoryview(b"")

    def put(self, data: bytes | Path, mode: Any = "overwrite") -> None:
        """Writes the object atomically.

        With `mode` "create" or a `Stat.version`, it raises `FileExistsError` if another writer has
        created or changed the object meanwhile.
        """
        with self._store() as store:
            # Upload in parts only for files, since a killed upload leaves hidden, billed parts.
            in_parts = None if isinstance(data, Path) else False
            store.put(self.key, data, mode=mode, use_multipart=in_parts)

    def delete(self, names: Iterable[str] | None = None) -> None:
        """Removes this object, or the objects of these `names` in this folder."""
        keys = [self.key] if names is None else [(self / name).key for name in names]
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            store.delete(keys)

    def _at(self, key: str) -> ObjectPath:
        return dataclasses.replace(self, key=key)

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        from obstore import exceptions

        settings = ((k, v) for k, v in os.environ.items() if k.startswith(("AWS_", "GOOGLE_")))
        try:
            yield _client(self.scheme, self.bucket, frozenset(settings))
        except FileNotFoundError:
            raise FileNotFoundError(f"{self} does not exist") from None
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(f"{self} was written by someone else") from None
        except exceptions.BaseError as error:
            if "status code: 416" in str(error):
                raise EOFError from None
            raise StoreError(f"{self}: {_cause(error)}") from None


def in_parallel[A, B](request: Callable[[A], B], arguments: Iterable[A]) -> list[B]:
    """Maps `request` on threads, since a store is slow to answer but answers many at once."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "jmemlayer-store") as pool:
        return list(pool.map(request, arguments))


@functools.lru_cache(16)
def _client(scheme: str, bucket: str, settings: frozenset[tuple[str, str]]) -> Any:
    """obstore reads the `settings` itself, once, so each set of them needs its own client."""
    from obstore.store import from_url

    endpoints = (value for name, value in settings if name.startswith("AWS_ENDPOINT"))
    # As for Amazon's own clients, writing http:// is consent enough.
    plain = scheme == "s3" and any(endpoint.startswith("http://") for endpoint in endpoints)
    options: dict[str, Any] = {"client_options": {"allow_http": True}} if plain else {}
    return from_url(f"{scheme}://{bucket}", retry_config=_RETRIES, **options)


def _stat(meta: Any) -> Stat:
    version = {name: meta[name] for name in ("e_tag", "version") if meta[name]}
    return Stat(meta["size"], meta["last_modified"].timestamp(), version)


def _cause(error: Exception) -> str:
    """One line with no credentials: a store's whole answer may quote the request's token."""
    text = str(error)
    if status := re.search(r"status code: (\d{3}[\w ]*)", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        cause = f"the store answered {status[1]}" + (f" ({code[1]})" if code else "")
        denied = status[1].startswith(("401", "403"))
        return cause + (". Check the credentials, and what they may do" if denied else "")
    if request := re.search(r"Error performing [A-Z]+ (https?://)(?:\S*@)?([^/\s]+)", text):
        return f"no answer from {request[1]}{request[2]}"
    return re.sub(r"//\S*@", "//", text.partition("\n")[0])[:200]
