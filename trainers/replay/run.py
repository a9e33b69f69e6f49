"""Serves a log's events as requests, between the steps of a training run."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jmemlayer.trainers.online.metrics import Predictions
from jmemlayer.trainers.replay import servers
from jmemlayer.trainers.replay.conventional import Rebuilt
from jmemlayer.trainers.replay.delays import SECOND, Delays, microseconds, next_multiple
from jmemlayer.trainers.replay.figures import Evaluated, Outcome
from jmemlayer.trainers.replay.learner import Experiment, Learner
from jmemlayer.trainers.replay.requests import Requests
from jmemlayer.trainers.replay.systems import System

_SERVERS: dict[str, Callable[[Learner, Delays], servers.Server]] = {
    "streamed": servers.Streamed,
    "snapshots": servers.Unstreamed,
    "float": servers.Float,
    "towers": servers.Towers,
    "rebuilt": Rebuilt,
}


def replay(
    experiment: Experiment,
    systems: Sequence[System],
    artifact: Path,
    on_events: Callable[[int], None] = lambda _: None,
) -> dict[System, Outcome]:
    """Runs systems that share their training. `artifact` is a new folder for its first state."""
    (training,) = {system.training for system in systems}
    learner = Learner(experiment, training, artifact)
    run = _Run(learner, [_SERVERS[each.serving](learner, experiment.delays) for each in systems])
    learner.run(run.before_step, on_events)
    return dict(zip(systems, run.outcomes(), strict=True))


def evaluated(experiment: Experiment) -> Evaluated:
    log = experiment.log
    events, half = log.events, slice(log.warm_up, None)
    _, firsts, inverse = np.unique(events.item, return_index=True, return_inverse=True)
    trained_at = experiment.schedule.trained_at(firsts)[inverse]
    unseen = events.time < trained_at + microseconds(experiment.delays.serving_delay)
    return Evaluated(
        log.dataset.schema.encoding.labels,
        len(events),
        events.time[half],
        events.labels[half],
        log.item_ages[half],
        log.age_since,
        unseen[half],
    )


class _Run:
    def __init__(self, learner: Learner, serving: Sequence[servers.Server]) -> None:
        self._learner, self._servers, self._log = learner, serving, learner.experiment.log
        # Each event is served from the steps up to this time.
        self._cutoffs = serving[0].trainer_times(slice(None))
        self._requests = Requests(self._log, learner.harness.schema)
        self._served = self._log.warm_up  # The warm-up is trained on, but not served.
        shape = len(serving), len(self._cutoffs) - self._served
        self._logits = np.zeros((*shape, self._log.events.labels.shape[1]), np.float32)
        self._found = np.zeros(shape, bool)
        self._staleness = np.zeros((*shape, 2), np.float32)

    def before_step(self, now: int) -> None:
        """Serves the events that a step at `now` would come too late for."""
        cutoffs, interval = (
            self._cutoffs,
            microseconds(self._learner.experiment.delays.rebuild_interval),
        )
        while self._served < len(cutoffs) and (first := int(cutoffs[self._served])) < now:
            self._advance(first)
            # A snapshot changes what is served, even while the trainer stands still.
            self._serve_until(
                int(np.searchsorted(cutoffs, min(now, next_multiple(first, interval))))
            )
        self._advance(now)

    def outcomes(self) -> Iterator[Outcome]:
        train_logits = self._learner.train_logits[self._log.warm_up :]
        shared = self._learner.stopwatch.seconds
        results = zip(self._servers, self._logits, self._found, self._staleness, strict=True)
        for server, logits, found, staleness in results:
            scored = np.isfinite(logits).all(axis=1) & (found | server.scores_misses)
            publish = server.stopwatch.seconds["publish"] + server.takes_deltas * shared["publish"]
            seconds = {"train": shared["train"], "publish": publish}
            yield Outcome(Predictions(train_logits, logits, found), scored, staleness, seconds)

    def _advance(self, now: int) -> None:
        for server in self._servers:
            server.advance(now)

    def _serve_until(self, stop: int) -> None:
        start = self._served
        if start == self._log.warm_up:
            self._learner.send()
            for stopwatch in (self._learner.stopwatch, *(s.stopwatch for s in self._servers)):
                stopwatch.seconds.clear()  # Leaves out the warm-up, and the compilation.
        for page, part in self._requests.pages(start, stop):
            events = page.events[part]
            places, times = events - self._log.warm_up, self._log.events.time[events]
            for index, server in enumerate(self._servers):
                logits, found, written = (array[part] for array in server.answer(page))
                self._logits[index, places], self._found[index, places] = logits, found
                self._staleness[index, places, 0] = (times - written[:, 0]) / SECOND
                self._staleness[index, places, 1] = self._learner.steps - written[:, 1]
        self._served = stop
