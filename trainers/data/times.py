"""Times of events and items, as microseconds since 1970 in UTC."""

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.files import connect
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.errors import located

ALWAYS, NEVER = -(2**63), 2**63 - 1  # Before and after every time.

# The size of a Unix time tells its unit for any date from 1973 to 5138.
_UNIT_NAMES = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_UNIT_LIMITS = np.array([1e11, 1e14, 1e17])
_MICROSECONDS = np.array([1e6, 1e3, 1, 1e-3])
_LARGEST = 2.0**63
_DAY_AND_MONTH = r"^[0-9]{1,2}[./-][0-9]{1,2}[./-][0-9]{2,4}"
_YEAR_FIRST = r"^[0-9]{4}[/-]"


class TimeColumn:
    """Reads a column of times. A time without a zone is in UTC.

    Args:
        name: The column's. With None there is no such column.
        default: The time of an empty cell. With None an empty cell is an error.
    """

    def __init__(self, name: str | None, default: int | None = None) -> None:
        self.name, self._default = name, default
        self._unit: int | None = None
        self._has_one_unit = True

    def read(self, records: Records) -> np.ndarray:
        if not records.first_row:  # Each file keeps to one unit, but files may differ.
            self._unit = None
        # A followed file has no first row to go by, and one odd cell must not condemn the rest.
        self._has_one_unit = records.first_row is not None
        times = np.full(len(records), self._default or 0)
        if self.name is None:
            return times
        column = records[self.name]
        with located(records.file, self.name, records.first_row):
            if self._default is None:
                return self._read(column)
            rows = np.flatnonzero(cells.flags(cells.as_feature_text(column).is_valid()))
            try:
                times[rows] = self._read(column.take(rows))
            except cells.CellError as error:
                raise error.at(rows[error.rows]) from None
        return times

    def _read(self, column: pa.Array) -> np.ndarray:
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            cells.refuse(cells.flags(column.is_null()), column, "is not a time")
            return column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy()
        numbers = cells.as_numbers(column)
        numeric = np.abs(numbers) < _LARGEST
        times = self._from_unix(np.where(numeric, numbers, 0), column)
        if numeric.all():
            return times
        text = cells.as_text(column)
        dated = cells.matches(text, _YEAR_FIRST)
        dates = _from_iso(text) if dated.any() else pa.nulls(len(text), pa.int64())
        bad = ~numeric & ~(dated & cells.flags(dates.is_valid()))
        if bad.any():
            ambiguous = cells.matches(text, _DAY_AND_MONTH)
            first = ambiguous[bad.argmax()]
            cause = "may have the day or the month first" if first else "is not a time"
            advice = "use Unix time, or ISO 8601 as in 2024-12-31T23:59:00"
            cells.refuse(bad & (ambiguous == first), text, f"{cause}: {advice}")
        return np.where(numeric, times, dates.fill_null(0).to_numpy())

    def _from_unix(self, numbers: np.ndarray, column: pa.Array) -> np.ndarray:
        units = np.searchsorted(_UNIT_LIMITS, np.abs(numbers), side="right")
        if not self._has_one_unit:
            return np.rint(numbers * _MICROSECONDS[units]).astype(np.int64)
        telling = numbers != 0
        if self._unit is None and telling.any():
            self._unit = int(units[telling.argmax()])
        unit = self._unit or 0
        mixed = f"is not a Unix time in {_UNIT_NAMES[unit]}, as the times before it are"
        cells.refuse(telling & (units != unit), column, mixed)
        return np.rint(numbers * _MICROSECONDS[unit]).astype(np.int64)


def _from_iso(text: pa.Array) -> pa.Array:
    with connect() as database:
        times = database.from_arrow(pa.table({"text": text}))
        parsed = times.select("epoch_us(TRY_CAST(text AS TIMESTAMPTZ))").to_arrow_table()
    return parsed.column(0).combine_chunks()
