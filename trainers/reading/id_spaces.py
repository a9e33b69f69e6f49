"""Reads one kind of ID, users' or items', from all the files that hold it."""

import numpy as np

from jmemlayer.serving.id_rules import required_ids
from jmemlayer.trainers.errors import InputError, located
from jmemlayer.trainers.reading.files import Batch


class IdSpace:
    """Refuses a set of IDs in which two might share a key."""

    def __init__(self, column: str, has_negative: bool = False, has_unsigned: bool = False) -> None:
        self.column, self.signs = column, (has_negative, has_unsigned)

    def read(self, batch: Batch) -> np.ndarray:
        with located(batch.file, self.column, batch.first_row):
            parsed = required_ids(batch.columns[self.column])
        self.signs = self.signs[0] or parsed.has_negative, self.signs[1] or parsed.has_unsigned
        if all(self.signs):
            raise InputError(
                f"{batch.file}: column {self.column!r}: negative IDs and IDs of 2^63 or more may "
                "be the same 64 bits: write them all signed or all unsigned, in every file"
            )
        return parsed.keys
