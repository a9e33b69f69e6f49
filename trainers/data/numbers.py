"""Reads a file's numbers, which a spreadsheet may have saved with commas or in groups of three."""

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature
from jmemlayer.serving.encoding.spreadsheets import plain_numbers


def read_numbers(values: cells.Values) -> np.ndarray:
    """Returns float64, with NaN where a cell is not a number.

    >>> read_numbers(["12,5", "1,234.5", "free"]).tolist()
    [12.5, 1234.5, nan]
    """
    column = cells.as_arrow(values)
    numbers = cells.as_numbers(column)
    if _is_text(column) and np.isnan(numbers).sum() > column.null_count:
        return cells.as_numbers(plain_numbers(cells.as_feature_text(column)))
    return numbers


def as_requested(feature: Feature, values: cells.Values) -> pa.Array:
    """Returns a file's cells as a request would give them, ready for `feature.tokenize`.

    Only the feature's kind tells whether `12,39` is a number or a list.
    """
    column = cells.as_arrow(values)
    if feature.kind in ("number", "integer") and _is_text(column):
        return plain_numbers(cells.as_text(column))
    return column


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
