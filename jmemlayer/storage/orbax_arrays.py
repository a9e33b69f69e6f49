"""A folder's arrays as an orbax checkpoint, which is how a disk holds them."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax import Array

from jmemlayer.storage import files, objects
from jmemlayer.storage.paths import Location

FOLDER = "checkpoint"
_CHUNK_BYTES = 2**26  # A reader of some buckets reads each chunk that they touch whole.


def write(folder: Path, arrays: Mapping[str, Array]) -> None:
    """Saves `arrays` in `folder`. Every process calls it."""
    import orbax.checkpoint as ocp  # It takes a second to import.

    # Embeddings barely compress, and trying takes longer than writing them.
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as saver:
        chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
        saver.save(folder / FOLDER, ocp.args.PyTreeSave(dict(arrays), chunked))
    if jax.process_index() == 0:
        for marker in folder.glob(f"{FOLDER}/commit_success.txt"):
            marker.write_text("Committed.\n")  # orbax names this machine's path there.


class OrbaxArrays:
    """Reads the arrays of these `names`. If someone copied them to a store, they are fetched."""

    def __init__(self, folder: Location, names: list[str], stored: list[str]) -> None:
        import tensorstore

        if isinstance(source := folder, objects.ObjectPath):
            self._copy = tempfile.TemporaryDirectory(prefix="jmemlayer-")
            copy = folder = Path(self._copy.name)
            objects.in_parallel(lambda name: files.download(source / name, copy / name), stored)
        self._path = folder / FOLDER
        base = {"driver": "file", "path": f"{self._path}/"}
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
        opening = {
            name: tensorstore.open({"driver": "zarr"}, kvstore=store / f"{name}/", read=True)
            for name in names
        }
        self._arrays = {name: future.result() for name, future in opening.items()}
        self.types = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype.numpy_dtype)
            for name, array in self._arrays.items()
        }

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        array = self._arrays[name]
        return (array if rows is None else array[rows.start : rows.stop]).read().result()
