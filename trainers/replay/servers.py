"""The ways to serve a training run, but for the conventional one.

The replay runs the trainer one serving delay behind the requests. So when a server is asked, the
trainer holds exactly what has had time to reach a predictor, and nothing later.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jmemlayer import deltas, serving
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay.delays import Delays, microseconds
from jmemlayer.trainers.replay.learner import Learner, Stopwatch
from jmemlayer.trainers.replay.requests import Page

_LEAST = float(np.finfo(np.float32).epsneg)  # No float32 score is nearer to 1, short of 1 itself.


class Answer(NamedTuple):
    """For each event that was asked about."""

    logits: np.ndarray  # [n, labels]
    found: np.ndarray  # bool[n]
    written: np.ndarray  # float[n, 2]: when its row left the trainer, and after how many steps


class Server(abc.ABC):
    scores_misses = True  # With the model, as opposed to a fixed score.
    takes_deltas = False

    def __init__(self, learner: Learner, delays: Delays) -> None:
        self.learner, self.log, self.delays = learner, learner.experiment.log, delays
        self.stopwatch = Stopwatch()

    def before_step(self, now: int) -> None:  # noqa: B027 - most have nothing to do
        """Called before the trainer changes anything at the time `now`."""

    @abc.abstractmethod
    def answer(self, page: Page, part: slice) -> Answer:
        """Scores a part of a page. Parts come in order."""

    def trainer_times(self, events: np.ndarray | slice) -> np.ndarray:
        """The time of the last step that each of the events can be served from."""
        return self.log.events.time[events] - microseconds(self.delays.serving_delay)

    def _once_a_step(self, function: Callable[[Page], Any]) -> Callable[[Page], Any]:
        """For scores that no pool step changes, which all the parts of a page can share."""
        last: dict[tuple[int, int], Any] = {}

        def remembered(page: Page) -> Any:
            key = self.learner.steps, int(page.events[0])
            if key not in last:
                last.clear()
                last[key] = function(page)
            return last[key]

        return remembered

    def _rows(self, page: Page, part: slice) -> np.ndarray:
        return self.log.event_items[page.events[part]]


class Streamed(Server):
    """The product: a predictor that loads the artifact and applies every delta."""

    takes_deltas = True

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        self._predictor = serving.Predictor.load(learner.artifact)
        self._written = learner.written
        learner.subscribers.append(self._receive)

    def answer(self, page: Page, part: slice) -> Answer:
        self.learner.send()
        outputs = self._predictor.predict(page.inputs)
        scores = np.clip(outputs["scores"][part].astype(np.float64), _LEAST, 1 - _LEAST)
        written = self._written[self._rows(page, part)]
        return Answer(np.log(scores) - np.log1p(-scores), outputs["found"][part], written)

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

    def before_step(self, now: int) -> None:
        if now // self._interval > self._period:
            self._take_snapshot(now)

    def answer(self, page: Page, part: slice) -> Answer:
        times = self.trainer_times(page.events[part])
        # The trainer stands still during a part, so only its first new snapshot changes anything.
        due = part.start + int(np.searchsorted(times // self._interval, self._period, "right"))
        early = super().answer(page, slice(part.start, due))
        if due == part.stop:
            return early
        self._take_snapshot(int(times[-1]))
        late = super().answer(page, slice(due, part.stop))
        return Answer(*map(np.concatenate, zip(early, late, strict=True)))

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

    def answer(self, page: Page, part: slice) -> Answer:
        logits, found = self._serve(page.inputs)
        return Answer(logits[part], found[part], self.learner.written[self._rows(page, part)])


class Towers(Server):
    """No cache: both towers run on every request."""

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        self._score = self._once_a_step(learner.trainer.compiled(self._score_with_towers))

    def answer(self, page: Page, part: slice) -> Answer:
        times = self.trainer_times(page.events[part])
        written = np.stack([times, np.full(len(times), self.learner.steps)], axis=1)
        return Answer(self._score(page)[part], np.ones(len(times), bool), written)

    def _score_with_towers(self, model: Model, page: Page) -> Array:
        harness = self.learner.harness
        users = page.user_tokens and harness.embed(model, "user", page.user_tokens)
        return harness.score_rows(
            model, page.inputs, harness.embed(model, "item", page.item_tokens), users
        )
