"""A column's cells as text, numbers or lists, whatever container or type they came in."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Values = pa.Array | pa.ChunkedArray | np.ndarray | Sequence[Any]

LIST_SEPARATORS = "[,;|]"
_LIST_PUNCTUATION = " \t[]{}\"'"
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_NO_VALUE = pa.array(["", "nan", "null", "none", "na", "n/a", "#n/a", "<na>", "\\n", "[]"])
_LONGEST_BLANK = 5
_TRUTHS = pa.array(["false", "true"])
_SPECIAL = frozenset(_NO_VALUE.to_pylist() + _TRUTHS.to_pylist())
_PLAIN = re.compile(r"[\w.:/@-]+", re.ASCII)
_DIGITS = pa.array(["0", "1"])
# Made once: inferring a Python value's type costs Arrow as much as a kernel on a whole request.
_EMPTY, _NULL = pa.scalar(""), pa.scalar(None, pa.string())


class CellError(ValueError):
    """A cell that cannot be read. `row` counts from 0 within the values that were passed.

    `rows` are all those with the same fault, which `complaint` states without naming a value.
    """

    def __init__(self, cause: str, row: int, column: str | None = None) -> None:
        super().__init__(f"column {column!r}, row {row + 1}: {cause}" if column else cause)
        self.cause, self.row, self.column = cause, row, column
        self.rows, self.complaint = np.array([row]), cause

    def at(self, rows: np.ndarray) -> "CellError":
        """The same error, about these rows of the column from which the values were picked."""
        error = CellError(self.cause, int(rows[0]), self.column)
        error.rows, error.complaint = rows, self.complaint
        return error


def refuse(bad: np.ndarray, cells: pa.Array, cause: str, detail: str = "") -> None:
    """Raises `CellError` for the first `bad` cell, if any.

    The message is the cell's value, then `cause`, then a `detail` that is true of that cell alone.
    """
    if bad.any():
        rows = np.flatnonzero(bad)
        error = CellError(f"{shown(cells[rows[0]].as_py())} {cause}{detail}", int(rows[0]))
        error.rows, error.complaint = rows, cause
        raise error


def shown(value: Any) -> str:
    """A cell's value as an error names it."""
    return "an empty cell" if value in (None, "") else repr(str(value)[:60])


def flags(condition: pa.Array) -> np.ndarray:
    """An Arrow condition as NumPy booleans, with null as false."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def filled(text: pa.Array) -> np.ndarray:
    return flags(pc.not_equal(text, _EMPTY))


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, pattern))


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_float_list(kind: pa.DataType) -> bool:
    return is_list(kind) and pa.types.is_floating(kind.value_type)


def list_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def as_arrow(values: Values) -> pa.Array:
    """One flat Arrow array. Python values that share no exact type become text."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.DictionaryArray):
        return values.dictionary_decode()
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biufM":
        return pa.array(values)
    if getattr(values, "ndim", 0) == 2:
        values = np.asarray(values)
        if values.dtype.kind in "biuf" and values.shape[1]:
            return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    cells = values.tolist() if isinstance(values, np.ndarray) else values
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):
        return pa.array([_spell(cell) for cell in cells], pa.string())


def as_strings(values: Values) -> list[str] | None:
    """The cells, if they are all Python strings, as those of a request usually are."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "OUT":
        values = values.tolist()
    return values if isinstance(values, list) and set(map(type, values)) == {str} else None


def _spell(cell: Any) -> str | None:
    if isinstance(cell, float | np.floating):
        # The exponent marks a float that is too large to be an exact integer.
        return f"{cell:e}" if abs(float(cell)) >= 2**53 else None if np.isnan(cell) else str(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return None if cell is None else str(cell)


def as_text(values: Values) -> pa.Array:
    """Trimmed text. Whole floats are spelled as integers, and lists are joined by commas."""
    cells = as_arrow(values)
    if pa.types.is_floating(cells.type):
        numbers = cells.to_numpy(zero_copy_only=False)
        whole = (np.floor(numbers) == numbers) & (np.abs(numbers.astype(np.float64)) < 2**53)
        integers = pa.array(numbers[whole].astype(np.int64))
        others = pa.array(numbers, from_pandas=True)
        return pc.replace_with_mask(others.cast(pa.string()), whole, integers.cast(pa.string()))
    if is_list(cells.type):
        lists = cells.cast(pa.list_(cells.type.value_type))
        offsets = pc.subtract(lists.offsets, lists.offsets[0])
        members = as_text(lists.values[lists.offsets[0].as_py() : lists.offsets[-1].as_py()])
        joined = pc.binary_join(pa.ListArray.from_arrays(offsets, members.fill_null("")), ",")
        return pc.if_else(cells.is_valid(), joined, _NULL)
    try:
        text = cells.cast(pa.string())
    except pa.ArrowException:  # Structs, maps and bytes that are not UTF-8.
        text = pa.array([_spell(cell) for cell in cells.to_pylist()], pa.string())
    return pc.utf8_trim_whitespace(text)


def as_feature_text(values: Values) -> pa.Array:
    """NFKC text in which the usual spellings of "no value" are null, and true is 1 and false 0."""
    text = as_text(values)
    if not _is_ascii(text):
        text = pc.utf8_normalize(text, "NFKC")
    truths = _DIGITS.take(pc.index_in(_starts(text), _TRUTHS))
    return without_blanks(pc.coalesce(truths, text))


def are_plain(strings: list[str]) -> bool:
    """Whether each is one ASCII word that neither `as_feature_text` nor `split_lists` changes."""
    return all(map(_PLAIN.fullmatch, strings)) and _SPECIAL.isdisjoint(map(str.lower, strings))


def without_blanks(text: pa.Array) -> pa.Array:
    """Makes null the cells that stand for no value, such as an empty one, `NaN` or `N/A`."""
    return pc.if_else(pc.is_in(_starts(text), _NO_VALUE), _NULL, text)


def fold_case(text: pa.Array) -> pa.Array:
    """Lower case, in which `STRASSE` and `Straße` are the same."""
    if _is_ascii(text):
        return pc.ascii_lower(text)
    return pc.replace_substring(pc.replace_substring(pc.utf8_lower(text), "ß", "ss"), "ς", "σ")  # noqa: RUF001


def _is_ascii(text: pa.Array) -> bool:
    return pc.all(pc.string_is_ascii(text), min_count=0).as_py()


def _starts(text: pa.Array) -> pa.Array:
    """Enough of each cell, in lower case, to tell whether it is a word such as `true` or `null`."""
    return pc.ascii_lower(pc.utf8_slice_codeunits(text, 0, _LONGEST_BLANK + 1))


def as_numbers(values: Values) -> np.ndarray:
    """float64, with NaN where a cell is not a plain number such as `-1234.5` or `1e-3`."""
    cells = as_arrow(values)
    if not is_numeric(cells.type):
        cells = as_text(cells)
        if not pc.all(pc.ascii_is_decimal(cells)).as_py():
            cells = as_feature_text(cells)
            cells = pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, _NULL)
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def split_lists(text: pa.Array, at_spaces: bool = False) -> tuple[pa.Array, np.ndarray]:
    """The members of cells such as `12,39`, `a|b` or `["a", "b"]`, and the row of each."""
    for separator in "|; " if at_spaces else "|;":
        text = pc.replace_substring(text, separator, ",")
    lists = pc.split_pattern(text, ",")
    members = pc.ascii_trim(lists.flatten(), _LIST_PUNCTUATION)
    kept = filled(members)
    return members.filter(kept), pc.list_parent_indices(lists).to_numpy()[kept]
