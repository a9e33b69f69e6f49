"""What an artifact's manifest says about its model."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import msgspec

from jmemlayer.table.spec import TableSpec

FORMAT, VERSION = "jmemlayer artifact", 2
CANDIDATES = "candidates.jaxexport"
QUERY = "query_"  # Begins the names of the query's files, which are otherwise the scores'.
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
class Index:
    """How the model recommends."""

    table: str  # The one that is searched.
    labels: tuple[str, ...]  # What can rank: outputs, or the columns of "scores".
    id_bytes: int  # The table's last features have this much room for an ID's text.
    reads: tuple[Read, ...]  # The query's.

    @property
    def id_words(self) -> int:
        return self.id_bytes // 8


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
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON, by input.
    index: Index | None = None

    def __post_init__(self) -> None:
        if self.index:
            spec = self.tables[self.index.table]
            if not 0 <= self.index.id_words <= spec.num_features:
                raise ValueError(
                    f"id_bytes={self.index.id_bytes} takes {self.index.id_words} features, and"
                    f" {self.index.table!r} has {spec.num_features}"
                )
            self.ranking(0)

    @property
    def optional(self) -> frozenset[str]:
        """The inputs that a request may leave out."""
        return frozenset(self.defaults)

    @property
    def query(self) -> Manifest:
        """The query, as a model of its own whose one candidate is the number of a label."""
        assert self.index
        return dataclasses.replace(
            self,
            inputs=(Tensor("label", "int32", ()), *(t for t in self.inputs if t.per_request)),
            outputs=(Tensor("scores", "float32", (self.tables[self.index.table].dim,)),),
            reads=self.index.reads,
            index=None,
        )

    def ranking(self, label: int) -> tuple[str, int]:
        """The output, and its column, that has the scores of the index's label of this number."""
        assert self.index
        labels, shapes = self.index.labels, {t.name: t.shape for t in self.outputs}
        if labels and shapes.get("scores") == (len(labels),):
            return "scores", label
        if labels and all(shapes.get(name) in ((), (1,)) for name in labels):
            return labels[label], 0
        raise ValueError(
            f"Retrieval.labels must name outputs that have one number for each candidate, or every"
            f" column of 'scores'. It is {list(labels)}, and the outputs' shapes are {shapes}."
        )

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
        rest = dataclasses.asdict(dataclasses.replace(self, tables={}, index=None))
        return rest | {"tables": tables, "index": self.index and dataclasses.asdict(self.index)}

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
            # Version 1 lacks these two.
            msgspec.convert(stored.get("defaults", {}), dict[str, Any]),
            msgspec.convert(stored.get("index"), Index | None),
        )
        for reads in (manifest.reads, manifest.index.reads if manifest.index else ()):
            if not all(0 <= read.stage <= index for index, read in enumerate(reads)):
                raise ValueError("a read's stage is out of order")
        if not (manifest.returns_dict or [t.name for t in manifest.outputs] == ["scores"]):
            raise ValueError("several outputs need a dict")
        if all(tensor.per_request for tensor in manifest.inputs):
            raise ValueError("no input has a row for each candidate")
        return manifest
