"""Serves a log's events as requests, between the steps of a training run."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jmemlayer.trainers.online.metrics import Predictions
from jmemlayer.trainers.replay import servers
from jmemlayer.trainers.replay.conventional import Rebuilt
from jmemlayer.trainers.replay.delays import SECOND, Delays, microseconds, next_multiple
from jmemlayer.trainers.replay.learner import Experiment, Learner
from jmemlayer.trainers.replay.outcomes import Cost, Evaluated, Lists, Outcome
from jmemlayer.trainers.replay.panel import Panel
from jmemlayer.trainers.replay.requests import Requests
from jmemlayer.trainers.replay.shortlists import TOP
from jmemlayer.trainers.replay.systems import System

_DIRECT: dict[str, Callable[[Learner, Delays], servers.Direct]] = {
    "int8": servers.Rounded,
    "float": servers.Float,
    "towers": servers.Towers,
    "rebuilt": Rebuilt,
}
_PREDICTORS = {"streamed": servers.Streamed, "snapshots": servers.Unstreamed}


def replay(
    experiment: Experiment,
    systems: Sequence[System],
    scratch: Path,
    on_events: Callable[[int], None] = lambda _: None,
    timed: bool = False,
) -> dict[System, Outcome]:
    """Runs systems that share their training. Those with a predictor publish under `scratch`."""
    (training,), delays = {system.training for system in systems}, experiment.delays
    direct = [system for system in systems if system.serving in _DIRECT]
    others = [system for system in systems if system not in direct]
    learner = Learner(experiment, training, streaming=timed or bool(others))
    run = _Run(
        learner,
        [_DIRECT[system.serving](learner, delays) for system in direct],
        [_PREDICTORS[s.serving](learner, delays, scratch / s.name) for s in others],
    )
    cost = learner.run(run.before_step, run.settle, on_events)
    return dict(zip(direct + others, run.outcomes(cost if timed else None), strict=True))


def evaluated(experiment: Experiment) -> Evaluated:
    """What is known of the events on which the systems are judged."""
    log = experiment.log
    events, rows = log.events, log.evaluated
    _, firsts, inverse = np.unique(events.item, return_index=True, return_inverse=True)
    trained_at = experiment.schedule.trained_at(firsts)[inverse]
    unseen = events.time < trained_at + microseconds(experiment.delays.serving_delay)
    return Evaluated(
        log.dataset.schema.encoding.labels,
        len(events),
        events.time[rows],
        events.labels[rows],
        log.event_items[rows],
        log.item_ages[rows],
        log.age_since,
        unseen[rows],
    )


class _Run:
    """Asks each server about each evaluated event, and keeps the answers."""

    def __init__(
        self,
        learner: Learner,
        direct: Sequence[servers.Direct],
        predictors: Sequence[servers.Streamed],
    ) -> None:
        self._panel, self._predictors = Panel(learner, direct), predictors
        serving: list[servers.Server] = [*direct, *predictors]
        self._learner, self._servers, log = learner, serving, learner.experiment.log
        self._times, self._items = log.events.time[log.evaluated], log.event_items[log.evaluated]
        # Each event is served from the steps up to this time.
        self._cutoffs = serving[0].trainer_times(self._times)
        self._rebuild_interval = microseconds(learner.experiment.delays.rebuild_interval)
        self._requests, self._served = Requests(log, learner.harness.schema), 0
        self._recommends = learner.harness.schema.positives_only
        shape = len(serving), len(self._times)
        self._logits = np.zeros((*shape, log.events.labels.shape[1]), np.float32)
        self._lists = np.zeros((*shape, TOP * self._recommends), np.int32)
        self._found = np.zeros(shape, bool)
        self._staleness = np.zeros((*shape, 2), np.float32)
        self._pending: list[tuple[int, int, servers.PendingList]] = []

    def before_step(self, now: int) -> None:
        """Serves the events that a step at `now` would come too late for."""
        cutoffs = self._cutoffs
        while self._served < len(cutoffs) and (first := int(cutoffs[self._served])) < now:
            self._advance(first)
            # A snapshot changes what is served, even while the trainer stands still.
            until = min(now, next_multiple(first, self._rebuild_interval))
            self._serve(self._served, int(cutoffs.searchsorted(until)))
        self._advance(now)

    def settle(self) -> None:
        """Waits for the lists that are being made, and keeps them."""
        for index, event, pending in self._pending:
            self._lists[index, event], self._found[index, event] = pending()
        self._pending = []

    def outcomes(self, training: Cost | None) -> Iterator[Outcome]:
        self.settle()
        train_logits = self._learner.train_logits[self._learner.experiment.log.evaluated]
        for index, server in enumerate(self._servers):
            logits, found = self._logits[index], self._found[index]
            answers: Predictions | Lists = Predictions(train_logits, logits, found)
            scored = np.isfinite(logits).all(axis=1) & (found | server.scores_misses)
            if self._recommends:
                answers, scored = Lists(self._lists[index], found), found
            yield Outcome(
                answers, scored, self._staleness[index], training and server.cost(training)
            )

    def _advance(self, now: int) -> None:
        for server in self._servers:
            server.advance(now)

    def _serve(self, start: int, stop: int) -> None:
        (self._recommend if self._recommends else self._score)(start, stop)
        items, times = self._items[start:stop], self._times[start:stop]
        for staleness, server in zip(self._staleness, self._servers, strict=True):
            written = server.written(items, times)
            staleness[start:stop, 0] = (times - written[:, 0]) / SECOND
            staleness[start:stop, 1] = self._learner.steps - written[:, 1]
        self._served = stop

    def _score(self, start: int, stop: int) -> None:
        for page, part in self._requests.pages(start, stop):
            answers = self._panel.score(page) + [each.score(page) for each in self._predictors]
            events = slice(start, start := start + part.stop - part.start)
            for index, answer in enumerate(answers):
                self._logits[index, events] = np.asarray(answer.logits)[part]
                self._found[index, events] = np.asarray(answer.found)[part]

    def _recommend(self, start: int, stop: int) -> None:
        for event in range(start, stop):
            request = self._requests.before(event)
            lists = self._panel.recommend(request)
            lists += [predictor.recommend(request) for predictor in self._predictors]
            self.settle()  # The last event's lists are read while the device makes this one's.
            self._pending = [(index, event, each) for index, each in enumerate(lists)]
