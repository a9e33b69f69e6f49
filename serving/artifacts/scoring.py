"""Puts the exported stages of a model back together around a way to read its tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jmemlayer.serving.artifacts import tensors
from jmemlayer.serving.artifacts.artifact import Manifest
from jmemlayer.table.ids import Int64
from jmemlayer.table.lookups import miss
from jmemlayer.table.results import Lookup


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
