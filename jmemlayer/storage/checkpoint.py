"""Saves and restores one table."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jmemlayer.kernels import Implementation
from jmemlayer.storage import drafts, files, folders, numbered, paths, processes
from jmemlayer.storage.paths import Location
from jmemlayer.table import allocation, rehashing
from jmemlayer.table.geometry import Geometry
from jmemlayer.table.spec import TableSpec
from jmemlayer.table.table import Table

FORMAT, VERSION = "jmemlayer table", 2

_SAVER = ThreadPoolExecutor(1, "jmemlayer-save")  # One thread, so that saves land in order.


def save(path: str | Location, table: Table, *, overwrite: bool = False) -> None:
    """Saves a table, whole or not at all. With several processes, every one must call it.

    Args:
        path: A folder that is new or empty: local, or an `s3://` or `gs://` URL.
        table: The table, such as `layer.table`. It may be quantised.
        overwrite: Replaces a table already there, which is kept until the new one is whole.

    Example:
        >>> import numpy as np
        >>> import jmemlayer as jml
        >>> table, _ = jml.Table.create(capacity=64, dim=2).write([7], np.ones((1, 2)))
        >>> jml.save("items", table)
        >>> jml.restore("items").read([7]).rows.tolist()
        [[1.0, 1.0]]
    """
    if not isinstance(table, Table):
        raise TypeError(f"expected a Table, such as layer.table, not {type(table).__name__}")
    table.spec.check_arrays(table.arrays)
    folder = paths.locate(path)
    earlier = _generations(folder)
    others = (p for p in files.children(folder) if p not in earlier and not p.name.startswith("."))
    if folder.is_file() or not all(map(drafts.is_leftover, others)):
        raise FileExistsError(f"{path} holds something other than a table")
    if earlier and not overwrite:
        raise FileExistsError(f"{path} already holds a table: pass overwrite=True to replace it")
    target, spec = folder / str(numbered.next_number(folder)), table.spec
    folders.write(target, FORMAT, VERSION, spec.to_json(), table.arrays, spec.block_rows)
    processes.from_first(lambda: numbered.keep_newest(folder, 1))


def save_in_background(
    path: str | Location, table: Table, *, overwrite: bool = False
) -> Future[None]:
    """Copies a table and saves the copy on a thread, so that training can go on at once.

    It works only with one process.

    Args:
        path: A folder that is new or empty: local, or an `s3://` or `gs://` URL.
        table: The table. You may donate it as soon as this returns.
        overwrite: Replaces a table already there, which is kept until the new one is whole.

    Returns:
        A future whose `result()` waits for the save, and raises what `save` would. Call that before
        the program ends, since orbax cannot write while Python shuts down. Failures are logged too.

    Example:
        >>> import jmemlayer as jml
        >>> saving = jml.save_in_background("items", jml.Table.create(capacity=64, dim=2))
        >>> saving.result()
    """
    if jax.process_count() > 1:
        raise RuntimeError("with several processes a save is a collective: use jml.save")

    paths.locate(path)  # A bad URL is refused now, and not on the thread.

    def run(copy: Table) -> None:
        try:
            save(path, copy, overwrite=overwrite)
        except Exception as error:
            logging.getLogger("jmemlayer").error("%s was not saved: %s", path, error)
            raise

    return _SAVER.submit(run, jax.tree.map(jnp.copy, table))


def restore(
    path: str | Location,
    *,
    capacity: int | None = None,
    drop_oldest: bool = False,
    mesh: Mesh | None = None,
    axes: str | Sequence[str] | None = None,
    implementation: Implementation = "auto",
) -> Table:
    """Loads a table that `save` wrote, onto any devices. `save` has an example.

    Args:
        path: The folder given to `save`.
        capacity: Moves the entries into a table of this many slots, as `resize` does.
        drop_oldest: If they do not all fit there, leaves out the oldest instead of raising.
        mesh: Shards the table over these devices, whichever it was saved from.
        axes: The axes of `mesh` to shard over. By default, all.
        implementation: The kernels: "auto", "numba", "pallas", "pallas_interpret" or "xla".

    Raises:
        FormatError: The saved table is damaged, or is from a newer release.
    """
    generations = _generations(path := paths.locate(path))
    if not generations:
        if numbered.folders(path):
            raise folders.FormatError(f"{path} is damaged: it has no {folders.MANIFEST}")
        raise FileNotFoundError(f"{path} holds no saved table")
    folder = folders.Folder(generations[-1], FORMAT, VERSION)
    with folders.reporting_damage(path):
        spec = TableSpec.from_json(folder.about)
    spec = spec.placed(implementation, mesh, axes)
    allocation.check_fits(spec)
    table = Table(allocation.on_huge_pages(folder.read_arrays(spec.abstract_arrays())), spec)
    if capacity is None or Geometry.fitting(capacity, spec.geometry.max_probe) == spec.geometry:
        return table
    return rehashing.resize(table, capacity, drop_oldest=drop_oldest)


def _generations(path: Location) -> list[Location]:
    """The tables in `path`. There are two only if a save was interrupted."""
    return [folder for folder in numbered.listed(path) if folders.exists(folder)]
