"""Keeps a log's events on disk in order of time, and reads any stretch of them back."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jmemlayer.serving.encoding import cells, spelling
from jmemlayer.trainers.data.batching import BATCH_ROWS, ahead, gathered
from jmemlayer.trainers.data.block_file import BlockFile
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.data.ordering import Orderer, sort_on_disk

_KEYS = ("time", "user", "item")
_EVENTS_PER_STRAY = 100
_DAY = 86_400 * 10**6
_DISTINCT_ROWS = 2**20  # At least this many cells are gathered before repeats are dropped.
_DISTINCT_BYTES = _SAMPLE_BYTES = 2**26
_SPAN_ROWS = 2**17  # Converted at once, so that a value that repeats is worked on once.
_LEAST = 4000  # Cells in a sample, however wide.


class EventLog:
    """A log in order of time, in a scratch file. It takes the same memory however long it is.

    Args:
        parts: The events, in any order.
        labels: How many each event has.
        features: Their names. A feature keeps its Arrow type, or is text if the parts differ.
        scratch: An existing folder.
    """

    def __init__(
        self, parts: Iterable[Events], labels: int, features: Sequence[str], scratch: Path
    ) -> None:
        # Columns are numbered, so that a user's column name never reaches SQL.
        self._labels = [f"label{i}" for i in range(labels)]
        self._features = {name: f"feature{i}" for i, name in enumerate(features)}
        self._types: dict[str, pa.DataType] = {}  # Of the features in the first part.
        self._mixed: set[str] = set()
        self._converters: dict[str, Callable[[pa.Array], pa.Array]] = {}
        self._span: tuple[int, dict[str, pa.Array]] = -1, {}  # The last that was converted.
        orderer, batches = Orderer(), gathered(ahead(map(self._as_batch, parts)))
        self._file = BlockFile(scratch / "events.arrow", orderer.order(batches))
        if not orderer.succeeded:
            unsorted = self._file
            try:
                rows = sort_on_disk(unsorted.stream(), unsorted.row_bytes, scratch / "spill")
                self._file = BlockFile(scratch / "sorted.arrow", ahead(rows))
            finally:
                unsorted.close()
        self._length = len(self._file)
        # Fitting the schema leaves a core idle, so the digest is computed meanwhile.
        self._hasher = ThreadPoolExecutor(1, "jmemlayer-digest")
        self._digest = self._hasher.submit(self._hash)

    def __len__(self) -> int:
        return self._length

    def close(self) -> None:
        self._hasher.shutdown()
        self._file.close()

    def first(self, count: int) -> Self:
        """Returns a view of the first `count` events, which shares this log's file."""
        view = copy.copy(self)
        view._length = count
        return view

    def time_at(self, position: int) -> int:
        return int(self._times(position, position + 1)[0])

    @functools.cached_property
    def horizon(self) -> int:
        """The time of the last event, apart from strays such as one dated 2099.

        Strays are among the last hundredth of the events, and follow a gap that is longer than
        both a tenth of the log's span and a hundred of its mean gaps.
        """
        most = min(max(len(self) // _EVENTS_PER_STRAY, 1), BATCH_ROWS)
        times = self._times(max(len(self) - most - 1, 0), len(self))
        # The span leaves out as many at its start, where an event may be dated 1970.
        span = max(int(times[0]) - self.time_at(min(most, len(self) - 1)), 0)
        longest = span * max(0.1, _EVENTS_PER_STRAY / len(self)) or _DAY
        gaps = np.flatnonzero(np.diff(times.astype(np.float64)) > longest)
        return int(times[gaps[0] if len(gaps) else -1])

    def convert(self, feature: str, converter: Callable[[pa.Array], pa.Array]) -> None:
        """From now on, `read` puts the cells of `feature` through `converter`."""
        self._converters[feature] = converter
        self._span = -1, {}

    def read(self, start: int, stop: int) -> Events:
        """Returns the events at these positions, as far as the log goes."""
        start, stop = max(start, 0), min(stop, len(self))
        if start >= stop:
            return Events.empty(len(self._labels), list(self._features))
        rows = self._file.read(start, stop)
        features = {name: self._cells(rows, name) for name in self._features}
        features |= self._converted(start, stop)
        time, user, item = (rows[name].to_numpy() for name in _KEYS)
        spellings = spelling.from_arrow(rows["spelling"])
        return Events(time, user, item, spellings, self._labels_of(rows), features)

    def digest(self) -> str:
        """Returns a hash of all the log's events in order, whatever files they came from."""
        return self._digest.result()

    def sample(self, feature: str, stride: int) -> pa.Array:
        """Returns every `stride`-th cell of a feature's column; or fewer, if they are wide."""
        if len(self):
            stride = max(stride, len(self) // max(_SAMPLE_BYTES // self._file.row_bytes, _LEAST))
        picked, start = [], 0
        for part in self._column(feature, 0, len(self)):
            picked.append(part.take(np.arange(-start % stride, len(part), stride)))
            start += len(part)
        return pa.concat_arrays(picked) if picked else pa.array([], pa.string())

    def distinct_users(self) -> Iterator[np.ndarray]:
        return self._distinct_keys("user")

    def distinct_items(self) -> Iterator[np.ndarray]:
        return self._distinct_keys("item")

    def distinct_cells(self, feature: str) -> Iterator[pa.Array]:
        """Yields a feature's cells in parts. Repeats are mostly left out."""
        parts = self._column(feature, 0, len(self))
        if feature in self._types and self._types[feature].num_fields:
            return parts
        return _distinct(parts, _DISTINCT_BYTES)

    def _hash(self) -> str:
        digest = xxhash.xxh3_64()
        for start in range(0, len(self), BATCH_ROWS):
            stop = min(start + BATCH_ROWS, len(self))
            rows = self._file.read(start, stop, [*_KEYS, *self._labels])
            for numbers in (*(rows[name].to_numpy() for name in _KEYS), self._labels_of(rows)):
                digest.update(numbers.data)
            for name in self._features:
                parts = [_lengths_and_bytes(part) for part in self._column(name, start, stop)]
                for content in itertools.chain(*zip(*parts, strict=True)):
                    digest.update(content)
        return digest.hexdigest()

    def _converted(self, start: int, stop: int) -> dict[str, pa.Array]:
        def convert(start: int, stop: int) -> dict[str, pa.Array]:
            return {
                name: converter(pa.concat_arrays(list(self._column(name, start, stop))))
                for name, converter in self._converters.items()
            }

        first, (known, span) = start - start % _SPAN_ROWS, self._span
        if stop > first + _SPAN_ROWS:
            return convert(start, stop)
        if known != first:
            _, span = self._span = first, convert(first, min(first + _SPAN_ROWS, len(self._file)))
        return {name: column[start - first : stop - first] for name, column in span.items()}

    def _distinct_keys(self, name: str) -> Iterator[np.ndarray]:
        # They fit in memory, since the tables have a row for each.
        parts = (rows[0] for rows in self._file.blocks(0, len(self), [name]))
        return (keys.to_numpy() for keys in _distinct(parts, np.inf))

    def _times(self, start: int, stop: int) -> np.ndarray:
        return self._file.read(start, stop, ["time"])[0].to_numpy()

    def _labels_of(self, rows: pa.RecordBatch) -> np.ndarray:
        return np.stack([rows[name].to_numpy(zero_copy_only=False) for name in self._labels], 1)

    def _column(self, feature: str, start: int, stop: int) -> Iterator[pa.Array]:
        stored = self._features[feature]
        blocks = self._file.blocks(start, stop, [stored, f"{stored}_text"])
        return (self._cells(rows, feature) for rows in blocks)

    def _cells(self, rows: pa.RecordBatch, feature: str) -> pa.Array:
        stored = self._features[feature]
        if feature in self._mixed:
            return pc.coalesce(rows[f"{stored}_text"], cells.as_text(rows[stored]))
        return rows[stored]

    def _as_batch(self, events: Events) -> pa.RecordBatch:
        columns = {name: getattr(events, name) for name in _KEYS}
        columns |= dict(zip(self._labels, events.labels.T, strict=True))
        for name, stored in self._features.items():
            column = events.features[name]
            kind = self._types.setdefault(name, column.type)
            if kind == pa.string():
                columns[stored] = column if column.type == kind else cells.as_text(column)
            elif column.type == kind:  # The second column is for the parts of any other type.
                columns |= {stored: column, f"{stored}_text": pa.nulls(len(events), pa.string())}
            else:
                self._mixed.add(name)
                columns[stored] = pa.nulls(len(events), kind)
                columns[f"{stored}_text"] = cells.as_text(column)
        # Integer IDs have no spelling, and Arrow is slow to find that out from NumPy.
        is_spelled = events.spellings.view(np.uint8).any()
        spelled = pa.array(events.spellings) if is_spelled else pa.repeat(b"", len(events))
        return pa.record_batch(columns | {"spelling": spelled})


def _lengths_and_bytes(column: pa.Array) -> tuple[bytes, bytes]:
    if column.type.num_fields:  # A vector is not worth spelling out.
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        members = column.flatten().to_numpy(zero_copy_only=False)
        return lengths.tobytes(), members.tobytes()
    text = (column if column.type == pa.string() else cells.as_text(column)).fill_null("")
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), "")
    return pc.binary_length(text).to_numpy().tobytes(), whole[0].as_buffer()


def _distinct(parts: Iterable[pa.Array], most_bytes: float) -> Iterator[pa.Array]:
    """Starts afresh whenever the values that it has met take more than `most_bytes`."""
    group: list[pa.Array] = []
    rows = size = known = 0
    for part in parts:
        group.append(part)
        rows, size = rows + len(part), size + part.nbytes
        if rows >= max(_DISTINCT_ROWS, 3 * known) or size > 2 * most_bytes:
            group = [pa.chunked_array(group).unique()]
            if group[0].nbytes > most_bytes:
                yield group.pop()
            known, size = (len(group[0]), group[0].nbytes) if group else (0, 0)
            rows = known
    if group:
        yield pa.chunked_array(group).unique()
