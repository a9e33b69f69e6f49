"""The error that the command line shows as one line."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jmemlayer.serving.encoding.cells import CellError


class InputError(ValueError):
    """A fault in the user's files or settings. The message names the place and the cause."""


class BadCellsError(InputError):
    """A fault of some rows only, so that a followed source can set them all aside at once.

    `complaint` continues a sentence that begins with a row's value in `column`.
    """

    def __init__(self, message: str, column: str, rows: np.ndarray, complaint: str) -> None:
        super().__init__(message)
        self.column, self.rows, self.complaint = column, rows, complaint


@contextlib.contextmanager
def located(
    file: object, column: str | None = None, first_row: int | None = None
) -> Iterator[None]:
    """Turns a `CellError` into an `InputError` that names the file, the column and the row."""
    try:
        yield
    except CellError as error:
        row = "" if first_row is None else f", data row {first_row + error.row + 1}"
        name = column or error.column or ""
        message = f"{file}: column {name!r}{row}: {error.cause}"
        raise BadCellsError(message, name, error.rows, error.complaint) from None
