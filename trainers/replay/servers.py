"""The ways to serve a training run, but for the conventional one.

The replay runs the trainer one serving delay behind the requests. So when a server is asked, the
trainer holds exactly what has had time to reach a predictor, and nothing later.
"""

import abc
from typing import NamedTuple

import numpy as np
from jax import Array

from jmemlayer import deltas, serving
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay.delays import Delays, microseconds
from jmemlayer.trainers.replay.learner import Learner, Stopwatch
from jmemlayer.trainers.replay.requests import Page

_LEAST = float(np.finfo(np.float32).epsneg)  # No float32 score is nearer to 1, short of 1 itself.


class Answer(NamedTuple):
    """For each event of a page."""

    logits: np.ndarray  # [n, labels]
    found: np.ndarray  # bool[n]
    written: np.ndarray  # float[n, 2]: when its row left the trainer, and after how many steps


class Server(abc.ABC):
    scores_misses = True  # With the model, as opposed to a fixed score.
    takes_deltas = False

    def __init__(self, learner: Learner, delays: Delays) -> None:
        self.learner, self.log, self.delays = learner, learner.experiment.log, delays
        self.stopwatch = Stopwatch()

    def advance(self, now: int) -> None:  # noqa: B027 - most have nothing to do
        """Called before the trainer steps at the time `now`, or requests see it as it is then."""

    @abc.abstractmethod
    def answer(self, page: Page) -> Answer:
        """Scores a page from the present state. Only the events that are due now are kept."""

    def trainer_times(self, events: np.ndarray | slice) -> np.ndarray:
        """The time of the last step that each of the events can be served from."""
        return self.log.events.time[events] - microseconds(self.delays.serving_delay)

    def user_rows(self, model: Model, page: Page) -> Array | None:
        """For a system whose user tower runs on each request."""
        tokens = page.user_tokens
        return None if tokens is None else self.learner.harness.embed(model, "user", tokens)


class Streamed(Server):
    """The product: a predictor that loads the artifact and applies every delta."""

    takes_deltas = True

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        self._predictor = serving.Predictor.load(learner.artifact)
        self._written = learner.written
        learner.subscribers.append(self._receive)

    def answer(self, page: Page) -> Answer:
        self.learner.send()
        outputs = self._predictor.predict(page.inputs)
        scores = np.clip(outputs["scores"].astype(np.float64), _LEAST, 1 - _LEAST)
        written = self._written[page.items]
        return Answer(np.log(scores) - np.log1p(-scores), outputs["found"], written)

    def _receive(self, delta: deltas.Delta) -> None:
        with self.stopwatch("publish"):
            self._predictor.apply(delta)


class Unstreamed(Streamed):
    """Parameters are streamed, but cached rows wait for the next snapshot."""

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        self._interval = microseconds(delays.rebuild_interval)
        self._held: list[deltas.Delta] = []
        self._take_snapshot(learner.experiment.schedule.start)

    def advance(self, now: int) -> None:
        if now // self._interval > self._period:
            self._take_snapshot(now)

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


class Float(Server):
    """The trainer's own tables."""

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        self._serve = learner.trainer.compiled(learner.harness.serve)

    def answer(self, page: Page) -> Answer:
        logits, found = self._serve(page.inputs)
        return Answer(logits, found, self.learner.written[page.items])


class Towers(Server):
    """No cache: both towers run on every request."""

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        self._score = learner.trainer.compiled(self._score_with_towers)

    def answer(self, page: Page) -> Answer:
        times = self.trainer_times(page.events)
        written = np.stack([times, np.full(len(times), self.learner.steps)], axis=1)
        return Answer(self._score(page), np.ones(len(times), bool), written)

    def _score_with_towers(self, model: Model, page: Page) -> Array:
        items = self.learner.harness.embed(model, "item", page.item_tokens)
        return self.learner.harness.score_rows(
            model, page.inputs, items, self.user_rows(model, page)
        )
