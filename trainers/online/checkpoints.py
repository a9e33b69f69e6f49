"""A run's checkpoints: model, tables and optimizer, with the readers' positions and the metrics."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.layers.table_layer import table_layers
from jmemlayer.storage import folders, numbered, processes
from jmemlayer.storage.processes import Arrays
from jmemlayer.table.geometry import DEFAULT_PROBE, Geometry, check_count
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.online.steps import Trainer

FORMAT, VERSION = "jmemlayer training checkpoint", 2
KEPT = 3
_PROGRESS = "progress.npz"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    schema: Schema
    progress: Arrays  # All that is not on a device.
    geometries: Mapping[str, Geometry]  # Of the tables, by path.
    folder: folders.Folder

    @classmethod
    def open(cls, path: Path) -> Self:
        folder = folders.Folder(path, FORMAT, VERSION)
        with folders.reporting_damage(path):
            schema = Schema.from_json(folder.about)
            if "geometries" in folder.about:
                tables = {k: Geometry(**v) for k, v in folder.about["geometries"].items()}
            else:  # Version 1 holds the reference ranker, whose tables never grew.
                sizes = {
                    k: v for k, v in vars(schema.capacities).items() if v or k != "user_memory"
                }
                tables = {k: Geometry.fitting(v, DEFAULT_PROBE) for k, v in sizes.items()}
            for path_in_model, geometry in tables.items():
                check_count(path_in_model, geometry.capacity, folder.most_rows)
            return cls(schema, processes.unpack(folder.read_file(_PROGRESS)), tables, folder)

    @classmethod
    def newest(cls, parent: Path) -> Self | None:
        """The newest one in `parent` that is whole. Raises if there are some and none is."""

        def choose() -> Arrays:
            paths = numbered.folders(parent)
            for path in reversed(paths):
                try:
                    cls.open(path).folder.verify()
                    return {"name": np.array(path.name)}
                except folders.FormatError as error:
                    if path == paths[0]:
                        raise
                    logging.getLogger("jmemlayer").warning("%s. Trying the one before.", error)
            return {}

        chosen = processes.from_first(choose)
        return cls.open(parent / str(chosen["name"])) if chosen else None

    def restore(self, trainer: Trainer) -> None:
        """Onto the trainer's devices, whichever wrote it. Tables get their saved capacities."""
        trainer.reshape_tables(self.geometries)
        stored = self.folder.shapes  # Version 1 gathered no gradients.
        self._read_into(trainer, lambda name: name in stored or not name.startswith("gathered"))

    def hand_down(self, trainer: Trainer) -> list[str]:
        """`restore` for another run's model, which may have more columns.

        Returns the names of the variables that start afresh, since their shapes have changed.
        """
        trainer.reshape_tables(self.geometries)
        stored, fresh = self.folder.shapes, []
        tables = tuple(f"model.{p.replace('/', '.')}.arrays." for p in trainer.capacities)
        for name, array in _named(trainer.state).items():
            skipped = int(name.startswith(tables))  # The padding of shards may differ.
            if name.startswith("gathered"):
                continue
            if name not in stored or stored[name][skipped:] != array.shape[skipped:]:
                fresh += [name] * bool(array.size)
        for table in tables:
            if any(n.startswith(table) for n in fresh) and any(n.startswith(table) for n in stored):
                raise InputError(
                    f"{self.folder.path} has another {table.removesuffix('.arrays.')}: --from needs"
                    " the same model, dim and labels"
                )
        # An optimizer's parts belong together, such as Adam's moments and its count of steps.
        left_out = ("gathered", "optimizer") if fresh else ("gathered",)
        self._read_into(trainer, lambda name: name not in fresh and not name.startswith(left_out))
        dense = (
            name for name in fresh if name.startswith("model.") and not name.startswith(tables)
        )
        return [name.removeprefix("model.").removesuffix(".value") for name in dense]

    def _read_into(self, trainer: Trainer, chosen: Callable[[str], bool]) -> None:
        leaves, structure = jax.tree.flatten(trainer.state)
        generators = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves]
        arrays = _named(trainer.state)
        wanted = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
            for name, array in arrays.items()
            if chosen(name)
        }
        arrays |= wanted
        del leaves, trainer.state  # Frees the empty tables.
        arrays |= self.folder.read_arrays(wanted)
        restored = [
            jax.random.wrap_key_data(array, impl=generator) if generator else array
            for array, generator in zip(arrays.values(), generators, strict=True)
        ]
        trainer.state = jax.tree.unflatten(structure, restored)


def prepare(run: RunFolder, trainer: Trainer, progress: Arrays, copy: bool) -> Callable[[], None]:
    """Takes what a checkpoint holds, and returns the function that writes it.

    Every process makes both calls. With `copy`, training may go on in between.
    """
    arrays, layers = _named(trainer.state), table_layers(trainer.model)
    names = {id(array): name for name, array in arrays.items()}
    blocks = {
        names[id(layer.table.arrays[column])]: rows
        for layer in layers.values()
        for column, rows in layer.spec.block_rows.items()
    }
    geometries = {path: dataclasses.asdict(layer.spec.geometry) for path, layer in layers.items()}
    about = trainer.harness.schema.to_json() | {"geometries": geometries}
    arrays, files = _copy(arrays) if copy else arrays, {_PROGRESS: processes.pack(progress)}

    def write() -> None:
        target = run.checkpoints / f"{numbered.next_number(run.checkpoints):08d}"
        folders.write(target, FORMAT, VERSION, about, arrays, blocks, files)
        processes.from_first(lambda: run.note_checkpoint(KEPT))

    return write


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


def _named(state: Any) -> dict[str, Any]:
    """Each array by its path. A random key, such as dropout's, is stored as its integers."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            jax.random.key_data(array) if _is_key(array) else array
        )
        for path, array in jax.tree.leaves_with_path(state)
    }


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
