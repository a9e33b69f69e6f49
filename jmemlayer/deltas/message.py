"""A delta, and its form as a message: a header, a JSON index, raw arrays and a checksum."""

import enum
import json
import math
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jmemlayer.storage.folders import FormatError, reporting_damage
from jmemlayer.table.spec import TableSpec

MAGIC, VERSION = b"JMLD", 1
MAX_MESSAGE_BYTES = 2**28
MAX_INDEX_BYTES = 2**22

_HEADER = struct.Struct("<4sHHQQdI")  # Magic, version, channel, epoch, sequence, time, index size.
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 16


class Channel(enum.IntEnum):
    """What a delta carries. A predictor reports the freshness of each channel separately."""

    CACHE = 0  # The rows of `MemoryLayer`s.
    PARAMETERS = 1  # The rows of `HashEmbedding`s, and dense parameters; behind a gate, everything.


class Position(NamedTuple):
    """A place in a run's history. Each start of a trainer opens a later epoch, at sequence 0."""

    epoch: int
    sequence: int

    @property
    def version(self) -> str:
        """As users see it."""
        return f"{self.epoch}.{self.sequence}"


class Rows(NamedTuple):
    """The new contents of some slots, as `Table.put` takes them for a quantised table."""

    slots: np.ndarray  # int32, ascending and distinct.
    entries: Mapping[str, np.ndarray]  # By column.

    def check(self, spec: TableSpec) -> None:
        """Raises `FormatError` unless these rows fit a table of this `spec`."""
        given = {name: (array.shape[1:], array.dtype) for name, array in self.entries.items()}
        wanted = {name: (shape, np.dtype(dtype)) for name, shape, dtype in spec.columns}
        if given != wanted:
            raise FormatError(f"a delta has the columns {given}, but its table has {wanted}")
        if len(self.slots) and self.slots[-1] >= spec.geometry.capacity:
            raise FormatError(
                f"a delta has slot {self.slots[-1]}, but its table has {spec.geometry.capacity}"
            )


class Delta(NamedTuple):
    """Changes that are applied whole or not at all."""

    channel: Channel
    tables: Mapping[str, Rows]  # By the layer's path.
    parameters: Mapping[str, np.ndarray]  # By name.
    changed_at: float = 0.0  # The Unix time of its oldest change.

    @property
    def num_rows(self) -> int:
        """The number of rows in all of its tables."""
        return sum(len(rows.slots) for rows in self.tables.values())


def encode(position: Position, delta: Delta) -> bytes:
    """Turns a delta into a message for a log. `decode` is its inverse, and has an example.

    Args:
        position: The message's place in the run.
        delta: The changes.

    Raises:
        FormatError: The message would have more than 256 MiB.
    """
    arrays: list[np.ndarray] = []

    def listed(named: Mapping[str, np.ndarray]) -> dict[str, Any]:
        arrays.extend(named.values())
        return {name: [array.dtype.name, array.shape] for name, array in named.items()}

    tables = {path: listed({"slots": r.slots, **r.entries}) for path, r in delta.tables.items()}
    index = json.dumps({"tables": tables, "parameters": listed(delta.parameters)}).encode()
    header = _HEADER.pack(MAGIC, VERSION, delta.channel, *position, delta.changed_at, len(index))
    parts: list[Any] = [header, index]
    size = len(header) + len(index)
    for array in arrays:
        parts += [bytes(-size % _ALIGNMENT), array.ravel().view(np.uint8).data]
        size += -size % _ALIGNMENT + array.nbytes
    _check_sizes(size + _CHECKSUM.size, len(index))
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, _CHECKSUM.pack(checksum)])


def decode(data: bytes) -> tuple[Position, Delta]:
    """Reads a message that `encode` wrote.

    Args:
        data: The message. The arrays that come back are views of it.

    Raises:
        FormatError: It is damaged, cut short, or of another version.

    Example:
        >>> sent = Delta(Channel.PARAMETERS, tables={}, parameters={"bias": np.ones(2)})
        >>> position, delta = decode(encode(Position(epoch=1, sequence=5), sent))
        >>> position.version, delta.parameters["bias"].tolist()
        ('1.5', [1.0, 1.0])
    """
    if len(data) < _HEADER.size + _CHECKSUM.size or not data.startswith(MAGIC):
        raise FormatError("a message is cut short, or is not a jmemlayer delta")
    _, version, channel, epoch, sequence, changed_at, index_size = _HEADER.unpack_from(data)
    if version != VERSION:
        raise FormatError(
            f"a message has format version {version}, and this jmemlayer reads {VERSION}"
        )
    _check_sizes(len(data), index_size)
    body = memoryview(data)[: -_CHECKSUM.size]
    if (zlib.crc32(body),) != _CHECKSUM.unpack_from(data, len(body)):
        raise FormatError("a message is damaged: it fails its checksum")
    offset = _HEADER.size + index_size

    def read(listed: Mapping[str, Any]) -> dict[str, np.ndarray]:
        nonlocal offset
        arrays = {}
        for name, (dtype, shape) in listed.items():
            offset += -offset % _ALIGNMENT
            arrays[name] = _view(body, offset, dtype, shape)
            offset += arrays[name].nbytes
        return arrays

    with reporting_damage(f"message {sequence}"):
        index = json.loads(data[_HEADER.size : offset])
        tables = {path: _rows(read(listed)) for path, listed in index["tables"].items()}
        delta = Delta(Channel(channel), tables, read(index["parameters"]), changed_at)
        if offset != len(body) or not math.isfinite(changed_at):
            raise ValueError("its length or its time is wrong")
    return Position(epoch, sequence), delta


def _check_sizes(message: int, index: int) -> None:
    if message > MAX_MESSAGE_BYTES or index > MAX_INDEX_BYTES:
        raise FormatError(
            f"a message may have {MAX_MESSAGE_BYTES:,} bytes and its index {MAX_INDEX_BYTES:,};"
            f" this one has {message:,} and {index:,}"
        )


def _view(body: memoryview, offset: int, name: str, shape: list[int]) -> np.ndarray:
    if name not in np.sctypeDict or not (name == "bool" or jnp.issubdtype(name, jnp.number)):
        raise ValueError(f"{name!r} is not a numeric dtype")
    if len(shape) > 32 or not all(type(n) is int and 0 <= n < 2**31 for n in shape):
        raise ValueError("an array's shape is not valid")
    return np.frombuffer(body, name, math.prod(shape), offset).reshape(shape)


def _rows(arrays: dict[str, np.ndarray]) -> Rows:
    slots = arrays.pop("slots")
    if slots.dtype != np.int32 or slots.ndim != 1:
        raise ValueError("slots must be a vector of int32")
    if (slots[:1] < 0).any() or (slots[1:] <= slots[:-1]).any():
        raise ValueError("slots must ascend from 0 or above")
    if any(array.shape[:1] != slots.shape for array in arrays.values()):
        raise ValueError("each column must have an entry for each slot")
    return Rows(slots, arrays)
