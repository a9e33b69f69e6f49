"""The first stage of `recommend`, run on the trainer's own index.

It is the search that a predictor makes, without the deltas in between. A test holds the two to the
same lists.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import jmemlayer as jml
from jmemlayer.serving.artifacts import recommending
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay.learner import Learner
from jmemlayer.trainers.replay.requests import Pairs, Request

TOP = 10
_SIZE = recommending.shortlist_size(TOP)


class Shortlist(NamedTuple):
    pairs: Pairs  # The request beside each shortlisted item.
    found: np.ndarray  # bool[size]: false for padding.
    has_wanted: bool  # Whether the index holds the item of the event that follows.

    def best(self, scores: np.ndarray) -> np.ndarray:
        """The `TOP` items, padded with -1. Equal scores keep the order of the search."""
        rows = np.flatnonzero(self.found & ~np.isnan(scores))
        top = rows[np.argsort(-scores[rows], kind="stable")[:TOP]]
        return np.append(self.pairs.items[top], np.full(TOP - len(top), -1))


class Shortlister:
    """Searches a learner's index."""

    def __init__(self, learner: Learner) -> None:
        self._log, self._retrieval = learner.experiment.log, learner.harness.retrieval
        self._search = learner.compiled(self._traced_search)

    def __call__(self, request: Request) -> Shortlist:
        keys, count = self._log.keys, len(request.excluded)
        size = recommending.EXCLUDED_SIZES[0]
        while size < count:
            size *= 4
        excluded = np.zeros(size, np.int64)
        excluded[:count] = request.excluded
        wanted = jml.int64(keys[request.wanted, None])
        ids, found, inputs, has_wanted = self._search(
            request.inputs, jml.int64(excluded), np.arange(size) < count, wanted
        )
        items = np.minimum(keys.searchsorted(np.asarray(ids)), len(keys) - 1)
        times = np.array([request.time])
        tokens = self._log.item_tokens(items, times), request.user_tokens
        pairs = Pairs(request.inputs | inputs, items, times, *tokens)
        return Shortlist(pairs, np.asarray(found), bool(has_wanted))

    def _traced_search(
        self, model: Model, inputs: Any, excluded: jml.Int64, mask: Array, wanted: jml.Int64
    ) -> tuple[Any, ...]:
        assert self._retrieval.candidates
        table = model.item_index.table
        with jml.as_served():
            query = self._retrieval.query(model, inputs).reshape(-1).astype(jnp.float32)
        best = table.search(query, _SIZE, exclude=excluded, exclude_mask=mask)
        candidates = self._retrieval.candidates(best.ids, table.read(best.ids).features)
        return best.ids, best.found, dict(candidates), table.locate(wanted)[0] >= 0
