"""The parts of a finite run, for tests and benchmarks that look at its batches or its steps."""

import contextlib
import tempfile
from pathlib import Path
from types import SimpleNamespace

from jmemlayer.trainers.data.reader import Reader
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.clocks import Backlog, LogClock
from jmemlayer.trainers.online.cluster import Share
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.steps import Trainer
from jmemlayer.trainers.ranker.model import Ranker


@contextlib.contextmanager
def read(data, settings, earlier=None):
    """The fields of the `Dataset`, with the sorted `log` and the `counts`."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        reader = Reader(data, settings, Path(scratch), stack)
        yield SimpleNamespace(
            **vars(reader.fit(earlier=earlier)), log=reader.log, counts=reader.counts
        )


def calls(dataset, settings, share=Share()):  # noqa: B008
    """The stacked batches that `train` would give to each call of the device."""
    with contextlib.closing(LogClock(dataset.log, settings.batch_size, {})) as clock:
        catalogues = dataset.items, dataset.users
        batcher = Batcher(dataset.schema, *catalogues, settings.batch_size, clock.now, share=share)
        while not clock.ended:
            yield batcher.stack(clock.take(Backlog.NONE).events, clock.steps_per_call).batches


def new_trainer(schema, settings, model=Ranker):
    return Trainer(Harness(model, schema, settings))
