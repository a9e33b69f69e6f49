"""What is fitted to the data before the first step, and then fixes every batch and table."""

import dataclasses
from typing import Any, Self

import msgspec
import numpy as np

from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.model.ranker import Capacities
from jmemlayer.trainers.reading.corpus import Corpus, Counts

_RATE_EVENTS = 4096


@dataclasses.dataclass(frozen=True)
class Template:
    """A dummy batch is padding in its shapes. Checkpoints hold it, so it is fitted only once."""

    encoding: Encoding
    item_features: tuple[Feature, ...]  # The item tower's.
    item_served: tuple[str, ...]  # Those of them that are context or always-on as well.
    capacities: Capacities
    rates: tuple[float, ...]  # Of the labels, roughly.

    @classmethod
    def of_corpus(cls, corpus: Corpus, settings: Settings) -> Self:
        capacities = fit_capacities(corpus.counts, settings, bool(corpus.users.features))
        # The starting rates come from the first half only, which the metrics leave out.
        rates = fit_rates(corpus.log.read(0, _RATE_EVENTS).labels[: len(corpus.log) // 2])
        return cls(corpus.encoding, corpus.items.features, corpus.items.served, capacities, rates)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"encoding": self.encoding.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        template = cls(
            Encoding.from_json(stored["encoding"]),
            tuple(map(Feature.from_json, stored["item_features"])),
            msgspec.convert(stored["item_served"], tuple[str, ...]),
            msgspec.convert(stored["capacities"], Capacities),
            msgspec.convert(stored["rates"], tuple[float, ...]),
        )
        if sum(0 < rate < 1 for rate in template.rates) != len(template.encoding.labels):
            raise ValueError("each label needs a rate")
        return template


def fit_capacities(counts: Counts, settings: Settings, user_features: bool) -> Capacities:
    capacities = Capacities.fitting(counts, settings, user_features)
    if slots := settings.embedding_capacity:
        return dataclasses.replace(capacities, embeddings=slots, tower_embeddings=slots)
    return capacities


def fit_rates(labels: np.ndarray) -> tuple[float, ...]:
    return tuple(((labels.sum(axis=0) + 0.5) / (len(labels) + 1)).tolist())
