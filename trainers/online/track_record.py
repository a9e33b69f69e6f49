"""What was served for past events, and how it turned out: the evidence that the gate goes by."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.metrics import Predictions, log_losses
from jmemlayer.trainers.online.state import prefixed, under

SAMPLE_EVENTS = 2048
BLOCK_EVENTS = 256

_MEAN_AGE = 32_768  # Of a sampled event, in events.
_COLUMNS = ("position", "priority", "logits", "found")


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some events, each with what the model of its time predicted before learning from it."""

    events: Events
    position: np.ndarray  # In the run's events.
    priority: np.ndarray  # The highest are kept.
    logits: np.ndarray
    found: np.ndarray

    @classmethod
    def empty(cls, labels: int, features: Sequence[str]) -> Sample:
        nothing, logits = np.zeros(0), np.zeros((0, labels), np.float32)
        return cls(Events.empty(labels, features), nothing, nothing, logits, np.zeros(0, bool))

    @classmethod
    def of(cls, events: Events, predictions: Predictions, start: int) -> Sample:
        """Drawn from the events that begin at position `start`."""
        position = start + np.arange(len(events))
        # With Gumbel noise, the highest priorities are a sample that is weighted by recency.
        waits = np.random.default_rng(start).standard_exponential(len(events))
        priority = position / _MEAN_AGE - np.log(waits)
        return cls(events, position, priority, predictions.served_logits, predictions.found)._best()

    def __len__(self) -> int:
        return len(self.events)

    def __getitem__(self, rows: np.ndarray) -> Sample:
        return Sample(self.events[rows], *(getattr(self, name)[rows] for name in _COLUMNS))

    def joined(self, other: Sample) -> Sample:
        columns = (np.concatenate([getattr(self, k), getattr(other, k)]) for k in _COLUMNS)
        return Sample(Events.joined([self.events, other.events]), *columns)._best()

    def _best(self) -> Sample:
        if len(self) <= SAMPLE_EVENTS:
            return self
        return self[np.argpartition(self.priority, -SAMPLE_EVENTS)[-SAMPLE_EVENTS:]]

    def to_arrays(self) -> Arrays:
        columns = {name: getattr(self, name) for name in _COLUMNS}
        names = {"features": np.array(list(self.events.features), str)}
        return prefixed("events", self.events.to_arrays()) | columns | names

    @classmethod
    def from_arrays(cls, arrays: Arrays, features: Sequence[str]) -> Sample:
        """Any of the `features` that it was stored without is empty."""
        events = Events.from_arrays(under("events", arrays), arrays["features"].tolist())
        blank = pa.nulls(len(events), pa.string())
        text = {name: events.features.get(name, blank) for name in features}
        return cls(dataclasses.replace(events, features=text), *(arrays[k] for k in _COLUMNS))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """For each block of consecutive events and each label, the positives and the served loss."""

    sums: np.ndarray  # [blocks, 2, labels]

    def __len__(self) -> int:
        return len(self.sums)

    def __getitem__(self, blocks: slice) -> Blocks:
        return Blocks(self.sums[blocks])

    def __add__(self, other: Blocks) -> Blocks:
        return Blocks(np.concatenate([self.sums, other.sums]))

    @property
    def events(self) -> int:
        return len(self) * BLOCK_EVENTS

    @property
    def rate(self) -> np.ndarray:
        return self.sums[:, 0].sum(axis=0) / self.events

    @property
    def loss(self) -> np.ndarray:
        return self.sums[:, 1].sum(axis=0)

    @property
    def entropy(self) -> np.ndarray:
        """The loss of predicting each label's rate, by which NE divides."""
        return self.events * cross_entropy(self.rate, self.rate)

    @property
    def ne(self) -> np.ndarray:
        return self.loss / np.maximum(self.entropy, 1)

    @functools.cached_property
    def swing(self) -> np.ndarray:
        """How far the rates wander from block to block, beyond chance, as a share of entropy."""
        surprise = BLOCK_EVENTS * divergence(self.sums[:, 0] / BLOCK_EVENTS, self.rate)
        # By chance, twice the surprise is chi-squared, and so is below 1.64 in four of five blocks.
        beyond_chance = np.maximum(np.quantile(surprise, 0.8, axis=0) - 1.64 / 2, 0)
        return beyond_chance * len(self) / np.maximum(self.entropy, 1)


class BlockCutter:
    """Sums events into whole blocks, and keeps the `rest` for the next call."""

    def __init__(self, labels: int) -> None:
        self.rest = np.zeros((0, 2, labels))

    def cut(self, labels: np.ndarray, logits: np.ndarray) -> Blocks:
        rows = np.stack([labels.T, log_losses(labels, logits).T])  # NumPy sums a last axis fastest.
        rows = np.concatenate([self.rest.transpose(1, 2, 0), rows], axis=2)
        count = rows.shape[2] // BLOCK_EVENTS
        whole, rest = np.split(rows, [count * BLOCK_EVENTS], axis=2)
        self.rest = rest.transpose(2, 0, 1)
        sums = whole.reshape(*rows.shape[:2], count, BLOCK_EVENTS).sum(axis=3)
        return Blocks(sums.transpose(2, 0, 1))


def cross_entropy(rate: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    predicted = np.clip(predicted.astype(np.float64), 1e-12, 1 - 1e-12)
    return -rate * np.log(predicted) - (1 - rate) * np.log1p(-predicted)


def divergence(rate: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """What it costs an event, in nats, to predict another rate than the true one."""
    return cross_entropy(rate, predicted) - cross_entropy(rate, rate)
