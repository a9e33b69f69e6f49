"""A run's folder: who may write to it, whether it may be resumed, and what is left at the end."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import streamer
from jmemlayer.serving.streaming.snapshots import stream_of
from jmemlayer.serving.streaming.thinning import DAY, HOUR, MINUTE, first_of_periods
from jmemlayer.storage import files, folders, locking, numbered, processes
from jmemlayer.trainers.errors import InputError

FORMAT_VERSION = 1
_CHECKPOINTED = "checkpointed"
_HISTORY = [
    (10 * MINUTE, 2),
    (HOUR, 3),
    (DAY, 4),
]  # Thinner than that of snapshots: they are larger.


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
    def curves(self) -> Path:
        return self.root / "tensorboard"

    @property
    def last_checkpoint(self) -> Path:
        """Holds those that a finished run keeps, for `--from`."""
        return self.root / "checkpoint"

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
    def journal(self) -> Path:
        """What was read from followed files, and may not be in a checkpoint yet."""
        return self.unfinished / "journal"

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

    def note_checkpoint(self, kept: int, with_history: bool) -> None:
        """Call it after one was written."""
        (self.unfinished / _CHECKPOINTED).touch()
        self._thin_checkpoints(kept, with_history)

    def refuse_fresh_start(self) -> None:
        """A run that has lost its checkpoints would publish an untrained model over a good one."""
        if (self.unfinished / _CHECKPOINTED).exists():
            raise InputError(
                f"{self.checkpoints} is empty, though this run had checkpoints, and starting again"
                " would serve an untrained model. Put one back, or choose another --out"
            )

    def finish(self, with_history: bool = True) -> None:
        """Leaves the results, the checkpoints and the snapshots. The last stands for the log."""
        for path in numbered.tidy(self.root / artifact.SNAPSHOTS)[:-1]:
            trained = (stream := stream_of(path)) and stream.metrics.get("steps")
            if not trained and path != artifact.held(self.root):
                numbered.discard(path)
        numbered.discard(self.root / streamer.LOG)
        self._thin_checkpoints(1, with_history)
        self.unfinished.rename(done := self.root / ".finished")
        (done / self.checkpoints.name).rename(self.last_checkpoint)
        shutil.rmtree(done, ignore_errors=True)

    def _thin_checkpoints(self, newest: int, with_history: bool) -> None:
        found = numbered.tidy(self.checkpoints)
        times = {path: at for path in found if (at := files.modified(path / folders.MANIFEST))}
        for path in set(found[:-newest]) - first_of_periods(
            times, _HISTORY if with_history else ()
        ):
            numbered.discard(path)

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
    lock, created = run.unfinished / "jmemlayer.lock", not out.exists()

    def refuse_other_files() -> None:
        others = (path for path in out.rglob("*") if path != run.unfinished)
        if out.is_file() or (not lock.exists() and any(others)):
            raise InputError(f"{out}: exists and is not empty; choose another --out, or remove it")

    def prepare() -> None:
        stack.callback(_tidy, run, resumed=run.identity.exists(), created=created)
        for leftover in (run.scratch, *run.checkpoints.glob(".*")):
            shutil.rmtree(leftover, ignore_errors=True)
        run.scratch.mkdir()
        if not run.identity.exists():  # It may have been read under other flags.
            shutil.rmtree(run.journal, ignore_errors=True)

    processes.from_first(refuse_other_files)
    taken = InputError(f"{out}: another trainer is using it")
    with locking.hold(lock, taken), contextlib.ExitStack() as stack:
        processes.from_first(prepare)
        yield run


def _tidy(run: RunFolder, resumed: bool, created: bool) -> None:
    shutil.rmtree(run.scratch, ignore_errors=True)
    if run.unfinished.exists() and not resumed and not numbered.folders(run.checkpoints):
        for file in (run.metrics, run.rejected):
            file.unlink(missing_ok=True)
        for folder in (
            run.root / artifact.SNAPSHOTS,
            run.root / streamer.LOG,
            run.curves,
            run.unfinished,
        ):
            shutil.rmtree(folder, ignore_errors=True)
        if created and not any(run.root.iterdir()):
            run.root.rmdir()
