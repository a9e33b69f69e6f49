"""Trains a model and publishes it as it goes, from the start or from a checkpoint."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax

from jmemlayer import serving
from jmemlayer.deltas import logs
from jmemlayer.storage import paths, processes
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data import sizing
from jmemlayer.trainers.data.reader import Dataset, Reader
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online import checkpoints, cluster, identity, interface
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.clocks import LogClock
from jmemlayer.trainers.online.following import WallClock
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.loop import Loop
from jmemlayer.trainers.online.metrics import Scorecard, Tally
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.online.run_folder import RunFolder, open_run
from jmemlayer.trainers.online.state import prefixed, under
from jmemlayer.trainers.online.steps import Trainer
from jmemlayer.trainers.online.stopping import deferring_signals
from jmemlayer.trainers.ranker.model import Ranker

# Called with a stage's name, the units just finished, and its total where that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]

# A finite log is read flat out, and then rewrites the same rows many times between deltas.
_FINITE_LOG_INTERVAL = 0.4
_METRICS_SECONDS = 2.0
_CHECKPOINT_REST = 10  # Checkpoints are this many times their duration apart, at least.


@dataclasses.dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]  # As in metrics.json.
    notes: tuple[str, ...]  # What the user should know about the run.


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised once the run has been saved."""

    def __init__(self, signal: int, result: Result) -> None:
        super().__init__("the run is saved, and the same call resumes it")
        self.signal, self.result = signal, result


def quiet(stage: str, done: int, total: int | None) -> None:
    """A `Progress` that shows nothing."""


def train(
    data: Data,
    settings: Settings,
    out: Path,
    progress: Progress = quiet,
    *,
    model: type[Model] | None = None,
    stream: str | Path | None = None,
    devices: int | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Trains until the events end. Under `jax.distributed`, every process makes this call.

    Args:
        data, settings: They must be those of the unfinished run in `out`, if there is one.
        out: The run's folder, which predictors can follow from the start.
        progress: Is told of each stage.
        model: Your subclass of `Model`. By default, the reference ranker.
        stream: Where deltas go: a `redis://` URL or a folder. By default, `out/log`.
        devices: How many of each process's devices to use. By default, all.
        stop: Setting it saves the run and returns, with `metrics["finished"]` false.
    """
    model_class, stop = chosen(model), stop or threading.Event()
    _check_places(data, out, stream)
    mesh, flags = cluster.make_mesh(devices), identity.of_flags(data, settings, model)
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(open_run(Path(out)))
        run.check(flags)
        saved = checkpoints.Checkpoint.newest(run)
        log = _open_log(data, settings, run, saved, stack, stop, progress)
        run.check(log.identity)
        clock, harness = log.clock, Harness(model_class, log.dataset.schema, settings, mesh)
        trainer = Trainer(harness)
        shapes = identity.of_model(trainer.model) if model else {}
        run.check(shapes)
        batcher = Batcher(
            harness.schema,
            log.dataset.items,
            log.dataset.users,
            settings.batch_size,
            clock.now,
            growing=data.follow and data.items is not None,
            share=cluster.share_of(mesh),
        )
        tally = Tally(Scorecard(harness.schema.encoding.labels, start=(log.total or 0) // 2))
        if saved:
            saved.restore(trainer)
            batcher.set_state(under("batcher", saved.progress))
            tally.set_state(under("tally", saved.progress))
        processes.from_first(lambda: run.begin(flags | log.identity | shapes))
        run.check(flags | log.identity | shapes)  # The others must have what the first has.

        caught = stack.enter_context(deferring_signals())
        streamer = _start_streaming(trainer, run, stream, data.follow)
        stack.callback(streamer.abort)
        if data.follow:  # Nothing that arrives should wait for the compiler.
            trainer.compile(batcher.without_pools(), retiring=data.retire_time is not None)
        stage = "Following" if data.follow else "Training"
        progress(stage, tally.scorecard.events, log.total)
        loop = Loop(
            clock,
            batcher,
            trainer,
            tally,
            publish=lambda changes: streamer.update(lambda: trainer.state.model, changes),
            on_events=lambda predicted: progress(stage, len(predicted.found), log.total),
        )

        def metrics(finished: bool = False) -> dict[str, Any]:
            figures = tally.to_json(has_pool=data.items is not None)
            return figures | {"finished": finished, "rejected_records": clock.rejected}

        finished = _run(loop, clock, run, metrics, lambda: stop.is_set() or bool(caught.number))
        progress("Publishing", 0, 1)
        if finished:
            loop.cache_everything()
        streamer.close(trainer.state.model)
        if finished or data.follow:
            processes.from_first(lambda: run.write_metrics(metrics(finished)))
        if finished:
            processes.from_first(run.finish)
        progress("Publishing", 1, 1)
        result = Result(metrics(finished), tuple(_notes(data, log, loop, run, streamer)))
    if caught.number is not None:
        raise Interrupted(caught.number, result)
    return result


def chosen(model: type[Model] | None) -> type[Model]:
    """The model to train. Raises `ModelError` if it does not have the interface."""
    interface.check_class(model := Ranker if model is None else model)
    return model


@dataclasses.dataclass(frozen=True)
class _OpenLog:
    clock: LogClock | WallClock
    dataset: Dataset
    identity: dict[str, Any]  # Of the data, as far as it is fixed.
    total: int | None = None  # The number of events, if it is known.
    advice: str = "Raise --capacity in the next run."  # For an item cache that was too small.


def _open_log(
    data: Data,
    settings: Settings,
    run: RunFolder,
    saved: checkpoints.Checkpoint | None,
    stack: contextlib.ExitStack,
    stop: threading.Event,
    progress: Progress,
) -> _OpenLog:
    (scratch := run.scratch / str(jax.process_index())).mkdir()
    state = under("supply", saved.progress) if saved else {}
    if data.follow:
        schema = saved.schema if saved else None
        live = WallClock(data, settings, scratch, run.rejected, schema, state, stack, stop)
        return _OpenLog(live, live.dataset, identity.of_data(live.dataset))
    reader = Reader(data, settings, scratch, stack)
    dataset = reader.fit(lambda rows: progress("Reading", rows, None))
    if saved:  # The rules for sizing tables may have changed since it was written.
        sized = dataclasses.replace(dataset.schema, capacities=saved.schema.capacities)
        dataset = dataclasses.replace(dataset, schema=sized)
    clock = stack.enter_context(
        contextlib.closing(LogClock(reader.log, settings.batch_size, state))
    )
    items = reader.counts.items.total
    advice = f"--capacity {sizing.slots(items)}, the default for {items:,} items, holds them all."
    return _OpenLog(clock, dataset, identity.of_data(dataset, reader.log), len(reader.log), advice)


def _run(
    loop: Loop,
    clock: LogClock | WallClock,
    run: RunFolder,
    metrics: Callable[[], dict[str, Any]],
    stopping: Callable[[], bool],
) -> bool:
    """Trains until the events end, and returns True; or until `stopping`, and saves."""
    interval, unsaved = loop.trainer.harness.settings.checkpoint_interval, False
    save_at, report_at = time.monotonic() + interval, 0.0
    while not loop.ended:
        unsaved |= loop.turn() is not None
        if clock.live and processes.is_first() and time.monotonic() >= report_at:
            run.write_metrics(metrics())
            report_at = time.monotonic() + _METRICS_SECONDS
        stop, due = processes.anywhere(stopping(), unsaved and time.monotonic() >= save_at)
        if stop or due:
            loop.settle()
            started = time.monotonic()
            progress = (
                prefixed("supply", clock.get_state())
                | prefixed("batcher", loop.batcher.get_state())
                | prefixed("tally", loop.tally.get_state())
            )
            checkpoints.save(run, loop.trainer, progress)
            now, unsaved = time.monotonic(), False
            save_at = now + max(interval, _CHECKPOINT_REST * (now - started))
        if stop:
            return False
    return True


def _check_places(data: Data, out: str | Path, stream: str | Path | None) -> None:
    try:
        folder = paths.local(out).resolve()
        if stream is not None:
            logs.open_log(stream, 0).close()
    except (ValueError, ModuleNotFoundError) as error:
        raise InputError(str(error)) from None
    for source in (data.events, data.items, data.users):
        if isinstance(source, Path) and folder.is_relative_to(source.resolve()):
            raise InputError(f"{out}: is inside {source}, so it would be read as data")


def _start_streaming(
    trainer: Trainer, run: RunFolder, stream: str | Path | None, followed: bool
) -> serving.Streamer:
    encoding = trainer.harness.schema.encoding
    pacing: dict[str, Any] = {} if followed else {"interval": _FINITE_LOG_INTERVAL}
    streamer = serving.Streamer(
        run.root,
        trainer.model,
        trainer.harness.published,
        encoding.example(),
        per_request=encoding.per_request,
        encoding=encoding,
        stream=stream,
        **pacing,
    )
    trainer.streamed = streamer.tables
    return streamer


def _notes(
    data: Data, log: _OpenLog, loop: Loop, run: RunFolder, streamer: serving.Streamer
) -> Iterator[str]:
    yield from log.dataset.notes
    yield from loop.trainer.harness.notes
    if log.clock.rejected:
        yield f"{log.clock.rejected:,} bad records were set aside in {run.rejected}."
    if data.follow and data.items is not None and loop.batcher.met_listed_item is False:
        yield f"Column {data.item!r} of the items matched none of the events."
    for table, count in loop.tally.lost.items():
        if count and table == "item_memory":
            yield (
                f"The item cache was too small: it evicted or refused {count:,} rows, and an item "
                f"without one is scored from its always-on columns alone. {log.advice}"
            )
        elif count:
            yield (
                f"The table {table} was too small: it evicted or refused {count:,} rows. "
                "Set embedding_capacity in --config, or the capacity that your model gives it."
            )
    if (stats := streamer.stats()).errors:
        yield f"Streaming met {stats.errors:,} errors. The last: {stats.last_error}"
    figures = loop.tally.scorecard.to_json()
    for name, label in figures["labels"].items():
        if label["served_ne"] is None and figures["evaluated_events"]:
            value = "true" if label["rate"] else "false"
            yield f"Label {name!r} is {value} for all the evaluated events, so it has no NE."
