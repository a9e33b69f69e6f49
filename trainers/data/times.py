"""Reads a column of times, as microseconds since 1970 in UTC."""

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.times import LARGEST_UNIX_TIME, UNIT_NAMES, from_unix, unix_units
from jmemlayer.trainers.data.dates import Dates, refuse_compact
from jmemlayer.trainers.data.numbers import read_numbers
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.errors import BadCellsError, located

ALWAYS, NEVER = -(2**63), 2**63 - 1  # Before and after every time.
FIRST_DATE = 10**14  # In 1973. A log with earlier times counts steps, or the like.
_SPREADSHEET_DAYS = (36_526, 51_136)  # From 2000 to 2040.


class TimeColumn:
    """Reads Unix times, timestamps and dates. A time without a zone is in UTC.

    Args:
        name: The column's. With None there is no such column.
        default: The time of an empty cell. With None an empty cell is an error.
    """

    def __init__(self, name: str | None, default: int | None = None) -> None:
        self.name, self._default = name, default
        self._unit: int | None = None
        self._has_unix_times = False

    def read(self, records: Records) -> np.ndarray:
        if not records.first_row:  # Each file keeps to one unit, but files may differ.
            self._unit = None
        if self.name is None:
            return np.full(len(records), self._default or 0)
        column = records[self.name]
        with located(records.file, self.name, records.first_row):
            if self._default is None:
                return self._read(column, records)
            times = np.full(len(records), self._default)
            rows = np.flatnonzero(cells.flags(cells.as_feature_text(column).is_valid()))
            try:
                times[rows] = self._read(column.take(rows), records)
            except cells.CellError as error:
                raise error.at(rows[error.rows]) from None
        return times

    def _read(self, column: pa.Array, records: Records) -> np.ndarray:
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            cells.refuse(cells.flags(column.is_null()), column, "is not a time")
            return column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy()
        dates, name = records.dates or Dates(), str(self.name)
        # A column nearly always keeps to one way of writing, so its first cell says what to try.
        if dates.may_be_unix and not np.isnan(read_numbers(column[:1])).any():
            numbers = read_numbers(column)
            if (np.abs(numbers) < LARGEST_UNIX_TIME).all():
                return self._from_unix(numbers, column, records)
        text = cells.as_text(column)
        written = dates.read(name, text)
        if not written.null_count:
            return written.to_numpy()
        numbers, undated = read_numbers(column), cells.flags(written.is_null())
        numeric = undated & (np.abs(numbers) < LARGEST_UNIX_TIME) & dates.may_be_unix
        if (undated & ~numeric).any():
            dates.refuse(name, undated & ~numeric, text)
        unix = self._from_unix(np.where(numeric, numbers, 0), column, records)
        return np.where(numeric, unix, written.fill_null(0).to_numpy())

    def _from_unix(self, numbers: np.ndarray, column: pa.Array, records: Records) -> np.ndarray:
        if not (self._has_unix_times or (records.dates and records.dates.time_format)):
            refuse_compact(numbers, column)
        self._has_unix_times |= bool(len(numbers))
        # A followed file may mix units, so that one odd cell does not get the others rejected.
        if records.first_row is None or not (telling := numbers != 0).any():
            return from_unix(numbers)
        if self._unit is None:
            self._unit = int(unix_units(numbers[telling.argmax()]))
        sizes = np.abs(numbers)
        if (unix_units(np.array([sizes.min(), sizes.max()])) != self._unit).any():
            mixed = f"is not a Unix time in {UNIT_NAMES[self._unit]}, as the times before it are"
            cells.refuse(telling & (unix_units(numbers) != self._unit), column, mixed)
        return np.rint(numbers * 10.0 ** (6 - 3 * self._unit)).astype(np.int64)


def are_day_numbers(times: np.ndarray) -> np.ndarray:
    """Whether each time, read as Unix seconds, may be a spreadsheet's days since 1900."""
    return (times >= _SPREADSHEET_DAYS[0] * 10**6) & (times < _SPREADSHEET_DAYS[1] * 10**6)


def refuse_day_numbers(place: object, column: str, times: np.ndarray) -> None:
    if len(rows := np.flatnonzero(are_day_numbers(times))):
        cause = (
            "may be a spreadsheet's days since 1900: use Unix time, or ISO 8601 as in "
            "2024-12-31T23:59:00"
        )
        message = f"{place}: column {column!r}: times such as {times[rows[0]] / 1e6:g} {cause}"
        raise BadCellsError(message, column, rows, cause)
