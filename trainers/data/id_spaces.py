"""Reads one kind of ID, users' or items', from all the files that hold it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.id_rules import required_ids
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.errors import BadCellsError, InputError, located


class IdSpace:
    """Refuses a set of IDs in which two might share a key."""

    def __init__(self, column: str, has_negative: bool = False, has_unsigned: bool = False) -> None:
        self.column, self.signs = column, (has_negative, has_unsigned)

    def read(self, records: Records) -> np.ndarray:
        with located(records.file, self.column, records.first_row):
            parsed = required_ids(records[self.column])
        was_unsigned = self.signs[1]
        self.signs = self.signs[0] or parsed.has_negative, was_unsigned or parsed.has_unsigned
        if all(self.signs):
            numbers = cells.as_numbers(records[self.column])
            newcomers = (parsed.keys < 0) & (numbers < 0 if was_unsigned else numbers > 0)
            cause = (
                "negative IDs and IDs of 2^63 or more may be the same 64 bits: write them all "
                "signed or all unsigned, in every file"
            )
            message = f"{records.file}: column {self.column!r}: {cause}"
            rows = np.flatnonzero(newcomers)
            raise BadCellsError(message, self.column, rows, f"is refused, since {cause}")
        return parsed.keys


@contextlib.contextmanager
def unchanged_on_error(*spaces: IdSpace) -> Iterator[None]:
    """A record that is set aside must leave no trace in what later ones are checked against."""
    before = [space.signs for space in spaces]
    try:
        yield
    except InputError:
        for space, signs in zip(spaces, before, strict=True):
            space.signs = signs
        raise
