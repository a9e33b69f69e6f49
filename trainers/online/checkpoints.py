"""A run's checkpoints: model, tables and optimizer, with the readers' positions and the metrics."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.layers.table_layer import table_layers
from jmemlayer.serving.inspection import dated
from jmemlayer.storage import files, folders, numbered, processes
from jmemlayer.storage.paths import Location
from jmemlayer.storage.processes import Arrays
from jmemlayer.table.geometry import DEFAULT_PROBE, Geometry, check_count
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online import transfer
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.online.steps import Trainer

FORMAT, VERSION = "jmemlayer training checkpoint", 4
KEPT = 3  # The newest, from any of which a run can resume. Older ones are for --from.
_PROGRESS = "progress.npz"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    schema: Schema
    geometries: Mapping[str, Geometry]  # Of the tables, by path.
    folder: folders.Folder

    @classmethod
    def open(cls, path: Location) -> Self:
        folder = folders.Folder(path, FORMAT, VERSION)
        with folders.reporting_damage(path):
            schema = Schema.from_json(folder.about)
            sizes = {k: v for k, v in vars(schema.capacities).items() if v or "user" not in k}
            tables = {k: Geometry.fitting(v, DEFAULT_PROBE) for k, v in sizes.items()}
            if "geometries" in folder.about:  # In version 1, tables never grew.
                tables = {k: Geometry(**v) for k, v in folder.about["geometries"].items()}
            for path_in_model, geometry in tables.items():
                check_count(path_in_model, geometry.capacity, folder.most_rows)
            return cls(schema, tables, folder)

    @classmethod
    def newest(cls, parent: Location) -> Self | None:
        """The newest one in `parent` that is whole. Raises if there are some and none is."""

        def choose() -> Arrays:
            paths = numbered.folders(parent)[-KEPT:]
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

    @property
    def origin(self) -> transfer.Origin:
        return transfer.Origin(
            self.geometries, self.folder.shapes, self.folder.read_arrays, self.schema
        )

    def read_progress(self) -> Arrays:
        """All that is not on a device. A followed catalogue is in it, so it may be large."""
        with (
            folders.reporting_damage(self.folder.path),
            np.load(self.folder.file(_PROGRESS)) as stored,
        ):
            return dict(stored)


def history(run: RunFolder) -> list[dict[str, Any]]:
    """Those that a run keeps, oldest first, as `inspect` lists them."""
    listed = []
    for path in (path for parent in run.checkpoint_folders for path in numbered.folders(parent)):
        with contextlib.suppress(FileNotFoundError):  # It has just been pruned.
            try:
                label = folders.Folder(path, FORMAT, VERSION).about.get("label", {})
                about = dated(files.modified(path / folders.MANIFEST) or 0) | label
            except folders.FormatError as error:
                about = {"error": str(error)}
            listed.append({"path": str(path), **about})
    return listed


def prepare(
    run: RunFolder, trainer: Trainer, progress: Arrays, label: Mapping[str, Any], copy: bool
) -> Callable[[], None]:
    """Takes what a checkpoint holds, and returns the function that writes it.

    Every process makes both calls. With `copy`, training may go on in between. `history` shows the
    `label`.
    """
    arrays, layers = transfer.named(trainer.state), table_layers(trainer.model)
    names = {id(array): name for name, array in arrays.items()}
    blocks = {
        names[id(layer.table.arrays[column])]: rows
        for layer in layers.values()
        for column, rows in layer.spec.block_rows.items()
    }
    geometries = {path: dataclasses.asdict(layer.spec.geometry) for path, layer in layers.items()}
    about = trainer.harness.schema.to_json() | {"geometries": geometries, "label": label}
    arrays, moved = _copy(arrays) if copy else arrays, {_PROGRESS: run.scratch / _PROGRESS}
    processes.from_first(lambda: np.savez(moved[_PROGRESS], allow_pickle=False, **progress))
    with_history = trainer.harness.settings.keep is None

    def write() -> None:
        run.check_lock()
        target = run.checkpoints / f"{numbered.next_number(run.checkpoints):08d}"
        folders.write(target, FORMAT, VERSION, about, arrays, blocks, moved)
        processes.from_first(lambda: run.note_checkpoint(KEPT, with_history))

    return write


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
