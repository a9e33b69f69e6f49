"""What an artifact's manifest says about its model."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import msgspec

from jmemlayer.table.spec import TableSpec

FORMAT, VERSION = "jmemlayer artifact", 1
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
