"""Sets aside the bad records of a followed source, so that training goes on."""

import json
from collections.abc import Iterable
from pathlib import Path

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.loaders import Reject
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.errors import InputError

FORMAT_VERSION = 1
MAX_BYTES = 2**26  # Past it, records are only counted.
_SHOWN_CHARACTERS = 1000


class Rejects:
    """A JSON Lines file, which is first cut back to the `size` that a checkpoint recorded."""

    def __init__(self, path: Path, count: int = 0, size: int = 0) -> None:
        self._path, self.count, self.size = path, count, 0
        if path.exists():
            with path.open("r+b") as file:
                self.size = file.truncate(min(size, path.stat().st_size))

    def add(self, rejects: Iterable[Reject]) -> None:
        for reject in rejects:
            self.count += 1
            if self.size < MAX_BYTES:
                line = json.dumps({"format_version": FORMAT_VERSION, **reject._asdict()}) + "\n"
                with self._path.open("ab") as file:
                    self.size += file.write(line.encode())

    def add_row(self, row: Records, error: InputError) -> None:
        texts = (cells.as_text(column)[0].as_py() for column in row.columns.columns)
        shown = (text and text[:_SHOWN_CHARACTERS] for text in texts)
        record = dict(zip(row.columns.column_names, shown, strict=True))
        self.add([Reject(str(row.file), str(error).removeprefix(f"{row.file}: "), record)])
