"""Sets aside the bad records of a followed source, so that training goes on."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.live.loaders import Reject
from jmemlayer.trainers.reading.files import Batch

FORMAT_VERSION = 1
MAX_BYTES = 2**26  # Past it, records are only counted.
_SHOWN_CHARACTERS = 1000

Parsed = TypeVar("Parsed")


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

    def sift(self, batch: Batch, parse: Callable[[Batch], Parsed]) -> Iterator[Parsed]:
        """Parses all of `batch` but its bad rows, which halving finds."""
        columns = batch.columns
        try:
            parsed = parse(batch)
        except InputError as error:
            if len(columns) == 1:
                texts = (cells.as_text(column)[0].as_py() for column in columns.columns)
                shown = (text and text[:_SHOWN_CHARACTERS] for text in texts)
                record = dict(zip(columns.column_names, shown, strict=True))
                cause = str(error).removeprefix(f"{batch.file}: ")
                self.add([Reject(str(batch.file), cause, record)])
                return
        else:
            yield parsed
            return
        for half in (columns[: len(columns) // 2], columns[len(columns) // 2 :]):
            yield from self.sift(dataclasses.replace(batch, columns=half), parse)
