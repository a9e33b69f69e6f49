"""What a replay hands to the figures: the events that count, and what each system did for them."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jmemlayer.trainers.online.metrics import Predictions


@dataclasses.dataclass(frozen=True)
class Evaluated:
    """The events on which systems are judged, in time order."""

    label_names: tuple[str, ...]
    total: int  # The log's events, warm-up included.
    times: np.ndarray  # int64[n], microseconds
    labels: np.ndarray  # bool[n, labels]
    items: np.ndarray  # int[n], numbered as in `Lists`
    item_ages: np.ndarray  # float[n], seconds; NaN where unknown
    age_since: str  # "arrival" or "first event"
    unseen: np.ndarray  # bool[n]: no step that is served yet has trained on the item


class Lists(NamedTuple):
    """What a system recommended just before each event."""

    items: np.ndarray  # int[n, 10], best first, padded with -1
    found: np.ndarray  # bool[n]: whether it had the event's item to recommend


class Cost(NamedTuple):
    """What a system computes over the second half of the log, other than to answer requests."""

    train_seconds: float  # CPU seconds, on this machine.
    publish_seconds: float
    train_rows: int  # Rows through the item tower.
    publish_rows: int


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one system did for the evaluated events."""

    answers: Predictions | Lists  # Scores on a log with labels, and lists on one without.
    scored: np.ndarray  # bool[n]: by the model, and not by a fixed score
    staleness: np.ndarray  # float[n, 2]: seconds and training steps since the row's tower; or NaN
    cost: Cost | None  # None if the replay was not timed.
