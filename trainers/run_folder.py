"""A run's folder, which appears whole or not at all, and is never overwritten."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jmemlayer.trainers.errors import InputError

_PARTIAL = ".partial-"


@dataclasses.dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.json"

    @property
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    @property
    def scratch(self) -> Path:
        """For the sorted log. It is on the run's disk because /tmp is often memory."""
        return self.root / "scratch"

    def snapshot(self, number: int) -> Path:
        return self.snapshots / f"{number:08d}"


@contextlib.contextmanager
def new_run(out: Path) -> Iterator[RunFolder]:
    """Yields a hidden folder inside `out`, whose results move up if the block succeeds.

    One that a killed process left behind does not count as a run.
    """
    exists = InputError(f"{out}: exists and is not empty; choose another --out, or remove it")
    created = not out.exists()
    if not created and not (out.is_dir() and all(_is_partial(path) for path in out.iterdir())):
        raise exists
    out.mkdir(parents=True, exist_ok=True)
    staged, final = RunFolder(Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=out))), RunFolder(out)
    try:
        staged.scratch.mkdir()
        staged.snapshots.mkdir()
        yield staged
        try:
            staged.snapshots.rename(final.snapshots)  # Fails if another run finished first.
        except OSError:
            raise exists from None
        staged.metrics.rename(final.metrics)
    finally:
        shutil.rmtree(staged.root, ignore_errors=True)
        if created and not any(out.iterdir()):
            out.rmdir()


def _is_partial(path: Path) -> bool:
    return path.name.startswith(_PARTIAL)
