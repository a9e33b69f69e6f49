"""One checkpoint: model, tables and optimizer, with the readers' positions and the metrics."""

import dataclasses
from typing import Any

import jax

from jmemlayer.layers.table_layer import table_layers
from jmemlayer.storage import folders, numbered, processes
from jmemlayer.storage.processes import Arrays
from jmemlayer.table.geometry import check_count
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.online.steps import Trainer

FORMAT, VERSION = "jmemlayer training checkpoint", 1
_PROGRESS = "progress.npz"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    schema: Schema
    progress: Arrays  # All that is not on a device.
    _folder: folders.Folder

    @classmethod
    def newest(cls, run: RunFolder) -> "Checkpoint | None":
        for path in numbered.folders(run.checkpoints)[-1:]:
            folder = folders.Folder(path, FORMAT, VERSION)
            with folders.reporting_damage(path):
                schema = Schema.from_json(folder.about)
                for name, slots in vars(schema.capacities).items():
                    check_count(name, slots, folder.most_rows, least=name != "user_memory")
                return cls(schema, processes.unpack(folder.read_file(_PROGRESS)), folder)
        return None

    def restore(self, trainer: Trainer) -> None:
        """Onto the trainer's devices, whichever wrote it."""
        leaves, structure = jax.tree.flatten(trainer.state)
        generators = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves]
        wanted = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
            for name, array in _named(trainer).items()
        }
        del leaves
        trainer.state = jax.tree.unflatten(structure, wanted.values())  # Frees the empty tables.
        arrays = self._folder.read_arrays(wanted)
        restored = [
            jax.random.wrap_key_data(arrays[name], impl=generator) if generator else arrays[name]
            for name, generator in zip(wanted, generators, strict=True)
        ]
        trainer.state = jax.tree.unflatten(structure, restored)


def save(run: RunFolder, trainer: Trainer, progress: Arrays) -> None:
    """Every process calls it. The last checkpoint is kept until this one is whole."""
    arrays = _named(trainer)
    names = {id(array): name for name, array in arrays.items()}
    blocks = {
        names[id(layer.table.arrays[column])]: rows
        for layer in table_layers(trainer.model).values()
        for column, rows in layer.spec.block_rows.items()
    }
    target = run.checkpoints / f"{numbered.next_number(run.checkpoints):08d}"
    about, files = trainer.harness.schema.to_json(), {_PROGRESS: processes.pack(progress)}
    folders.write(target, FORMAT, VERSION, about, arrays, blocks, files)
    processes.from_first(lambda: numbered.keep_newest(run.checkpoints, 1))


def _named(trainer: Trainer) -> dict[str, Any]:
    """Each array by its path. A random key, such as dropout's, is stored as its integers."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            jax.random.key_data(array) if _is_key(array) else array
        )
        for path, array in jax.tree.leaves_with_path(trainer.state)
    }


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
