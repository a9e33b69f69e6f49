"""The demo's second process: it compares the systems, then follows the run and times new items."""

import csv
import gc
import json
import pickle
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from jmemlayer import serving
from jmemlayer.jax_internals import program_cache
from jmemlayer.trainers.config import Data, Settings
from jmemlayer.trainers.online.run_folder import RunFolder
from jmemlayer.trainers.replay.compare import compare
from jmemlayer.trainers.replay.systems import MEMORY_LAYER

_SHOWN, _NEW_ITEMS = 3, 8
_PATIENCE_SECONDS = 600.0

type Rows = list[dict[str, Any]]


class Job(NamedTuple):
    data: Data
    settings: Settings
    compared: Path  # The folder for the comparison.
    run: Path  # Of the trainer in the first process.
    items: Path  # The file of items that it follows.


def do(job: Job) -> tuple[Rows, Rows]:
    """Returns the scores of one request, and those of each new item before and after it arrives."""
    compared = compare(job.data, job.settings, job.compared, title="a synthetic feed", timed=False)
    events, metrics = compared.records[MEMORY_LAYER]["events"], RunFolder(job.run).metrics
    with job.items.open(newline="") as file:
        listed = list(csv.DictReader(file))
    # It sends only small requests, so most of what a server compiles would go unused.
    with serving.Predictor.follow(job.run, timeout=_PATIENCE_SECONDS, warm_up=False) as live:
        started = time.monotonic()
        while not (metrics.exists() and json.loads(metrics.read_text())["events"] == events):
            _pause(started)
        arrivals = _time_new_items(live, job.items, first_id=len(listed))
        return _candidates(live, listed), arrivals


def _candidates(live: Any, listed: Rows) -> Rows:
    """Some known items, each followed by a brand-new one from the same author."""
    rows = [
        {"item_id": item_id, "author_id": int(known["author_id"])}
        for number, known in enumerate(listed[-_SHOWN:])
        for item_id in (int(known["item_id"]), len(listed) + _NEW_ITEMS + number)
    ]
    encoding, columns = live.predictor.encoding, {key: [r[key] for r in rows] for key in rows[0]}
    outputs = live.predict(encoding.encode(columns | {"user_id": [0], "device": ["phone"]}))
    return [
        row | {"found": bool(found)} | dict(zip(encoding.labels, scores.tolist(), strict=True))
        for row, found, scores in zip(rows, outputs["found"], outputs["scores"], strict=True)
    ]


def _time_new_items(live: Any, items: Path, first_id: int) -> Rows:
    """Appends items to the catalogue's file, and asks for each until it is found."""
    rows, encode = [], live.predictor.encoding.encode
    for author in range(_NEW_ITEMS):
        item = first_id + author
        request = encode({"user_id": [0], "item_id": [item], "author_id": [author]})
        before, started = live.predict(request), time.monotonic()
        with items.open("a", newline="") as file:
            csv.writer(file).writerow([item, author, author, 20.0, time.time_ns() // 10**6])
        while not (after := live.predict(request))["found"][0]:
            _pause(started)
        rows.append(
            {
                "item_id": item,
                "found before": bool(before["found"][0]),
                "click before": float(before["scores"][0, 0]),
                "found after": bool(after["found"][0]),
                "click after": float(after["scores"][0, 0]),
                "seconds": time.monotonic() - started,
            }
        )
    return rows


def _pause(started: float) -> None:
    if time.monotonic() > started + _PATIENCE_SECONDS:
        raise TimeoutError("the trainer did not answer")
    time.sleep(0.005)


if __name__ == "__main__":
    gc.disable()  # Tracing makes many objects and little garbage, and this process is brief.
    given, answers = map(Path, sys.argv[1:])
    with program_cache.enabled():
        answers.write_text(json.dumps(do(pickle.loads(given.read_bytes()))))
    gc.freeze()  # Or the collection at exit would take most of a second.
