"""A folder's arrays as plain bytes in numbered parts, which is how an object store holds them.

orbax needs a file system. Here each process sends its own shards straight from memory, end to end
as one stream, and a reader fetches only the bytes that it wants.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmemlayer.storage import files, objects
from jmemlayer.storage.paths import Location

FOLDER = "arrays"
PART_BYTES = 2**23  # It is part of the format.


class Span(NamedTuple):
    """Some of an array's bytes. Its spans, in order, are all of it."""

    stream: str
    offset: int
    length: int


class _Entry:
    """What the manifest says of an array."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.type = jax.ShapeDtypeStruct(tuple(stored["shape"]), jnp.dtype(stored["dtype"]))
        self.spans = [Span(*span) for span in stored["spans"]]

    def pieces(self, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
        """The part, offset and length of each piece of the array's bytes from `start` to `stop`."""
        before = 0
        for stream, offset, length in self.spans:
            at, end = offset + max(0, start - before), offset + min(length, stop - before)
            while at < end:
                size = min(end - at, PART_BYTES - at % PART_BYTES)
                yield _part(stream, at), at % PART_BYTES, size
                at += size
            before += length


def write(
    folder: Location, arrays: Mapping[str, Array | np.ndarray], attempt: str
) -> dict[str, dict[str, Any]]:
    """Uploads `arrays`, and returns the manifest's entry for each. Every process calls it.

    An array that spans processes is sharded by rows. `attempt` keeps two writers' parts apart.
    """
    entries, own = {}, []
    ends: dict[int, int] = collections.defaultdict(int)
    for name, array in arrays.items():
        spans = []
        for process, length, shard in _shards(array):
            spans.append(Span(f"{attempt}-{process}", ends[process], length))
            if process == jax.process_index():
                own.append((ends[process], _bytes_of(np.asarray(shard))))
            ends[process] += length
        entries[name] = {"dtype": array.dtype.name, "shape": array.shape, "spans": spans}

    def send(start: int) -> None:
        pieces = (data[max(0, start - at) : max(0, start + PART_BYTES - at)] for at, data in own)
        name = _part(f"{attempt}-{jax.process_index()}", start)
        files.write(folder / name, b"".join(piece.data for piece in pieces))

    objects.in_parallel(send, range(0, ends[jax.process_index()], PART_BYTES))
    return entries


def are_whole(entries: Mapping[str, Any], sizes: Mapping[str, int]) -> bool:
    """Whether files of these `sizes` hold every byte of the arrays that `entries` describe."""

    def is_whole(entry: _Entry) -> bool:
        size = entry.type.size * entry.type.dtype.itemsize
        return size == sum(span.length for span in entry.spans) and all(
            start + length <= sizes.get(part, 0) for part, start, length in entry.pieces(0, size)
        )

    return all(is_whole(_Entry(stored)) for stored in entries.values())


class PackedArrays:
    """Reads the arrays that `entries` describe."""

    def __init__(self, folder: Location, entries: Mapping[str, Any]) -> None:
        self._folder, self._entries = folder, {name: _Entry(each) for name, each in entries.items()}
        self.types = {name: entry.type for name, entry in self._entries.items()}

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        like = self.types[name]
        array = np.zeros(like.shape if rows is None else (len(rows), *like.shape[1:]), like.dtype)
        first = 0 if rows is None else rows.start * math.prod(like.shape[1:]) * array.itemsize
        pieces = list(self._entries[name].pieces(first, first + array.nbytes))
        targets = np.split(
            _bytes_of(array), np.cumsum([length for *_, length in pieces], dtype=int)
        )

        def fetch(index: int) -> None:
            part, start, length = pieces[index]
            data = files.read_range(self._folder / part, start, length)
            targets[index][:] = np.frombuffer(data, np.uint8)

        objects.in_parallel(fetch, range(len(pieces)))
        return array


def _shards(array: Any) -> Iterator[tuple[int, int, Any]]:
    """For each shard in order: the process that sends it, its length, and its data if here."""
    if isinstance(array, np.ndarray):
        yield 0, array.nbytes, array
        return
    senders: dict[int, Any] = {}
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        senders.setdefault(index[0].start or 0, device)
    here = {shard.device: shard.data for shard in array.addressable_shards}
    for _, device in sorted(senders.items()):
        process = 0 if array.is_fully_addressable else device.process_index
        yield process, array.nbytes // len(senders), here.get(device)


def _part(stream: str, offset: int) -> str:
    return f"{FOLDER}/{stream}-{offset // PART_BYTES}"


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
