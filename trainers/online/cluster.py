"""The processes and devices of a job, and each one's share of a batch."""

import os
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import jmemlayer as jml
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.trainers.errors import InputError

AXIS = "shards"

_HEARTBEAT_SECONDS = 30  # How long the others outlive a process that dies.


class Share(NamedTuple):
    """The part of each batch that one process loads."""

    process: int = 0
    processes: int = 1
    devices: int = 1  # Of all processes. A batch is padded to a multiple of them.

    def of(self, rows: np.ndarray) -> np.ndarray:
        """This process's columns of `[steps, width]` row numbers, in which -1 is padding."""
        if self.devices == 1:
            return rows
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


def shard_tables(model: Any, mesh: Mesh) -> None:
    """Moves onto `mesh` each table that `model` made on one device."""
    for layer in table_layers(model).values():
        if layer.spec.placement is None:
            layer.load(_sharded(layer.table, mesh))


def replicate_rest(tree: Any, whole: NamedSharding) -> Any:
    """`tree` with a copy on every device of each array that is not on the mesh yet."""
    leaves, structure = jax.tree.flatten(tree)
    loose = {i: x for i, x in enumerate(leaves) if not isinstance(x.sharding, NamedSharding)}
    placed = jax.jit(lambda arrays: arrays, out_shardings=whole)(loose)
    return jax.tree.unflatten(structure, [placed.get(i, x) for i, x in enumerate(leaves)])


def _sharded(table: jml.Table, mesh: Mesh) -> jml.Table:
    """A slot has the same number on every mesh, so only padding is added."""
    spec = table.spec.placed(table.spec.implementation, mesh)

    def place(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        array = np.asarray(table.arrays[name])
        padded = np.pad(array, [(0, like.shape[0] - len(array))] + [(0, 0)] * (array.ndim - 1))
        return jax.make_array_from_callback(like.shape, like.sharding, padded.__getitem__)

    return jml.Table(
        {name: place(name, like) for name, like in spec.abstract_arrays().items()}, spec
    )
