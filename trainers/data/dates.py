"""Reads dates that are written as text, through DuckDB.

`01/03/2024` may be in March or in January. A column is read only once one of its own dates, such
as `13/03/2024`, has settled the order.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.database import connect
from jmemlayer.trainers.errors import InputError

UNIX_FORMAT = "%s"  # Says that numbers are Unix times, whatever they look like.

_ISO = r"^[0-9]{4}[/-]"
_DAY_AND_MONTH = r"^(?P<a>[0-9]{1,2})[./-](?P<b>[0-9]{1,2})[./-](?P<year>[0-9]{4}|[0-9]{2})\b"
_CLOCKS = [
    *(f"%H:%M{seconds}{zone}" for seconds in (":%S", "", ":%S.%f") for zone in ("", " %z", "%z")),
    *("%I:%M:%S %p", "%I:%M %p", "%I:%M:%S.%f %p", "%I:%M%p", "%H:%M:%S UTC", "%H:%M:%S GMT"),
]
_NAMED = ("%d %b %y", "%d %b %Y", "%d-%b-%y", "%d-%b-%Y", "%d/%b/%Y", "%b %d, %Y", "%b %d %Y")
_COMPACT = ("%Y%m%d", "%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d")
# Digits count as a date only between these years.
_YEARS = np.array(["1990", "2040"], "M8[us]").astype(np.int64)
_ORDERS = {True: "day", False: "month"}
_FLAG = "--time-format"


def _with_clocks(dates: Iterable[str]) -> list[str]:
    endings = ["", *(gap + clock for gap in (" ", ", ") for clock in _CLOCKS)]
    return [date + ending for date in dates for ending in endings]


def _numeric_formats(day_first: bool) -> list[str]:
    # Try %y before %Y, which would read "24" as the year 24 AD.
    fields = ("%d", "%m") if day_first else ("%m", "%d")
    return _with_clocks(mark.join((*fields, year)) for year in ("%y", "%Y") for mark in "/.-")


_UNAMBIGUOUS = [
    *_with_clocks([*_NAMED, *(date.replace("%b", "%B") for date in _NAMED)]),
    *_with_clocks(["%a, %d %b %Y", "%A, %B %d, %Y", "%Y-%m-%d", "%Y/%m/%d"]),
    *("%d/%b/%Y:%H:%M:%S %z", "%a %b %d %H:%M:%S %z %Y", "%a %b %d %H:%M:%S %Y"),
]


class Dates:
    """How one source writes its dates.

    Args:
        time_format: As in `strptime`, if the user gave one.
        scan: Gives all of a column's cells, in parts, from the files as they are now.
    """

    def __init__(
        self,
        time_format: str | None = None,
        scan: Callable[[str], Iterable[pa.Array]] = lambda _: (),
    ) -> None:
        self.time_format, self._scan = time_format, scan
        self.day_first: dict[str, bool] = {}  # By column, once that is settled.
        self._scanned: set[str] = set()
        if self.is_formatted:
            try:
                _strptime(pa.array([""]), [str(time_format)])
            except duckdb.Error as error:
                raise InputError(f"{_FLAG}: {str(error).partition(': ')[2]}") from None

    @property
    def is_formatted(self) -> bool:
        return self.time_format not in (None, UNIX_FORMAT)

    @functools.cached_property
    def may_be_unix(self) -> bool:
        """Whether a number can be a Unix time. Under `%y%m%d%H` it would be a faulty date."""
        if not self.is_formatted:
            return True
        with connect() as database:
            query = "SELECT strftime(TIMESTAMP '2024-12-31', ?)"
            ((example,),) = database.execute(query, [self.time_format]).fetchall()
        return not example.isdecimal()

    def read(self, name: str, text: pa.Array) -> pa.Array:
        """Returns microseconds since 1970 for the column `name`, with null for what is no date."""
        readers: list[Callable[[pa.Array], pa.Array]] = [_from_iso]
        if self.is_formatted:
            readers.insert(0, lambda left: _strptime(left, [str(self.time_format)]))
        else:
            readers += [functools.partial(self._from_numeric, name), _from_unambiguous]
        times = readers[0](text)
        for reader in readers[1:]:
            if times.null_count:
                unread = times.is_null()
                times = pc.replace_with_mask(times, unread, reader(text.filter(unread)))
        return times

    def refuse(self, name: str, bad: np.ndarray, text: pa.Array) -> None:
        """Raises `CellError` for the `bad` cells, which `read` did not take for dates."""
        if self.is_formatted:
            cells.refuse(bad, text, f"is not a time in the {_FLAG} {self.time_format!r}")
        numeric = cells.matches(text, _DAY_AND_MONTH)
        alike = bad & (numeric == numeric[bad.argmax()])
        advice = f"give {_FLAG}, as in '%d/%m/%Y %H:%M'"
        if not numeric[bad.argmax()]:
            cells.refuse(alike, text, f"is not a time: use Unix time or ISO 8601, or {advice}")
        if name not in self.day_first:
            cells.refuse(alike, text, f"may have the day or the month first: {advice}")
        order = _ORDERS[self.day_first[name]]
        cells.refuse(alike, text, f"is not a time with the {order} first, as others are: {advice}")

    def _from_numeric(self, name: str, text: pa.Array) -> pa.Array:
        numeric = cells.matches(text, _DAY_AND_MONTH)
        if numeric.any() and name not in self.day_first:
            rest = () if name in self._scanned else self._scan(name)
            self._scanned.add(name)
            if (order := _is_day_first(itertools.chain([text], rest))) is not None:
                self.day_first[name] = order
        if not (numeric.any() and name in self.day_first):
            return pa.nulls(len(text), pa.int64())
        return _strptime(pc.if_else(numeric, text, None), _numeric_formats(self.day_first[name]))


def refuse_compact(numbers: np.ndarray, column: pa.Array) -> None:
    """Refuses whole numbers that are all dates without separators. They would pass for seconds."""
    if not (len(numbers) and numbers.min() >= 10**5 and (numbers % 1 == 0).all()):
        return
    text = cells.as_text(numbers[:: len(numbers) // 1000 + 1])
    lengths = set(pc.binary_length(text).to_pylist())
    for form in _COMPACT:
        if lengths == {len(form.replace("%Y", "YYYY"))}:
            times = _strptime(text, [form]).fill_null(0).to_numpy()
            if ((times >= _YEARS[0]) & (times < _YEARS[1])).all():
                cause = (
                    f"looks like a date without separators: give {_FLAG}, as in '{form}'; or"
                    f" '{UNIX_FORMAT}' if it is a Unix time or a count"
                )
                cells.refuse(np.ones(len(numbers), bool), column, cause)


def _is_day_first(parts: Iterable[pa.Array]) -> bool | None:
    """Reads only as many of a column's `parts` as it takes to tell."""
    seen = np.zeros((3, 0), np.int64)
    for part in parts:
        fields = pc.extract_regex(cells.as_text(part).unique(), _DAY_AND_MONTH).drop_null()
        if not len(fields):  # A stray date among others is not worth reading a whole log for.
            break
        found = [field.cast(pa.int64()).to_numpy() for field in fields.flatten()]
        first, second, year = seen = np.unique(np.hstack([seen, found]), axis=1)
        days, months = ((first > 12) & (second <= 12)).sum(), ((second > 12) & (first <= 12)).sum()
        if months > days:
            return False
        # In 24/03/01 the year may be the first. It is the field that changes less.
        if days > months and (year.max() > 99 or len(set(first)) > len(set(year))):
            return True
    return None


def _from_iso(text: pa.Array) -> pa.Array:
    # Arrow is ten times as fast, but reads only cells that all have a zone, or that all have none.
    for zone in (None, "UTC"):
        try:
            text[:1].cast(pa.timestamp("us", zone))
            return text.cast(pa.timestamp("us", zone)).cast(pa.int64())
        except pa.ArrowInvalid:
            continue
    dated = pc.if_else(cells.matches(text, _ISO), text, None)
    return _select("TRY_CAST(text AS TIMESTAMPTZ)", dated)


def _from_unambiguous(text: pa.Array) -> pa.Array:
    return _strptime(pc.if_else(cells.matches(text, r"[A-Za-z]"), text, None), _UNAMBIGUOUS)


def _strptime(text: pa.Array, formats: Sequence[str]) -> pa.Array:
    """DuckDB tries the formats in turn on each cell, so the one that fits the first goes first."""

    def parse(text: pa.Array, formats: Sequence[str]) -> pa.Array:
        return _select(f"try_strptime(text, {duckdb.ConstantExpression(list(formats))})", text)

    likely = formats
    while len(likely) > 1:
        half = likely[: len(likely) // 2]
        likely = likely[len(half) :] if parse(text.drop_null()[:1], half).null_count else half
    # A format with %Y must still come after its twin with %y.
    twins = [likely[0].replace("%Y", "%y")] if len(formats) > 1 else []
    return parse(text, [*twins, *likely, *formats] if twins else formats)


def _select(moment: str, text: pa.Array) -> pa.Array:
    if text.null_count == len(text):
        return pa.nulls(len(text), pa.int64())
    with connect() as database:
        times = database.from_arrow(pa.table({"text": text})).select(f"epoch_us({moment})")
        return times.to_arrow_table().column(0).combine_chunks()
