"""Finds artifacts, and reads their parts."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
from jax import Array, export
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmemlayer.deltas import logs
from jmemlayer.deltas.message import Position
from jmemlayer.kernels import Implementation
from jmemlayer.serving.artifacts import jax_versions
from jmemlayer.serving.artifacts.manifest import FORMAT, VERSION, Manifest
from jmemlayer.storage import files, folders, numbered, paths
from jmemlayer.storage.paths import Location
from jmemlayer.table import allocation
from jmemlayer.table.table import Table

SNAPSHOTS = "snapshots"
HOLD = "hold.json"  # Among the snapshots, while the run is rolled back.
SCORE, PORTABLE = "score.jaxexport", "portable.jaxexport"


@dataclasses.dataclass(frozen=True)
class Stream:
    """Where a snapshot stands in its run's log."""

    position: Position  # It includes every message up to here.
    ahead: bool  # It also has changes that no message had yet.
    log: str  # A URL with no password; or a folder, which may be relative to the run.
    created_at: float  # Unix time.
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # The trainer's, as JSON.

    def location(self, run: Location) -> str | Path | None:
        """None for a run that was copied to a store, where no folder can be a log."""
        if logs.is_url(self.log) or Path(self.log).is_absolute():
            return self.log
        return run / self.log if isinstance(run, Path) else None


class Artifact:
    """A published model, whose parts are read and verified when asked for."""

    def __init__(self, path: str | Location) -> None:
        self.folder = folders.Folder(path, FORMAT, VERSION)
        self.path = self.folder.path
        with folders.reporting_damage(path):
            self.manifest = Manifest.from_json(self.folder.about)
            self.stream = msgspec.convert(self.folder.about.get("stream"), Stream | None)
            # Early artifacts do not record which jax published them.
            self.jax_version = msgspec.convert(self.folder.about.get("jax"), str | None)

    @property
    def lineage(self) -> str:
        """Equal for artifacts whose rows go together: those of one epoch, or copies of one."""
        if self.stream:
            return f"epoch {self.stream.position.epoch}"
        return f"crc32 {self.folder.crc32}"

    @property
    def version(self) -> str:
        """A snapshot's place in its log; for any other artifact, a digest."""
        return self.stream.position.version if self.stream else f"{self.folder.crc32:08x}"

    def function(self, name: str) -> export.Exported:
        data = self.folder.read_file(name)
        with (
            folders.reporting_damage(self.path),
            jax_versions.naming_both(self.path, self.jax_version),
        ):
            return jax_versions.deserialize(data)

    def load(
        self, implementation: Implementation = "auto", mesh: Mesh | None = None
    ) -> tuple[tuple[Array, ...], dict[str, Table]]:
        """The parameters, and the tables with the kernels of this machine."""
        specs = {path: s.placed(implementation, mesh) for path, s in self.manifest.tables.items()}
        everywhere = mesh and NamedSharding(mesh, PartitionSpec())
        wanted = {
            parameter_key(i): jax.ShapeDtypeStruct(p.shape, jnp.dtype(p.dtype), sharding=everywhere)
            for i, p in enumerate(self.manifest.parameters)
        }
        parameter_keys = list(wanted)
        for index, spec in enumerate(specs.values()):
            allocation.check_fits(spec)
            wanted |= {table_key(index, name): a for name, a in spec.abstract_arrays().items()}
        arrays = allocation.on_huge_pages(self.folder.read_arrays(wanted))
        tables = {
            path: Table({name: arrays[table_key(i, name)] for name in spec.abstract_arrays()}, spec)
            for i, (path, spec) in enumerate(specs.items())
        }
        return tuple(arrays[key] for key in parameter_keys), tables


def snapshot_path(run: str | Location, number: int) -> Location:
    return paths.locate(run) / SNAPSHOTS / f"{number:08d}"


def keys_file(stage: int) -> str:
    return f"keys{stage}.jaxexport"


def parameter_key(index: int) -> str:
    return f"parameter{index}"


def table_key(index: int, column: str) -> str:
    return f"table{index}_{column}"


def snapshots(run: str | Location) -> list[Location]:
    """The artifacts of a training run, oldest first."""
    return numbered.folders(paths.locate(run) / SNAPSHOTS)


def held(run: str | Location) -> Location | None:
    """The snapshot to which the run is rolled back, if it is."""
    marker = paths.locate(run) / SNAPSHOTS / HOLD
    if (content := files.read(marker)) is None:
        return None
    with folders.reporting_damage(marker):
        return snapshot_path(run, msgspec.json.decode(content)["snapshot"])


def find(path: str | Location) -> Location:
    """`path` if it is an artifact; if it is a training run, the snapshot that it serves."""
    if folders.exists(path := paths.locate(path)):
        return path
    if snapshot := held(path):
        return snapshot
    if not (found := snapshots(path)):
        cause = "holds no published model" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {cause}")
    return found[-1]
