"""Times of events and items, as microseconds since 1970 in UTC."""

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.reading.files import connect

ALWAYS, NEVER = -(2**63), 2**63 - 1  # Before and after every time.

# The size of a Unix time tells its unit for any date from 1973 to 5138.
_UNIT_NAMES = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_UNIT_LIMITS = np.array([1e11, 1e14, 1e17])
_MICROSECONDS = np.array([1e6, 1e3, 1, 1e-3])
_LARGEST = 2.0**63
_SPREADSHEET_DAYS = (36_526, 51_136)  # From 2000 to 2040.
_DAY_AND_MONTH = r"^[0-9]{1,2}[./-][0-9]{1,2}[./-][0-9]{2,4}"
_YEAR_FIRST = r"^[0-9]{4}[/-]"


class TimeReader:
    """Reads one file's time column, batch by batch. A time without a zone is in UTC."""

    def __init__(self) -> None:
        self._unit: int | None = None

    def read(self, column: pa.Array) -> np.ndarray:
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            cells.refuse(cells.flags(column.is_null()), column, "is not a time")
            return column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy()
        numbers = cells.as_numbers(column)
        numeric = np.abs(numbers) < _LARGEST
        times = self._from_unix(np.where(numeric, numbers, 0), column)
        if numeric.all():
            return times
        text = cells.as_text(column)
        dates = _from_iso(text)
        bad = ~numeric & ~(cells.matches(text, _YEAR_FIRST) & cells.flags(dates.is_valid()))
        if bad.any():
            ambiguous = cells.matches(text, _DAY_AND_MONTH)[bad.argmax()]
            cause = "may have the day or the month first" if ambiguous else "is not a time"
            cells.refuse(
                bad, text, f"{cause}: use Unix time, or ISO 8601 as in 2024-12-31T23:59:00"
            )
        return np.where(numeric, times, dates.fill_null(0).to_numpy())

    def read_or(self, default: int, column: pa.Array) -> np.ndarray:
        """`read`, with `default` for an empty cell."""
        rows = np.flatnonzero(cells.flags(cells.as_feature_text(column).is_valid()))
        times = np.full(len(column), default)
        try:
            times[rows] = self.read(column.take(rows))
        except cells.CellError as error:
            raise cells.CellError(error.cause, int(rows[error.row])) from None
        return times

    def _from_unix(self, numbers: np.ndarray, column: pa.Array) -> np.ndarray:
        units = np.searchsorted(_UNIT_LIMITS, np.abs(numbers), side="right")
        telling = numbers != 0
        if self._unit is None and telling.any():
            self._unit = int(units[telling.argmax()])
        unit = self._unit or 0
        mixed = f"is not a Unix time in {_UNIT_NAMES[unit]}, as the times before it are"
        cells.refuse(telling & (units != unit), column, mixed)
        return np.rint(numbers * _MICROSECONDS[unit]).astype(np.int64)


def refuse_day_numbers(place: str, times: np.ndarray) -> None:
    """A spreadsheet may save dates as days since 1900, which would pass for seconds."""
    known = times[(times != ALWAYS) & (times != NEVER)] / 1e6
    if len(known) and _SPREADSHEET_DAYS[0] <= known.min() <= known.max() < _SPREADSHEET_DAYS[1]:
        raise InputError(
            f"{place}: times such as {known[0]:g} may be a spreadsheet's days since 1900: use Unix"
            " time, or ISO 8601 as in 2024-12-31T23:59:00"
        )


def _from_iso(text: pa.Array) -> pa.Array:
    with connect() as database:
        times = database.from_arrow(pa.table({"text": text}))
        parsed = times.select("epoch_us(TRY_CAST(text AS TIMESTAMPTZ))").to_arrow_table()
    return parsed.column(0).combine_chunks()
