"""The ways to serve a training run, but for the conventional one.

The replay runs the trainer one serving delay behind the requests. So when a server is asked, the
trainer holds exactly what has had time to reach a predictor, and nothing later.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jmemlayer as jml
from jmemlayer import deltas, serving
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.online.index import INDEX
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay.delays import Delays, microseconds
from jmemlayer.trainers.replay.learner import Learner
from jmemlayer.trainers.replay.outcomes import Cost
from jmemlayer.trainers.replay.requests import Pairs, Request
from jmemlayer.trainers.replay.shortlists import TOP, Shortlister

_LEAST = float(np.finfo(np.float32).epsneg)  # No float32 score is nearer to 1, short of 1 itself.


class Scored(NamedTuple):
    """A server's answer for some pairs. The arrays may still be being computed."""

    logits: Array | np.ndarray  # [n, labels]
    scores: Array | np.ndarray  # Their sigmoid, by which `recommend` ranks.
    found: Array | np.ndarray  # bool[n]

    @classmethod
    def of(cls, logits: Array, found: Array) -> Scored:
        return cls(logits, jax.nn.sigmoid(logits), found)


# Waits for a list, and returns its items and whether the wanted item could have been among them.
type PendingList = Callable[[], tuple[np.ndarray, bool]]


class Server(abc.ABC):
    """Answers requests from a learner's present state, as one kind of system would."""

    scores_misses = True  # With the model, as opposed to a fixed score.

    def __init__(self, learner: Learner, shortlister: Shortlister, delays: Delays) -> None:
        self.learner, self.harness, self.log = learner, learner.harness, learner.experiment.log
        self.shortlister, self.delays = shortlister, delays

    def advance(self, now: int) -> None:  # noqa: B027 - most have nothing to do
        """Called before the trainer steps at the time `now`, or requests see it as it is then."""

    @abc.abstractmethod
    def score(self, pairs: Pairs) -> Scored:
        """Scores pairs. Only the answers for those that are due now will be kept."""

    def recommend(self, request: Request) -> PendingList:
        """Starts to rank a shortlist, which goes on while the trainer prepares its next step."""
        shortlist = self.shortlister(request)
        scores = self.score(shortlist.pairs).scores
        return lambda: (shortlist.best(np.asarray(scores)[:, 0]), shortlist.has_wanted)

    def written(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        """`[n, 2]`: the time and the step of the weights from which each served row came."""
        return self.learner.written[items]

    def cost(self, training: Cost) -> Cost:
        """What this system spends, given what the replay's `training` did."""
        return training

    def trainer_times(self, times: np.ndarray) -> np.ndarray:
        """The time of the last step that each request can be served from."""
        return times - microseconds(self.delays.serving_delay)

    def user_rows(self, model: Model, tokens: Tokens | None) -> Array | None:
        """For a system whose user tower runs on each request."""
        return None if tokens is None else self.harness.embed(model, "user", tokens)


class Rounded(Server):
    """The memory layer: the trainer's tables in int8, which is what its deltas give a predictor."""

    def __init__(self, learner: Learner, shortlister: Shortlister, delays: Delays) -> None:
        super().__init__(learner, shortlister, delays)
        self._serve = learner.compiled(self._traced)

    def score(self, pairs: Pairs) -> Scored:
        return self._serve(pairs.inputs)

    def _traced(self, model: Model, inputs: dict[str, Array]) -> Scored:
        with jml.as_served():
            return Scored.of(*self.harness.serve(model, inputs))


class Float(Rounded):
    """The trainer's tables as they are."""

    def _traced(self, model: Model, inputs: dict[str, Array]) -> Scored:
        return Scored.of(*self.harness.serve(model, inputs))


class Towers(Server):
    """No cache: both towers run on every request."""

    def __init__(self, learner: Learner, shortlister: Shortlister, delays: Delays) -> None:
        super().__init__(learner, shortlister, delays)
        self._score = learner.compiled(self._traced)

    def score(self, pairs: Pairs) -> Scored:
        item_tokens = self.log.item_tokens(pairs.items, pairs.times)
        return self._score(pairs.inputs, item_tokens, pairs.user_tokens)

    def written(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.stack([self.trainer_times(times), np.full(len(times), self.learner.steps)], 1)

    def cost(self, training: Cost) -> Cost:
        return self.learner.cost_without_cache

    def _traced(
        self, model: Model, inputs: dict[str, Array], items: Tokens, users: Tokens | None
    ) -> Scored:
        rows = self.harness.embed(model, "item", items)
        logits = self.harness.score_rows(model, inputs, rows, self.user_rows(model, users))
        return Scored.of(logits, jnp.ones(len(rows), bool))


class Streamed(Server):
    """A real predictor, which loads the artifact and applies every delta."""

    def __init__(self, learner: Learner, shortlister: Shortlister, delays: Delays) -> None:
        super().__init__(learner, shortlister, delays)
        self._predictor = serving.Predictor.load(learner.first_artifact)
        learner.subscribers.append(self._receive)

    def score(self, pairs: Pairs) -> Scored:
        self.learner.send()
        outputs = self._predictor.predict(pairs.inputs)
        scores = np.clip(outputs["scores"].astype(np.float64), _LEAST, 1 - _LEAST)
        return Scored(np.log(scores) - np.log1p(-scores), scores, outputs["found"])

    def recommend(self, request: Request) -> PendingList:
        self.learner.send()
        keys, excluded = self.log.keys, jml.int64(request.excluded)
        ids = self._predictor.recommend(request.inputs, TOP, exclude=excluded).ids
        items = np.append(keys.searchsorted(ids), np.full(TOP - len(ids), -1))
        slots = self._predictor.tables[INDEX].locate(jml.int64(keys[request.wanted, None]))
        return lambda: (items, bool(np.asarray(slots)[0] >= 0))

    def _receive(self, delta: deltas.Delta) -> None:
        self._predictor.apply(delta)


class Unstreamed(Streamed):
    """Parameters are streamed, but cached rows wait for the next snapshot."""

    def __init__(self, learner: Learner, shortlister: Shortlister, delays: Delays) -> None:
        super().__init__(learner, shortlister, delays)
        self._interval = microseconds(delays.rebuild_interval)
        self._held: list[deltas.Delta] = []
        self._take_snapshot(learner.experiment.schedule.start)

    def advance(self, now: int) -> None:
        if now // self._interval > self._period:
            self._take_snapshot(now)

    def written(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self._written[items]

    def _receive(self, delta: deltas.Delta) -> None:
        if delta.channel == deltas.Channel.CACHE:
            self._held.append(delta)
        else:
            super()._receive(delta)

    def _take_snapshot(self, now: int) -> None:
        self.learner.send()
        for delta in self._held:
            super()._receive(delta)
        self._held.clear()
        self._written, self._period = self.learner.written.copy(), now // self._interval
