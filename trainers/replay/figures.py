"""The records of `compare.json`: those of `metrics.json`, and more."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jmemlayer.trainers.online.metrics import Predictions, Scorecard, log_losses
from jmemlayer.trainers.replay import statistics
from jmemlayer.trainers.replay.delays import SECOND, Delays
from jmemlayer.trainers.replay.systems import MEMORY_LAYER, UPPER_BOUND, System

FRESH_SECONDS = 900
_AGE_EDGES = (0, 300, FRESH_SECONDS, 3600, 6 * 3600, 86_400, 7 * 86_400)

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Evaluated:
    """The events on which systems are judged, in time order."""

    label_names: tuple[str, ...]
    total: int  # The log's events, warm-up included.
    times: np.ndarray  # int64[n], microseconds
    labels: np.ndarray  # bool[n, labels]
    item_ages: np.ndarray  # float[n], seconds; NaN where unknown
    age_since: str  # "arrival" or "first event"
    unseen: np.ndarray  # bool[n]: no step that is served yet has trained on the item


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one system did for the evaluated events."""

    predictions: Predictions
    scored: np.ndarray  # bool[n]: by the model, and not by a fixed score
    staleness: np.ndarray  # float[n, 2]: seconds and training steps since the row's tower; or NaN
    seconds: Mapping[str, float]  # On the wall clock, by activity.


def make_records(
    events: Evaluated, outcomes: Mapping[System, Outcome], delays: Delays
) -> dict[str, Record]:
    """Each system's record, by its name."""
    figures = _Figures(events, {system.name: o for system, o in outcomes.items()}, delays)
    return {system.name: figures.record(system) for system in outcomes}


class _Figures:
    def __init__(self, events: Evaluated, outcomes: Mapping[str, Outcome], delays: Delays) -> None:
        self._events, self._outcomes, self._delays = events, outcomes, delays
        self._all = np.ones(len(events.times), bool)

    def record(self, system: System) -> Record:
        events, outcome = self._events, self._outcomes[system.name]
        found = outcome.predictions.found
        scorecard = Scorecard(events.label_names, start=0)
        scorecard.add(events.labels, outcome.predictions)
        record = scorecard.to_json()
        for index, name in enumerate(events.label_names):
            self._add_to_label(record["labels"][name], outcome, index)
            record["labels"][name]["versus"] = {
                other: self._versus(outcome, self._outcomes[other], index)
                for other in (MEMORY_LAYER, UPPER_BOUND)
                if other != system.name and other in self._outcomes
            }
        losses = log_losses(events.labels, outcome.predictions.served_logits)
        columns = zip(events.label_names, events.labels.T, losses.T, strict=True)
        entropies = {name: statistics.normalized_entropy(*column) for name, *column in columns}

        def part(kept: np.ndarray) -> Record:
            return {
                "events": int(kept.sum()),
                "hit_rate": float(found[kept].mean()) if kept.any() else None,
                "served_ne": {name: entropy(kept) for name, entropy in entropies.items()},
            }

        ages = events.item_ages
        return record | {
            "events": events.total,
            "coverage": float(outcome.scored.mean()),
            "summary": system.summary,
            "delays": dataclasses.asdict(self._delays),
            "misses": part(~found),
            "unseen_items": part(events.unseen),
            "fresh_items": part((ages >= self._delays.serving_delay) & (ages < FRESH_SECONDS)),
            "item_age_since": events.age_since,
            "by_item_age": [span | part(kept) for span, kept in self._age_spans()],
            "over_time": [span | part(kept) for span, kept in self._time_spans()],
            "staleness": _staleness(outcome.staleness[found]),
            "seconds": dict(outcome.seconds),
        }

    def _add_to_label(self, figures: Record, outcome: Outcome, index: int) -> None:
        labels, predictions = self._events.labels[:, index], outcome.predictions
        logits = predictions.served_logits[:, index]
        gap = statistics.excess_percent(
            log_losses(labels, logits),
            log_losses(labels, predictions.train_logits[:, index]),
        )
        auc = statistics.auc(labels, logits)
        scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        for part, kept in ((figures, self._all), (figures["hits_only"], predictions.found)):
            defined, positives = part["gap_percent"] is not None, labels[kept].sum()
            part["gap_interval"] = statistics.estimate(gap, kept)["interval"] if defined else None
            part["auc"] = auc(kept)
            part["calibration"] = float(scores[kept].sum() / positives) if positives else None

    def _versus(self, ours: Outcome, theirs: Outcome, index: int) -> Record:
        labels = self._events.labels[:, index]
        logits = [outcome.predictions.served_logits[:, index] for outcome in (ours, theirs)]
        excess = statistics.excess_percent(*(log_losses(labels, z) for z in logits))
        auc = statistics.difference(*(statistics.auc(labels, z) for z in logits))
        has_ne = labels.any() and not labels.all()

        def excess_on(kept: np.ndarray) -> Record:
            return statistics.estimate(excess, kept & has_ne)

        return {
            "served_ne_percent": excess_on(self._all),
            "served_ne_percent_on_shared_hits": excess_on(
                ours.predictions.found & theirs.predictions.found
            ),
            "served_ne_percent_on_unseen_items": excess_on(self._events.unseen),
            "auc": statistics.estimate(auc, self._all),
        }

    def _age_spans(self) -> Iterator[tuple[Record, np.ndarray]]:
        ages = self._events.item_ages
        edges = sorted({*_AGE_EDGES, self._delays.serving_delay})
        for low, high in itertools.zip_longest(edges, edges[1:]):
            span = {"from_seconds": low, "to_seconds": high}
            yield span, (ages >= low) & (ages < (high or np.inf))

    def _time_spans(self) -> Iterator[tuple[Record, np.ndarray]]:
        times = self._events.times
        blocks = statistics.blocks_of(len(times))
        for block in np.unique(blocks):
            first, last = (_iso(time) for time in times[blocks == block][[0, -1]])
            yield {"from": first, "to": last}, blocks == block


def _staleness(of_hits: np.ndarray) -> Record | None:
    known = of_hits[~np.isnan(of_hits[:, 0])]
    if not len(known):
        return None
    median, p99 = np.quantile(known, [0.5, 0.99], axis=0).tolist()
    return {
        unit: {"median": median[index], "p99": p99[index]}
        for index, unit in enumerate(("seconds", "steps"))
    }


def _iso(time: int) -> str:
    return f"{np.datetime64(int(time) // SECOND, 's')}Z"
