"""Keeps the processes of a job in step. All must make each call; with one process, it is free."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

type Arrays = Mapping[str, np.ndarray]


class FirstProcessError(OSError):
    """What the other processes raise when the work of one has failed."""


def is_first() -> bool:
    return jax.process_index() == 0


def anywhere(*flags: bool) -> list[bool]:
    """Whether each flag is set in any process."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def numbers_of_first(*values: Any) -> list[int]:
    """The first process's int32 `values`."""
    return _broadcast(np.array(values, np.int32)).tolist()


def from_first(work: Callable[[], Arrays | None]) -> Arrays:
    """The first process does the `work`. All get its result, or an error with its message."""
    if jax.process_count() == 1:
        return work() or {}
    result: Arrays = {}
    if is_first():
        try:
            result = work() or {}
        except Exception as error:
            _share({"error": np.array(str(error))})
            raise
    result = _share(result)
    if "error" in result:
        raise FirstProcessError(str(result["error"]))
    return result


def in_each(work: Callable[[], None]) -> None:
    """Every process does the `work`, and waits for the others. If one fails, all raise."""
    try:
        work()
    except Exception:
        anywhere(True)
        raise
    if anywhere(False)[0]:
        raise FirstProcessError("another process of this job has failed: see its log")


def pack(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def _share(arrays: Arrays) -> Arrays:
    data = pack(arrays)
    (size,) = numbers_of_first(len(data))
    room = 4 ** max(6, -(-size.bit_length() // 2))  # Each size is compiled for.
    return unpack(_broadcast(np.frombuffer(data.ljust(room, b"\0"), np.uint32)).tobytes()[:size])


def _broadcast(array: np.ndarray) -> np.ndarray:
    return multihost_utils.broadcast_one_to_all(array) if jax.process_count() > 1 else array
