"""A catalogue that grows, and whose rows change, as item records arrive."""

from collections.abc import Sequence

import numpy as np

from jmemlayer.serving.encoding.features import Feature
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.errors import located
from jmemlayer.trainers.reading.catalogue import Catalogue, Lifetimes
from jmemlayer.trainers.reading.files import Batch
from jmemlayer.trainers.reading.id_spaces import IdSpace


def parse_items(
    batch: Batch, ids: IdSpace, features: Sequence[Feature], times: Lifetimes
) -> Arrays:
    """What `LiveCatalogue.update` takes: arrays with a row for each record."""
    rows = dict(zip(("arrival", "retirement"), times.read(batch), strict=True))
    for index, feature in enumerate(features):
        with located(batch.file, feature.name):
            rows[f"ids{index}"], rows[f"weights{index}"] = feature.tokenize(
                batch.columns[feature.name]
            )
    return rows | {"keys": ids.read(batch)}


class LiveCatalogue(Catalogue):
    """Rows are in order of first arrival. An update costs what it brings, not what is held."""

    def __init__(self, features: Sequence[Feature], served: Sequence[str]) -> None:
        super().__init__(features=tuple(features), served=tuple(served))
        self._rows: dict[int, int] = {}
        # Each array has spare rows, so that its last is all unknown.
        self._arrays = {name: np.zeros(1, np.int64) for name in ("keys", "arrival", "retirement")}
        for index, feature in enumerate(features):
            self._arrays[f"ids{index}"], self._arrays[f"weights{index}"] = feature.unknown(1)
        self._expose()

    def __len__(self) -> int:
        return len(self._rows)

    def turn_size(self, batch_size: int) -> int:
        return batch_size

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        return np.array([self._rows.get(key, -1) for key in keys.tolist()], np.int64)

    def update(self, records: Arrays) -> np.ndarray:
        """Returns the rows that are new or changed. An ID's last record wins."""
        if not records:
            return np.zeros(0, np.int64)
        known = len(self)
        keys = records["keys"].tolist()
        last = {self._rows.setdefault(key, len(self._rows)): i for i, key in enumerate(keys)}
        rows, picked = (np.fromiter(x, np.int64, len(last)) for x in (last, last.values()))
        changed = rows >= known
        for name, array in self._arrays.items():
            if len(array) <= len(self):
                spare = np.zeros((2 * len(self) - len(array), *array.shape[1:]), array.dtype)
                self._arrays[name] = array = np.concatenate([array, spare])
            values = records[name][picked]
            changed |= (array[rows] != values).any(axis=tuple(range(1, array.ndim)))
            array[rows] = values
        self._expose()
        return rows[changed]

    def records(self) -> Arrays:
        """An update that rebuilds it."""
        return {name: array[: len(self)] for name, array in self._arrays.items()}

    def _expose(self) -> None:
        arrays = self._arrays
        self.keys = arrays["keys"]
        self.arrival, self.retirement = (arrays[k][: len(self)] for k in ("arrival", "retirement"))
        self.tokens = {
            feature.name: (arrays[f"ids{index}"], arrays[f"weights{index}"])
            for index, feature in enumerate(self.features)
        }
