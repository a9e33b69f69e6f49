"""Runs the model that is being trained for the gate's `Judge`, as a predictor would."""

from typing import Any

import jax
import numpy as np
import pyarrow as pa
from jax import Array

import jmemlayer as jml
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.activity import Seen
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.online.steps import Trainer
from jmemlayer.trainers.online.track_record import SAMPLE_EVENTS, Circumstances, Sample


class SampleScorer:
    """A `Scorer` for one trainer, while its tables keep their sizes. Every process calls it."""

    def __init__(self, trainer: Trainer, batcher: Batcher) -> None:
        self._trainer, self._batcher = trainer, batcher
        self._run = trainer.compiled(self._serve, closed=True)
        self._sample: Sample | None = None
        self._step: Array | None = None

    def __call__(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        if sample is not self._sample:
            self._sample, self._step, self._inputs = (
                sample,
                None,
                self._padded(sample.events, sample.circumstances),
            )
        if self._step is not self._trainer.step:  # An idle trainer costs nothing.
            self._step, self._outputs = self._trainer.step, self._run(*self._inputs)
        logits, found = self._outputs
        return logits[: len(sample)] - sample.circumstances.offsets[:, None], found[: len(sample)]

    def compile(self) -> None:
        schema, zero = self._batcher.schema, np.zeros(1, np.int64)
        blank = {feature.name: pa.nulls(1, pa.string()) for feature in schema.event_features}
        event = Events(zero, zero, zero, np.zeros(1, "S1"), np.zeros((1, 1), bool), blank)
        records = (
            np.zeros((1, x.width), np.int64) for x in self._trainer.harness.sides.records.values()
        )
        self._run(*self._padded(event, Circumstances._make([*records, zero])))

    def _padded(self, events: Events, circumstances: Circumstances) -> Any:
        rows = np.arange(SAMPLE_EVENTS) % len(events)
        seen = Seen(*(jml.int64(records[rows]) for records in circumstances[:2]))
        inputs = self._batcher.requests(events[rows]), seen
        return inputs if self._trainer.harness.mesh else jax.device_put(inputs)

    def _serve(self, model: Model, inputs: Any, seen: Seen) -> Any:
        with jml.as_served():
            return self._trainer.harness.serve(model, inputs, seen)
