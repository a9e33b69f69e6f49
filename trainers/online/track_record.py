"""What was served for past events, and how it turned out: the evidence that the gate goes by."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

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


class Circumstances(NamedTuple):
    """The inputs of some events' scores that cannot be recomputed, so the gate stores them."""

    item_records: np.ndarray  # int64[n, width]: the activity, as it stood at each event
    user_records: np.ndarray
    offsets: np.ndarray  # float32[n]: taken off the logits, if the items were sampled

    @classmethod
    def none(cls, events: int) -> Circumstances:
        records = np.zeros((events, 0), np.int64)
        return cls(records, records, np.zeros(events, np.float32))


class Witnessed(NamedTuple):
    """Consecutive events that were trained on."""

    events: Events
    predictions: Predictions
    circumstances: Circumstances


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some events, each with what the model of its time predicted before learning from it."""

    events: Events
    circumstances: Circumstances
    position: np.ndarray  # In the run's events.
    priority: np.ndarray  # The highest are kept.
    logits: np.ndarray
    found: np.ndarray

    @classmethod
    def empty(cls, labels: int, features: Sequence[str]) -> Sample:
        events, nothing = Events.empty(labels, features), np.zeros(0)
        logits, found = np.zeros((0, labels), np.float32), np.zeros(0, bool)
        return cls(events, Circumstances.none(0), nothing, nothing, logits, found)

    @classmethod
    def of(cls, parts: Sequence[Witnessed], start: int) -> Sample:
        """Drawn from the events that begin at position `start`."""
        ends = np.cumsum([len(part.events) for part in parts])
        position = start + np.arange(ends[-1])
        # With Gumbel noise, the highest priorities are a sample that is weighted by recency.
        waits = np.random.default_rng(start).standard_exponential(ends[-1])
        priority = position / _MEAN_AGE - np.log(waits)
        best, drawn = _highest(priority), []
        for (events, predicted, circumstances), end in zip(parts, ends, strict=True):
            own = slice(end - len(events), end)
            served = predicted.served_logits, predicted.found
            part = cls(events, circumstances, position[own], priority[own], *served)
            drawn.append(part[np.flatnonzero(best[own])])
        return _concatenated(drawn)

    def __len__(self) -> int:
        return len(self.events)

    def __getitem__(self, rows: np.ndarray) -> Sample:
        circumstances = Circumstances(*(array[rows] for array in self.circumstances))
        return Sample(self.events[rows], circumstances, *(getattr(self, k)[rows] for k in _COLUMNS))

    def joined(self, other: Sample) -> Sample:
        both = _concatenated([self, other])
        return both[np.flatnonzero(_highest(both.priority))]

    def to_arrays(self) -> Arrays:
        columns = {name: getattr(self, name) for name in _COLUMNS} | self.circumstances._asdict()
        names = {"features": np.array(list(self.events.features), str)}
        return prefixed("events", self.events.to_arrays()) | columns | names

    @classmethod
    def from_arrays(cls, arrays: Arrays, features: Sequence[str]) -> Sample:
        """Any of the `features` that it was stored without is empty."""
        events = Events.from_arrays(under("events", arrays), arrays["features"].tolist())
        blank = pa.nulls(len(events), pa.string())
        text = {name: events.features.get(name, blank) for name in features}
        none = Circumstances.none(len(events))._asdict()  # Checkpoints lack them before version 4.
        circumstances = Circumstances(**{name: arrays.get(name, x) for name, x in none.items()})
        events = dataclasses.replace(events, features=text)
        return cls(events, circumstances, *(arrays[name] for name in _COLUMNS))


def _highest(priority: np.ndarray) -> np.ndarray:
    """Marks the events that a sample has room for."""
    if len(priority) <= SAMPLE_EVENTS:
        return np.ones(len(priority), bool)
    kept = np.zeros(len(priority), bool)
    kept[np.argpartition(priority, -SAMPLE_EVENTS)[-SAMPLE_EVENTS:]] = True
    return kept


def _concatenated(samples: Sequence[Sample]) -> Sample:
    samples = [each for each in samples if len(each)] or samples[:1]
    circumstances = zip(*(each.circumstances for each in samples), strict=True)
    return Sample(
        Events.joined([each.events for each in samples]),
        Circumstances(*map(np.concatenate, circumstances)),
        *(np.concatenate([getattr(each, name) for each in samples]) for name in _COLUMNS),
    )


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
