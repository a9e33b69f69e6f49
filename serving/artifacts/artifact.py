"""Finds artifacts, and reads their parts."""

from __future__ import annotations

import dataclasses
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import msgspec
from jax import Array, export
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmemlayer.deltas import logs
from jmemlayer.deltas.message import Position
from jmemlayer.kernels import Implementation
from jmemlayer.serving.artifacts import jax_versions
from jmemlayer.serving.artifacts.manifest import FORMAT as FORMAT
from jmemlayer.serving.artifacts.manifest import ID as ID
from jmemlayer.serving.artifacts.manifest import VERSION as VERSION
from jmemlayer.serving.artifacts.manifest import Manifest as Manifest
from jmemlayer.serving.artifacts.manifest import Read as Read
from jmemlayer.serving.artifacts.manifest import Tensor as Tensor
from jmemlayer.storage import folders, numbered, paths
from jmemlayer.table import allocation
from jmemlayer.table.table import Table

SNAPSHOTS = "snapshots"
SCORE, PORTABLE = "score.jaxexport", "portable.jaxexport"


@dataclasses.dataclass(frozen=True)
class Stream:
    """Where a snapshot stands in its run's log."""

    position: Position  # It includes every message up to here.
    ahead: bool  # It also has changes that no message had yet.
    log: str  # A URL with no password; or a folder, which may be relative to the run.
    created_at: float  # Unix time.

    def location(self, run: Path) -> str | Path:
        return self.log if logs.is_url(self.log) else run / self.log


class Artifact:
    """A published model on disk, whose parts are read and verified when asked for."""

    def __init__(self, path: str | Path) -> None:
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
        return f"crc32 {zlib.crc32((self.path / folders.MANIFEST).read_bytes())}"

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


def snapshot_path(run: str | Path, number: int) -> Path:
    return Path(run) / SNAPSHOTS / f"{number:08d}"


def keys_file(stage: int) -> str:
    return f"keys{stage}.jaxexport"


def parameter_key(index: int) -> str:
    return f"parameter{index}"


def table_key(index: int, column: str) -> str:
    return f"table{index}_{column}"


def snapshots(run: str | Path) -> list[Path]:
    """The artifacts of a training run, oldest first."""
    return numbered.folders(Path(run) / SNAPSHOTS)


def find(path: str | Path) -> Path:
    """`path` if it is an artifact; if it is a training run, its newest."""
    if (paths.local(path) / folders.MANIFEST).exists():
        return Path(path)
    if not snapshots(path):
        cause = "holds no published model" if Path(path).exists() else "does not exist"
        raise FileNotFoundError(f"{path} {cause}")
    return snapshots(path)[-1]
