"""The records that later ones have replaced, from which an item's past features are read."""

from collections.abc import Sequence

import numpy as np

from jmemlayer.serving.encoding.features import Feature
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.feature_stores import FeatureStores


def in_order(rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Keys that sort by row and then by time, as NumPy's complex numbers do.

    They keep every microsecond until the year 2255.
    """
    return rows + 1j * times


class PastRecords:
    """All but the last record of each of a catalogue's rows, in order of row and then of time.

    Attributes:
        rows: Each record's row in the catalogue.
        times: When it came into force.
        slots: Where its features are in `stores`.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self.stores = FeatureStores(features)
        self.rows = self.times = self.slots = self._free = np.zeros(0, np.int64)
        self._keys = in_order(self.rows, self.times)

    def __len__(self) -> int:
        return len(self.rows)

    def add(
        self, rows: np.ndarray, times: np.ndarray, records: Arrays, picked: np.ndarray
    ) -> np.ndarray:
        """Takes the `picked` records, which are distinct and in order.

        One with the row and the time of a known record replaces it. Returns which of them differ
        from what was stored.
        """
        keys = in_order(rows, times)
        places = np.searchsorted(self._keys, keys)
        new = places == np.searchsorted(self._keys, keys, side="right")
        if count := int(new.sum()):
            size = len(self) + len(self._free)
            free = np.append(self._free, np.arange(size, len(self) + count))
            slots, self._free = free[:count], free[count:]
            self._keys = np.insert(self._keys, places[new], keys[new])
            self.rows = np.insert(self.rows, places[new], rows[new])
            self.times = np.insert(self.times, places[new], times[new])
            self.slots = np.insert(self.slots, places[new], slots)
            self.stores.reserve(len(self))
        slots = self.slots[np.searchsorted(self._keys, keys)]
        return self.stores.write(slots, records, picked) | new

    def find(self, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The place of each row's last record up to its time, or else of its first, or else -1."""
        first = np.searchsorted(self.rows, rows)
        known = np.searchsorted(self.rows, rows, side="right") > first
        latest = np.searchsorted(self._keys, in_order(rows, times), side="right") - 1
        return np.where(known, np.maximum(latest, first), -1)

    def forget(self, time: int) -> None:
        """Drops the records that another here had replaced by `time`, except each row's first."""
        is_middle = (self.rows[1:-1] == self.rows[:-2]) & (self.rows[1:-1] == self.rows[2:])
        dropped = 1 + np.flatnonzero(is_middle & (self.times[2:] <= time))
        self._free = np.append(self._free, self.slots[dropped])
        self._keys, self.rows, self.times, self.slots = (
            np.delete(array, dropped) for array in (self._keys, self.rows, self.times, self.slots)
        )
