"""The ways to serve a training run, but for the conventional one.

The replay runs the trainer one serving delay behind the requests. So when a server is asked, the
trainer holds exactly what has had time to reach a predictor, and nothing later.
"""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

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
from jmemlayer.trainers.replay.shortlists import TOP

_LEAST = float(np.finfo(np.float32).epsneg)  # No float32 score is nearer to 1, short of 1 itself.


class Scored(NamedTuple):
    """A server's answer for some pairs. The arrays may still be being computed."""

    logits: Array | np.ndarray  # [n, labels]
    scores: Array | np.ndarray  # Their sigmoid, by which `recommend` ranks.
    found: Array | np.ndarray  # bool[n]

    @classmethod
    def of(cls, logits: Array, found: Array) -> Scored:
        return cls(logits, jax.nn.sigmoid(logits), found)


type Inputs = dict[str, Any]
# Waits for a list, and returns its items and whether the wanted item could have been among them.
type PendingList = Callable[[], tuple[np.ndarray, bool]]


class Server:
    """One kind of system's view of a learner: its rows, how old they are, and what they cost."""

    scores_misses = True  # With the model, as opposed to a fixed score.

    def __init__(self, learner: Learner, delays: Delays) -> None:
        self.learner, self.harness, self.log = learner, learner.harness, learner.experiment.log
        self.delays = delays

    def advance(self, now: int) -> None:
        """Called before the trainer steps at the time `now`, or requests see it as it is then."""

    def written(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        """`[n, 2]`: the time and the step of the weights from which each served row came."""
        return self.learner.written[items]

    def cost(self, training: Cost) -> Cost:
        """What this system spends, given what the replay's `training` did."""
        return training

    def plain_cost(self, training: Cost) -> Cost:
        """Training and streaming with no cache. It is less work, however noisy the timing."""
        plain = self.learner.cost_without_cache
        return plain._replace(
            train_seconds=min(plain.train_seconds, training.train_seconds),
            publish_seconds=min(plain.publish_seconds, training.publish_seconds),
        )

    def trainer_times(self, times: np.ndarray) -> np.ndarray:
        """The time of the last step that each request can be served from."""
        return times - microseconds(self.delays.serving_delay)


class Direct(Server, abc.ABC):
    """A server that answers from the trainer's own state, through a `Panel`."""

    def gather(self, pairs: Pairs) -> Any:
        """The arrays that `traced` needs beside the requests' inputs."""
        return None

    @abc.abstractmethod
    def traced(self, model: Model, inputs: Inputs, gathered: Any) -> Scored:
        """Scores the pairs, inside a compiled function."""

    def lacking(self, time: int) -> np.ndarray:
        """The items that the trainer has indexed, but that this system cannot yet recommend."""
        return np.zeros(0, np.int64)

    def user_rows(self, model: Model, tokens: Tokens | None) -> Array | None:
        """For a system whose user tower runs on each request."""
        return None if tokens is None else self.harness.embed(model, "user", tokens)


class Rounded(Direct):
    """The memory layer: the trainer's tables in int8, which is what its deltas give a predictor."""

    def traced(self, model: Model, inputs: Inputs, gathered: None) -> Scored:
        with jml.as_served():
            return Scored.of(*self.harness.serve(model, inputs))


class Float(Direct):
    """The trainer's tables as they are."""

    def traced(self, model: Model, inputs: Inputs, gathered: None) -> Scored:
        return Scored.of(*self.harness.serve(model, inputs))


class Towers(Direct):
    """No cache: both towers run on every request."""

    def gather(self, pairs: Pairs) -> tuple[Tokens, Tokens | None]:
        return pairs.item_tokens, pairs.user_tokens

    def traced(self, model: Model, inputs: Inputs, gathered: Any) -> Scored:
        items, users = gathered
        rows = self.harness.embed(model, "item", items)
        logits = self.harness.score_rows(model, inputs, rows, self.user_rows(model, users))
        return Scored.of(logits, jnp.ones(len(rows), bool))

    def written(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.stack([self.trainer_times(times), np.full(len(times), self.learner.steps)], 1)

    def cost(self, training: Cost) -> Cost:
        return self.plain_cost(training)


class Streamed(Server):
    """A real predictor, which loads the artifact and applies every delta."""

    def __init__(self, learner: Learner, delays: Delays, folder: Path) -> None:
        super().__init__(learner, delays)
        assert learner.stream
        self._stream = learner.stream
        self._stream.snapshot(folder)
        self._predictor = serving.Predictor.load(folder)
        self._stream.subscribers.append(self._receive)

    def score(self, pairs: Pairs) -> Scored:
        self._stream.send()
        outputs = self._predictor.predict(pairs.inputs)
        scores = np.clip(outputs["scores"].astype(np.float64), _LEAST, 1 - _LEAST)
        return Scored(np.log(scores) - np.log1p(-scores), scores, outputs["found"])

    def recommend(self, request: Request) -> PendingList:
        self._stream.send()
        keys, excluded = self.log.keys, jml.int64(request.excluded)
        ids = self._predictor.recommend(request.inputs, TOP, exclude=excluded).ids
        items = np.append(keys.searchsorted(ids), np.full(TOP - len(ids), -1))
        slots = self._predictor.tables[INDEX].locate(jml.int64(keys[request.wanted, None]))
        return lambda: (items, bool(np.asarray(slots)[0] >= 0))

    def _receive(self, delta: deltas.Delta) -> None:
        self._predictor.apply(delta)


class Unstreamed(Streamed):
    """Parameters are streamed, but cached rows wait for the next snapshot."""

    def __init__(self, learner: Learner, delays: Delays, folder: Path) -> None:
        super().__init__(learner, delays, folder)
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
        self._stream.send()
        for delta in self._held:
            super()._receive(delta)
        self._held.clear()
        self._written, self._period = self.learner.written.copy(), now // self._interval
