"""Trains the reference ranker and publishes it as it goes, from the start or from a checkpoint."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from jmemlayer import serving
from jmemlayer.deltas import logs
from jmemlayer.storage import processes
from jmemlayer.trainers import cluster
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.live.supply import LiveSupply
from jmemlayer.trainers.metrics import Scorecard
from jmemlayer.trainers.model.ranker import Ranker, score
from jmemlayer.trainers.model.steps import Trainer
from jmemlayer.trainers.model.template import Template
from jmemlayer.trainers.reading.corpus import Corpus, open_corpus
from jmemlayer.trainers.running.checkpoints import Checkpoint
from jmemlayer.trainers.running.loop import Loop, Tally
from jmemlayer.trainers.running.run_folder import RunFolder, open_run
from jmemlayer.trainers.running.state import under
from jmemlayer.trainers.running.stopping import deferring_signals
from jmemlayer.trainers.running.supply import LogSupply, Supply

# Called with a stage's name, the units just finished, and its total where that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]

# A finite log is read flat out, and then rewrites the same rows many times between deltas.
_FINITE_LOG_INTERVAL = 0.4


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
    stream: str | Path | None = None,
    devices: int | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Trains until the events end. Under `jax.distributed`, every process makes this call.

    Args:
        data, settings: They must be those of the unfinished run in `out`, if there is one.
        out: The run's folder, which predictors can follow from the start.
        progress: Is told of each stage.
        stream: Where deltas go: a `redis://` URL or a folder. By default, `out/log`.
        devices: How many of each process's devices to use. By default, all.
        stop: Setting it saves the run and returns, with `metrics["finished"]` false.
    """
    _check_places(data, Path(out), stream)
    mesh, flags, stop = (
        cluster.make_mesh(devices),
        _flags(data, settings),
        stop or threading.Event(),
    )
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(open_run(Path(out)))
        run.check(flags)
        saved = Checkpoint.newest(run)
        supply = stack.enter_context(_open_supply(data, settings, run, saved, mesh, stop, progress))
        run.check(supply.identity)
        trainer = _new_trainer(supply.template, settings, mesh)
        tally = Tally(Scorecard(supply.template.encoding.labels, start=(supply.total or 0) // 2))
        if saved:
            saved.restore(trainer)
            supply.batcher.set_state(under("batcher", saved.progress))
            tally.set_state(under("tally", saved.progress))
        processes.from_first(lambda: run.begin(flags | supply.identity))
        run.check(flags | supply.identity)  # The other processes must have what the first has.

        caught = stack.enter_context(deferring_signals())
        streamer = _start_streaming(trainer, supply, run, stream)
        stack.callback(streamer.abort)
        if data.follow:  # Nothing that arrives should wait for the compiler.
            trainer.compile(supply.batcher.dummy(), retiring=data.retire_time is not None)
        stage = "Following" if data.follow else "Training"
        progress(stage, tally.scorecard.events, supply.total)
        loop = Loop(
            supply,
            trainer,
            streamer,
            tally,
            run,
            settings.checkpoint_interval,
            has_pool=data.items is not None,
            on_events=lambda events: progress(stage, events, supply.total),
        )
        finished = loop.run(lambda: stop.is_set() or caught.number is not None)
        progress("Publishing", 0, 1)
        if finished:
            loop.cache_everything()
        streamer.close(trainer.state.model)
        metrics = loop.metrics(finished)
        if finished or data.follow:
            processes.from_first(lambda: run.write_metrics(metrics))
        if finished:
            processes.from_first(run.finish)
        progress("Publishing", 1, 1)
        result = Result(metrics, (*supply.notes(), *_notes(loop, metrics)))
    if caught.number is not None:
        raise Interrupted(caught.number, result)
    return result


def build_trainer(corpus: Corpus, settings: Settings) -> Trainer:
    """A new ranker on one device, with tables sized for the corpus."""
    return _new_trainer(Template.of_corpus(corpus, settings), settings, None)


def _new_trainer(template: Template, settings: Settings, mesh: Mesh | None) -> Trainer:
    rates = np.array(template.rates)
    return Trainer(Ranker(template.encoding, template.capacities, settings, rates, mesh), settings)


@contextlib.contextmanager
def _open_supply(
    data: Data,
    settings: Settings,
    run: RunFolder,
    saved: Checkpoint | None,
    mesh: Mesh | None,
    stop: threading.Event,
    progress: Progress,
) -> Iterator[Supply]:
    scratch, share = run.scratch / str(jax.process_index()), cluster.share_of(mesh)
    scratch.mkdir()
    state = under("supply", saved.progress) if saved else {}
    if data.follow:
        template = saved.template if saved else None
        with contextlib.ExitStack() as stack:
            yield LiveSupply(data, settings, run, share, template, state, stack, stop)
        return
    with open_corpus(data, settings, scratch, lambda n: progress("Reading", n, None)) as corpus:
        template = saved.template if saved else Template.of_corpus(corpus, settings)
        supply = LogSupply(corpus, template, settings.batch_size, share, state)
        with contextlib.closing(supply):
            yield supply


def _check_places(data: Data, out: Path, stream: str | Path | None) -> None:
    for source in (data.events, data.items, data.users):
        if isinstance(source, Path) and out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{out}: is inside {source}, so it would be read as data")
    try:
        if stream is not None:
            logs.open_log(stream, 0).close()
    except (ValueError, ModuleNotFoundError) as error:
        raise InputError(str(error)) from None


def _start_streaming(
    trainer: Trainer, supply: Supply, run: RunFolder, stream: str | Path | None
) -> serving.Streamer:
    encoding = supply.template.encoding
    pacing: dict[str, Any] = {} if supply.total is None else {"interval": _FINITE_LOG_INTERVAL}
    with trainer.hooking() as ranker:
        return serving.Streamer(
            run.root,
            ranker,
            score,
            encoding.example(),
            per_request=encoding.per_request,
            encoding=encoding,
            stream=stream,
            **pacing,
        )


def _flags(data: Data, settings: Settings) -> dict[str, Any]:
    """What decides the result, under the names that the user gave it. Finite files may move."""

    def place(source: Any) -> str | None:
        if isinstance(source, Path) and data.follow:
            return os.path.abspath(source)  # noqa: PTH100 - a link may be pointed elsewhere
        return None if source is None else "given"

    columns = ("user", "item", "time", "context", "always_on", "item_time", "retire_time", "follow")
    labels = [
        f"{label.column}{label.comparison}{label.value}" if label.comparison else label.column
        for label in data.labels
    ]
    return (
        {f"--{name.replace('_', '-')}": getattr(data, name) for name in columns}
        | {"--label": labels, "EVENTS": place(data.events), "--items": place(data.items)}
        | {"--users": data.users is not None}
        | settings.deciding()
    )


def _notes(loop: Loop, metrics: dict[str, Any]) -> Iterator[str]:
    for table, count in loop.tally.lost.items():
        if count and table == "item_memory":
            yield (
                f"The item cache was too small: it evicted or refused {count:,} rows, and an item "
                f"without one is scored from its always-on columns alone. {loop.supply.advice()}"
            )
        elif count:
            yield (
                f"The table {table} was too small: it evicted or refused {count:,} rows. "
                "Set embedding_capacity in --config."
            )
    if (stats := loop.streamer.stats()).errors:
        yield f"Streaming met {stats.errors:,} errors. The last: {stats.last_error}"
    for name, figures in metrics["labels"].items():
        if figures["served_ne"] is None and metrics["evaluated_events"]:
            value = "true" if figures["rate"] else "false"
            yield f"Label {name!r} is {value} for all the evaluated events, so it has no NE."
