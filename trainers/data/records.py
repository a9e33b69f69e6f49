"""Rows as every source gives them, with columns that are found whatever their spelling."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding.features import canonical_name
from jmemlayer.trainers.data.dates import Dates
from jmemlayer.trainers.errors import InputError

# Says whether the column of this name should be read.
type Wanted = Callable[[str], bool]


class Columns(NamedTuple):
    """What a command asks of the columns of a source."""

    required: Sequence[str]  # A CSV file's header is the line that has these.
    wanted: Wanted
    header: Sequence[str] = ()  # The names of all the columns of a CSV file that has no header.
    header_flag: str = ""  # The flag that gives `header`, if there is one.


@dataclasses.dataclass(frozen=True)
class Header:
    """The columns of one file, or of one element of a Python source."""

    file: Path
    names: tuple[str, ...]
    separator: str = ","
    complete: bool = False  # A CSV or Parquet file lists its columns. JSON may leave a key out.

    def find(self, name: str) -> int | None:
        """The position of a column, whatever its letter case and spacing."""
        found = [i for i, n in enumerate(self.names) if canonical_name(n) == canonical_name(name)]
        if len(found) > 1:
            found = [i for i in found if self.names[i] == name] or found
        if len(found) > 1:
            raise InputError(f"{self.file}: column {name!r} appears {len(found)} times")
        return found[0] if found else None

    def require(self, names: Sequence[str], advice: str = "") -> None:
        for name in names:
            if self.find(name) is None:
                shown = ", ".join(repr(n[:40]) for n in self.names[:40])
                cause = f"column {name!r} is missing; it has {shown}{advice}"
                raise InputError(f"{self.file}: {cause}")


@dataclasses.dataclass(frozen=True)
class Records:
    """Some rows of one file. Text formats give text, and Parquet its own types."""

    header: Header
    columns: pa.RecordBatch  # Those that were wanted.
    first_row: int | None = None  # In the file. A followed file does not count its rows.
    dates: Dates | None = None  # How its source writes them.

    @classmethod
    def of(cls, name: Path, columns: pa.RecordBatch, first_row: int | None = None) -> Self:
        return cls(Header(name, tuple(columns.column_names)), columns, first_row)

    @property
    def file(self) -> Path:
        return self.header.file

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, name: str) -> pa.Array:
        """The column of this name. One that the file lacks is all null."""
        index = Header(self.file, tuple(self.columns.column_names)).find(name)
        return pa.nulls(len(self), pa.string()) if index is None else self.columns[index]

    def where(self, kept: np.ndarray) -> Self:
        return dataclasses.replace(self, columns=self.columns.filter(kept))


def among(names: Sequence[str]) -> Wanted:
    canonical = set(map(canonical_name, names))
    return lambda name: canonical_name(name) in canonical
