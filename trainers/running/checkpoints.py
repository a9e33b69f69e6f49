"""One checkpoint: model, tables and optimizer, with the readers' positions and the metrics."""

import dataclasses
from pathlib import Path
from typing import Any

import jax

from jmemlayer.layers.table_layer import table_layers
from jmemlayer.storage import folders, processes
from jmemlayer.storage.processes import Arrays
from jmemlayer.table.geometry import check_count
from jmemlayer.trainers.model.steps import Trainer
from jmemlayer.trainers.model.template import Template
from jmemlayer.trainers.running.run_folder import RunFolder

FORMAT, VERSION = "jmemlayer training checkpoint", 1
_PROGRESS = "progress.npz"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    template: Template
    progress: Arrays  # All that is not on a device.
    _folder: folders.Folder

    @classmethod
    def newest(cls, run: RunFolder) -> "Checkpoint | None":
        for path in _saved(run)[-1:]:
            folder = folders.Folder(path, FORMAT, VERSION)
            with folders.reporting_damage(path):
                template = Template.from_json(folder.about)
                for name, slots in vars(template.capacities).items():
                    check_count(name, slots, folder.most_rows, least=name != "user_memory")
                return cls(template, processes.unpack(folder.read_file(_PROGRESS)), folder)
        return None

    def restore(self, trainer: Trainer) -> None:
        """Onto the trainer's devices, whichever wrote it."""
        structure, wanted = jax.tree.structure(trainer.state), {}
        for name, array in _named(trainer).items():
            wanted[name] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        trainer.state = jax.tree.unflatten(structure, wanted.values())  # Frees the empty tables.
        arrays = self._folder.read_arrays(wanted)
        trainer.state = jax.tree.unflatten(structure, [arrays[name] for name in wanted])


def save(run: RunFolder, trainer: Trainer, template: Template, progress: Arrays) -> None:
    """Every process calls it. The last checkpoint is kept until this one is whole."""
    earlier = _saved(run)
    arrays = _named(trainer)
    names = {id(array): name for name, array in arrays.items()}
    blocks = {
        names[id(layer.table.arrays[column])]: rows
        for layer in table_layers(trainer.ranker).values()
        for column, rows in layer.spec.block_rows.items()
    }
    target = run.checkpoints / f"{int(earlier[-1].name) + 1 if earlier else 0:08d}"
    files = {_PROGRESS: processes.pack(progress)}
    folders.write(target, FORMAT, VERSION, template.to_json(), arrays, blocks, files)
    processes.from_first(lambda: _discard(run, earlier))


def _discard(run: RunFolder, checkpoints: list[Path]) -> None:
    for path in checkpoints:
        run.discard(path)


def _saved(run: RunFolder) -> list[Path]:
    return sorted(run.checkpoints.glob("[0-9]*"), key=lambda path: int(path.name))


def _named(trainer: Trainer) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(trainer.state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
