"""Sets aside the bad records of a followed source, so that training goes on."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.loaders import Reject
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.errors import BadCellsError, InputError

FORMAT_VERSION = 1
MAX_BYTES = 2**26  # Past it, records are only counted.
_SHOWN_CHARACTERS = 1000
_LOG_SECONDS = 10.0  # Bad records get one line of the log in this time, however many they are.
_LOGGER = logging.getLogger("jmemlayer")


class Rejects:
    """A JSON Lines file, which is first cut back to the `size` that a checkpoint recorded."""

    def __init__(self, path: Path, count: int = 0, size: int = 0) -> None:
        self._path, self.count, self.size = path, count, 0
        self._unlogged, self._log_at, self._last = 0, 0.0, ""
        if path.exists():
            with path.open("r+b") as file:
                self.size = file.truncate(min(size, path.stat().st_size))

    def add(self, rejects: Sequence[Reject]) -> None:
        """Counts, writes and logs them. With none, it logs those that had to wait their turn."""
        self.count += len(rejects)
        self._write(rejects)
        for source, cause, record in rejects:
            if record is None:
                _LOGGER.warning("%s is set aside: %s", source, cause)
            else:
                self._unlogged, self._last = self._unlogged + 1, f"{source}: {cause}"
        if self._unlogged and time.monotonic() >= self._log_at:
            message = "Bad records set aside in %s: %d more. The last: %s"
            _LOGGER.warning(message, self._path, self._unlogged, self._last)
            self._unlogged, self._log_at = 0, time.monotonic() + _LOG_SECONDS

    def add_rows(self, rows: Records, error: InputError) -> None:
        """Sets aside all of `rows`, which have the fault that `error` found."""
        causes = [str(error).removeprefix(f"{rows.file}: ")] * len(rows)
        if isinstance(error, BadCellsError):
            values = map(cells.shown, _shown(rows[error.column]))
            causes = [f"column {error.column!r}: {value} {error.complaint}" for value in values]
        names, source = rows.columns.column_names, str(rows.file)
        texts = zip(*map(_shown, rows.columns.columns), strict=True)
        records = (dict(zip(names, row, strict=True)) for row in texts)
        self.add([Reject(source, *pair) for pair in zip(causes, records, strict=True)])

    def warn(self, source: Path, cause: str) -> None:
        """Writes and logs a fault for which no record is set aside."""
        _LOGGER.warning("%s: %s", source, cause)
        self._write([Reject(str(source), cause, None)])

    def _write(self, rejects: Sequence[Reject]) -> None:
        if rejects and self.size < MAX_BYTES:
            with self._path.open("ab") as file:
                for reject in rejects:
                    line = json.dumps({"format_version": FORMAT_VERSION, **reject._asdict()})
                    self.size += file.write(line.encode() + b"\n")
                    if self.size >= MAX_BYTES:
                        break


def _shown(column: pa.Array) -> list[str | None]:
    return pc.utf8_slice_codeunits(cells.as_text(column), 0, _SHOWN_CHARACTERS).to_pylist()
