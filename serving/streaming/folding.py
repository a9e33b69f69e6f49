"""Rebuilds the state that predictors hold, from a snapshot and the deltas after it.

A trainer that stops while its own model is held back saves this state as its last snapshot.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from jax.sharding import Mesh

from jmemlayer.deltas import logs, message
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.artifacts.manifest import FORMAT, VERSION
from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.storage import folders
from jmemlayer.storage.paths import Location


def fold(
    source: artifact.Artifact,
    log: logs.Log,
    target: Location,
    metrics: dict[str, Any],
    mesh: Mesh | None,
) -> None:
    """Applies any later deltas to `source`, and saves that as `target`. All processes call it."""
    stream = source.stream
    assert stream
    if log.head() <= stream.position.sequence:
        return
    replica = BasePredictor(source, mesh=mesh)
    for position, delta in _following(log, stream.position):
        replica.apply(delta)
        stream = artifact.Stream(position, False, stream.log, time.time(), metrics)
    arrays = {artifact.parameter_key(i): x for i, x in enumerate(replica.parameters)}
    blocks: dict[str, int] = {}
    for index, path in enumerate(source.manifest.tables):
        table = replica.tables[path]
        arrays |= {artifact.table_key(index, k): v for k, v in table.arrays.items()}
        blocks |= {artifact.table_key(index, k): v for k, v in table.spec.block_rows.items()}
    about = source.folder.about | {"stream": dataclasses.asdict(stream)}
    files = {name: source.folder.read_file(name) for name in source.folder.file_names}
    folders.write(target, FORMAT, VERSION, about, arrays, blocks, files)


def _following(
    log: logs.Log, reached: message.Position
) -> Iterator[tuple[message.Position, message.Delta]]:
    """Yields the deltas after `reached`, stopping at one that is missing or damaged."""
    while read := log.read(reached.sequence):
        for data in read:
            try:
                position, delta = message.decode(data)
            except folders.FormatError:
                return
            if position != (reached.epoch, reached.sequence + 1):
                return
            yield (reached := position), delta
