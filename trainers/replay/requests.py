"""Events as requests, in pages of one shape, so that each scoring function compiles once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.replay.log import ReplayLog

PAGE = 256


class Page(NamedTuple):
    events: np.ndarray  # int[PAGE]: positions in the log. The last is repeated as padding.
    items: np.ndarray  # Each one's item, as a position in the log's `keys`.
    inputs: dict[str, Any]
    item_tokens: Tokens
    user_tokens: Tokens | None


class Requests:
    """Reads a log's events in order, as the inputs of `schema`."""

    def __init__(self, log: ReplayLog, schema: Schema) -> None:
        self._events, self._items = log.events, log.event_items
        self._batcher = Batcher(schema, log.dataset.items, log.dataset.users, PAGE, start=0)
        self._page: Page | None = None

    def pages(self, start: int, stop: int) -> Iterator[tuple[Page, slice]]:
        """The pages that hold these events, each with the part of it that they are."""
        for first in range(start - start % PAGE, stop, PAGE):
            if self._page is None or self._page.events[0] != first:
                self._page = self._read(first)
            yield self._page, slice(max(start - first, 0), min(stop - first, PAGE))

    def _read(self, first: int) -> Page:
        rows = np.minimum(np.arange(first, first + PAGE), len(self._events) - 1)
        batches = self._batcher.without_pools(self._events[rows])
        inputs, _, _, items, users = jax.tree.map(lambda x: x[0, :PAGE], batches)
        return Page(rows, self._items[rows], inputs, items.tokens, users and users.tokens)
