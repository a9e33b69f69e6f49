"""Sorts events by time on disk, and reads any stretch of them back."""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from jmemlayer.serving.encoding import cells, spelling
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.files import BATCH_ROWS, connect, literal_path

_BLOCK_ROWS = 8192
_EVENTS_PER_STRAY = 100
_DAY = 86_400 * 10**6


class EventLog:
    """A log in time order, in files under `scratch`. Its memory does not follow its length.

    Events of equal time are ordered by their content, so the order of rows has no effect.
    """

    def __init__(
        self, parts: Iterable[Events], labels: int, features: Sequence[str], scratch: Path
    ) -> None:
        self._scratch = scratch
        self._parsed = scratch / "events.parquet"
        # The user's names stay out of the files and the SQL.
        self._labels = [f"label{i}" for i in range(labels)]
        self._features = {name: f"feature{i}" for i, name in enumerate(features)}
        self._condition = "true"
        self._write_parsed(parts)
        self._starts = np.cumsum([0, *self._write_sorted(scratch / "events.arrow")])
        self._length = int(self._starts[-1])
        self._file = pa.OSFile(str(scratch / "events.arrow"))  # A memory map would fill memory.
        self._blocks = pa.ipc.open_file(self._file)

    def __len__(self) -> int:
        return self._length

    def first(self, count: int) -> Self:
        """A view of the first `count` events, which shares this log's files."""
        view, last = copy.copy(self), self.read(count - 1, count)
        view._length, view._condition = count, "false"
        if count:
            view._condition = f"(time, tie) <= ({last.time[0]}, {_scramble(last)[0]}::UBIGINT)"
        return view

    def time_at(self, position: int) -> int:
        return int(self.read(position, position + 1).time[0])

    @functools.cached_property
    def horizon(self) -> int:
        """The time of the last event, apart from strays such as one dated 2099.

        Strays are among the last hundredth of the events, and follow a gap that is longer than
        both a tenth of the log's span and a hundred of its mean gaps.
        """
        most = min(max(len(self) // _EVENTS_PER_STRAY, 1), BATCH_ROWS)
        times = self.read(len(self) - most - 1, len(self)).time
        # The span leaves out as many at its start, where an event may be dated 1970.
        span = max(int(times[0]) - self.time_at(min(most, len(self) - 1)), 0)
        longest = span * max(0.1, _EVENTS_PER_STRAY / len(self)) or _DAY
        gaps = np.flatnonzero(np.diff(times.astype(np.float64)) > longest)
        return int(times[gaps[0] if len(gaps) else -1])

    def close(self) -> None:
        self._file.close()

    def read(self, start: int, stop: int) -> Events:
        """The events at these positions, as far as the log goes."""
        start, stop = max(start, 0), min(stop, len(self))
        if start >= stop:
            return Events.empty(len(self._labels), list(self._features))
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        rows = pa.concat_batches([self._blocks.get_batch(i) for i in range(first, last + 1)])
        rows = rows.slice(start - self._starts[first], stop - start)
        return Events(
            time=rows["time"].to_numpy(),
            user=rows["user"].to_numpy(),
            item=rows["item"].to_numpy(),
            spellings=spelling.from_arrow(rows["spelling"]),
            labels=np.stack([cells.flags(rows[name]) for name in self._labels], axis=1),
            features={name: rows[stored] for name, stored in self._features.items()},
        )

    def digest(self) -> str:
        """Of the events in their order, whatever files they came from."""
        digest = xxhash.xxh3_64()
        for start in range(0, len(self), BATCH_ROWS):
            events = self.read(start, start + BATCH_ROWS)
            for numbers in (events.time, events.user, events.item, events.labels):
                digest.update(numbers.tobytes())
            for column in events.features.values():
                text = column.fill_null("")
                digest.update(pc.binary_length(text).to_numpy().tobytes())
                whole = pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), "")
                digest.update(whole[0].as_buffer())
        return digest.hexdigest()

    def sample(self, feature: str, stride: int) -> pa.Array:
        """Every `stride`-th cell of a feature's column."""
        picked = [pa.array([], pa.string())]
        for index, start in enumerate(self._starts[self._starts < len(self)]):
            column = self._blocks.get_batch(index)[self._features[feature]][: len(self) - start]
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
            log = f"FROM read_parquet(?, hive_partitioning = false) WHERE {self._condition}"
            try:
                result = database.sql(
                    f"WITH log AS ({log}) {sql}", params=[literal_path(self._parsed)]
                )
                yield from result.to_arrow_reader(rows)
            except duckdb.IOException as error:  # Such as a full disk.
                raise OSError(str(error)) from None

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        return pa.schema(
            [(name, pa.int64()) for name in ("time", "user", "item")]
            + [(name, pa.bool_()) for name in self._labels]
            + [(name, pa.string()) for name in self._features.values()]
            + [("spelling", pa.binary())]
        )

    def _write_parsed(self, parts: Iterable[Events]) -> None:
        schema = self._schema.append(pa.field("tie", pa.uint64()))
        with pq.ParquetWriter(self._parsed, schema, use_dictionary=False) as writer:
            for events in parts:
                columns = [events.time, events.user, events.item, *events.labels.T]
                columns += [*events.features.values(), events.spellings, _scramble(events)]
                writer.write_batch(pa.record_batch(columns, schema=schema))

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
