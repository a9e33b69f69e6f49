"""The error that the command line shows as one line."""

import contextlib
from collections.abc import Iterator

from jmemlayer.serving.encoding.cells import CellError


class InputError(ValueError):
    """A fault in the user's files or settings. The message names the place and the cause."""


@contextlib.contextmanager
def located(
    file: object, column: str | None = None, first_row: int | None = None
) -> Iterator[None]:
    """Turns a `CellError` into an `InputError` that names the file, the column and the row."""
    try:
        yield
    except CellError as error:
        row = "" if first_row is None else f", data row {first_row + error.row + 1}"
        raise InputError(f"{file}: column {column or error.column!r}{row}: {error.cause}") from None
