"""What the loop takes its steps from, and the supply of a finite log."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import grain
import numpy as np
import xxhash

from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers import cluster
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.model.batches import Batcher, StepBatch, Steps, steps_per_dispatch
from jmemlayer.trainers.model.template import Template, fit_capacities
from jmemlayer.trainers.reading.catalogue import Catalogue
from jmemlayer.trainers.reading.corpus import Corpus

_READ_AHEAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)


class Supply(Protocol):
    """Every process makes the same calls, and gets its share of the same steps."""

    template: Template
    items: Catalogue
    users: Catalogue
    batcher: Batcher
    identity: dict[str, Any]  # Of the data, as far as it is fixed.
    total: int | None  # The number of events, if it is known.
    dispatch_steps: int  # The steps that are compiled into one call.
    rejected: int  # The records that were set aside.
    ended: bool

    def take(self) -> Steps | None:
        """The next steps; or None, after a wait, if there is nothing to do."""

    def advice(self) -> str:
        """What to do about an item cache that was too small."""

    def notes(self) -> list[str]:
        """What the user should know about their data."""

    def get_state(self) -> Arrays:
        """The position after all that was taken. It is whole in the first process."""


class LogSupply:
    """A finite log, in time order. Its steps depend on nothing but the data and the settings."""

    rejected = 0

    def __init__(
        self,
        corpus: Corpus,
        template: Template,
        batch_size: int,
        share: cluster.Share,
        state: Arrays,
    ) -> None:
        self._log, self._notes, self.template = corpus.log, corpus.notes, template
        self.items, self.users, self._counts = corpus.items, corpus.users, corpus.counts
        self.total: int | None = len(corpus.log)
        self.dispatch_steps = steps_per_dispatch(len(corpus.log), batch_size)
        size = self.dispatch_steps * batch_size
        start, capacity = int(self._log.read(0, 1).time[0]), template.capacities.item_memory
        self.batcher = Batcher(
            template.encoding, self.items, self.users, batch_size, start, capacity, share
        )
        self.identity = {
            "the content of the events": f"{len(self._log):,} events, digest {self._log.digest()}",
            "the content of --items": describe(self.items),
            "the content of --users": describe(self.users),
        }
        self._position = int(state.get("position", 0))
        self.ended = self._position >= len(self._log)
        starts = grain.MapDataset.source(range(self._position, len(self._log), size))
        blocks = starts.map(lambda start: corpus.log.read(start, start + size))
        self._blocks = iter(blocks.to_iter_dataset(_READ_AHEAD))

    def take(self) -> Steps:
        events = next(self._blocks)
        self._position += len(events)
        self.ended = self._position >= len(self._log)
        until = int(events.time[-1]) if self.ended else None
        return self.batcher.stack(events, self.dispatch_steps, until)

    def advice(self) -> str:
        enough = fit_capacities(self._counts, Settings(), False).item_memory
        return f"--capacity {enough}, the default for {self._counts.items:,} items, holds them all."

    def notes(self) -> list[str]:
        return list(self._notes)

    def get_state(self) -> Arrays:
        return {"position": np.array(self._position)}

    def close(self) -> None:
        self._blocks.close()


def dispatches(corpus: Corpus, settings: Settings) -> Iterator[StepBatch]:
    """All the stacked batches that `train` takes from `corpus` on one device."""
    template = Template.of_corpus(corpus, settings)
    with contextlib.closing(
        LogSupply(corpus, template, settings.batch_size, cluster.Share(), {})
    ) as supply:
        while not supply.ended:
            yield supply.take().batches


def describe(catalogue: Catalogue) -> str:
    digest = xxhash.xxh3_64(repr(catalogue.features).encode())
    tokens = (array for pair in catalogue.tokens.values() for array in pair)
    for array in (catalogue.keys, catalogue.arrival, catalogue.retirement, *tokens):
        digest.update(array.tobytes())
    return f"{len(catalogue):,} rows, digest {digest.hexdigest()}"
