"""Compares the systems on a log, and writes `compare.json` and `report.html`."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from jmemlayer.storage import paths
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.data.reader import Reader
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.harness import Harness
from jmemlayer.trainers.online.model import Model
from jmemlayer.trainers.replay import clock, report, run
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.replay.figures import make_records
from jmemlayer.trainers.replay.learner import Experiment
from jmemlayer.trainers.replay.log import ReplayLog
from jmemlayer.trainers.replay.outcomes import Outcome
from jmemlayer.trainers.replay.quality import Record
from jmemlayer.trainers.replay.systems import ABLATIONS, MAIN, System
from jmemlayer.trainers.train import Progress, chosen, quiet

RECORDS, REPORT = "compare.json", "report.html"


@dataclasses.dataclass(frozen=True)
class Comparison:
    records: dict[str, Record]  # As in compare.json.
    notes: tuple[str, ...]  # What the user should know about the run.


def compare(
    data: Data,
    settings: Settings,
    out: Path,
    progress: Progress = quiet,
    *,
    model: type[Model] | None = None,
    delays: Delays = Delays(),  # noqa: B008 - it is immutable
    ablations: bool = False,
    title: str | None = None,
    timed: bool = True,
) -> Comparison:
    """Replays a finished log through each system, and reports what the memory layer gains.

    Args:
        data: The sources, and the role of each column. Without labels, the systems are judged by
            what they recommend.
        settings: The model's and the trainer's, as for `train`.
        out: The folder to which `compare.json` and `report.html` are added. After an error,
            neither is.
        progress: Is told of each stage.
        model: Your subclass of `Model`. By default, the reference ranker.
        delays: How long each system takes to get a change to its predictor.
        ablations: Also runs the memory layer with one part changed at a time.
        title: What the report calls the log. By default, its file's name.
        timed: Estimates each system's compute from this process's CPU time. Turn it off if other
            threads are busy.

    Returns:
        The records of `compare.json`, and any notes for the user.
    """
    if data.follow:
        raise InputError("compare replays a finished log, so it cannot follow one")
    model = chosen(model)
    with _staging(paths.local(out)) as scratch:
        experiment = prepare(data, settings, model, delays, scratch, progress)
        systems = MAIN + ABLATIONS if ablations else MAIN
        outcomes = run_systems(experiment, systems, scratch, progress, timed)
        progress("Reporting", 0, 1)
        records, notes = (
            make_records(run.evaluated(experiment), outcomes, delays),
            tuple(_notes(experiment)),
        )
        text = json.dumps(records, indent=2, allow_nan=False) + "\n"
        (scratch / RECORDS).write_text(text, encoding="utf-8")
        page = report.render(records, title or getattr(data.events, "name", "the events"), notes)
        (scratch / REPORT).write_text(page, encoding="utf-8", errors="replace")
        progress("Reporting", 1, 1)
    return Comparison(records, notes)


def prepare(
    data: Data,
    settings: Settings,
    model: type[Model],
    delays: Delays,
    scratch: Path,
    progress: Progress = quiet,
) -> Experiment:
    """Reads the log, and plans the trainer's steps."""
    with contextlib.ExitStack() as stack:
        reader = Reader(data, settings, scratch, stack)
        dataset = reader.fit(lambda rows: progress("Reading", rows, None), warm_up=True)
        log = ReplayLog.read(reader, dataset, data, settings)
    return Experiment(log, model, settings, delays, clock.plan(log, settings.batch_size, delays))


def run_systems(
    experiment: Experiment,
    systems: Sequence[System],
    scratch: Path,
    progress: Progress = quiet,
    timed: bool = False,
) -> dict[System, Outcome]:
    """Trains once for each way of training among the `systems`."""
    trainings = list(dict.fromkeys(system.training for system in systems))

    def on_events(events: int) -> None:
        progress("Replaying", events, len(trainings) * len(experiment.log.events))

    on_events(0)
    outcomes: dict[System, Outcome] = {}
    for training in trainings:
        sharing = [system for system in systems if system.training == training]
        outcomes |= run.replay(experiment, sharing, scratch, on_events, timed)
    return {system: outcomes[system] for system in systems}


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A hidden folder in `out`, from which the two files move up if the block succeeds."""
    for name in (RECORDS, REPORT):
        if (out / name).exists():
            raise InputError(f"{out / name}: exists; choose another --out, or remove it")
    created = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as folder:
            yield Path(folder)
            for name in (REPORT, RECORDS):
                (Path(folder) / name).rename(out / name)
    finally:
        if created and not any(out.iterdir()):
            out.rmdir()


def _notes(experiment: Experiment) -> Iterator[str]:
    log, settings = experiment.log, experiment.settings
    yield from log.dataset.notes
    yield from Harness(experiment.model, log.dataset.schema, settings).notes
    if settings.capacity and settings.capacity < len(log.keys):
        effect = (
            "and every system recommends only the items that fit"
            if log.dataset.schema.positives_only
            else "while the conventional cache has no limit"
        )
        yield f"--capacity {settings.capacity} cannot hold all {len(log.keys):,} items, {effect}."
    if log.age_since != "arrival":
        yield (
            "Without --item-time, every item of --items exists from the start, and any other from"
            " its first event. An item's age is counted from its first event."
        )
