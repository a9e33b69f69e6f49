"""The figures of `metrics.json`, accumulated as predictions arrive."""

import collections
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.errors import InputError

FORMAT_VERSION = 1
WINDOW_EVENTS = 10_000


class Predictions(NamedTuple):
    """What a step predicted for its events, before it learned from them."""

    train_logits: Any  # [n, labels], with the towers' fresh output
    served_logits: Any  # [n, labels], with the int8 caches and their misses
    found: Any  # bool[n]

    def less(self, offsets: np.ndarray) -> Predictions:
        """With an offset taken off each event's logits."""
        train, served = (x - offsets[:, None] for x in (self.train_logits, self.served_logits))
        return Predictions(train, served, self.found)


def log_losses(labels: np.ndarray | np.bool_, logits: np.ndarray) -> np.ndarray:
    wrong = (logits * (1 - 2 * labels.astype(np.int8))).astype(np.float64)
    return np.maximum(wrong, 0) + np.log1p(np.exp(-np.abs(wrong)))  # np.logaddexp is slower.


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


class Window:
    """Served figures over the last `WINDOW_EVENTS`, which show a change that totals would hide."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._names, self._seen = labels, 0
        self._labels = np.zeros((WINDOW_EVENTS, len(labels)), bool)
        self._logits = np.zeros(self._labels.shape, np.float32)
        self._found = np.zeros(WINDOW_EVENTS, bool)

    def add(self, labels: np.ndarray, predictions: Predictions) -> None:
        last = slice(-WINDOW_EVENTS, None)
        places = (self._seen + np.arange(len(labels))[last]) % WINDOW_EVENTS
        self._labels[places], self._found[places] = labels[last], predictions.found[last]
        self._logits[places] = predictions.served_logits[last]
        self._seen += len(labels)

    def to_json(self) -> dict[str, Any]:
        labels, logits, found = (x[: self._seen] for x in (self._labels, self._logits, self._found))
        scorecard = Scorecard(self._names, start=0)
        scorecard.add(labels, Predictions(logits, logits, found))
        figures, scores = scorecard.to_json()["labels"], np.exp(-log_losses(np.True_, logits))
        columns = zip(self._names, scores.sum(axis=0), labels.sum(axis=0), strict=True)
        return {
            "events": len(labels),
            "hit_rate": float(found.mean()) if len(found) else None,
            "labels": {
                name: {
                    "served_ne": figures[name]["served_ne"],
                    "calibration": float(predicted / actual) if actual else None,
                }
                for name, predicted, actual in columns
            },
        }


class Tally:
    """All that a run has counted so far. The `scorecard` covers the events from `start` on."""

    def __init__(self, labels: Sequence[str], start: int = 0) -> None:
        self.scorecard, self.window = Scorecard(labels, start), Window(labels)
        self.steps: collections.Counter[str] = collections.Counter()
        self.lost: collections.Counter[str] = collections.Counter()  # Evicted or refused, by table.
        self.sizes: dict[str, int] = {}  # The IDs in each table.

    def add_steps(self, pool_rows: np.ndarray, with_events: int) -> None:
        """Counts steps, from the rows that the pool gave to each and how many had events."""
        self.steps.update(
            all=len(pool_rows),
            dummy=len(pool_rows) - with_events,
            pool_dummy=int((pool_rows == 0).sum()),
        )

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
