"""The devices of a job, and how its processes agree. With one process, agreeing costs nothing."""

import io
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from jmemlayer.trainers.errors import InputError

AXIS = "shards"
Arrays: TypeAlias = Mapping[str, np.ndarray]

_HEARTBEAT_SECONDS = 30  # How long the others outlive a process that dies.


class Share(NamedTuple):
    """The part of each batch that one process loads."""

    process: int = 0
    processes: int = 1
    devices: int = 1  # Of all processes. A batch is padded to a multiple of them.

    def of(self, rows: np.ndarray) -> np.ndarray:
        """This process's columns of `[steps, width]` row numbers, in which -1 is padding."""
        padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % self.devices)], constant_values=-1)
        return np.split(padded, self.processes, axis=1)[self.process]


def join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Joins the job that the flags, or JAX's variable and a scheduler such as Slurm, describe."""
    if not (coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")):
        if (processes, process) != (None, None):
            raise InputError("--num-processes and --process-id need --coordinator")
        return
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            cluster_detection_method=None if None in (processes, process) else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (ValueError, IndexError) as error:
        raise InputError(
            f"give --coordinator HOST:PORT, --num-processes and --process-id: {error}"
        ) from None


def make_mesh(devices: int | None) -> Mesh | None:
    """Over the first `devices` of each process, by default all. One device needs no mesh."""
    if devices is not None and not 1 <= devices <= jax.local_device_count():
        raise InputError(f"devices must be from 1 to {jax.local_device_count()}, not {devices}")
    chosen = [
        device
        for process in range(jax.process_count())
        for device in jax.local_devices(process)[:devices]
    ]
    return Mesh(np.array(chosen), (AXIS,), (AxisType.Auto,)) if len(chosen) > 1 else None


def share_of(mesh: Mesh | None) -> Share:
    return Share(jax.process_index(), jax.process_count(), mesh.size) if mesh else Share()


def is_first() -> bool:
    return jax.process_index() == 0


def anywhere(*flags: bool) -> list[bool]:
    """Whether each flag is set in any process. All wait for each other."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def from_first(work: Callable[[], Arrays | None]) -> Arrays:
    """The first process does the `work`. All get its result, or an error with its message."""
    if jax.process_count() == 1:
        return work() or {}
    result: Arrays = {}
    if is_first():
        try:
            result = work() or {}
        except Exception as error:
            _broadcast(pack({"error": np.array(str(error))}))
            raise
    result = unpack(_broadcast(pack(result)))
    if "error" in result:
        raise InputError(str(result["error"]))
    return result


def pack(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def prefixed(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    """The inverse of `prefixed`."""
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in arrays.items() if k.startswith(start)}


def _broadcast(data: bytes) -> bytes:
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    room = 4 ** max(6, -(-size.bit_length() // 2))  # Each size is compiled for.
    words = np.frombuffer(data.ljust(room, b"\0"), np.uint32)
    return multihost_utils.broadcast_one_to_all(words).tobytes()[:size]
