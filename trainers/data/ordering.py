"""Puts events in order of time, a batch at a time.

Events of equal time are ordered by a hash of their content, so that the order of a file's rows has
no effect on the model. Sorting them by user or by label would make poor batches of a tie, which may
be a whole day. A batch has the columns `time`, `user` and `item` first, and then any others.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.trainers.data.batching import PIECE_ROWS, gathered
from jmemlayer.trainers.data.database import connect_with_spill

_SORT_BYTES = 2**29
_SORT_ROWS = 2**16  # DuckDB needs room for about this many rows, however wide they are.


class Orderer:
    """Sorts a stream that is nearly in order, as most logs are, by holding back its last rows."""

    succeeded = True  # Whether every row that it has given is in order.

    def order(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yields every row once. After a row that comes too late, it passes on the rest as is."""
        held, last = None, None
        for batch in batches:
            rows = batch if held is None else pa.concat_batches([held, batch])
            if self.succeeded:
                rows = _sorted(rows)
                self.succeeded = last is None or last <= _key(rows[:1])
            if given := len(rows) - len(batch) // 4 * self.succeeded:
                last = _key(rows[given - 1 : given])
                yield rows[:given]
            held = rows[given:]
        if held:
            yield held


def sort_on_disk(
    batches: pa.RecordBatchReader, row_bytes: int, spill: Path
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of any stream in order, in bounded memory.

    Args:
        batches: The stream.
        row_bytes: The mean size of a row.
        spill: A folder for DuckDB to create and fill.
    """
    schema = batches.schema
    tied = (batch.append_column("tie", pa.array(_ties(batch))) for batch in batches)
    rows = pa.RecordBatchReader.from_batches(schema.append(pa.field("tie", pa.uint64())), tied)
    try:
        with connect_with_spill(spill, max(_SORT_BYTES, _SORT_ROWS * row_bytes)) as database:
            ordered = database.from_arrow(rows).order("time, tie").select("* EXCLUDE tie")
            pieces = gathered(ordered.to_arrow_reader(PIECE_ROWS))
            # What remains is to order the repeats of one user and item at one time.
            yield from Orderer().order(piece.cast(schema) for piece in pieces)
    except duckdb.IOException as error:  # Such as a full disk.
        raise OSError(str(error)) from None


def _sorted(rows: pa.RecordBatch) -> pa.RecordBatch:
    time = rows["time"].to_numpy()
    if (time[1:] > time[:-1]).all():
        return rows
    order = np.argsort(time, kind="stable")  # Quick on runs that are in order.
    ranks = np.zeros(len(rows), np.uint64)
    np.cumsum(np.diff(time[order]) != 0, out=ranks[1:])
    # NumPy sorts plain integers fastest, so each has the time's rank, the tie's top and the row.
    ties, bits = _ties(rows), len(rows).bit_length()
    keys = ranks << (64 - bits) | ties[order] >> 2 * bits << bits | order.view(np.uint64)
    keys.sort()
    order, keys = (keys & (1 << bits) - 1).view(np.int64), keys >> bits
    if len(same := np.flatnonzero(keys[1:] == keys[:-1])):
        places = np.union1d(same, same + 1)
        alike = rows.take(order[places]).add_column(1, "tie", pa.array(ties[order[places]]))
        by = [(field.name, "ascending") for field in alike.schema if not field.type.num_fields]
        order[places] = order[places][pc.sort_indices(alike, by).to_numpy()]
    return rows.take(order)


def _key(row: pa.RecordBatch) -> tuple[int, int]:
    return row["time"][0].as_py(), int(_ties(row)[0])


def _ties(rows: pa.RecordBatch) -> np.ndarray:
    mixed = np.zeros(len(rows), np.uint64)
    for name in ("time", "user", "item"):
        mixed ^= rows[name].to_numpy().view(np.uint64)
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return mixed * np.uint64(0xBF58476D1CE4E5B9)
