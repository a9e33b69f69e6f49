"""Holds the encoded features of a catalogue's records in memory, in numbered slots."""

from collections.abc import Sequence

import numpy as np

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature
from jmemlayer.serving.encoding.ragged import Ragged, spans
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.numbers import as_requested


def encode_column(feature: Feature, number: int, values: cells.Values) -> Arrays:
    """A file's cells as a store takes them, named for the feature's `number` in the catalogue."""
    values = as_requested(feature, values)
    arrays = feature.members(values)._asdict() if feature.is_list else feature.arrays(values)
    return {f"{name}{number}": array for name, array in arrays.items()}


def grown(array: np.ndarray, size: int) -> np.ndarray:
    """`array`, or a longer copy, with room for `size` rows and then a row of zeros: row -1."""
    if len(array) > size:
        return array
    larger = np.zeros((max(size + 1, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


class FixedStore:
    """A feature whose cells all take the same room, such as a category or a vector."""

    def __init__(self, feature: Feature, number: int, room: int) -> None:
        self._number, self._arrays = number, feature.unknown(room + 1)

    def reserve(self, size: int) -> None:
        self._arrays = {name: grown(array, size) for name, array in self._arrays.items()}

    def write(self, slots: np.ndarray, records: Arrays, picked: np.ndarray) -> np.ndarray:
        """Puts the `picked` rows of `records` in distinct `slots`. Returns which have changed."""
        changed = np.zeros(len(slots), bool)
        for name, array in self._arrays.items():
            if (given := records.get(f"{name}{self._number}")) is not None:
                changed |= (array[slots] != (values := given[picked])).any(axis=1)
                array[slots] = values
        return changed

    def records(self, slots: np.ndarray | slice) -> Arrays:
        return {f"{name}{self._number}": array[slots] for name, array in self._arrays.items()}

    def read(self, slots: np.ndarray, width: int) -> Arrays:
        """As `Feature.arrays` gives them."""
        return {name: array.take(slots, axis=0) for name, array in self._arrays.items()}

    def tokens(self, slots: np.ndarray) -> np.ndarray:
        return self._arrays["ids"][slots][self._arrays["weights"][slots] > 0]


class ListStore:
    """A list or a text, with the methods of `FixedStore`. It is padded only when it is read."""

    def __init__(self, feature: Feature, number: int, room: int) -> None:
        self._number = number
        self._starts, self._counts = np.zeros((2, room + 1), np.int64)
        self._tokens, self._used = np.zeros(1, np.int64), 0

    def reserve(self, size: int) -> None:
        self._starts, self._counts = grown(self._starts, size), grown(self._counts, size)

    def write(self, slots: np.ndarray, records: Arrays, picked: np.ndarray) -> np.ndarray:
        if (given := self._lists_of(records)) is None:
            return np.zeros(len(slots), bool)
        new = given.take(picked)
        changed = new.counts != self._counts[slots]
        alike = np.flatnonzero(~changed)
        differing = new.take(alike).tokens != self.tokens(slots[alike])
        changed[np.repeat(alike, new.counts[alike])[differing]] = True

        self._counts[slots] = 0
        if self._used + len(new.tokens) >= len(self._tokens):
            self._repack(len(new.tokens))
        self._tokens[self._used : self._used + len(new.tokens)] = new.tokens
        self._starts[slots], self._counts[slots] = self._used + new.starts, new.counts
        self._used += len(new.tokens)
        return changed

    def records(self, slots: np.ndarray | slice) -> Arrays:
        lists = Ragged.gather(self._tokens, self._starts[slots], self._counts[slots])
        return {f"{name}{self._number}": array for name, array in lists._asdict().items()}

    def read(self, slots: np.ndarray, width: int) -> Arrays:
        counts = np.minimum(self._counts[slots], width)
        ids, weights = Ragged.gather(self._tokens, self._starts[slots], counts).padded(width)
        return {"ids": ids, "weights": weights}

    def tokens(self, slots: np.ndarray) -> np.ndarray:
        return self._tokens[spans(self._starts[slots], self._counts[slots])]

    def _lists_of(self, records: Arrays) -> Ragged | None:
        number = self._number
        if f"ids{number}" in records:  # Checkpoints hold padded lists before version 4.
            return Ragged.from_padded(records[f"ids{number}"], records[f"weights{number}"])
        if f"tokens{number}" in records:
            return Ragged(records[f"tokens{number}"], records[f"counts{number}"])
        return None

    def _repack(self, more: int) -> None:
        """Makes room for `more` tokens, and drops those of the lists that were replaced."""
        kept = Ragged.gather(self._tokens, self._starts, self._counts)
        self._starts, self._used = kept.starts, len(kept.tokens)
        self._tokens = np.zeros(2 * (self._used + more) + len(self._counts), np.int64)
        self._tokens[: self._used] = kept.tokens


class FeatureStores:
    """A store for each feature. Slot -1 holds a record whose features are all unknown."""

    def __init__(self, features: Sequence[Feature], room: int = 0) -> None:
        self._size = room
        self._stores = [self._empty(feature, number) for number, feature in enumerate(features)]

    def __getitem__(self, number: int) -> FixedStore | ListStore:
        return self._stores[number]

    def clear(self, number: int, feature: Feature) -> None:
        """Makes one feature unknown in every slot, and gives it another definition."""
        self._stores[number] = self._empty(feature, number)

    def reserve(self, size: int) -> None:
        """Makes the slots below `size` usable."""
        self._size = max(self._size, size)
        for store in self._stores:
            store.reserve(size)

    def write(self, slots: np.ndarray, records: Arrays, picked: np.ndarray) -> np.ndarray:
        """Puts the `picked` rows of `records` in distinct `slots`. Returns which have changed."""
        changed = np.zeros(len(slots), bool)
        for store in self._stores if len(slots) else ():
            changed |= store.write(slots, records, picked)
        return changed

    def records(self, slots: np.ndarray | slice) -> dict[str, np.ndarray]:
        """What `write` would take to fill other slots with these."""
        return {k: array for store in self._stores for k, array in store.records(slots).items()}

    def _empty(self, feature: Feature, number: int) -> FixedStore | ListStore:
        return (ListStore if feature.is_list else FixedStore)(feature, number, self._size)
