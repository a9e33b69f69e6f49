"""The table's kernels, in the implementation that suits the device. `xla` defines their meaning.

The choice is made as each program is compiled, so a table may move between devices.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jmemlayer.jax_internals import deferred
from jmemlayer.jax_internals.deferred import Target, Type
from jmemlayer.jax_internals.tracing import is_tracing
from jmemlayer.kernels import composed, hashing, xla

Implementation = Literal["auto", "numba", "pallas", "pallas_interpret", "xla"]

# Compute capabilities: from the A100 to the B200. The kernels are compiled and checked for each.
_PALLAS_GPUS = {"8.0", "8.9", "9.0", "10.0"}
_MODULES = {"numba": "numba", "pallas": "pallas", "pallas_interpret": "pallas", "xla": "xla"}
_PLATFORMS = {"numba": "cpu", "pallas": "gpu"}  # The other implementations run anywhere.


def check(implementation: Implementation, device: jax.Device) -> None:
    """Raises `ValueError` unless `implementation` runs on `device`."""
    if implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be one of {get_args(Implementation)}, not {implementation!r}"
        )
    # Under `eval_shape`, a table may be meant for a compiler that targets another machine.
    if not is_tracing():
        resolve(implementation, Target.of(device))


def resolve(implementation: Implementation, target: Target) -> Implementation:
    """The implementation to run on `target`. One asked for by name either runs or raises."""
    if implementation == "auto":
        if target.platform == "cpu":
            return "numba"
        return "pallas" if target.compute_capability in _PALLAS_GPUS else "xla"
    needs = _PLATFORMS.get(implementation)
    if needs and target.platform not in (needs, None):
        raise ValueError(
            f"implementation={implementation!r} needs a {needs.upper()}, but the table is used on"
            f" a {str(target.platform).upper()}. Create or restore it with implementation='auto',"
            " or with 'pallas_interpret' to check the GPU kernels on a CPU."
        )
    return implementation


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernels of one implementation. Each means what its namesake in `xla.py` does."""

    implementation: Implementation

    def probe(
        self,
        tags: Array,
        keys: Array,
        query_tags: Array,
        query_keys: Array,
        homes: Array,
        /,
        **window: int,
    ) -> Array:
        operands = tags, keys, query_tags, query_keys, homes
        return self._call("probe", [(homes.shape, jnp.int32)], operands, 2, window)[0]

    def oldest(self, stamps: Array, homes: Array, **window: int) -> list[Array]:
        results = [(homes.shape, jnp.int32), (homes.shape, jnp.uint32)]
        return self._call("oldest", results, (stamps, homes), 1, window)

    def gather(self, column: Array, slots: Array) -> Array:
        rows = slots.shape + column.shape[1:], column.dtype
        return self._call("gather", [rows], (column, slots), 1)[0]

    def gather_dequantized(self, codes: Array, scales: Array, slots: Array) -> Array:
        rows = slots.shape + codes.shape[1:], jnp.float32
        return self._call("gather_dequantized", [rows], (codes, scales, slots), 2)[0]

    def scatter(self, column: Array, slots: Array, values: Array) -> Array:
        return self._call("scatter", [(column.shape, column.dtype)], (column, slots, values))[0]

    def argmax_by_key(self, keys: Array, ranks: Array) -> Array:
        return self._call("argmax_by_key", [(ranks.shape, jnp.int32)], (keys, ranks))[0]

    def locate(self, tags: Array, keys: Array, query_keys: Array, /, **window: int) -> list[Array]:
        """The hash and then `probe`, in a whole table: the slots, hits, homes and tags."""
        return self._call("locate", _located(query_keys), (tags, keys, query_keys), 2, window)

    def assign(
        self, *operands: Array, known: Any = None, rows: Any = None, **layout: int
    ) -> list[Array]:
        """It is defined in `composed.py`."""
        *columns, query_keys, ranks, stamps, _ = operands
        flags = ranks.shape, bool
        results = [*_types_of(*columns, ranks, ranks, stamps), flags, *_types_of(query_keys)]
        results += [] if rows is None else [*_types_of(rows[0]), flags, flags]
        return self._call("assign", results, (*operands, known, rows), None, layout)

    def locate_dequantized(
        self,
        tags: Array,
        keys: Array,
        codes: Array,
        scales: Array,
        query_keys: Array,
        **window: int,
    ) -> list[Array]:
        """`locate`'s results, and then `gather_dequantized`'s."""
        rows = query_keys.shape[:1] + codes.shape[1:], jnp.float32
        operands = tags, keys, codes, scales, query_keys
        return self._call("locate_dequantized", [*_located(query_keys), rows], operands, 4, window)

    def sum_to_leaders(self, values: Array, leaders: Array) -> Array:
        return self._call("sum_to_leaders", _types_of(values), (values, leaders))[0]

    def chain(self, leaders: Array) -> Array:
        return self._call("chain", _types_of(leaders), (leaders,))[0]

    def sum_chains(
        self, rows: Array, following: Array, heads: Array, shares: xla.Shares | None
    ) -> Array:
        sums = heads.shape + rows.shape[1:], jnp.float32
        return self._call("sum_chains", [sums], (rows, following, heads, shares))[0]

    def inspect_rows(self, rows: Array, live: Array) -> list[Array]:
        return self._call("inspect_rows", _types_of(live, live), (rows, live), 0)

    def initialize(
        self, rows: Array, keys: Array, wanted: Array, values: hashing.InitialValues
    ) -> Array:
        operands = rows, keys, wanted
        return self._call("initialize", _types_of(rows), operands, 0, {"values": values})[0]

    def round_trip(self, rows: Array) -> Array:
        """It is defined in `quantization.py`."""
        return self._call("round_trip", [(rows.shape, jnp.float32)], (rows,), 0)[0]

    def keep_finite(self, new: list[Array], old: list[Array]) -> list[Array]:
        return self._call("keep_finite", [*_types_of(*new), (new[0].shape[:1], bool)], (new, old))

    def compact(self, flags: Array) -> list[Array]:
        return self._call("compact", [(flags.shape, jnp.int32), ((), jnp.int32)], (flags,))

    def pool(
        self, rows: Array, slots: Array, offsets: Array, extras: dict[str, Array], missing: Any
    ) -> Array:
        """It is defined in `composed.py`."""
        sums = (offsets.shape[0] - 1, rows.shape[1]), jnp.float32
        return self._call(
            "pool", [sums], (rows, slots, offsets, extras), None, {"missing": missing}
        )[0]

    def descend(
        self, columns: dict[str, Array], keys: Array, slots: Array, *others: Any, **options: Any
    ) -> list[Array]:
        """It is defined in `composed.py`."""
        results = [*_types_of(*jax.tree.leaves(columns)), (slots.shape, bool)]
        return self._call("descend", results, (columns, keys, slots, *others), None, options)

    def tally(
        self, counters: Array, shared: list[Array], arrays: list[Array], conclude: Any, dtypes: Any
    ) -> list[Array]:
        results = [*_types_of(counters), *(((), dtype) for dtype in dtypes)]
        options = {"conclude": conclude, "dtypes": dtypes}
        return self._call("tally", results, (counters, shared, arrays), None, options)

    def search(
        self, rows: Array, scales: Array, allowed: Array, start: Array, queries: Array, *, k: int
    ) -> tuple[Array, Array]:
        """It is defined in `xla_search.py`."""
        shape = queries.shape[0], k
        results: list[Type] = [(shape, jnp.float32), (shape, jnp.int32)]
        operands = rows, scales, allowed, start, queries
        scores, slots = self._call("search", results, operands, None, {"k": k})
        return scores, slots

    def _call(
        self,
        name: str,
        results: list[Type],
        operands: tuple[Any, ...],
        columns: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> list[Array]:
        """A kernel that only reads takes its `columns` first, and the batch after them."""
        arrays, structure = jax.tree.flatten(operands)
        choice = _Choice(self.implementation, name, structure, tuple((options or {}).items()))
        return deferred.call(choice, results, *arrays, shared=columns)


@dataclasses.dataclass(frozen=True)
class _Choice:
    implementation: Implementation
    name: str
    structure: Any  # Of the operands, which may be lists or dicts of arrays.
    options: tuple[tuple[str, Any], ...]

    def __call__(self, target: Target) -> Callable[..., Any]:
        implementation = resolve(self.implementation, target)
        function = _load(implementation, self.name)

        def kernel(*arrays: Array) -> Any:
            return function(*self.structure.unflatten(arrays), **dict(self.options))

        if implementation == "xla" and target.platform == "gpu" and self.name.startswith("gather"):
            # On a GPU, XLA would repeat the read inside each fusion that uses it. Some of those
            # come after the column is written, so it would copy the column to keep the old one.
            return lambda *operands: jax.lax.optimization_barrier(kernel(*operands))
        return kernel


def _load(implementation: Implementation, name: str) -> Callable[..., Any]:
    """The implementation's own kernel, or else one made of its smaller ones, or else XLA's."""
    # Numba and Pallas are slow to import, so each waits until a program needs it.
    module = importlib.import_module(f"jmemlayer.kernels.{_MODULES[implementation]}")
    if not hasattr(module, name):
        if hasattr(composed, name):
            return functools.partial(getattr(composed, name), Kernels(implementation))
        return getattr(xla, name)
    if implementation == "pallas_interpret":
        return functools.partial(getattr(module, name), interpret=True)
    return getattr(module, name)


def _types_of(*arrays: Array) -> list[Type]:
    return [(array.shape, array.dtype) for array in arrays]


def _located(query_keys: Array) -> list[Type]:
    return [(query_keys.shape[:1], dtype) for dtype in (jnp.int32, bool, jnp.int32, jnp.uint32)]
