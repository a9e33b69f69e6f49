"""How good one system's answers are, alone and beside other systems' on the same events."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jmemlayer.trainers.online.metrics import Predictions, Scorecard, log_losses
from jmemlayer.trainers.replay import statistics
from jmemlayer.trainers.replay.outcomes import Evaluated, Lists

Record = dict[str, Any]


class ListQuality:
    """Recall and mean reciprocal rank (MRR) of the lists, on a log without labels."""

    def __init__(self, events: Evaluated, lists: Lists, others: Mapping[str, Lists]) -> None:
        self._events, self._ours = events, _gains(events, lists)
        self._others = {name: _gains(events, other) for name, other in others.items()}

    def overall(self) -> Record:
        events = self._events
        repeated = events.total - events.total // 2 - len(events.items)
        everything = np.ones(len(events.items), bool)
        return {"repeated_events": repeated} | self.of_part(everything, paired=True)

    def of_part(self, kept: np.ndarray, paired: bool) -> Record:
        """The figures of the `kept` events; if `paired`, with their differences from the others."""

        def mean(values: np.ndarray) -> Record:
            return statistics.estimate(statistics.mean(values[kept]), np.ones(kept.sum(), bool))

        record: Record = {}
        for metric, gains in self._ours.items():
            record[metric], interval = mean(gains).values()
            record[f"{metric}_interval"] = interval and np.clip(interval, 0, 1).tolist()
        if paired:
            record["versus"] = {
                name: {metric: mean(gains - theirs[metric]) for metric, gains in self._ours.items()}
                for name, theirs in self._others.items()
            }
        return record


def _gains(events: Evaluated, lists: Lists) -> dict[str, np.ndarray]:
    """What each event adds to each metric. An item that is not in the list adds 0 to both."""
    hits = lists.items == events.items[:, None]
    return {
        "recall_at_10": hits.any(axis=1).astype(np.float64),
        "mrr": hits @ (1 / np.arange(1, hits.shape[1] + 1)),
    }


class ScoreQuality:
    """Normalized entropy (NE), AUC and calibration of the scores, on a log with labels."""

    def __init__(
        self, events: Evaluated, ours: Predictions, others: Mapping[str, Predictions]
    ) -> None:
        self._events, self._ours, self._others = events, ours, others
        self._all = np.ones(len(events.times), bool)
        self._losses = log_losses(events.labels, ours.served_logits)
        self._other_losses = {
            name: log_losses(events.labels, other.served_logits) for name, other in others.items()
        }

    def overall(self) -> Record:
        scorecard = Scorecard(self._events.label_names, start=0)
        scorecard.add(self._events.labels, self._ours)
        labels = scorecard.to_json()["labels"]
        for index, figures in enumerate(labels.values()):
            self._add_to_label(figures, index)
            figures["versus"] = {other: self._versus(other, index) for other in self._others}
        return {"labels": labels}

    def of_part(self, kept: np.ndarray, paired: bool) -> Record:
        """The figures of the `kept` events; if `paired`, with their differences from the others."""
        labels, names = self._events.labels, list(enumerate(self._events.label_names))
        record: Record = {
            "served_ne": {
                name: statistics.normalized_entropy(labels[:, i], self._losses[:, i])(kept)
                for i, name in names
            }
        }
        if paired:
            record["versus"] = {
                other: {"served_ne_percent": {n: self._excess(other, i, kept) for i, n in names}}
                for other in self._others
            }
        return record

    def _add_to_label(self, figures: Record, index: int) -> None:
        labels, logits = self._events.labels[:, index], self._ours.served_logits[:, index]
        gap = statistics.excess_percent(
            self._losses[:, index], log_losses(labels, self._ours.train_logits[:, index])
        )
        auc = statistics.auc(labels, logits)
        scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        for part, kept in ((figures, self._all), (figures["hits_only"], self._ours.found)):
            defined, positives = part["gap_percent"] is not None, labels[kept].sum()
            part["gap_interval"] = statistics.estimate(gap, kept)["interval"] if defined else None
            part["auc"] = auc(kept)
            part["calibration"] = float(scores[kept].sum() / positives) if positives else None

    def _versus(self, other: str, index: int) -> Record:
        labels, both = self._events.labels[:, index], (self._ours, self._others[other])
        aucs = (statistics.auc(labels, each.served_logits[:, index]) for each in both)
        shared_hits = both[0].found & both[1].found
        return {
            "served_ne_percent": self._excess(other, index, self._all),
            "served_ne_percent_on_shared_hits": self._excess(other, index, shared_hits),
            "served_ne_percent_on_unseen_items": self._excess(other, index, self._events.unseen),
            "auc": statistics.estimate(statistics.difference(*aucs), self._all),
        }

    def _excess(self, other: str, index: int, kept: np.ndarray) -> Record:
        labels = self._events.labels[:, index]
        losses = self._losses[:, index], self._other_losses[other][:, index]
        has_ne = labels.any() and not labels.all()
        return statistics.estimate(statistics.excess_percent(*losses), kept & has_ne)
