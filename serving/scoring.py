"""Puts the exported stages of a model back together around a way to read its tables."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jmemlayer.ids import Int64
from jmemlayer.results import Lookup
from jmemlayer.serving.artifact import Manifest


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
