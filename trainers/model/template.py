"""What is fitted to the data before the first step, and then fixes every batch and table."""

import dataclasses
from typing import Any, Self

import numpy as np

from jmemlayer.serving.encoding import Encoding, Feature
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
        return cls(
            Encoding.from_json(stored["encoding"]),
            tuple(Feature(**f | {"edges": tuple(f["edges"])}) for f in stored["item_features"]),
            tuple(stored["item_served"]),
            Capacities(**stored["capacities"]),
            tuple(stored["rates"]),
        )


def fit_capacities(counts: Counts, settings: Settings, user_features: bool) -> Capacities:
    capacities = Capacities.fitting(counts, settings, user_features)
    if slots := settings.embedding_capacity:
        return dataclasses.replace(capacities, embeddings=slots, tower_embeddings=slots)
    return capacities


def fit_rates(labels: np.ndarray) -> tuple[float, ...]:
    return tuple(((labels.sum(axis=0) + 0.5) / (len(labels) + 1)).tolist())
