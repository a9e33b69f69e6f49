"""Everything about a table that is fixed while a program is compiled."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmemlayer import kernels
from jmemlayer.table import eviction
from jmemlayer.table.eviction import Eviction
from jmemlayer.table.geometry import Geometry, check_count

MAX_DIM = 2**20
MAX_FEATURES = 2**16
ROW_DTYPES = ("float32", "bfloat16", "int8")
BOOKKEEPING = ("tags", "keys", "stamps", "tiers")  # The other columns belong to the slot's ID.
CLOCK, WRITES, SIZE = range(3)  # The counters.


class Column(NamedTuple):
    """An array with one entry of `shape` for each slot."""

    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axes over which buckets are sharded."""

    mesh: Mesh
    axes: tuple[str, ...]

    @classmethod
    def over(cls, mesh: Mesh | None, axes: str | Sequence[str] | None) -> Placement | None:
        if mesh is None:
            if axes is not None:
                raise ValueError("axes= needs mesh=")
            return None
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
        names = mesh.axis_names if axes is None else (axes,) if isinstance(axes, str) else axes
        if not names or len(set(names) & set(mesh.axis_names)) != len(names):
            raise ValueError(f"axes must be distinct names from {mesh.axis_names}, not {axes!r}")
        return cls(mesh, tuple(names))

    @property
    def num_shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """A table's shape and options: all of it but the arrays."""

    geometry: Geometry
    dim: int
    dtype: str  # Of the rows.
    num_features: int
    eviction: Eviction
    admission: float = 1.0
    shares_home: bool = False  # An ID with no slot uses the row in its home slot.
    state: tuple[Column, ...] = ()  # The columns that hold an optimizer's state.
    implementation: kernels.Implementation = "xla"
    placement: Placement | None = None
    frozen: bool = False  # A read-only int8 table, with nothing that only writing needs.

    def __post_init__(self) -> None:
        check_count("dim", self.dim, MAX_DIM)
        check_count("num_features", self.num_features, MAX_FEATURES, 0)
        if self.dtype not in ROW_DTYPES or not isinstance(self.shares_home, bool):
            raise ValueError(f"no table has dtype={self.dtype!r}, shares_home={self.shares_home!r}")
        if not isinstance(self.frozen, bool) or (self.frozen and not self.is_int8):
            raise ValueError(f"no table has dtype={self.dtype!r}, frozen={self.frozen!r}")
        if not isinstance(self.eviction, eviction.LRU | eviction.TTL | None):
            raise TypeError(
                f"eviction must be jml.LRU(), jml.TTL(...) or None, not {self.eviction!r}"
            )
        if not isinstance(self.admission, numbers.Real) or not 0 <= self.admission <= 1:
            raise ValueError(f"admission must be a probability, not {self.admission!r}")
        for name, kind in (("dim", int), ("num_features", int), ("admission", float)):
            object.__setattr__(self, name, kind(getattr(self, name)))  # NumPy's are not JSON.

    @property
    def is_int8(self) -> bool:
        """Whether each row is int8 codes and a scale."""
        return self.dtype == "int8"

    @property
    def read_dtype(self) -> str:
        """Of the rows that a read returns."""
        return "float32" if self.is_int8 else self.dtype

    @property
    def likely_implementation(self) -> kernels.Implementation:
        """What "auto" means on the mesh or the default device. Only speed may depend on it."""
        if self.implementation != "auto":
            return self.implementation
        return kernels.resolve("auto", kernels.Target.of(first_device(self.placement)))

    @property
    def on_one_cpu(self) -> bool:
        """Whether the table is whole on a CPU, for which some operations have a faster form."""
        return self.placement is None and self.likely_implementation == "numba"

    @property
    def batch_kernels(self) -> kernels.Kernels:
        """For work on a whole batch. On a mesh, only XLA can leave that spread over the devices."""
        return kernels.Kernels("xla" if self.placement else self.implementation)

    @functools.cached_property
    def columns(self) -> tuple[Column, ...]:
        wanted = {
            Column("tags", (), "uint16"): True,
            Column("keys", (2,), "uint32"): True,
            Column("stamps", (), "uint32"): not self.frozen,
            Column("tiers", (), "uint8"): eviction.has_tiers(self.eviction),
            Column("rows", (self.dim,), self.dtype): True,
            Column("scales", (), "float32"): self.is_int8,
            Column("features", (self.num_features, 2), "uint32"): self.num_features > 0,
        }
        return (*(column for column, needed in wanted.items() if needed), *self.state)

    @property
    def counters_name(self) -> str:
        """Names the geometry, so that no checkpoint library can load one table as another."""
        return f"counters_{self.geometry.signature}"

    @property
    def num_shards(self) -> int:
        return self.placement.num_shards if self.placement else 1

    @property
    def shard_slots(self) -> int:
        """Whole buckets. Padding comes last, so a slot has the same number on every mesh."""
        return -(-self.geometry.num_buckets // self.num_shards) * self.geometry.bucket_size

    @property
    def shard_bytes(self) -> int:
        slot_bytes = sum(math.prod(c.shape) * jnp.dtype(c.dtype).itemsize for c in self.columns)
        return self.shard_slots * slot_bytes

    @property
    def block_rows(self) -> dict[str, int]:
        """For each column, the rows that are never divided between devices."""
        return {column.name: self.geometry.bucket_size for column in self.columns}

    def abstract_arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        by_bucket = whole = None
        if self.placement:
            by_bucket = NamedSharding(self.placement.mesh, PartitionSpec(self.placement.axes))
            whole = NamedSharding(self.placement.mesh, PartitionSpec())
        slots = self.shard_slots * self.num_shards
        arrays = {
            name: jax.ShapeDtypeStruct((slots, *shape), jnp.dtype(dtype), sharding=by_bucket)
            for name, shape, dtype in self.columns
        }
        return arrays | {self.counters_name: jax.ShapeDtypeStruct((3,), np.uint32, sharding=whole)}

    def check_arrays(self, arrays: Mapping[str, Any]) -> None:
        """Raises unless `arrays` have this table's shapes, which a checkpoint library can upset."""
        slots = self.shard_slots * self.num_shards
        for name, shape, _ in self.columns:
            if arrays[name].shape != (slots, *shape):
                raise ValueError(
                    f"this table's {name} have shape {arrays[name].shape}, not {(slots, *shape)}:"
                    " was a checkpoint of another capacity, dim or mesh restored into it? Restore"
                    " that into a model with the options that it was saved with, and then change"
                    " the capacity with `layer.load(jml.resize(layer.table, capacity))`."
                )

    def quantized(self, writable: bool = False) -> TableSpec:
        spec = dataclasses.replace(self, dtype="int8", state=())
        return (
            spec
            if writable
            else dataclasses.replace(spec, eviction=None, admission=1.0, frozen=True)
        )

    def placed(
        self,
        implementation: kernels.Implementation = "auto",
        mesh: Mesh | None = None,
        axes: str | Sequence[str] | None = None,
    ) -> TableSpec:
        """This table on `mesh`, or on the default device, with kernels that run there."""
        placement = Placement.over(mesh, axes)
        kernels.check(implementation, first_device(placement))
        spec = dataclasses.replace(self, implementation=implementation, placement=placement)
        if spec.shard_slots * spec.num_shards >= 2**31:
            raise ValueError("padded to whole buckets a device, the table passes 2**31 slots")
        return spec

    def to_json(self) -> dict[str, Any]:
        """What is stored with the data: everything but the kernels and the devices."""
        return {
            "geometry": dataclasses.asdict(self.geometry),
            "dim": self.dim,
            "dtype": self.dtype,
            "num_features": self.num_features,
            "eviction": eviction.to_json(self.eviction),
            "admission": self.admission,
            "shares_home": self.shares_home,
            "state": [[name, list(shape), dtype] for name, shape, dtype in self.state],
            # Unless it says otherwise, a stored int8 table is frozen.
            **({"frozen": False} if self.is_int8 and not self.frozen else {}),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TableSpec:
        """Raises for anything that `to_json` could not have written."""
        state = tuple(
            Column(str(name), tuple(map(operator.index, shape)), jnp.dtype(dtype).name)
            for name, shape, dtype in stored["state"]
        )
        parsed: dict[str, Any] = {
            "geometry": Geometry(**stored["geometry"]),
            "eviction": eviction.from_json(stored["eviction"]),
            "state": state,
            "frozen": stored.get("frozen", stored["dtype"] == "int8"),
        }
        return cls(**(stored | parsed))


def first_device(placement: Placement | None) -> jax.Device:
    if placement:
        return placement.mesh.devices.flat[0]
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
