"""Trains the reference ranker on a finite log, and publishes it."""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from jmemlayer import serving
from jmemlayer.trainers.batches import Dispatches, StepBatch, sweep
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.corpus import Corpus, open_corpus
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.metrics import Scorecard
from jmemlayer.trainers.ranker import Capacities, Ranker, score
from jmemlayer.trainers.run_folder import new_run
from jmemlayer.trainers.steps import StepOutput, Trainer

# Called with a stage's name, the units just finished, and its total where that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]

_SWEEP_ROWS = 4096
_RATE_EVENTS = 4096


@dataclasses.dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]  # As in metrics.json.
    notes: tuple[str, ...]  # What the user should know about the run.


def quiet(stage: str, done: int, total: int | None) -> None:
    """A `Progress` that shows nothing."""


def train(data: Data, settings: Settings, out: Path, progress: Progress = quiet) -> Result:
    """Writes `metrics.json` and a snapshot under `out`, or raises and writes nothing."""
    with (
        new_run(out) as run,
        open_corpus(data, settings, run.scratch, lambda n: progress("Reading", n, None)) as corpus,
    ):
        trainer = build_trainer(corpus, settings)
        progress("Training", 0, len(corpus.log))
        lost: collections.Counter[str] = collections.Counter()
        scorecard = Scorecard(corpus.encoding.labels, start=len(corpus.log) // 2)
        for batch, output in _run_steps(trainer, Dispatches(corpus, settings.batch_size)):
            predictions = jax.tree.map(lambda x, mask=batch.mask: x[mask], output.predictions)
            if not np.isfinite(predictions.train_logits).all():
                raise InputError("training diverged: lower the learning rates in --config")
            scorecard.add(batch.labels[batch.mask], predictions)
            lost.update(_totals(output.lost))
            progress("Training", len(predictions.found), len(corpus.log))

        progress("Publishing", 0, 1)
        for items in sweep(corpus.items, _SWEEP_ROWS):
            lost.update(_totals(trainer.refresh(items, None)))
        for users in sweep(corpus.users, _SWEEP_ROWS) if corpus.users.features else ():
            lost.update(_totals(trainer.refresh(None, users)))
        encoding = corpus.encoding
        serving.publish(
            run.snapshot(1),
            trainer.ranker,
            score,
            encoding.encode({encoding.user: [0], encoding.item: [0, 1]}),
            per_request=encoding.per_request,
            encoding=encoding,
        )
        metrics = scorecard.to_json()
        run.metrics.write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")
        progress("Publishing", 1, 1)
        return Result(metrics, (*corpus.notes, *_notes(corpus, settings, metrics, lost)))


def build_trainer(corpus: Corpus, settings: Settings) -> Trainer:
    """A new ranker, with tables sized for the corpus."""
    capacities = Capacities.fitting(corpus.counts, settings, bool(corpus.users.features))
    # The starting rates come from the first half only, which the metrics leave out.
    labels = corpus.log.read(0, _RATE_EVENTS).labels[: len(corpus.log) // 2]
    rates = (labels.sum(axis=0) + 0.5) / (len(labels) + 1)
    return Trainer(Ranker(corpus.encoding, capacities, settings, rates), settings)


def _run_steps(trainer: Trainer, source: Dispatches) -> Iterator[tuple[StepBatch, StepOutput]]:
    """Yields each dispatch with its output, once the next one is under way."""
    running = None
    with contextlib.closing(iter(source.dataset())) as batches:
        for batch in batches:
            finished, running = running, (batch, trainer.train(batch))
            if finished:
                yield finished[0], jax.device_get(finished[1])
    if running:
        yield running[0], jax.device_get(running[1])


def _totals(lost: Mapping[str, Any]) -> dict[str, int]:
    return {table: int(np.sum(np.asarray(count))) for table, count in lost.items()}


def _notes(
    corpus: Corpus, settings: Settings, metrics: dict[str, Any], lost: Mapping[str, int]
) -> Iterator[str]:
    for table, count in lost.items():
        if count and table == "item_memory" and settings.capacity:
            enough = Capacities.fitting(corpus.counts, Settings(), False).item_memory
            yield (
                f"The item cache was too small for {corpus.counts.items:,} items: it evicted or "
                f"refused {count:,} rows, and an item without one is scored from its always-on "
                f"columns alone. --capacity {enough}, the default for this data, holds them all."
            )
        elif count:
            yield f"The table {table} was too small: it evicted or refused {count:,} rows."
    for name, figures in metrics["labels"].items():
        if figures["served_ne"] is None:
            value = "true" if figures["rate"] else "false"
            yield f"Label {name!r} is {value} throughout the second half, so it has no NE."
