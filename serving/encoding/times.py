"""Times as microseconds since 1970 in UTC, from Unix times, Arrow timestamps or ISO 8601 text."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells

UNIT_NAMES = ("seconds", "milliseconds", "microseconds", "nanoseconds")
LARGEST_UNIX_TIME = 2.0**63

# The size of a Unix time tells its unit for any date from 1973 to 5138.
_UNIT_LIMITS = np.array([1e11, 1e14, 1e17])
_MICROSECONDS = np.array([1e6, 1e3, 1, 1e-3])
_HAS_ZONE = r"[T ].*[Z+-]"
_NOT_A_TIME = "is not a time: use Unix time, or ISO 8601 as in 2024-12-31T23:59:00"


def unix_units(numbers: np.ndarray) -> np.ndarray:
    """Each Unix time's unit, as a position in `UNIT_NAMES`."""
    return np.searchsorted(_UNIT_LIMITS, np.abs(numbers), side="right")


def from_unix(numbers: np.ndarray) -> np.ndarray:
    """Microseconds, from Unix times in any unit.

    >>> from_unix(np.array([1_700_000_000, 1_700_000_000_000.0])).tolist()
    [1700000000000000, 1700000000000000]
    """
    return np.rint(numbers * _MICROSECONDS[unix_units(numbers)]).astype(np.int64)


def as_microseconds(values: cells.Values, default: int) -> np.ndarray:
    """Reads the times of requests. Raises `CellError` for a cell that is not a time.

    Args:
        values: Unix times, timestamps, dates or ISO 8601 text. One without a zone is in UTC.
        default: The time of an empty cell.

    >>> as_microseconds(["1970-01-01T00:00:02Z", "3", None], default=7).tolist()
    [2000000, 3000000, 7]
    """
    column = cells.as_arrow(values)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        moments = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return moments.fill_null(default).to_numpy()
    numbers = cells.as_numbers(column)
    numeric = np.abs(numbers) < LARGEST_UNIX_TIME
    times = np.where(numeric, from_unix(np.where(numeric, numbers, 0)), default)
    if not numeric.all():
        text = cells.as_text(column)
        written = ~numeric & cells.filled(text)
        zoned = cells.matches(text, _HAS_ZONE)
        for zone, chosen in (("UTC", written & zoned), (None, written & ~zoned)):
            times[chosen] = _from_iso(text, np.flatnonzero(chosen), zone)
    return times


def _from_iso(text: pa.Array, rows: np.ndarray, zone: str | None) -> np.ndarray:
    # Arrow refuses digits that it would drop.
    cut = pc.replace_substring_regex(text.take(rows), r"(\.[0-9]{6})[0-9]+", r"\1")
    try:
        return cut.cast(pa.timestamp("us", zone)).cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        if len(rows) == 1:
            cells.refuse(np.arange(len(text)) == rows[0], text, _NOT_A_TIME)
        # Arrow does not say which cell it was, so halve them until one is left.
        return np.concatenate([_from_iso(text, half, zone) for half in np.array_split(rows, 2)])
