"""Reads a file's numbers, which a spreadsheet may have saved with commas or in groups of three."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature
from jmemlayer.serving.encoding.spreadsheets import plain_numbers

_TELLING_IDS = 64


def read_numbers(values: cells.Values) -> np.ndarray:
    """Returns float64, with NaN where a cell is not a number.

    >>> read_numbers(["12,5", "1,234.5", "free"]).tolist()
    [12.5, 1234.5, nan]
    """
    column = cells.as_arrow(values)
    if _is_text(column):
        plain = _as_floats(column)
        column = plain_numbers(cells.as_feature_text(column)) if plain is None else plain
    return cells.as_numbers(column)


def as_requested(feature: Feature, values: cells.Values) -> pa.Array:
    """Returns a file's cells as a request would give them, ready for `feature.tokenize`.

    Only the feature's kind tells whether `12,39` is a number or a list.
    """
    column = cells.as_arrow(values)
    # A feature of version 1 reads spreadsheets' numbers itself, and hashes them as written.
    if feature.kind not in ("number", "integer") or feature.rules == 1 or not _is_text(column):
        return column
    floats = _as_floats(column) if feature.kind == "number" else None
    return plain_numbers(cells.as_text(column)) if floats is None else floats


def refuse_grouped_ids(column: pa.Array, separator: str) -> None:
    """Refuses integer IDs that were saved as `1,004`, which would pass for other IDs.

    Args:
        column: IDs, the first of which tell how all are written.
        separator: The file's. Where it is a comma, `1.004` is no integer.
    """
    if not _is_text(column):
        return
    marks = r",\pZ" if separator == "," else r",.\pZ"
    grouped = rf"^[1-9][0-9]{{0,2}}([{marks}][0-9]{{3}}){{1,2}}$"
    first = column[:_TELLING_IDS].drop_null()
    is_grouped = cells.matches(first, grouped)
    if is_grouped.any() and (is_grouped | cells.matches(first, "^[0-9]{1,3}$")).all():
        cause = "has thousands separators: save IDs without them"
        cells.refuse(cells.matches(column, grouped), column, cause)


def _as_floats(text: pa.Array) -> pa.Array | None:
    """The quick way, which works if every cell is a plain number or null."""
    with contextlib.suppress(pa.ArrowInvalid):
        text[:8].cast(pa.float64())  # Failing on every cell of a long column would be slow.
        if pc.all(pc.is_finite(floats := text.cast(pa.float64())), min_count=0).as_py():
            return floats
    return None


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
