"""The replay loop: steps and requests, in the order of the event clock."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.metrics import Predictions
from jmemlayer.trainers.reading.times import NEVER
from jmemlayer.trainers.replay import servers
from jmemlayer.trainers.replay.conventional import Rebuilt
from jmemlayer.trainers.replay.delays import SECOND, Delays, microseconds
from jmemlayer.trainers.replay.figures import Evaluated, Outcome
from jmemlayer.trainers.replay.history import History
from jmemlayer.trainers.replay.learner import Learner
from jmemlayer.trainers.replay.requests import Requests
from jmemlayer.trainers.replay.systems import System

_SERVERS: dict[str, Callable[[Learner, Delays], servers.Server]] = {
    "streamed": servers.Streamed,
    "snapshots": servers.Snapshots,
    "float": servers.Float,
    "towers": servers.Towers,
    "rebuilt": Rebuilt,
}


def replay(
    history: History,
    settings: Settings,
    delays: Delays,
    systems: Sequence[System],
    artifact: Path,
    on_events: Callable[[int], None] = lambda _: None,
) -> dict[System, Outcome]:
    """Runs systems that share their training. `artifact` is a new folder for its first state."""
    (training,) = {system.training for system in systems}
    start = int(history.events.time[0]) - microseconds(delays.serving_delay)
    learner = Learner(history, settings, training, artifact, start)
    run = _Run(learner, delays, [_SERVERS[system.serving](learner, delays) for system in systems])
    for events in run.steps():
        on_events(events)
    return dict(zip(systems, run.outcomes(), strict=True))


def evaluated(history: History, settings: Settings, delays: Delays) -> Evaluated:
    events, half = history.events, slice(history.warm_up, None)
    _, firsts, inverse = np.unique(events.item, return_index=True, return_inverse=True)
    trained_at = history.step_times(settings.batch_size)[firsts // settings.batch_size][inverse]
    unseen = events.time < trained_at + microseconds(delays.serving_delay)
    return Evaluated(
        history.encoding.labels,
        len(events),
        events.time[half],
        events.labels[half],
        history.item_ages[half],
        history.age_since,
        unseen[half],
    )


class _Run:
    def __init__(self, learner: Learner, delays: Delays, serving: Sequence[servers.Server]) -> None:
        self._learner, self._servers, self._history = learner, serving, learner.history
        self._pool_interval = microseconds(delays.pool_interval)
        self._snapshot_interval = microseconds(delays.rebuild_interval)
        # Each event is served from the steps up to this time.
        self._cutoffs = learner.history.events.time - microseconds(delays.serving_delay)
        self._requests = Requests(learner.history, learner.encoding)
        self._served = learner.history.warm_up  # The warm-up is trained on, but not served.
        shape = len(serving), len(self._cutoffs) - self._served
        self._logits = np.zeros((*shape, len(learner.encoding.labels)), np.float32)
        self._found = np.zeros(shape, bool)
        self._staleness = np.zeros((*shape, 2), np.float32)

    def steps(self) -> Iterator[int]:
        """Runs to the end of the log, and yields the size of each batch that is trained on."""
        learner, now = self._learner, self._learner.start
        while learner.steps < len(learner.step_times):
            training = int(learner.step_times[learner.steps])
            now = min(training, self._next_pool_step(now))
            self._serve_before(now)
            for server in self._servers:
                server.before_step(now)
            if now == training:
                yield learner.train_step()
            else:
                learner.pool_step(now)

    def outcomes(self) -> Iterator[Outcome]:
        train_logits = self._learner.train_logits[self._history.warm_up :]
        shared = self._learner.stopwatch.seconds
        results = zip(self._servers, self._logits, self._found, self._staleness, strict=True)
        for server, logits, found, staleness in results:
            scored = np.isfinite(logits).all(axis=1) & (found | server.scores_misses)
            publish = server.stopwatch.seconds["publish"] + server.takes_deltas * shared["publish"]
            seconds = {"train": shared["train"], "publish": publish}
            yield Outcome(Predictions(train_logits, logits, found), scored, staleness, seconds)

    def _next_pool_step(self, now: int) -> int:
        """At the next arrival; or at the next tick, while any row is stale."""
        arrivals = self._learner.arrivals
        tick = _after(now, self._pool_interval) if self._learner.stale_rows > 0 else NEVER
        first = int(np.searchsorted(arrivals, now, side="right"))
        if first == len(arrivals) or arrivals[first] > self._cutoffs[-1]:
            return tick
        # Arrivals that no request or snapshot comes between share a step.
        request = max(self._served, int(np.searchsorted(self._cutoffs, arrivals[first])))
        snapshot = _after(int(arrivals[first]), self._snapshot_interval)
        last = np.searchsorted(arrivals, min(self._cutoffs[request] + 1, snapshot, tick)) - 1
        return int(arrivals[last]) if last >= first else tick

    def _serve_before(self, now: int) -> None:
        """Serves the events that a step at `now` would come too late for."""
        start, stop = self._served, int(np.searchsorted(self._cutoffs, now))
        if stop <= start:
            return
        if start == self._history.warm_up:
            self._learner.send()
            for stopwatch in (self._learner.stopwatch, *(s.stopwatch for s in self._servers)):
                stopwatch.seconds.clear()  # Leaves out the warm-up, and the compilation.
        for page, part in self._requests.pages(start, stop):
            events = page.events[part]
            places, times = events - self._history.warm_up, self._history.events.time[events]
            for index, server in enumerate(self._servers):
                logits, found, written = server.answer(page, part)
                self._logits[index, places], self._found[index, places] = logits, found
                self._staleness[index, places, 0] = (times - written[:, 0]) / SECOND
                self._staleness[index, places, 1] = self._learner.steps - written[:, 1]
        self._served = stop


def _after(time: int, interval: int) -> int:
    """The next multiple of `interval`."""
    return time - time % interval + interval
