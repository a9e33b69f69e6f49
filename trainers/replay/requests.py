"""Events as requests, in pages of one shape, so that each scoring function compiles once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jmemlayer.serving.encoding.features import Encoding, Tokens
from jmemlayer.trainers.model.batches import Batcher
from jmemlayer.trainers.replay.history import History

PAGE = 256


class Page(NamedTuple):
    events: np.ndarray  # int[PAGE]: positions in the log. The last is repeated as padding.
    inputs: dict[str, Any]
    item_tokens: Tokens
    user_tokens: Tokens | None


class Requests:
    """Reads a history's events in order, with the columns of `encoding`."""

    def __init__(self, history: History, encoding: Encoding) -> None:
        self._history, self._columns = history, encoding.columns
        # Only its layout of the events is used, and not its pool.
        self._batcher = Batcher(history.encoding, history.items, history.users, PAGE, 0, 0)
        self._page: Page | None = None

    def pages(self, start: int, stop: int) -> Iterator[tuple[Page, slice]]:
        """The pages that hold these events, each with the part of it that they are."""
        for first in range(start - start % PAGE, stop, PAGE):
            if self._page is None or self._page.events[0] != first:
                self._page = self._read(first)
            yield self._page, slice(max(start - first, 0), min(stop - first, PAGE))

    def _read(self, first: int) -> Page:
        events = self._history.events
        rows = np.minimum(np.arange(first, first + PAGE), len(events) - 1)
        batches = self._batcher.stack(events.take(rows), 1).batches
        inputs, _, _, items, users = jax.tree.map(lambda x: x[0, :PAGE], batches)
        inputs = {name: inputs[name] for name in self._columns}
        return Page(rows, inputs, items.tokens, users and users.tokens)
