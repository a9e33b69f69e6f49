"""Trains a model and publishes it as it goes, from the start or from a checkpoint."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from jmemlayer.deltas import logs
from jmemlayer.jax_internals import program_cache
from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.streaming import streamer
from jmemlayer.storage import folders, paths, processes
from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data import sizing
from jmemlayer.trainers.data.reader import Dataset, Reader
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online import checkpoints, cluster, growth, identity, interface, transfer
from jmemlayer.trainers.online.batches import Batcher
from jmemlayer.trainers.online.checkpoints import Checkpoint
from jmemlayer.trainers.online.clocks import LogClock
from jmemlayer.trainers.online.following import WallClock
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.judge import Judge
from jmemlayer.trainers.online.metrics import Tally
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.online.run_folder import RunFolder, open_run
from jmemlayer.trainers.online.running import Run
from jmemlayer.trainers.online.state import under
from jmemlayer.trainers.online.steps import Trainer
from jmemlayer.trainers.online.stopping import deferring_signals
from jmemlayer.trainers.ranker.model import Ranker

# Called with a stage's name, the units just finished, and its total where that is known.
type Progress = Callable[[str, int, int | None], None]

_LOG = logging.getLogger("jmemlayer")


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


@program_cache.enabled()
def train(
    data: Data,
    settings: Settings,
    out: str | paths.Location,
    progress: Progress = quiet,
    *,
    model: type[Model] | None = None,
    start_from: str | paths.Location | None = None,
    stream: str | Path | None = None,
    devices: int | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Trains until the events end. Under `jax.distributed`, every process makes this call.

    Args:
        data: The log, and the role of each column.
        settings: If `out` holds an unfinished run, these and `data` must be the same as its own.
        out: The run's folder or URL, which predictors can follow from the start.
        progress: Is told of each stage.
        model: Your subclass of `Model`. By default, the reference ranker.
        start_from: Another run, or one of its checkpoints, from which this one goes on. It is not
            changed.
        stream: Where deltas go: a `redis://` URL or a folder. By default, `out/log`;
            a run in an object store needs Redis.
        devices: How many of each process's devices to use. By default, all.
        stop: Setting it saves the run and returns, with `metrics["finished"]` false.
    """
    model_class, stop = chosen(model), stop or threading.Event()
    _check_places(data, out, stream)
    mesh, flags = cluster.make_mesh(devices), identity.of_flags(data, settings, model)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(open_run(out))
        folder.check(flags)
        saved = Checkpoint.newest(folder.checkpoints)
        if saved is None:
            folder.refuse_fresh_start()
        parent = _starting_point(start_from, data) if start_from and not saved else None
        state = saved.read_progress() if saved else {}
        earlier = checkpoint.schema if (checkpoint := saved or parent) else None
        log = _open_log(
            data,
            settings,
            folder,
            earlier,
            under("supply", state),
            stack,
            stop,
            progress,
        )
        folder.check(log.identity)
        schema = log.dataset.schema.with_capacities(settings.capacity, settings.embedding_capacity)
        trainer = Trainer(harness := Harness(model_class, schema, settings, mesh), data.follow)
        built = trainer.capacities
        batcher = Batcher(
            harness.schema,
            log.dataset.items,
            log.dataset.users,
            settings.batch_size,
            log.clock.now,
            growing=data.follow and data.items is not None,
            log_events=log.total,
            share=cluster.share_of(mesh),
            settings=settings,
        )
        tally, notes = Tally(schema.encoding.labels, start=(log.total or 0) // 2), []
        if saved:
            transfer.restore(trainer, saved.origin)
            batcher.set_state(under("batcher", state))
            tally.set_state(under("tally", state))
        elif parent:
            notes += transfer.hand_down(trainer, parent.origin)
        judge = _judge(schema, state, parent) if settings.gate else None
        del state  # It holds a copy of a followed catalogue.
        if saved or parent:
            growth.after_restoring(trainer, built, new_data=not saved)
        processes.from_first(lambda: folder.begin(flags | log.identity))
        folder.check(flags | log.identity)  # The others must have what the first has.

        caught = stack.enter_context(deferring_signals())
        stage = "Following" if data.follow else "Training"
        run = Run(
            data,
            folder,
            stream,
            log.clock,
            batcher,
            trainer,
            tally,
            judge,
            lambda events: progress(stage, events, log.total),
        )
        stack.callback(run.close)
        run.start(resumed=saved is not None)
        progress(stage, tally.scorecard.events, log.total)
        finished = run.train(lambda: stop.is_set() or bool(caught.number))
        progress("Publishing", 0, 1)
        run.end(finished)
        if finished:
            processes.from_first(lambda: folder.finish(with_history=settings.keep is None))
        progress("Publishing", 1, 1)
        result = Result(run.metrics(finished), (*notes, *_notes(data, log, run, folder)))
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
    advice: str = (
        "Resume with a higher --capacity, or with none."  # For an item cache that was too small.
    )


def _open_log(
    data: Data,
    settings: Settings,
    folder: RunFolder,
    earlier: Schema | None,
    state: Arrays,
    stack: contextlib.ExitStack,
    stop: threading.Event,
    progress: Progress,
) -> _OpenLog:
    (scratch := folder.scratch / str(jax.process_index())).mkdir(parents=True, exist_ok=True)
    if data.follow:
        live = WallClock(data, settings, scratch, folder, earlier, state, stack, stop)
        return _OpenLog(live, live.dataset, identity.of_data(live.dataset))
    reader = Reader(data, settings, scratch, stack)
    dataset = reader.fit(lambda rows: progress("Reading", rows, None), earlier=earlier)
    clock = stack.enter_context(
        contextlib.closing(LogClock(reader.log, settings.batch_size, state))
    )
    items = reader.counts.items.total
    advice = f"--capacity {sizing.slots(items)}, the default for {items:,} items, holds them all."
    return _OpenLog(clock, dataset, identity.of_data(dataset, reader.log), len(reader.log), advice)


def _judge(schema: Schema, state: Arrays, parent: Checkpoint | None) -> Judge:
    judge = Judge(schema.encoding.labels, [feature.name for feature in schema.event_features])
    if stored := under("gate", parent.read_progress() if parent else state):
        judge.set_state(stored, inherited=parent is not None)
    return judge


def _starting_point(path: str | paths.Location, data: Data) -> Checkpoint:
    folder = RunFolder(run := paths.locate(path))
    if folders.exists(folder.root):
        found: Checkpoint | None = Checkpoint.open(folder.root)
    elif held := artifact.held(folder.root):  # Its last checkpoint has what was rolled back.
        stream = artifact.Artifact(held).stream
        events = stream.metrics.get("events", -1) if stream else -1
        earlier = [c for c in checkpoints.history(folder) if c.get("events", math.inf) <= events]
        if not earlier:
            raise InputError(
                f"{run} is rolled back to before all its checkpoints. Give --from the path of one"
                " that `jmemlayer inspect` lists, or release the run"
            )
        found = Checkpoint.open(paths.locate(earlier[-1]["path"]))
        _LOG.info("%s is rolled back, so this run goes on from %s.", run, found.folder.path)
    else:
        found = next(filter(None, map(Checkpoint.newest, folder.checkpoint_folders)), None)
    if found is None:
        raise InputError(f"{run}: holds no checkpoint. --from takes the --out of an earlier train")
    before, now = found.schema.encoding.labels, data.outputs
    if before != now:
        raise InputError(f"{run} has the labels {list(before)}, and --from needs the same in order")
    return found


def _check_places(data: Data, out: str | paths.Location, stream: str | Path | None) -> None:
    try:
        folder = paths.locate(out)
        logs.open_log(streamer.locate_log(folder, stream)[0], 0).close()
    except (ValueError, ModuleNotFoundError) as error:
        raise InputError(str(error)) from None
    folder_on_disk = RunFolder(folder).metrics.parent
    for source in (data.events, data.items, data.users):
        if isinstance(source, Path) and folder_on_disk.is_relative_to(source.resolve()):
            raise InputError(f"{out}: is inside {source}, so it would be read as data")


def _notes(data: Data, log: _OpenLog, run: Run, folder: RunFolder) -> Iterator[str]:
    loop = run.loop
    yield from log.dataset.notes
    yield from loop.trainer.harness.notes
    if log.clock.rejected:
        kept = folder.root / folder.rejected.name
        yield f"{log.clock.rejected:,} bad records were set aside in {kept}."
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
    if (gate := run.metrics(finished=False).get("gate")) and gate["reason"]:
        outcome = (
            f"what is published has not learned from the last {gate['events_held_back']:,} events,"
            " and lacks the items that came with them"
            if artifact.snapshots(folder.root)
            else "nothing was published"
        )
        yield (
            f"The gate is closed, since {gate['reason']}. So {outcome}. If the events are right,"
            " train with gate = false in --config."
        )
    elif gate and gate["closures"]:
        yield f"The gate held back a worse model, and reopened. Closures: {gate['closures']:,}."
    errors, last = run.streaming_errors()
    if errors:
        yield f"Streaming met {errors:,} errors. The last: {last}"
    figures = loop.tally.scorecard.to_json()
    for name, label in figures["labels"].items():
        if label["served_ne"] is None and figures["evaluated_events"]:
            value = "true" if label["rate"] else "false"
            yield f"Label {name!r} is {value} for all the evaluated events, so it has no NE."
