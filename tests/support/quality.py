"""Trains as `train` does, but publishes nothing, which is all that a check of quality needs."""

import contextlib
from typing import NamedTuple

import numpy as np

from jmemlayer.jax_internals import program_cache
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.clocks import LogClock
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.loop import Loop
from jmemlayer.trainers.online.metrics import Tally
from jmemlayer.trainers.online.steps import Trainer
from jmemlayer.trainers.ranker.model import Ranker
from support import training


class Trained(NamedTuple):
    trainer: Trainer
    logits: np.ndarray  # The first label's, as each event was served before it was trained on.
    ne: float  # Of those, over the second half of the log.


@program_cache.enabled()
def trained(data, model=Ranker, **options):
    settings, predictions = Settings(**options), []
    with (
        training.read(data, settings) as dataset,
        contextlib.closing(LogClock(dataset.log, settings.batch_size, {})) as clock,
    ):
        trainer = Trainer(Harness(model, dataset.schema, settings))
        trainer.index = lambda *_: None  # Only `recommend` reads the index.
        schema, catalogues = trainer.harness.schema, (dataset.items, dataset.users)
        batcher = Batcher(schema, *catalogues, settings.batch_size, clock.now, settings=settings)
        tally = Tally(schema.encoding.labels, start=len(dataset.log) // 2)
        loop = Loop(clock, batcher, trainer, tally, lambda _: None, predictions.append)
        while not loop.ended:
            loop.turn()
    logits = np.concatenate([each.served_logits[:, 0] for each in predictions])
    scores = tally.scorecard.to_json()["labels"][schema.encoding.labels[0]]
    return Trained(trainer, logits, scores["served_ne"])
