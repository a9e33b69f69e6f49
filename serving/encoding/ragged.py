"""Lists of unequal lengths, held end to end so that a long one takes no room from the others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Ragged(NamedTuple):
    """A list of tokens for each row.

    >>> Ragged(np.array([7, 8, 9]), np.array([2, 0, 1])).padded(2)[0].tolist()
    [[7, 8], [0, 0], [9, 0]]
    """

    tokens: np.ndarray  # int64[sum of counts]
    counts: np.ndarray  # int64[rows]

    @classmethod
    def from_rows(cls, tokens: np.ndarray, rows: np.ndarray, size: int) -> Ragged:
        """Groups `tokens` by their `rows`, which are in order, into `size` lists."""
        return cls(tokens, np.bincount(rows, minlength=size))

    @classmethod
    def from_padded(cls, ids: np.ndarray, weights: np.ndarray) -> Ragged:
        return cls(ids[weights > 0], np.count_nonzero(weights, axis=1))

    @classmethod
    def gather(cls, tokens: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Ragged:
        """The lists that begin at `starts` among `tokens`."""
        return cls(tokens[spans(starts, counts)], counts)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    def take(self, rows: np.ndarray) -> Ragged:
        return Ragged.gather(self.tokens, self.starts[rows], self.counts[rows])

    def first(self, most: int) -> Ragged:
        """Cuts each list to `most` tokens."""
        if self.counts.max(initial=0) <= most:
            return self
        return Ragged.gather(self.tokens, self.starts, np.minimum(self.counts, most))

    def padded(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Each list's first `width` tokens and then zeros, with equal weights that sum to 1."""
        tokens, counts = self.first(width)
        if width == 1 and len(tokens) == len(counts):
            return tokens[:, None], np.ones((len(counts), 1), np.float32)
        places = spans(np.arange(len(counts)) * width, counts)
        ids = np.zeros((len(counts), width), np.int64)
        weights = np.zeros((len(counts), width), np.float32)
        ids.ravel()[places] = tokens
        weights.ravel()[places] = np.repeat(1 / np.maximum(counts, 1).astype(np.float32), counts)
        return ids, weights


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges from each start, joined: starts 10 and 20 with counts 2 and 1 give 10, 11, 20."""
    skipped = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return skipped + np.arange(len(skipped))
