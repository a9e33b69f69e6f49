"""Asks several servers at once, in one compiled call that shares whatever they have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay.learner import Learner
from jmemlayer.trainers.replay.requests import Pairs, Request
from jmemlayer.trainers.replay.servers import Direct, PendingList, Scored
from jmemlayer.trainers.replay.shortlists import Shortlister


class Panel:
    """The servers that answer directly from a learner's state."""

    def __init__(self, learner: Learner, servers: Sequence[Direct]) -> None:
        self._servers, self._keys = servers, learner.experiment.log.keys
        self._shortlister, self._score = Shortlister(learner), learner.compiled(self._traced)

    def score(self, pairs: Pairs) -> list[Scored]:
        """Each server's answer, while it is being computed."""
        return self._score(pairs.inputs, [server.gather(pairs) for server in self._servers])

    def recommend(self, request: Request) -> list[PendingList]:
        """Each server's list. It is ranked while the trainer prepares its next step."""
        rankings: dict[bytes, Any] = {}  # Servers that lack the same items share a search.

        def start(number: int, lacking: np.ndarray) -> PendingList:
            if (key := lacking.tobytes()) not in rankings:
                excluded = np.append(request.excluded, self._keys[lacking])
                shortlist = self._shortlister(request._replace(excluded=excluded))
                rankings[key] = shortlist, self.score(shortlist.pairs)
            shortlist, answers = rankings[key]
            found = shortlist.has_wanted and request.wanted not in lacking
            return lambda: (shortlist.best(np.asarray(answers[number].scores)[:, 0]), found)

        return [start(n, server.lacking(request.time)) for n, server in enumerate(self._servers)]

    def _traced(self, model: Model, inputs: Any, gathered: Sequence[Any]) -> list[Scored]:
        servers = zip(self._servers, gathered, strict=True)
        return [server.traced(model, inputs, own) for server, own in servers]
