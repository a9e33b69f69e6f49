"""The conventional system: a cache that is computed outside training, from older checkpoints.

It is given every fair advantage. Its other parameters are streamed as fast as the memory layer's,
its user tower runs on each request, its cache has no limit, a rebuild keeps the new items that it
lacks, and a miss gets the label's rate so far.
"""

import numpy as np
from jax import Array

import jmemlayer as jml
from jmemlayer.kernels.quantization import round_trip
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay.delays import Delays, microseconds
from jmemlayer.trainers.replay.learner import Learner
from jmemlayer.trainers.replay.requests import PAGE, Page
from jmemlayer.trainers.replay.servers import Answer, Server

_BULK_ROWS = 1024


class Rebuilt(Server):
    """A checkpoint is known by its number of steps. Only those that will be served are built."""

    scores_misses = False

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        log, rows = self.log, self.log.event_items
        self._times = self.trainer_times(slice(None))
        self._found, self._taken_at = _schedule(
            self._times, log.arrival[rows], log.retirement[rows], delays
        )
        step_times = learner.experiment.schedule.step_times
        self._checkpoints = np.searchsorted(step_times, self._taken_at, side="right")
        served = np.flatnonzero(self._found[log.warm_up :]) + log.warm_up
        self._last_uses = dict(zip(self._checkpoints[served].tolist(), served, strict=True))
        self._dim = learner.harness.settings.dim
        self._caches: dict[int, np.ndarray] = {}
        self._positives = np.pad(log.events.labels.cumsum(axis=0), [(1, 0), (0, 0)])
        self._run_tower = learner.trainer.compiled(self._cached_rows)
        self._score_rows = learner.trainer.compiled(self._score_cached)

    def advance(self, now: int) -> None:
        checkpoint, log = self.learner.steps, self.log
        if checkpoint in self._last_uses and checkpoint not in self._caches:
            with self.stopwatch("publish"):
                # The job for new items uses the same checkpoint, so its rows are computed here too.
                rows = np.flatnonzero(log.arrival <= self._times[self._last_uses[checkpoint]])
                self._caches[checkpoint] = np.zeros((len(log.keys), self._dim), np.float32)
                self._caches[checkpoint][rows] = self._bulk(rows)

    def answer(self, page: Page) -> Answer:
        found, checkpoints = self._found[page.events], self._checkpoints[page.events]
        rows = np.zeros((PAGE, self._dim), np.float32)
        for checkpoint, cache in list(self._caches.items()):
            rows[checkpoints == checkpoint] = cache[page.items[checkpoints == checkpoint]]
            if self._last_uses[checkpoint] < page.events[0]:
                del self._caches[checkpoint], self._last_uses[checkpoint]
        scored, fixed = self._score_rows(page, rows), self._fixed_logits(page.events)
        written = np.stack([self._taken_at[page.events], checkpoints], axis=1)
        return Answer(np.where(found[:, None], scored, fixed), found, written)

    def _bulk(self, rows: np.ndarray) -> np.ndarray:
        items, keys = self.log.dataset.items, self.log.keys
        parts = np.pad(keys[rows], (0, -len(rows) % _BULK_ROWS)).reshape(-1, _BULK_ROWS)
        outputs = [self._run_tower(items.tower_tokens(part, items.rows_of(part))) for part in parts]
        return np.concatenate(outputs)[: len(rows)]

    def _cached_rows(self, model: Model, tokens: Tokens) -> Array:
        return round_trip(self.learner.harness.embed(model, "item", tokens))

    def _score_cached(self, model: Model, page: Page, item_rows: Array) -> Array:
        users = self.user_rows(model, page)
        with jml.as_served():
            return self.learner.harness.score_rows(model, page.inputs, item_rows, users)

    def _fixed_logits(self, events: np.ndarray) -> np.ndarray:
        known = np.searchsorted(self.log.events.time, self._times[events], side="right")
        positives = self._positives[known]
        return np.log((positives + 0.5) / (known[:, None] - positives + 0.5))


def _schedule(
    now: np.ndarray, arrival: np.ndarray, retirement: np.ndarray, delays: Delays
) -> tuple[np.ndarray, ...]:
    """Whether each item is cached at its time; and if so, when its row's checkpoint was taken."""
    interval, job = microseconds(delays.rebuild_interval), microseconds(delays.new_item_interval)
    rebuilt = now - now % interval
    features_of = rebuilt - microseconds(delays.feature_delay)
    in_rebuild = arrival <= features_of
    added = np.where(in_rebuild, rebuilt, arrival)
    added += np.where(in_rebuild, 0, -added % job)
    found = (added <= now) & (features_of < retirement)
    return found, added - added % interval - microseconds(delays.checkpoint_age)
