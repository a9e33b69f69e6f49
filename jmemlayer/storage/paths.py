"""Tells a local path from a URL, which would otherwise become a local folder named `gs:`."""

import importlib.util
import os
import re
from pathlib import Path

from jmemlayer.storage.objects import SCHEMES, ObjectPath
from jmemlayer.storage.objects import StoreError as StoreError

type Location = Path | ObjectPath

# pathlib has already turned `gs://bucket` into `gs:/bucket` if the caller passed a `Path`.
# `resolve` then gives `/cwd/gs:/bucket`, which orbax would take for a URL again.
_SCHEME = re.compile(r"(?:^|/(?=gs:|s3:))([A-Za-z][\w+.:-]*):(/|$)")


class RemotePathError(ValueError):
    """A URL that cannot be used. Its message shows only the scheme: the rest may be secret."""


def locate(path: str | Location) -> Location:
    """The absolute local path, or the place in an object store, that `path` names."""
    if isinstance(path, ObjectPath):
        return path
    if not (url := _SCHEME.search(text := os.fspath(path))):
        return Path(path).resolve()
    if (scheme := url[1]) not in SCHEMES:
        raise RemotePathError(
            f"{scheme}:// URLs are not supported: use a local folder, an s3:// URL or a gs:// URL"
        )
    if url.start():
        raise RemotePathError(f"a {scheme}:// URL was joined to a local path: pass it as a string")
    bucket, *parts = [part for part in text[url.end() :].split("/") if part] or [""]
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or re.search(r"[?\x00-\x1f]", text):
        raise RemotePathError(
            f"write the URL as {scheme}://BUCKET/FOLDER. Credentials and options go in the"
            " environment, and not in the URL"
        )
    if {".", ".."} & set(parts):
        raise RemotePathError(f"a {scheme}:// URL cannot have . or .. for a folder")
    if not importlib.util.find_spec("obstore"):
        raise RemotePathError(f"{scheme}:// URLs need obstore: pip install 'jmemlayer[remote]'")
    return ObjectPath(scheme, bucket, "/".join(parts))


def is_remote(path: Location) -> bool:
    return isinstance(path, ObjectPath)


def local(path: str | Location) -> Path:
    """`path` as a `Path`, for what no object store can hold. Raises `RemotePathError` for a URL."""
    if url := _SCHEME.search(text := str(path)):
        raise RemotePathError(
            f"a {url[1]}:// URL is not a local path, which is needed here: use a folder on a local"
            " or mounted file system"
        )
    return Path(text)
