"""Reads a source that may stall on a thread of its own, so that the loop can stop waiting."""

import collections
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.python_sources import as_batches, elements_of, is_record
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.errors import InputError

_BUFFERED_ROWS = 16_384
_POLL_SECONDS = 0.025
_POLL_REST = 10  # A look at many files is followed by a rest this many times as long.


class Reject(NamedTuple):
    source: str
    cause: str
    record: Any  # None where a whole file is set aside.


class Chunk(NamedTuple):
    elements: Sequence[Any]  # A file's `Records`, or the elements of a Python source.
    position: Any  # JSON: where the source stands after it.
    rejects: Sequence[Reject] = ()


class Loader:
    """Buffers what `chunks` yields, which is None when it has nothing for now.

    `changed` is notified of every arrival. A stalled source is abandoned, not waited for.
    """

    def __init__(self, chunks: Iterator[Chunk | None], changed: threading.Condition) -> None:
        self._chunks, self._changed = chunks, changed
        self._buffer: collections.deque[Chunk] = collections.deque()
        self._rows = 0
        self._resting = self._done = self._closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._load, name="jmemlayer-loader", daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        return bool(self._buffer or self._error)

    @property
    def ended(self) -> bool:
        return self._done and not self.ready

    @property
    def caught_up(self) -> bool:
        return (self._resting or self._done) and not self.ready

    def take(self) -> list[Chunk]:
        """All that is ready. The source's error is raised after what came before it."""
        with self._changed:
            chunks = list(self._buffer)
            if self._error and not chunks:
                raise self._error
            self._buffer.clear()
            self._rows = 0
            if chunks:
                self._changed.notify_all()
        return chunks

    def close(self, wait: bool) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(None if wait else _POLL_SECONDS)

    def _load(self) -> None:
        error = None
        try:
            started = time.monotonic()
            for chunk in self._chunks:
                self._offer(chunk, time.monotonic() - started)
                if self._closed:
                    break
                started = time.monotonic()
        except BaseException as caught:
            error = caught
        with self._changed:
            self._error, self._done = error, True
            self._changed.notify_all()

    def _offer(self, chunk: Chunk | None, seconds: float) -> None:
        with self._changed:
            if chunk or not self._resting:
                self._changed.notify_all()
            self._resting = chunk is None
            if chunk is None:
                self._changed.wait_for(
                    lambda: self._closed, max(_POLL_SECONDS, _POLL_REST * seconds)
                )
                return
            self._buffer.append(chunk)
            self._rows += 1 + len(chunk.rejects) + sum(map(_count_rows, chunk.elements))
            self._changed.wait_for(lambda: self._closed or self._rows < _BUFFERED_ROWS)


def iterate(given: Iterable[Any], name: Path, position: Any) -> Iterator[Chunk]:
    """The elements after `position`.

    A grain iterator is set to its state. Any other is skipped forward if it begins as it did
    before; if not, it is taken to be a live source that has moved on.
    """
    iterator: Any = elements_of(given)
    stateful = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
    first, skip = None, 0
    if position and stateful:
        try:
            iterator.set_state(position["state"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{name}: is not the dataset that was saved: {error!r}") from None
    for count, element in enumerate(iterator, 1):
        if count == 1:
            first = _digest(name, element)
            if position and not stateful and position["first"] == first:
                skip = position["count"]
        if count > skip:
            state = iterator.get_state() if stateful else None
            yield Chunk([element], {"count": count, "first": first, "state": state})


def _digest(name: Path, element: Any) -> str:
    batches = as_batches(name, [element])
    text = [cells.as_text(column).to_pylist() for batch in batches for column in batch.columns]
    return xxhash.xxh3_64_hexdigest(repr(text).encode())


def _count_rows(element: Any) -> int:
    if is_record(element):
        return 0
    if isinstance(element, Records) or hasattr(element, "num_rows"):
        return len(element)
    return max(map(len, element.values()), default=0) if isinstance(element, dict) else 1024
