"""Puts the exported stages of a model back together around a way to read its tables."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, export
from jax.sharding import NamedSharding, PartitionSpec

from jmemlayer.jax_internals import compiler_options, program_cache, trace_cache
from jmemlayer.serving.artifacts import tensors
from jmemlayer.serving.artifacts.manifest import Manifest
from jmemlayer.table.ids import Int64
from jmemlayer.table.lookups import miss
from jmemlayer.table.results import Lookup
from jmemlayer.table.table import Table


class Programs:
    """What is compiled for one model: ahead of time, so that no lock is held meanwhile."""

    def __init__(
        self,
        manifest: Manifest,
        functions: Sequence[export.Exported],
        parameters: Sequence[Array],
        tables: dict[str, Table],
    ) -> None:
        self._manifest, self._functions = manifest, [function.call for function in functions]
        self._identity = identity_of(manifest, functions)
        self._state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
            (parameters, tables),
        )
        self._whole = everywhere(tables.values())
        self._scores: dict[tuple[int, bool], Any] = {}

    def score(self, size: int, pairs: bool) -> Any:
        if (size, pairs) not in self._scores:
            inputs = [
                tensors.abstract(t, *((size, 1) if pairs else (1, 1 if t.per_request else size)))
                for t in self._manifest.inputs
            ]
            inputs = [x.update(sharding=self._whole) for x in inputs]
            with program_cache.enabled():
                self._scores[size, pairs] = self._compile(inputs)
        return self._scores[size, pairs]

    def _compile(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> Any:
        options = compiler_options.for_small_operations()
        run = jax.jit(self._run, out_shardings=self._whole, compiler_options=options)
        return trace_cache.compiled(self._identity, run, *self._state, inputs)

    def _run(
        self, parameters: Sequence[Array], tables: dict[str, Table], inputs: Sequence[Array]
    ) -> tuple[Array, ...]:
        def read(path: str, ids: Any) -> Any:
            return tables[path].read(ids)

        return run_stages(self._manifest, self._functions, read, parameters, inputs)


def identity_of(manifest: Manifest, functions: Iterable[export.Exported]) -> Any:
    """What decides the programs that are made from these parts of an artifact."""
    return manifest.reads, [hashlib.sha256(f.mlir_module_serialized).digest() for f in functions]


def everywhere(tables: Iterable[Table]) -> Any:
    """On a mesh, the layout in which one program hands arrays to the next; otherwise None."""
    placement = next((table.spec.placement for table in tables), None)
    return placement and NamedSharding(placement.mesh, PartitionSpec())


def check_stages(manifest: Manifest, functions: Sequence[Callable[..., Any]]) -> None:
    """Raises unless `functions` take and return what `manifest` says. Nothing is computed."""

    def read(path: str, ids: Int64) -> Lookup:
        return miss(manifest.tables[path], ids.shape)

    parameters = [jax.ShapeDtypeStruct(p.shape, p.dtype) for p in manifest.parameters]
    inputs = [tensors.abstract(t, 1, 1 if t.per_request else 2) for t in manifest.inputs]
    run = functools.partial(run_stages, manifest, functions, read)
    outputs = [(x.dtype.name, x.shape[2:]) for x in jax.eval_shape(run, parameters, inputs)]
    if outputs != [(tensor.dtype, tensor.shape) for tensor in manifest.outputs]:
        raise ValueError(f"its outputs are {outputs}")


def run_stages(
    manifest: Manifest,
    functions: Sequence[Callable[..., Any]],
    read: Callable[[str, Int64], Lookup],
    parameters: Sequence[Array],
    inputs: Sequence[Any],
) -> tuple[Array, ...]:
    """`functions` has each stage's keys and then the score; `read` takes a table's path."""
    lookups: list[tuple[Array, ...]] = []
    for keys_of in functions[:-1]:
        for keys in keys_of(tuple(parameters), tuple(inputs), tuple(lookups)):
            rows, found, features = read(manifest.reads[len(lookups)].table, Int64(keys))
            lookups.append((rows, found, features.words))
    return functions[-1](tuple(parameters), tuple(inputs), tuple(lookups))
