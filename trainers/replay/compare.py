"""Compares the systems on a log, and writes `compare.json` and `report.html`."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.reading.corpus import open_corpus
from jmemlayer.trainers.replay import loop, report
from jmemlayer.trainers.replay.delays import Delays
from jmemlayer.trainers.replay.figures import Outcome, Record, make_records
from jmemlayer.trainers.replay.history import History
from jmemlayer.trainers.replay.systems import ABLATIONS, MAIN, System
from jmemlayer.trainers.train import Progress, quiet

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
    delays: Delays = Delays(),  # noqa: B008 - it is immutable
    ablations: bool = False,
    title: str | None = None,
) -> Comparison:
    """Adds the two files to the folder `out`, or raises and writes nothing.

    The report calls the log `title`; by default, by its file's name.
    """
    if data.follow or not isinstance(data.events, Path) or not isinstance(data.items, Path | None):
        raise InputError("compare replays a finished log: give the events and the items as files")
    with _staging(Path(out)) as scratch:
        with open_corpus(data, settings, scratch, lambda n: progress("Reading", n, None)) as corpus:
            history = History.of(corpus, data, settings)
        systems = MAIN + ABLATIONS if ablations else MAIN
        outcomes = run_systems(history, settings, delays, systems, scratch, progress)
        progress("Reporting", 0, 1)
        records = make_records(loop.evaluated(history, settings, delays), outcomes, delays)
        notes = (*corpus.notes, *_notes(history, settings))
        text = json.dumps(records, indent=2, allow_nan=False) + "\n"
        (scratch / RECORDS).write_text(text, encoding="utf-8")
        page = report.render(records, title or data.events.name, notes)
        (scratch / REPORT).write_text(page, encoding="utf-8", errors="replace")
        progress("Reporting", 1, 1)
    return Comparison(records, notes)


def run_systems(
    history: History,
    settings: Settings,
    delays: Delays,
    systems: Sequence[System],
    scratch: Path,
    progress: Progress = quiet,
) -> dict[System, Outcome]:
    """Trains once for each way of training among the `systems`."""
    trainings = list(dict.fromkeys(system.training for system in systems))

    def on_events(events: int) -> None:
        progress("Replaying", events, len(trainings) * len(history.events))

    on_events(0)
    outcomes: dict[System, Outcome] = {}
    for index, training in enumerate(trainings):
        sharing = [system for system in systems if system.training == training]
        artifact = scratch / f"artifact{index}"
        outcomes |= loop.replay(history, settings, delays, sharing, artifact, on_events)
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


def _notes(history: History, settings: Settings) -> Iterator[str]:
    if settings.capacity and settings.capacity < len(history.items):
        yield (
            f"--capacity {settings.capacity} cannot hold all {len(history.items):,} items, while"
            " the conventional cache has no limit."
        )
    if history.age_since != "arrival":
        yield (
            "Without --item-time, every item of --items exists from the start, and any other from"
            " its first event. An item's age is counted from its first event."
        )
