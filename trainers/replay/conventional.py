"""The conventional system: a cache that is computed outside training, from older checkpoints.

A periodic rebuild runs the item tower over the whole catalogue, and a more frequent job adds the
items that have arrived since. The system is given every fair advantage. Its other parameters and
tables are streamed as fast as the memory layer's, its user tower runs on each request, its cache
has no limit, a rebuild keeps the new items that it lacks, and a miss gets the label's rate so far.
It searches the memory layer's fresh index, among the items that its own cache holds.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jmemlayer as jml
from jmemlayer.jax_internals.exporting import needed_inputs
from jmemlayer.kernels.quantization import round_trip
from jmemlayer.serving.encoding.features import Tokens
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay.delays import Delays, microseconds
from jmemlayer.trainers.replay.learner import Learner
from jmemlayer.trainers.replay.outcomes import Cost
from jmemlayer.trainers.replay.requests import Pairs
from jmemlayer.trainers.replay.servers import Direct, Inputs, Scored

_BULK_ROWS, _JOB_ROWS = 4096, 32  # For one call to the tower.


class _Entries(NamedTuple):
    """Where the cache got each of some items from, at some time."""

    found: np.ndarray
    in_rebuild: np.ndarray  # Otherwise, the job for new items adds it.
    taken_at: np.ndarray  # When the checkpoint that computed its row was taken.
    features_of: np.ndarray  # The time of the record that the tower was given.


class _Gathered(NamedTuple):
    tower: list[Array]  # The variables of the rebuild's checkpoint.
    item_tokens: Tokens
    user_tokens: Tokens | None
    new_rows: np.ndarray  # Those that the job for new items computed.
    in_rebuild: np.ndarray
    found: np.ndarray
    fixed_logits: np.ndarray


class Rebuilt(Direct):
    """Serves what the conventional cache would hold.

    A rebuild's rows are never all needed. So this keeps a copy of the item tower for each
    checkpoint, which it knows by its number of steps, and runs that on the items asked for.
    """

    scores_misses = False

    def __init__(self, learner: Learner, delays: Delays) -> None:
        super().__init__(learner, delays)
        log, self._step_times = self.log, learner.experiment.schedule.step_times
        self._interval = microseconds(delays.rebuild_interval)
        self._job_interval = microseconds(delays.new_item_interval)
        times = self.trainer_times(log.events.time[log.evaluated])
        self._wanted = set(self._checkpoints(self._rebuilt_from(times)).tolist())
        self._towers: dict[int, list[Array]] = {}
        self._rebuild = -1  # The checkpoint of the rebuild that is being served.

        self._by_arrival = np.argsort(log.arrival, kind="stable")
        self._arrivals = log.arrival[self._by_arrival]
        oldest = times[0] - self._interval - microseconds(delays.feature_delay)
        self._new = self._arrived_between(oldest, times[-1])
        added = self._added(log.arrival[self._new])
        self._new_checkpoints = self._checkpoints(self._rebuilt_from(added))
        self._new_rows = np.zeros((len(log.keys), self.harness.settings.dim), np.float32)
        self._computed = 0  # How many of the new items have their row.

        self._positives = np.pad(log.events.labels.cumsum(axis=0), [(1, 0), (0, 0)])
        self._tower_variables = self._find_tower_variables()
        self._copy_tower = learner.compiled(self._tower_of)
        self._run_tower = learner.compiled(self._cached_rows)
        self._records_change = len(log.dataset.items.changes()[0]) > 0

    def advance(self, now: int) -> None:
        steps = self.learner.steps
        self._rebuild = int(self._checkpoints(self._rebuilt_from(np.array(now))))
        self._towers = {step: copy for step, copy in self._towers.items() if step >= self._rebuild}
        if steps in self._wanted and steps not in self._towers:
            self._towers[steps] = self._copy_tower()
        # These rows are served only once the job has added their items.
        done = int(self._new_checkpoints.searchsorted(steps, side="right"))
        for start in range(self._computed, done, _JOB_ROWS):
            items = self._new[start : min(start + _JOB_ROWS, done)]
            padded = np.resize(items, _JOB_ROWS)
            tokens = self.log.item_tokens(padded, self._added(self.log.arrival[padded]))
            self._new_rows[items] = np.asarray(self._run_tower(tokens))[: len(items)]
        self._computed = done

    def gather(self, pairs: Pairs) -> _Gathered:
        entries, tokens = self._entries(pairs.items, pairs.times), pairs.item_tokens
        if self._records_change:
            tokens = self.log.item_tokens(pairs.items, entries.features_of)
        return _Gathered(
            self._towers[self._rebuild],
            tokens,
            pairs.user_tokens,
            self._new_rows[pairs.items],
            entries.in_rebuild,
            entries.found,
            self._fixed_logits(pairs.times),
        )

    def traced(self, model: Model, inputs: Inputs, gathered: _Gathered) -> Scored:
        rebuilt = self._cached_rows(self._with_tower(model, gathered.tower), gathered.item_tokens)
        rows = jnp.where(gathered.in_rebuild[:, None], rebuilt, gathered.new_rows)
        user_rows, found = self.user_rows(model, gathered.user_tokens), gathered.found[:, None]
        with jml.as_served():
            logits = self.harness.score_rows(model, inputs, rows, user_rows)
        # Without a row, an item gets a fixed score, and is never recommended.
        scores = jnp.where(found, jax.nn.sigmoid(logits), jnp.nan)
        return Scored(jnp.where(found, logits, gathered.fixed_logits), scores, gathered.found)

    def lacking(self, time: int) -> np.ndarray:
        times = np.array([time])
        now = int(self.trainer_times(times)[0])
        recent = self._arrived_between(now - self._job_interval, now)
        return recent[~self._entries(recent, times).found] if len(recent) else recent

    def written(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        taken_at = self._entries(items, times).taken_at
        return np.stack([taken_at, self._checkpoints(taken_at)], axis=1)

    def cost(self, training: Cost) -> Cost:
        """Plain training, and the tower's time for every row of every rebuild and job."""
        plain, rows = self.plain_cost(training), self._published_rows()
        seconds = plain.publish_seconds + rows * self._seconds_per_row()
        return plain._replace(publish_seconds=seconds, publish_rows=rows)

    def _published_rows(self) -> int:
        """Over the second half. A rebuild is skipped if its checkpoint has not changed."""
        log, interval = self.log, self._interval
        first, last = log.events.time[[log.warm_up, -1]]
        usable_from = self._step_times + microseconds(self.delays.checkpoint_age)
        rebuilds = np.unique(usable_from + -usable_from % interval)
        rebuilds = rebuilds[(first < rebuilds) & (rebuilds <= last)]
        features_of = rebuilds - microseconds(self.delays.feature_delay)
        arrived, retired = (
            np.sort(times).searchsorted(features_of, side="right")
            for times in (log.arrival, np.maximum(log.arrival, log.retirement))
        )
        return int((arrived - retired).sum()) + len(self._arrived_between(first, last))

    def _seconds_per_row(self) -> float:
        """In large batches, as a rebuild would run. The first batch compiles, so it is left out."""
        items, seconds = np.arange(min(len(self.log.keys), _BULK_ROWS)), []
        for _ in range(6):
            started = time.process_time()
            np.asarray(self._run_tower(self.log.item_tokens(items, self.log.events.time[-1:])))
            seconds.append(time.process_time() - started)
        return float(np.median(seconds[1:])) / len(items)

    def _entries(self, items: np.ndarray, times: np.ndarray) -> _Entries:
        now, arrival = self.trainer_times(times), self.log.arrival[items]
        rebuilt = now - now % self._interval
        features_of = rebuilt - microseconds(self.delays.feature_delay)
        in_rebuild, added = arrival <= features_of, self._added(arrival)
        found = (in_rebuild | (added <= now)) & (features_of < self.log.retirement[items])
        taken_at = self._rebuilt_from(np.where(in_rebuild, now, added))
        # A rebuild never goes back to an older record than the job had.
        features_of = np.maximum(features_of, np.minimum(added, rebuilt))
        return _Entries(found, in_rebuild, taken_at, features_of)

    def _added(self, arrival: np.ndarray) -> np.ndarray:
        """When the job for new items next runs."""
        return arrival + -arrival % self._job_interval

    def _rebuilt_from(self, times: np.ndarray) -> np.ndarray:
        """When the checkpoint that is in use at these times was taken."""
        return times - times % self._interval - microseconds(self.delays.checkpoint_age)

    def _checkpoints(self, times: np.ndarray) -> np.ndarray:
        return self._step_times.searchsorted(times, side="right")

    def _arrived_between(self, after: int, until: int) -> np.ndarray:
        return self._by_arrival[slice(*self._arrivals.searchsorted([after, until], side="right"))]

    def _fixed_logits(self, times: np.ndarray) -> np.ndarray:
        known = self.log.events.time.searchsorted(self.trainer_times(times), side="right")
        positives = self._positives[known]
        return np.log((positives + 0.5) / (known[:, None] - positives + 0.5)).astype(np.float32)

    def _find_tower_variables(self) -> list[int]:
        """The positions, among the model's variables, of those that the item tower reads."""
        graph, state = nnx.split(self.learner.trainer.model)
        tokens = self.log.item_tokens(np.zeros(1, np.int64), self.log.events.time[:1])
        trace = jax.make_jaxpr(lambda state: self._cached_rows(nnx.merge(graph, state), tokens))
        return np.flatnonzero(needed_inputs(trace(state).jaxpr, [0])).tolist()

    def _tower_of(self, model: Model) -> list[Array]:
        variables = jax.tree.leaves(nnx.state(model))
        return [jnp.copy(variables[position]) for position in self._tower_variables]

    def _with_tower(self, model: Model, tower: Sequence[Array]) -> Model:
        graph, state = nnx.split(model)
        variables, structure = jax.tree.flatten(state)
        for position, value in zip(self._tower_variables, tower, strict=True):
            variables[position] = value
        return nnx.merge(graph, jax.tree.unflatten(structure, variables))

    def _cached_rows(self, model: Model, tokens: Tokens) -> Array:
        return round_trip(self.harness.embed(model, "item", tokens))
