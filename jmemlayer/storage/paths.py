"""Tells a local path from a URL, which would otherwise become a local folder named `gs:`."""

import os
import re
from pathlib import Path

# pathlib has already turned `gs://bucket` into `gs:/bucket` if the caller passed a `Path`.
# `resolve` then gives `/cwd/gs:/bucket`, which orbax would take for a URL again.
_SCHEME = re.compile(r"(?:^|/(?=gs:|s3:))([A-Za-z][\w+.:-]*):(/|$)")


class RemotePathError(ValueError):
    """A URL was given where only a local path works."""


def local(path: str | Path) -> Path:
    """`path` as a `Path`. Raises `RemotePathError` for a URL of any scheme."""
    if url := _SCHEME.search(os.fspath(path)):
        # Only the scheme is shown, since the rest may hold a password.
        raise RemotePathError(
            f"a {url[1]}:// URL is not a local path, and only local paths are supported: use a"
            " folder on a local or mounted file system"
        )
    return Path(path)
