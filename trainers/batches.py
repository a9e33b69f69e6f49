"""The arrays that training steps take, as a grain dataset over a corpus."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

import jmemlayer as jml
from jmemlayer.serving.encoding import Tokens
from jmemlayer.trainers.catalogue import Catalogue
from jmemlayer.trainers.corpus import Corpus
from jmemlayer.trainers.events import Events

# Python's share of the time falls with the number of steps that one dispatch runs.
EVENTS_PER_DISPATCH = 8192


class TowerBatch(NamedTuple):
    """Items or users for a tower to compute and cache."""

    ids: jml.Int64  # [n]
    tokens: Tokens  # [n, width]
    mask: Any  # bool[n]
    pool: Any  # bool[n]. A pool row never evicts one that events use.


class StepBatch(NamedTuple):
    """One training step. In `items` and `users`, the events' rows come first, then the pool's."""

    inputs: dict[str, Any]  # As `Encoding.encode` returns them.
    labels: Any  # bool[batch, labels]
    mask: Any  # bool[batch], false for padding
    items: TowerBatch
    users: TowerBatch | None  # None where users have no features.


class Dispatches:
    """A grain source whose elements are several consecutive `StepBatch`es, stacked.

    An element depends on its index alone, so an iterator's state is all that resuming needs.
    """

    def __init__(self, corpus: Corpus, batch_size: int) -> None:
        self._corpus = corpus
        self._batch_size = batch_size
        self._steps = max(1, min(EVENTS_PER_DISPATCH, len(corpus.log)) // batch_size)
        self._events = self._steps * batch_size

    def __len__(self) -> int:
        return -(-len(self._corpus.log) // self._events)

    def __getitem__(self, index: int) -> StepBatch:
        events = self._corpus.log.read(index * self._events, (index + 1) * self._events)
        steps = np.arange(index * self._steps, (index + 1) * self._steps)
        return stack_steps(self._corpus, events, steps, self._batch_size)

    def dataset(self) -> grain.IterDataset[StepBatch]:
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
        return grain.MapDataset.source(self).to_iter_dataset(options)


def stack_steps(corpus: Corpus, events: Events, steps: np.ndarray, batch_size: int) -> StepBatch:
    """Lays `events` out over the numbered `steps`, padded, each with its turn of the pools."""

    def stacked(array: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(steps) * batch_size, *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        return padded.reshape(len(steps), batch_size, *array.shape[1:])

    encoding = corpus.encoding
    columns = {encoding.user: events.user, encoding.item: events.item, **events.features}
    inputs = jax.tree.map(stacked, encoding.encode(columns))
    mask = stacked(np.ones(len(events), bool))
    towers = []
    for catalogue, keys in ((corpus.users, events.user), (corpus.items, events.item)):
        rows = stacked(catalogue.rows_of(keys))
        for name in catalogue.served:
            inputs[name] = catalogue.feature_tokens(name, rows)
        towers.append(_with_pool(catalogue, stacked(keys), rows, mask, steps))
    users, items = towers
    return StepBatch(
        inputs, stacked(events.labels), mask, items, users if corpus.users.features else None
    )


def sweep(catalogue: Catalogue, batch_size: int) -> Iterator[TowerBatch]:
    """The whole catalogue once, in batches of one shape."""
    for start in range(0, len(catalogue), batch_size):
        rows = np.arange(start, start + batch_size)
        mask = rows < len(catalogue)
        rows = np.where(mask, rows, 0)
        yield _tower_batch(catalogue, catalogue.keys[rows], rows, mask, pool=np.ones_like(mask))


def _with_pool(
    catalogue: Catalogue, keys: np.ndarray, rows: np.ndarray, mask: np.ndarray, steps: np.ndarray
) -> TowerBatch:
    size = min(len(catalogue), keys.shape[1])
    pool = (steps[:, None] * size + np.arange(size)) % max(len(catalogue), 1)
    pool_mask = np.broadcast_to(mask.any(axis=1, keepdims=True), pool.shape)
    pairs = ((keys, catalogue.keys[pool]), (rows, pool), (mask, pool_mask))
    keys, rows, live = (np.concatenate(pair, axis=1) for pair in pairs)
    from_pool = np.concatenate([np.zeros_like(mask), pool_mask], axis=1)
    return _tower_batch(catalogue, keys, rows, live, from_pool)


def _tower_batch(
    catalogue: Catalogue, keys: np.ndarray, rows: np.ndarray, mask: np.ndarray, pool: np.ndarray
) -> TowerBatch:
    return TowerBatch(jml.int64(keys), catalogue.tower_tokens(keys, rows), mask, pool)
