"""Parses a finite log, sorts it by time on disk, and reads any stretch of it back."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.config import Data
from jmemlayer.trainers.errors import InputError, located
from jmemlayer.trainers.reading.files import BATCH_ROWS, Batch, Source, connect, literal_path
from jmemlayer.trainers.reading.id_spaces import IdSpace
from jmemlayer.trainers.reading.times import TimeReader

_BLOCK_ROWS = 8192
_NUMBERS = ("time", "user", "item", "labels")


@dataclasses.dataclass(frozen=True)
class Events:
    """Parsed events. Features stay text, since their encoding is fitted to the whole log."""

    time: np.ndarray  # int64[n], microseconds since 1970 in UTC
    user: np.ndarray  # int64[n]
    item: np.ndarray  # int64[n]
    labels: np.ndarray  # bool[n, labels]
    features: dict[str, pa.Array]

    def __len__(self) -> int:
        return len(self.time)

    @classmethod
    def empty(cls, labels: int, features: Sequence[str]) -> "Events":
        keys, text = np.zeros(0, np.int64), pa.array([], pa.string())
        return cls(keys, keys, keys, np.zeros((0, labels), bool), dict.fromkeys(features, text))

    @classmethod
    def joined(cls, parts: Sequence["Events"]) -> "Events":
        numbers = (np.concatenate([getattr(part, name) for part in parts]) for name in _NUMBERS)
        text = {
            k: pa.concat_arrays([part.features[k] for part in parts]) for k in parts[0].features
        }
        return cls(**dict(zip(_NUMBERS, numbers, strict=True)), features=text)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The features are one Arrow record batch, as bytes."""
        text = pa.record_batch(self.features).serialize()
        numbers = {name: getattr(self, name) for name in _NUMBERS}
        return numbers | {"features": np.frombuffer(text, np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], features: Sequence[str]) -> "Events":
        schema = pa.schema([(name, pa.string()) for name in features])
        text = pa.ipc.read_record_batch(pa.py_buffer(arrays["features"]), schema)
        return cls(**{k: arrays[k] for k in _NUMBERS}, features={k: text[k] for k in features})

    def __getitem__(self, rows: slice) -> "Events":
        features = {name: column[rows] for name, column in self.features.items()}
        return Events(**{name: getattr(self, name)[rows] for name in _NUMBERS}, features=features)

    def take(self, rows: np.ndarray) -> "Events":
        features = {name: column.take(rows) for name, column in self.features.items()}
        return Events(
            self.time[rows], self.user[rows], self.item[rows], self.labels[rows], features
        )


@dataclasses.dataclass
class EventParser:
    """Checks and converts the batches of an event source."""

    data: Data
    feature_names: Sequence[str]
    users: IdSpace
    items: IdSpace
    _times: dict[Path, TimeReader] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*required_columns(self.data), *self.feature_names]))

    def parse(self, batch: Batch) -> Events:
        def read(name: str, reader: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
            with located(batch.file, name, batch.first_row):
                return reader(batch.columns[name])

        return Events(
            time=read(self.data.time, self._times.setdefault(batch.file, TimeReader()).read),
            user=self.users.read(batch),
            item=self.items.read(batch),
            labels=np.stack([read(label.column, label.read) for label in self.data.labels], axis=1),
            features={name: cells.as_text(batch.columns[name]) for name in self.feature_names},
        )


def required_columns(data: Data) -> list[str]:
    return [data.user, data.item, data.time, *(label.column for label in data.labels)]


class EventLog:
    """A log in time order, in files under `scratch`. Its memory does not follow its length.

    Events of equal time are ordered by their content, so the order of rows has no effect.
    """

    def __init__(
        self, source: Source, parser: EventParser, scratch: Path, on_rows: Callable[[int], None]
    ) -> None:
        self._scratch = scratch
        self._parsed = scratch / "events.parquet"
        # The user's names stay out of the files and the SQL.
        self._labels = [f"label{i}" for i in range(len(parser.data.labels))]
        self._features = {name: f"feature{i}" for i, name in enumerate(parser.feature_names)}
        self._write_parsed(source, parser, on_rows)
        self._starts = np.cumsum([0, *self._write_sorted(scratch / "events.arrow")])
        if not len(self):
            raise InputError(f"{source.path}: has a header and no rows")
        self._file = pa.OSFile(str(scratch / "events.arrow"))  # A memory map would fill memory.
        self._blocks = pa.ipc.open_file(self._file)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def close(self) -> None:
        self._file.close()

    def read(self, start: int, stop: int) -> Events:
        """The events at these positions, as far as the log goes."""
        stop = min(stop, len(self))
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        rows = pa.concat_batches([self._blocks.get_batch(i) for i in range(first, last + 1)])
        rows = rows.slice(start - self._starts[first], stop - start)
        return Events(
            time=rows["time"].to_numpy(),
            user=rows["user"].to_numpy(),
            item=rows["item"].to_numpy(),
            labels=np.stack([cells.flags(rows[name]) for name in self._labels], axis=1),
            features={name: rows[stored] for name, stored in self._features.items()},
        )

    def digest(self) -> str:
        """Of the events in their order, whatever files they came from."""
        digest = xxhash.xxh3_64()
        for start in range(0, len(self), BATCH_ROWS):
            events = self.read(start, start + BATCH_ROWS)
            for name in _NUMBERS:
                digest.update(getattr(events, name).tobytes())
            for column in events.features.values():
                text = column.fill_null("")
                digest.update(pc.binary_length(text).to_numpy().tobytes())
                whole = pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), "")
                digest.update(whole[0].as_buffer())
        return digest.hexdigest()

    def sample(self, feature: str, stride: int) -> pa.Array:
        """Every `stride`-th cell of a feature's column."""
        picked = []
        for index, start in enumerate(self._starts[:-1]):
            column = self._blocks.get_batch(index)[self._features[feature]]
            picked.append(column.take(np.arange(-start % stride, len(column), stride)))
        return pa.concat_arrays(picked)

    def distinct_users(self) -> Iterator[np.ndarray]:
        return (keys.to_numpy() for keys in self._distinct("user"))

    def distinct_items(self) -> Iterator[np.ndarray]:
        return (keys.to_numpy() for keys in self._distinct("item"))

    def distinct_cells(self, feature: str) -> Iterator[pa.Array]:
        return self._distinct(self._features[feature])

    def _distinct(self, stored: str) -> Iterator[pa.Array]:
        return (rows[0] for rows in self._query(f'SELECT DISTINCT "{stored}" FROM log', BATCH_ROWS))

    def _query(self, sql: str, rows: int) -> Iterator[pa.RecordBatch]:
        with connect(spill=self._scratch / "spill") as database:
            log = "WITH log AS (FROM read_parquet(?, hive_partitioning = false))"
            try:
                result = database.sql(f"{log} {sql}", params=[literal_path(self._parsed)])
                yield from result.to_arrow_reader(rows)
            except duckdb.IOException as error:  # Such as a full disk.
                raise OSError(str(error)) from None

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        return pa.schema(
            [(name, pa.int64()) for name in ("time", "user", "item")]
            + [(name, pa.bool_()) for name in self._labels]
            + [(name, pa.string()) for name in self._features.values()]
        )

    def _write_parsed(
        self, source: Source, parser: EventParser, on_rows: Callable[[int], None]
    ) -> None:
        schema = self._schema.append(pa.field("tie", pa.uint64()))
        with pq.ParquetWriter(self._parsed, schema, use_dictionary=False) as writer:
            for batch in source.batches(parser.columns):
                events = parser.parse(batch)
                columns = [events.time, events.user, events.item, *events.labels.T]
                columns += [*events.features.values(), _scramble(events)]
                writer.write_batch(pa.record_batch(columns, schema=schema))
                on_rows(len(events))

    def _write_sorted(self, path: Path) -> list[int]:
        names = [f'"{name}"' for name in self._schema.names]
        order = ", ".join([names[0], "tie", *names[1:]])
        sizes = []
        with pa.ipc.new_file(str(path), self._schema) as writer:
            query = f"SELECT {', '.join(names)} FROM log ORDER BY {order}"
            for block in self._query(query, _BLOCK_ROWS):
                writer.write_batch(block.cast(self._schema))
                sizes.append(len(block))
        return sizes


def _scramble(events: Events) -> np.ndarray:
    """Shuffles a tie, which may be a whole day, where sorting would group it by user or label."""
    mixed = np.zeros(len(events), np.uint64)
    for keys in (events.time, events.user, events.item):
        mixed = (mixed ^ keys.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return mixed * np.uint64(0xBF58476D1CE4E5B9)
