"""The artifact's format: what its manifest says, and how its parts are read."""

from __future__ import annotations

import dataclasses
import math
import zlib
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
from jmemlayer.storage import folders, numbered, paths
from jmemlayer.table import allocation
from jmemlayer.table.spec import TableSpec
from jmemlayer.table.table import Table

FORMAT, VERSION = "jmemlayer artifact", 1
SNAPSHOTS = "snapshots"
SCORE, PORTABLE = "score.jaxexport", "portable.jaxexport"
ID = "int64"  # The dtype of an `Int64`, which is passed as its words.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An input or an output, whose `shape` leaves out the leading axis; or a parameter."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    per_request: bool = False

    def __post_init__(self) -> None:
        if jnp.dtype(self.dtype).name != self.dtype:
            raise ValueError(f"{self.dtype!r} is not the name of a dtype")


@dataclasses.dataclass(frozen=True)
class Read:
    """One lookup of the model. Its IDs may depend on the lookups of earlier stages."""

    table: str
    stage: int


@dataclasses.dataclass(frozen=True)
class Stream:
    """Where a snapshot stands in its run's log."""

    position: Position  # It includes every message up to here.
    ahead: bool  # It also has changes that no message had yet.
    log: str  # A URL with no password; or a folder, which may be relative to the run.
    created_at: float  # Unix time.

    def location(self, run: Path) -> str | Path:
        return self.log if logs.is_url(self.log) else run / self.log


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The exported functions take tuples of arrays in the order of these fields."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    returns_dict: bool
    parameters: tuple[Tensor, ...]
    tables: dict[str, TableSpec]  # By the layer's path.
    reads: tuple[Read, ...]  # In order of stage.
    encoding: Any  # JSON, or None.
    caches: tuple[str, ...] = ()  # The tables that are `MemoryLayer`s.

    @property
    def num_stages(self) -> int:
        return self.reads[-1].stage + 1 if self.reads else 0

    @property
    def parameter_bytes(self) -> int:
        return sum(math.prod(p.shape) * jnp.dtype(p.dtype).itemsize for p in self.parameters)

    @property
    def table_bytes(self) -> int:
        return sum(spec.shard_bytes * spec.num_shards for spec in self.tables.values())

    def to_json(self) -> dict[str, Any]:
        tables = {path: spec.to_json() for path, spec in self.tables.items()}
        return dataclasses.asdict(dataclasses.replace(self, tables={})) | {"tables": tables}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Manifest:
        manifest = cls(
            msgspec.convert(stored["inputs"], tuple[Tensor, ...]),
            msgspec.convert(stored["outputs"], tuple[Tensor, ...]),
            msgspec.convert(stored["returns_dict"], bool),
            msgspec.convert(stored["parameters"], tuple[Tensor, ...]),
            {path: TableSpec.from_json(spec) for path, spec in stored["tables"].items()},
            msgspec.convert(stored["reads"], tuple[Read, ...]),
            stored["encoding"],
            msgspec.convert(stored["caches"], tuple[str, ...]),
        )
        if not all(0 <= read.stage <= index for index, read in enumerate(manifest.reads)):
            raise ValueError("a read's stage is out of order")
        if not (manifest.returns_dict or [t.name for t in manifest.outputs] == ["scores"]):
            raise ValueError("several outputs need a dict")
        if all(tensor.per_request for tensor in manifest.inputs):
            raise ValueError("no input has a row for each candidate")
        return manifest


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
