"""The items or the users of a run: their features as tokens, and when each of them exists."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

import jmemlayer as jml
from jmemlayer.serving.encoding import cells, spelling
from jmemlayer.serving.encoding.features import Feature, Tokens
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.id_spaces import IdSpace
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.data.times import ALWAYS, NEVER, TimeColumn
from jmemlayer.trainers.errors import located

_LIFETIME = ("keys", "arrival", "retirement")
_MIN_RECENT_KEYS = 4096


class CatalogueParser:
    """Checks the records of a catalogue, and converts them to what `Catalogue.update` takes."""

    def __init__(
        self, ids: IdSpace, arrival: str | None = None, retirement: str | None = None
    ) -> None:
        self.ids = ids
        self.times = TimeColumn(arrival, ALWAYS), TimeColumn(retirement, NEVER)

    @property
    def columns(self) -> list[str]:
        """Those that are not features."""
        return [self.ids.column, *(time.name for time in self.times if time.name)]

    def parse(self, records: Records, features: Sequence[Feature] = ()) -> Arrays:
        arrival, retirement = (time.read(records) for time in self.times)
        rows = {"arrival": arrival, "retirement": retirement}
        for index, feature in enumerate(features):
            with located(records.file, feature.name, records.first_row):
                tokens = feature.tokenize(cells.as_text(records[feature.name]))
            rows[f"ids{index}"], rows[f"weights{index}"] = tokens
        keys, spellings = self.ids.read(records)
        return rows | {"keys": keys, "spellings": spellings}


class Catalogue:
    """Rows that are held in memory, in the order in which their IDs first came.

    An update costs what it brings, and not what is held. Row -1 stands for an ID that is not
    listed, whose features are all unknown. Times are in microseconds since 1970.
    """

    def __init__(
        self, features: Sequence[Feature] = (), records: Arrays | None = None, room: int = 0
    ) -> None:
        """`room` is the number of rows to allocate at once. It grows past that if it must."""
        self.features = tuple(features)
        self._length = 0
        # Each array ends in at least one spare row of zeros, which is row -1.
        self._arrays = {name: np.zeros(room + 1, np.int64) for name in _LIFETIME}
        for index, feature in enumerate(features):
            self._arrays[f"ids{index}"], self._arrays[f"weights{index}"] = feature.unknown(room + 1)
        self._arrays["spellings"] = np.zeros(room + 1, "S1")
        # Sorted keys over their rows. New ones gather in the second until merging is worth it.
        self._indexes = [np.zeros((2, 0), np.int64)] * 2
        if records and "arrival" in records and "spellings" not in records:
            records = {**records, "spellings": _recovered_spellings(records["keys"])}
        self.update(records or {})

    def __len__(self) -> int:
        return self._length

    @property
    def keys(self) -> np.ndarray:
        return self._arrays["keys"][: len(self)]

    @property
    def arrival(self) -> np.ndarray:
        return self._arrays["arrival"][: len(self)]

    @property
    def retirement(self) -> np.ndarray:
        return self._arrays["retirement"][: len(self)]

    @property
    def spellings(self) -> np.ndarray:
        return self._arrays["spellings"][: len(self)]

    def has_retired(self, rows: np.ndarray, now: int) -> np.ndarray:
        return (rows >= 0) & (self._arrays["retirement"][rows] <= now)

    def update(self, records: Arrays) -> np.ndarray:
        """Takes parsed records, and returns the rows that are new or changed. The last one wins."""
        if not records:
            return np.zeros(0, np.int64)
        keys, firsts = np.unique(records["keys"], return_index=True)
        order = np.argsort(firsts)
        keys, picked = keys[order], last_of_each(records["keys"])[order]
        rows = self.rows_of(keys)
        changed = rows < 0
        rows[changed] = len(self) + np.arange(changed.sum())
        self._length += int(changed.sum())
        self._add_to_index(np.stack([keys[changed], rows[changed]]))
        for name, array in self._arrays.items():
            if len(array) <= len(self):
                size = max(len(self) + 1, len(array) * 3 // 2)
                grown = np.zeros((size, *array.shape[1:]), array.dtype)
                grown[: len(array)] = array
                self._arrays[name] = array = grown
            if name not in records:
                continue
            values = records[name][picked]
            if name == "spellings" and values.itemsize > array.itemsize:
                self._arrays[name] = array = array.astype(values.dtype)
            changed |= (array[rows] != values).any(axis=tuple(range(1, array.ndim)))
            array[rows] = values
        return rows[changed]

    def redefine(self, feature: Feature, values: Mapping[int, str]) -> None:
        """Gives a feature another kind. `values` has its text, by key, wherever it is known."""
        index = [each.name for each in self.features].index(feature.name)
        self.features = (*self.features[:index], feature, *self.features[index + 1 :])
        ids, weights = feature.unknown(len(self._arrays["keys"]))
        rows = self.rows_of(np.fromiter(values, np.int64, len(values)))
        ids[rows], weights[rows] = feature.tokenize(list(values.values()))
        self._arrays[f"ids{index}"], self._arrays[f"weights{index}"] = ids, weights

    def records(self) -> Arrays:
        """An update that rebuilds it."""
        return {name: array[: len(self)] for name, array in self._arrays.items()}

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1."""
        rows, order = np.full(len(keys), -1), np.argsort(keys)  # In order, searches hit the cache.
        for known, known_rows in (index for index in self._indexes if index.size):
            places = np.minimum(np.searchsorted(known, keys[order]), len(known) - 1)
            rows[order] = np.where(known[places] == keys[order], known_rows[places], rows[order])
        return rows

    def keys_at(self, rows: np.ndarray) -> np.ndarray:
        return self._arrays["keys"][rows]

    def tokens(self, feature: Feature, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A feature's token IDs and weights."""
        index = [each.name for each in self.features].index(feature.name)
        ids, weights = self._arrays[f"ids{index}"], self._arrays[f"weights{index}"]
        return ids.take(rows, axis=0), weights.take(rows, axis=0)

    def tower_tokens(self, keys: np.ndarray, rows: np.ndarray) -> Tokens:
        """All features side by side. Where there are none, a tower has the ID to go on."""
        if not self.features:
            return {"ids": jml.int64(keys[..., None]), "weights": np.ones((*keys.shape, 1), "f4")}
        ids, weights = zip(*(self.tokens(feature, rows) for feature in self.features), strict=True)
        return {"ids": jml.int64(np.concatenate(ids, -1)), "weights": np.concatenate(weights, -1)}

    def describe(self) -> str:
        """A digest of the content, which an unfinished run stores to recognise it."""
        digest = xxhash.xxh3_64(repr(self.features).encode())
        for name, array in self._arrays.items():
            if name != "spellings":  # They follow from the keys.
                digest.update(array[: len(self) + (name not in _LIFETIME)].tobytes())
        return f"{len(self):,} rows, digest {digest.hexdigest()}"

    def _add_to_index(self, new: np.ndarray) -> None:
        main, recent = self._indexes
        recent = _merged(recent, new[:, np.argsort(new[0])])
        if recent.shape[1] > max(_MIN_RECENT_KEYS, main.shape[1] // 64):
            main, recent = _merged(main, recent), recent[:, :0].copy()
        self._indexes = [main, recent]


def last_of_each(keys: np.ndarray) -> np.ndarray:
    """The position of each distinct key's last occurrence, in order of key."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]


def joined(parts: Sequence[Arrays]) -> Arrays:
    """Parsed records, one part after another."""
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts or [{}])[0]}


def _recovered_spellings(keys: np.ndarray) -> np.ndarray:
    """A followed run's checkpoint has none before version 3."""
    spellings = spelling.recovered(keys)
    if lost := int((spellings == spelling.UNSPELLED).sum()):
        logging.getLogger("jmemlayer").warning(
            "An earlier release saved this run without the text of %s item IDs. Each can be"
            " recommended once an event or a record of --items names it again.",
            f"{lost:,}",
        )
    return spellings


def _merged(index: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.insert(index, np.searchsorted(index[0], new[0]), new, axis=1)
