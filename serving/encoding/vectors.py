"""Reads vectors, such as pretrained embeddings, from lists of numbers or from text."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells

MAX_VECTOR_LENGTH = 4096

_BRACKETS = " \t\r\n[](){}"


def read_vectors(values: cells.Values, length: int) -> np.ndarray:
    """Returns float32 `[n, length]`, with NaN for a missing number and for all of an empty cell.

    Args:
        values: Lists of numbers, a 2-D array, or text such as `[0.1, 0.2]` or `0.1 0.2`.
        length: The number of elements that each vector must have.

    Raises:
        CellError: A cell has another length, or holds something that is not a number.

    >>> read_vectors(["[1, 2.5]", None, "3 nan"], 2).tolist()
    [[1.0, 2.5], [nan, nan], [3.0, nan]]
    """
    column = cells.as_arrow(values)
    elements, counts = split_vectors(column)
    if (wrong := (counts != length) & (counts > 0)).any():
        cause = f"is not a vector of {length:,} numbers"
        cells.refuse(wrong, column, cause, f": it has {counts[wrong.argmax()]:,}")
    numbers, unreadable = as_floats(elements)
    bad = np.zeros(len(column), bool)
    bad[counts > 0] = unreadable.reshape(-1, length).any(axis=1)
    cells.refuse(bad, column, "is not a vector: it holds something that is not a number")
    if counts.all():
        return numbers.reshape(-1, length)
    vectors = np.full((len(column), length), np.nan, np.float32)
    vectors[counts > 0] = numbers.reshape(-1, length)
    return vectors


def split_vectors(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns all the cells' elements, as numbers or as text, and how many each cell has."""
    if not cells.is_list(column.type):
        text = cells.without_blanks(pc.ascii_trim(cells.as_text(column), _BRACKETS))
        column = pc.split_pattern(text, ",")
        if not pc.all(has_commas := pc.match_substring(text, ","), min_count=0).as_py():
            spaced = pc.replace_substring(pc.replace_substring(text, "|", " "), ";", " ")
            column = pc.if_else(has_commas, column, pc.ascii_split_whitespace(spaced))
    return column.flatten(), cells.list_lengths(column)


def as_floats(elements: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 with NaN for what is missing or is not a number, and which are the latter."""
    unreadable = np.zeros(len(elements), bool)
    if not cells.is_numeric(elements.type):
        elements = pc.ascii_trim(cells.as_text(elements), "\"'")
    try:
        numbers = elements.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        with np.errstate(over="ignore"):
            numbers = cells.as_numbers(elements).astype(np.float32)
        missing = cells.flags(cells.without_blanks(elements).is_null())
        unreadable = np.isnan(numbers) & ~missing & ~cells.matches(elements, "(?i)^[+-]?inf")
    return numbers, unreadable
