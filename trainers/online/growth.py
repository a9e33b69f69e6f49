"""Decides how large each table should be, and resizes it."""

import logging
from collections.abc import Container, Mapping

import numpy as np

from jmemlayer.layers.table_layer import table_layers
from jmemlayer.storage import processes
from jmemlayer.table import allocation
from jmemlayer.table.geometry import MAX_CAPACITY
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.index import INDEX, INDEX_SHARE
from jmemlayer.trainers.online.steps import Trainer

# The rest is for the copies that a checkpoint, a snapshot and a resize each make.
MEMORY_SHARE = 0.25
_FULL = 0.5  # A table grows at this load, long before it would evict.
_NEARLY_FULL = 0.4  # These grow along with it, since each growth compiles the step again.
_LOAD_AFTER = 0.25
_LEAST_GROWTH = 1.25
_ROUNDING_MARGIN = 0.98  # A capacity is rounded up to whole buckets.

_LOG = logging.getLogger("jmemlayer")


def after_restoring(trainer: Trainer, built: Mapping[str, int], new_data: bool) -> None:
    """Applies the capacities that are set now to tables that came from a checkpoint.

    Args:
        trainer: Its tables have the capacities that were saved.
        built: The capacity that each table has in a new model.
        new_data: Whether the checkpoint is another run's. Its IDs then need room beside those of
            the new data, and a table may shrink, since that run keeps what is dropped.
    """
    wanted = {}
    for path, layer in table_layers(trainer.model).items():
        size, capacity = int(layer.table.size), layer.table.capacity
        if path not in trainer.growable:
            wanted[path] = built[path]
            if built[path] < capacity and size > _FULL * built[path] and not new_data:
                raise InputError(
                    f"the table {path} holds {size:,} rows, and a capacity of {built[path]:,} would"
                    f" drop some. Resume with {capacity:,} or more, or shrink it with --from."
                )
        else:
            wanted[path] = max(capacity, built[path] + (2 * size if new_data else 0))
    trainer.resize(wanted)


def share_of_memory(trainer: Trainer, paths: Container[str] | None = None) -> float:
    """How much of each device's memory these tables take. By default, all the tables."""
    layers = table_layers(trainer.model).items()
    return sum(
        allocation.share_of_memory(x.spec) for path, x in layers if paths is None or path in paths
    )


def larger_capacities(trainer: Trainer, sizes: Mapping[str, int]) -> dict[str, int]:
    """For each table that should grow now, its new capacity. Every process calls it."""
    loads = {path: sizes.get(path, 0) / trainer.capacities[path] for path in trainer.growable}
    if INDEX in loads:  # It is kept fuller, and so grows when the item cache does.
        loads[INDEX] *= INDEX_SHARE
    if max(loads.values(), default=0) <= _FULL:
        return {}
    factors = {path: load / _LOAD_AFTER for path, load in loads.items() if load > _NEARLY_FULL}
    room = MEMORY_SHARE - share_of_memory(trainer) + share_of_memory(trainer, factors)
    needed = sum(share_of_memory(trainer, [path]) * factor for path, factor in factors.items())
    fitting = min(1, _ROUNDING_MARGIN * room / needed)
    # Hosts may differ in memory, so the first process decides.
    agreed = processes.numbers_of_first(
        *(
            int(np.clip(trainer.capacities[p] * factors[p] * fitting, 0, MAX_CAPACITY))
            for p in factors
        )
    )
    wanted = dict(zip(factors, agreed, strict=True))
    for path, capacity in list(wanted.items()):
        if capacity < _LEAST_GROWTH * trainer.capacities[path]:
            _LOG.warning(
                "The table %s cannot grow past %s rows, since tables may take %d%% of memory.",
                *(path, f"{trainer.capacities[path]:,}", 100 * MEMORY_SHARE),
            )
            trainer.growable.remove(path)
            del wanted[path]
    return wanted
