"""A run's folder: who may write to it, whether it may be resumed, and what is left at the end."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import streamer
from jmemlayer.storage import folders, processes
from jmemlayer.trainers.errors import InputError

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.json"

    @property
    def rejected(self) -> Path:
        return self.root / "rejected.jsonl"

    @property
    def unfinished(self) -> Path:
        """All that resuming needs. A folder without it is never written to."""
        return self.root / "unfinished"

    @property
    def identity(self) -> Path:
        return self.unfinished / "run.json"

    @property
    def checkpoints(self) -> Path:
        return self.unfinished / "checkpoints"

    @property
    def scratch(self) -> Path:
        """For the sorted log. It is on the run's disk because /tmp is often memory."""
        return self.unfinished / "scratch"

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuses flags or data other than those with which the run began."""
        if not self.identity.exists():
            return
        with folders.reporting_damage(self.identity):
            stored = json.loads(self.identity.read_text())
            if stored["format_version"] != FORMAT_VERSION:
                raise folders.FormatError(f"{self.identity} is from another version of jmemlayer")
            began = stored["identity"]
        differences = [
            f"{name} was {json.dumps(began.get(name))} and is {json.dumps(value)}"
            for name, value in json.loads(json.dumps(identity)).items()
            if began.get(name) != value
        ]
        if differences:
            raise InputError(
                f"{self.root} holds an unfinished run in which {'; '.join(differences)}. "
                "Resume it with the same flags and data, or choose another --out"
            )

    def begin(self, identity: Mapping[str, Any]) -> None:
        self.check(identity)
        self._write(self.identity, {"format_version": FORMAT_VERSION, "identity": identity})

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._write(self.metrics, metrics)

    def finish(self) -> None:
        """Leaves the results and the last snapshot, which has all that the log has."""
        for old in artifact.snapshots(self.root)[:-1]:
            self.discard(old)
        self.discard(self.root / streamer.LOG)
        self.unfinished.rename(done := self.root / ".finished")
        shutil.rmtree(done, ignore_errors=True)

    def discard(self, folder: Path) -> None:
        """Hidden first, so that nobody sees half of it."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(self.scratch / f"discarded-{folder.name}"))

    def _write(self, path: Path, content: Mapping[str, Any]) -> None:
        partial = self.scratch / path.name
        with partial.open("w") as file:
            print(json.dumps(content, indent=2, allow_nan=False), file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(path)


@contextlib.contextmanager
def open_run(out: Path) -> Iterator[RunFolder]:
    """Holds a new or unfinished run. One that ends before its first checkpoint leaves nothing."""
    run = RunFolder(out)
    with contextlib.ExitStack() as stack:
        processes.from_first(lambda: stack.enter_context(_held(run)))
        yield run


@contextlib.contextmanager
def _held(run: RunFolder) -> Iterator[None]:
    out, created = run.root, not run.root.exists()
    lock_path = run.unfinished / "jmemlayer.lock"
    others = (path for path in out.rglob("*") if path != run.unfinished)
    if out.is_file() or (not lock_path.exists() and any(others)):
        raise InputError(f"{out}: exists and is not empty; choose another --out, or remove it")
    run.unfinished.mkdir(parents=True, exist_ok=True)
    with lock_path.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.stat(lock_path)  # noqa: PTH116 - it is gone if its last holder has just finished
        except (BlockingIOError, FileNotFoundError):
            raise InputError(f"{out}: another trainer is using it") from None
        resumed = run.identity.exists()
        for leftover in (run.scratch, *run.checkpoints.glob(".*")):
            shutil.rmtree(leftover, ignore_errors=True)
        run.scratch.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(run.scratch, ignore_errors=True)
            if run.unfinished.exists() and not resumed and not any(run.checkpoints.glob("[0-9]*")):
                for file in (run.metrics, run.rejected):
                    file.unlink(missing_ok=True)
                for folder in (out / artifact.SNAPSHOTS, out / streamer.LOG, run.unfinished):
                    shutil.rmtree(folder, ignore_errors=True)
                if created and not any(out.iterdir()):
                    out.rmdir()
