"""The local files of a run that lies in an object store, where nothing can be appended to."""

import logging
import os
import uuid
from pathlib import Path

from jmemlayer.storage import files
from jmemlayer.storage.objects import ObjectPath

_CLAIM = "workspace"


class Workspace:
    """A folder on this host, laid out like the run. `unfinished` names its folder for resuming."""

    def __init__(self, run: ObjectPath, unfinished: str) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        self.path = state / "jmemlayer" / run.scheme / run.bucket / run.key
        self._run, self._unfinished, self._claim = run, unfinished, f"{unfinished}/{_CLAIM}"
        self._sent: dict[Path, tuple[int, int]] = {}

    def is_resumable(self) -> bool:
        return (self._run / self._claim).is_file()

    def holds_other_files(self, lock: str) -> bool:
        """Whether the store has more there than a lock, but no run that can be resumed."""
        ours = f"{self._unfinished}/{lock}"
        others = (name for name, _ in self._run.walk() if not name.startswith(ours))
        return not self.is_resumable() and any(others)

    def claim(self, stale: list[Path], appended: Path) -> None:
        """Makes this the run's workspace. If another was meanwhile, the `stale` paths go.

        A journal from before that would repeat events. The file `appended` is fetched.
        """
        theirs = files.read(self._run / self._claim)
        if theirs is not None and theirs == files.read(self.path / self._claim):
            return
        for path in (*stale, appended):
            files.remove(path)
        if content := files.read(self._in_store(appended)):
            files.write(appended, content)
        if theirs:
            logging.getLogger("jmemlayer").warning(
                "%s last ran on another host, so its files are read again from its checkpoint. The"
                " records of any that were deleted since then are lost.",
                self._run,
            )
        token = uuid.uuid4().hex.encode()
        for place in (self.path, self._run):
            files.write(place / self._claim, token)

    def upload(self, *paths: Path) -> None:
        """Copies those of the files that exist, and have changed."""
        for path in filter(Path.is_file, paths):
            version = (stat := path.stat()).st_size, stat.st_mtime_ns
            if self._sent.get(path) != version:
                files.write(self._in_store(path), path.read_bytes())
                self._sent[path] = version

    def _in_store(self, path: Path) -> ObjectPath:
        return self._run / path.relative_to(self.path).as_posix()
