"""Reads one kind of ID, users' or items', from all the files that hold it."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.spelling import MAX_ID_BYTES, UNSPELLED, spellings_of
from jmemlayer.serving.id_rules import Keys, required_ids, user_ids
from jmemlayer.trainers.data.numbers import read_numbers, refuse_grouped_ids
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.errors import BadCellsError, InputError, located


class IdSpace:
    """Refuses a set of IDs in which two might share a key."""

    def __init__(self, column: str, has_negative: bool = False, has_unsigned: bool = False) -> None:
        self.column, self.signs = column, (has_negative, has_unsigned)

    def read(self, records: Records) -> tuple[np.ndarray, np.ndarray]:
        """The keys and their spellings."""
        with located(records.file, self.column, records.first_row):
            refuse_grouped_ids(records[self.column], records.header.separator)
            parsed = self._parse(records[self.column])
        was_unsigned = self.signs[1]
        self.signs = self.signs[0] or parsed.has_negative, was_unsigned or parsed.has_unsigned
        if all(self.signs):
            numbers = read_numbers(records[self.column])
            newcomers = (parsed.keys < 0) & (numbers < 0 if was_unsigned else numbers > 0)
            cause = (
                "negative IDs and IDs of 2^63 or more may be the same 64 bits: write them all "
                "signed or all unsigned, in every file"
            )
            message = f"{records.file}: column {self.column!r}: {cause}"
            rows = np.flatnonzero(newcomers)
            raise BadCellsError(message, self.column, rows, f"is refused, since {cause}")
        return parsed.keys, self._spell(records, parsed)

    def _parse(self, column: pa.Array) -> Keys:
        return required_ids(column)

    def _spell(self, records: Records, parsed: Keys) -> np.ndarray:
        return np.zeros(len(records), "S1")  # A user's ID is never given back.


class VisitorIds(IdSpace):
    """The users of events, who may be logged out. They share their keys with the `listed` ones."""

    def __init__(self, listed: IdSpace) -> None:
        self.column, self._listed = listed.column, listed

    @property
    def signs(self) -> tuple[bool, bool]:
        return self._listed.signs

    @signs.setter
    def signs(self, signs: tuple[bool, bool]) -> None:
        self._listed.signs = signs

    def _parse(self, column: pa.Array) -> Keys:
        return user_ids(column)


class ItemIds(IdSpace):
    """Also keeps the IDs' text, so that items are recommended as they were written."""

    longest = 0  # In bytes, of the text that was kept.
    _warned = False

    def _spell(self, records: Records, parsed: Keys) -> np.ndarray:
        spellings = spellings_of(records[self.column], parsed)
        lost = spellings == UNSPELLED
        self.longest = int(np.strings.str_len(spellings[~lost]).max(initial=self.longest))
        if lost.any() and not self._warned:
            self._warned = True
            logging.getLogger("jmemlayer").warning(
                "%s: column %r: %s is longer than %d bytes, or has a NUL character. Items with such"
                " IDs are trained on and scored, but never recommended.",
                *(records.file, self.column),
                *(cells.shown(records[self.column][int(lost.argmax())].as_py()), MAX_ID_BYTES),
            )
        return spellings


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
