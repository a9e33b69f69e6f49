"""Regroups a stream of Arrow batches, and reads one ahead of its consumer."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

BATCH_ROWS = 65_536
# Producers give at most this many rows at a time, since a row may hold thousands of floats.
PIECE_ROWS = 4096
_BATCH_BYTES = 2**25


def gathered(pieces: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins pieces into batches of about `BATCH_ROWS`, or of fewer rows where those are wide."""
    group: list[pa.RecordBatch] = []
    rows = size = 0
    for piece in pieces:
        group.append(piece)
        rows, size = rows + len(piece), size + piece.get_total_buffer_size()
        if rows >= BATCH_ROWS or size >= _BATCH_BYTES:
            yield pa.concat_batches(group) if len(group) > 1 else piece
            group, rows, size = [], 0, 0
    if rows:
        yield pa.concat_batches(group)


def ahead[T](elements: Iterable[T]) -> Iterator[T]:
    """Yields `elements`, none of which is None, while a second thread computes the next one."""
    iterator = iter(elements)
    with ThreadPoolExecutor(1, "jmemlayer-ahead") as thread:
        coming = thread.submit(next, iterator, None)
        while (element := coming.result()) is not None:
            coming = thread.submit(next, iterator, None)
            yield element
