"""Events, and how records become them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells, spelling
from jmemlayer.trainers.config import Data
from jmemlayer.trainers.data.id_spaces import IdSpace
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.data.times import TimeColumn
from jmemlayer.trainers.errors import located
from jmemlayer.trainers.labels import Label

_ARRAYS = ("time", "user", "item", "spellings", "labels")


@dataclasses.dataclass(frozen=True)
class Events:
    """Parsed events. A feature stays text, or lists of floats, until its encoding is fitted."""

    time: np.ndarray  # int64[n], microseconds since 1970 in UTC
    user: np.ndarray  # int64[n]
    item: np.ndarray  # int64[n]
    spellings: np.ndarray  # bytes[n], of the items' IDs
    labels: np.ndarray  # bool[n, labels]
    features: dict[str, pa.Array]

    def __len__(self) -> int:
        return len(self.time)

    @classmethod
    def empty(cls, labels: int, features: Sequence[str]) -> Events:
        keys, text = np.zeros(0, np.int64), pa.array([], pa.string())
        outcomes = np.zeros((0, labels), bool)
        return cls(keys, keys, keys, np.zeros(0, "S1"), outcomes, dict.fromkeys(features, text))

    @classmethod
    def joined(cls, parts: Sequence[Events]) -> Events:
        columns = (np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS)
        text = {k: joined_cells([part.features[k] for part in parts]) for k in parts[0].features}
        return cls(**dict(zip(_ARRAYS, columns, strict=True)), features=text)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The features are one Arrow record batch of text, as bytes."""
        features = {name: _as_string(column) for name, column in self.features.items()}
        text = pa.record_batch(features).serialize()
        columns = {name: getattr(self, name) for name in _ARRAYS}
        return columns | {"features": np.frombuffer(text, np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], features: Sequence[str]) -> Events:
        schema = pa.schema([(name, pa.string()) for name in features])
        text = pa.ipc.read_record_batch(pa.py_buffer(arrays["features"]), schema)
        if "spellings" not in arrays:  # Checkpoints lack them before version 3.
            arrays = {**arrays, "spellings": spelling.recovered(arrays["item"])}
        return cls(**{k: arrays[k] for k in _ARRAYS}, features={k: text[k] for k in features})

    def __getitem__(self, rows: slice | np.ndarray) -> Events:
        features = {
            name: column[rows] if isinstance(rows, slice) else column.take(rows)
            for name, column in self.features.items()
        }
        return Events(**{name: getattr(self, name)[rows] for name in _ARRAYS}, features=features)


class EventParser:
    """Checks and converts the records of events."""

    def __init__(self, data: Data, users: IdSpace, items: IdSpace) -> None:
        self._labels, self._users, self._items = data.labels, users, items
        self._time = TimeColumn(data.time)

    def parse(self, records: Records, features: Sequence[str]) -> Events:
        def read(label: Label) -> np.ndarray:
            with located(records.file, label.column, records.first_row):
                return label.read(records[label.column])

        time, (user, _) = self._time.read(records), self._users.read(records)
        labels = [read(label) for label in self._labels] or [np.ones(len(records), bool)]
        return Events(
            time,
            user,
            *self._items.read(records),
            labels=np.stack(labels, axis=1),
            features={name: _as_cells(records[name]) for name in features},
        )


def joined_cells(parts: Sequence[pa.Array]) -> pa.Array:
    """The parts of a column as one: lists of floats if that is what they all are, or else text."""
    parts = [_as_cells(part) for part in parts if len(part)] or [pa.array([], pa.string())]
    if len({part.type for part in parts}) > 1:
        parts = list(map(_as_string, parts))
    return pa.concat_arrays(parts)


def _as_cells(column: pa.Array) -> pa.Array:
    """Vectors are left as numbers, which would be slow to write as text and to read back."""
    if cells.is_float_list(column.type):
        # A float32 may not hold an ID exactly, so a float64 stays one.
        is_wide = pa.types.is_float64(column.type.value_type)
        return column.cast(pa.list_(pa.float64() if is_wide else pa.float32()))
    return cells.as_text(column)


def _as_string(column: pa.Array) -> pa.Array:
    return column if pa.types.is_string(column.type) else cells.as_text(column)
