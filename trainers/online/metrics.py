"""The figures of `metrics.json`, accumulated as predictions arrive."""

import collections
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.batches import Steps

FORMAT_VERSION = 1


class Predictions(NamedTuple):
    """What a step predicted for its events, before it learned from them."""

    train_logits: Any  # [n, labels], with the towers' fresh output
    served_logits: Any  # [n, labels], with the int8 caches and their misses
    found: Any  # bool[n]


def log_losses(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64))


def refuse_divergence(train_logits: np.ndarray) -> None:
    if not np.isfinite(train_logits).all():
        raise InputError("training diverged: lower the learning rates in --config")


class Scorecard:
    """Normalized entropy (NE), coverage and hit rate over the events from position `start` on."""

    def __init__(self, labels: Sequence[str], start: int) -> None:
        self._labels = labels
        self._start = start
        self.events = 0
        self._covered = 0
        self._all, self._hits = _Entropies(len(labels)), _Entropies(len(labels))

    def add(self, labels: np.ndarray, predictions: Predictions) -> None:
        """Takes the next events of the log."""
        counted = self.events + np.arange(len(labels)) >= self._start
        self.events += len(labels)
        self._covered += int(np.isfinite(predictions.served_logits[counted]).all(axis=1).sum())
        losses = log_losses(labels, np.stack([predictions.train_logits, predictions.served_logits]))
        for entropies, rows in ((self._all, counted), (self._hits, counted & predictions.found)):
            entropies.add(labels[rows], losses[:, rows])

    def get_state(self) -> dict[str, np.ndarray]:
        counts = np.array([self.events, self._covered, self._all.count, self._hits.count])
        both = (self._all, self._hits)
        return {
            "events": counts,
            "positives": np.stack([entropies.positives for entropies in both]),
            "losses": np.stack([entropies.losses for entropies in both]),
        }

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.events, self._covered, self._all.count, self._hits.count = state["events"].tolist()
        self._all.positives, self._hits.positives = state["positives"].copy()
        self._all.losses, self._hits.losses = state["losses"].copy()

    def to_json(self) -> dict[str, Any]:
        counted = max(self._all.count, 1)
        return {
            "format_version": FORMAT_VERSION,
            "events": self.events,
            "evaluated_events": self._all.count,
            "coverage": self._covered / counted,
            "hit_rate": self._hits.count / counted,
            "labels": {
                name: self._all.to_json(index) | {"hits_only": self._hits.to_json(index)}
                for index, name in enumerate(self._labels)
            },
        }


@dataclasses.dataclass
class Tally:
    """All that a run has counted so far."""

    scorecard: Scorecard
    steps: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    lost: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add_steps(self, steps: Steps | None) -> None:
        """A step of two dummy batches would change nothing, so it is counted and never run."""
        pool_rows = steps.pool_rows if steps else np.zeros(1)
        self.steps.update(
            all=len(pool_rows),
            dummy=int(not (steps and steps.events)),
            pool_dummy=int((pool_rows == 0).sum()),
        )

    def add_lost(self, lost: Mapping[str, Any]) -> None:
        self.lost.update({table: int(np.asarray(count).sum()) for table, count in lost.items()})

    def get_state(self) -> Arrays:
        return self.scorecard.get_state() | {
            "counts": np.array(json.dumps([self.steps, self.lost]))
        }

    def set_state(self, state: Arrays) -> None:
        self.scorecard.set_state(state)
        self.steps, self.lost = map(collections.Counter, json.loads(str(state["counts"])))

    def to_json(self, has_pool: bool) -> dict[str, Any]:
        steps = max(self.steps["all"], 1)
        return self.scorecard.to_json() | {
            "steps": self.steps["all"],
            "dummy_rate": self.steps["dummy"] / steps,
            "pool_dummy_rate": self.steps["pool_dummy"] / steps if has_pool else None,
        }


class _Entropies:
    def __init__(self, labels: int) -> None:
        self.count = 0
        self.positives = np.zeros(labels, np.int64)
        self.losses = np.zeros((2, labels))  # Training, then served.

    def add(self, labels: np.ndarray, losses: np.ndarray) -> None:
        self.count += len(labels)
        self.positives += labels.sum(axis=0)
        self.losses += losses.sum(axis=1)

    def to_json(self, label: int) -> dict[str, Any]:
        """NE is the log loss over that of predicting the label's rate, so a constant has none."""
        rate = float(self.positives[label]) / max(self.count, 1)
        train = served = gap = None
        if 0 < rate < 1:
            baseline = -self.count * (rate * math.log(rate) + (1 - rate) * math.log(1 - rate))
            train, served = (self.losses[:, label] / baseline).tolist()
            gap = 100 * (served - train) / train
        return {"rate": rate, "train_ne": train, "served_ne": served, "gap_percent": gap}
