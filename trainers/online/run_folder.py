"""A run's folder: who may write to it, whether it may be resumed, and what is left at the end."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import streamer
from jmemlayer.serving.streaming.snapshots import stream_of
from jmemlayer.serving.streaming.thinning import DAY, HOUR, MINUTE, first_of_periods
from jmemlayer.storage import files, folders, locking, numbered, paths, processes
from jmemlayer.storage.paths import Location
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.workspace import Workspace

FORMAT_VERSION = 1
_UNFINISHED, _CHECKPOINTED = "unfinished", "checkpointed"
# Checkpoints are larger than snapshots, so fewer are kept.
_HISTORY = [(10 * MINUTE, 2), (HOUR, 3), (DAY, 4)]


class RunFolder:
    """Of a run in an object store, the files that change all the time are in a `Workspace`."""

    def __init__(self, root: str | Location) -> None:
        self.root = root = paths.locate(root)
        if isinstance(root, Path):
            self.workspace, local = None, root
        else:
            self.workspace = Workspace(root, _UNFINISHED)
            local = self.workspace.path
        self.check_lock: Callable[[], None] = lambda: None  # `open_run` sets it.

        self.metrics, self.rejected = local / "metrics.json", local / "rejected.jsonl"
        self.curves = local / "tensorboard"
        # What was read from followed files, and may not be in a checkpoint yet.
        self.journal = local / _UNFINISHED / "journal"
        # For the sorted log. It is not in /tmp, which is often memory.
        self.scratch = local / _UNFINISHED / "scratch"

        # All that resuming needs. A folder without it is never written to.
        self.unfinished = root / _UNFINISHED
        self.identity, self.lock = self.unfinished / "run.json", self.unfinished / "jmemlayer.lock"
        # Those of a finished run, and of another. A store could not move them at the end.
        self.checkpoint_folders = root / "checkpoint", self.unfinished / "checkpoints"
        self.checkpoints = self.checkpoint_folders[0 if self.workspace else 1]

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
        _write(self.identity, {"format_version": FORMAT_VERSION, "identity": identity})

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        _write(self.metrics, metrics)

    def note_checkpoint(self, kept: int, with_history: bool) -> None:
        """Call it after one was written."""
        files.write(self.unfinished / _CHECKPOINTED, b"")
        self._thin_checkpoints(kept, with_history)
        self.upload(self.metrics, self.rejected)

    def upload(self, *local: Path) -> None:
        if self.workspace:
            self.workspace.upload(*local)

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
        if isinstance(self.unfinished, Path):
            self.unfinished.rename(done := self.unfinished.with_name(".finished"))
            (done / self.checkpoints.name).rename(done.with_name(self.checkpoint_folders[0].name))
            shutil.rmtree(done, ignore_errors=True)
        else:
            self.upload(self.metrics, self.rejected)
            files.remove(self.unfinished)

    def _thin_checkpoints(self, newest: int, with_history: bool) -> None:
        found = numbered.tidy(self.checkpoints)
        times = {path: at for path in found if (at := files.modified(path / folders.MANIFEST))}
        history = first_of_periods(times, _HISTORY if with_history else ())
        for path in set(found[:-newest]) - history:
            numbered.discard(path)


@contextlib.contextmanager
def open_run(out: str | Location) -> Iterator[RunFolder]:
    """Holds a new or unfinished run. One that ends before its first checkpoint leaves nothing."""
    run = RunFolder(out)
    created = isinstance(run.root, Path) and not run.root.exists()

    def refuse_other_files() -> None:
        if run.workspace:
            foreign = run.workspace.holds_other_files(run.lock.name)
        else:
            foreign = not run.lock.exists() and any(
                path != run.unfinished or files.children(path) for path in files.children(run.root)
            )
        if foreign or run.root.is_file():
            raise InputError(
                f"{run.root}: exists and is not empty; choose another --out, or remove it"
            )

    def prepare() -> None:
        if run.workspace:
            refuse_other_files()  # The trainer that held the lease may have finished meanwhile.
            run.workspace.claim([run.journal, run.metrics, run.curves], run.rejected)
        resumed = run.identity.exists()
        stack.callback(_tidy, run, resumed=resumed, created=created)
        files.remove(run.scratch)
        numbered.tidy(run.checkpoints)
        run.scratch.mkdir(parents=True)
        if not resumed:  # It may have been read under other flags.
            files.remove(run.journal)

    processes.from_first(refuse_other_files)
    taken = InputError(f"{run.root}: another trainer is using it")
    with locking.hold(run.lock, taken) as run.check_lock, contextlib.ExitStack() as stack:
        processes.from_first(prepare)
        yield run


def _tidy(run: RunFolder, resumed: bool, created: bool) -> None:
    files.remove(run.scratch)
    run.check_lock()
    if run.unfinished.exists() and not resumed and not numbered.folders(run.checkpoints):
        published = run.root / artifact.SNAPSHOTS, run.root / streamer.LOG, run.checkpoints
        for path in (run.metrics, run.rejected, run.curves, *published, run.unfinished):
            files.remove(path)
        if created and isinstance(run.root, Path) and not any(run.root.iterdir()):
            run.root.rmdir()
    run.upload(run.metrics, run.rejected, *run.curves.glob("*"))
    if run.workspace and not run.workspace.is_resumable():
        files.remove(run.workspace.path)


def _write(path: Location, content: Mapping[str, Any]) -> None:
    files.write(path, f"{json.dumps(content, indent=2, allow_nan=False)}\n".encode())
